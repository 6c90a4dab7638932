/* The arithmetic of a reduction: element by element, always in rank order. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define MAX_RANKS 1024
#define PREFETCH_BYTES 2048 /* bytes worked on while the next as many come over from another core */

/* Numbered as in transport/collective/base.py. Only MPI's buffers are reduced as INT32. */
typedef enum { FLOAT32, FLOAT64, INT64, INT32 } Type;
typedef enum { SUM, MEAN, IDEMPOTENT_MEAN, MIN, MAX, PRODUCT, BAND, BOR, BXOR } Op;

typedef struct {
    Type type;
    Op op;
    int count; /* of sources; at least 1 */
    const char *sources[MAX_RANKS];
    double weights[MAX_RANKS];
    double divisor;
    bool equal_weights; /* whether all weights are equal, and so are 1 */
} Reducer;

/* Asks for the cache lines a stride ahead as their writer. So each crosses between cores once,
 * not once to be read and again to be written. */
static inline void prefetch_to_write(const char *data, size_t bytes) {
    for (const char *line = data + PREFETCH_BYTES; line < data + PREFETCH_BYTES + bytes; line += 64) {
#ifdef __x86_64__
        __asm__ volatile("prefetchw (%0)" : : "r"(line)); /* a no-op where it is unknown */
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

size_t type_size(Type type);
bool can_reduce(int type, int op);

/* Rescales the weights so that products stay in range, and sets the divisor. */
void scale_weights(Reducer *reducer);

/* `out` may be one of the sources. So may `echo`, which gets the result too, unless it is NULL. */
void reduce_into(const Reducer *reducer, char *out, char *copy, size_t bytes);
