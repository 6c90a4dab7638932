/* Declares the arithmetic of a reduction: element by element, always in rank order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MAX_RANKS 1024
#define PREFETCH_BYTES 2048 /* how far ahead of the work to prefetch data from another core */

/* Numbered as in transport/collective/base.py, which lacks the last two. Those are computed in float32. */
typedef enum { FLOAT32, FLOAT64, INT64, INT32, FLOAT16, BFLOAT16 } Type;
typedef enum { SUM, MEAN, IDEMPOTENT_MEAN, MIN, MAX, PRODUCT, BAND, BOR, BXOR } Op;

typedef struct {
    Type type;
    Op op;
    int count; /* the number of sources, at least 1 */
    const char *sources[MAX_RANKS];
    double weights[MAX_RANKS];
    double divisor;
    bool equal_weights; /* If true, `scale_weights` has set every weight to 1. */
    float widened[32 * MAX_RANKS]; /* pieces of the sources, if their type has 16 bits */
} Reducer;

/* Prefetches, for writing, the cache lines that lie PREFETCH_BYTES ahead. Each line then crosses
 * between cores once, instead of once to be read and again to be written. */
static inline void prefetch_to_write(const char *data, size_t bytes) {
    for (const char *line = data + PREFETCH_BYTES; line < data + PREFETCH_BYTES + bytes; line += 64) {
#ifdef __x86_64__
        __asm__ volatile("prefetchw (%0)" : : "r"(line)); /* a no-op on CPUs that lack it */
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

/* torch can make a thread flush denormals to 0. Its reductions would then give different bits from its peers'. */
static inline bool keeps_denormals(void) {
    volatile float tiny = 0x1p-140f;
    return tiny != 0;
}

size_t type_size(Type type);
bool can_reduce(int type, int op);

/* Rescales the weights so that weight * value stays in range, and sets the divisor. */
void scale_weights(Reducer *reducer);

/* Reduces the sources into `out`, and into `copy` too unless it is NULL. Either may be a source. */
void reduce_into(Reducer *reducer, char *out, char *copy, size_t bytes);
