/* Chooses the quicker way to make a long copy into memory that another core has just read. If the
 * two cores share a cache, plain stores are quickest. If not, as between sockets or chiplets, a
 * plain store must first fetch its cache line back, and stores that bypass the caches are several
 * times quicker. Only timing both ways tells which case applies. */
#pragma once

#include "futex.h"
#include "span.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define COPIER_MIN_BYTES (8 << 10)
/* A period of long copies begins with some timed trials of plain stores, and as many of bypassing. */
#define COPIER_PERIOD 256
#define COPIER_TRIALS 4

typedef struct {
    unsigned phase; /* the number of long copies so far in this period */
    bool bypass_cache;
    int64_t start;
    /* The fewest nanoseconds per byte in the trials, indexed by `bypass_cache`. One trial alone is too noisy. */
    double cost[2];
} Copier;

static inline void copier_begin(Copier *copier, size_t bytes) {
    if (bytes < COPIER_MIN_BYTES) {
        copier->bypass_cache = false;
    } else if (copier->phase < 2 * COPIER_TRIALS) {
        copier->bypass_cache = copier->phase >= COPIER_TRIALS;
        copier->start = now_ns();
    } else { /* Bypassing must be much quicker, since it makes the reader fetch from main memory. */
        copier->bypass_cache = copier->cost[false] > 1.5 * copier->cost[true];
    }
}

static inline void copier_end(Copier *copier, size_t bytes) {
    if (bytes < COPIER_MIN_BYTES) return;
    if (copier->phase < 2 * COPIER_TRIALS) {
        const double cost = (double)(now_ns() - copier->start) / (double)bytes;
        double *least = &copier->cost[copier->bypass_cache];
        if (copier->phase % COPIER_TRIALS == 0 || cost < *least) *least = cost;
    }
    copier->phase = (copier->phase + 1) % COPIER_PERIOD;
}

static inline void copier_pack(const Copier *copier, Cursor *cursor, char *to, size_t bytes) {
#ifdef __x86_64__
    for (Span piece; copier->bypass_cache && bytes; to += piece.size, bytes -= piece.size) {
        piece = cursor_next(cursor, bytes);
        size_t at = min_size(piece.size, -(size_t)to % CACHE_LINE);
        memcpy(to, piece.data, at);
        for (size_t end = at + (piece.size - at) / CACHE_LINE * CACHE_LINE; at < end; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(piece.data + at)));
        memcpy(to + at, piece.data + at, piece.size - at);
    }
    if (copier->bypass_cache) _mm_sfence(); /* A release store does not order streaming stores. */
#else
    (void)copier;
#endif
    cursor_pack(cursor, to, bytes);
}
