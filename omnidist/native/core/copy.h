/* Long copies into memory that another core has just read. If the two cores share a cache, plain
 * stores are the quickest. If not, as between sockets or chiplets, each must first take its line back,
 * and stores that bypass the caches are several times quicker. Only timing both tells which it is. */
#pragma once

#include "futex.h"
#include "span.h"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define COPIER_FROM (128 << 10)
#define COPIER_PERIOD 64 /* copies; the first three are plain, and the next is not */

typedef struct {
    unsigned round;
    bool bypasses;
    int64_t start;
    double cost[2]; /* of a byte in the latest copy, by `bypasses` */
} Copier;

static inline void copier_begin(Copier *copier, size_t bytes) {
    copier->bypasses = false;
    if (bytes < COPIER_FROM) return;
    unsigned phase = copier->round++ % COPIER_PERIOD;
    /* With a margin, since the reader then has to fetch it from memory. */
    copier->bypasses = phase == 3 || (phase > 3 && copier->cost[false] > 1.5 * copier->cost[true]);
    copier->start = now();
}

static inline void copier_end(Copier *copier, size_t bytes) {
    if (bytes >= COPIER_FROM) copier->cost[copier->bypasses] = (double)(now() - copier->start) / (double)bytes;
}

static inline void copier_pack(const Copier *copier, Cursor *cursor, char *to, size_t bytes) {
#ifdef __x86_64__
    for (Span piece; copier->bypasses && bytes; to += piece.size, bytes -= piece.size) {
        piece = take(cursor, bytes);
        size_t at = least(piece.size, -(size_t)to % LINE);
        memcpy(to, piece.data, at);
        for (size_t end = at + (piece.size - at) / LINE * LINE; at < end; at += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(piece.data + at)));
        memcpy(to + at, piece.data + at, piece.size - at);
    }
    if (copier->bypasses) _mm_sfence(); /* No release orders such stores. */
#else
    (void)copier;
#endif
    pack(cursor, to, bytes);
}
