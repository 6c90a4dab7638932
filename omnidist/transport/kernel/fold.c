#include "fold.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH for (size_t i = 0; i < n; i++)
#define BLOCK_BYTES 128 /* four AVX2 registers: a block stays in them from source to source */

/* A tensor over somebody else's buffer need not be aligned. */
typedef float f32 __attribute__((aligned(1)));
typedef double f64 __attribute__((aligned(1)));
typedef int64_t i64 __attribute__((aligned(1)));

/* Defines name(fold, out, at, bytes), which starts at `at`. From x, the current source, and w, its
 * weight, FIRST starts the accumulator acc[i] and NEXT continues it; LAST is the result. */
#define DEFINE_FOLD(name, T, FIRST, NEXT, LAST)                                   \
    INLINE void name##_block(const Fold *fold, char *out, size_t at, size_t n) {  \
        T acc[BLOCK_BYTES / sizeof(T)];                                           \
        const T *x = (const T *)(fold->sources[0] + at);                          \
        __attribute__((unused)) T same[BLOCK_BYTES / sizeof(T)];                  \
        __attribute__((unused)) T w = (T)fold->weights[0];                        \
        __attribute__((unused)) const T divisor = (T)fold->divisor;               \
        EACH acc[i] = FIRST;                                                      \
        for (int source = 1; source < fold->count; source++) {                    \
            x = (const T *)(fold->sources[source] + at);                          \
            w = (T)fold->weights[source];                                         \
            EACH acc[i] = NEXT;                                                   \
        }                                                                         \
        T *result = (T *)(out + at);                                              \
        EACH result[i] = LAST;                                                    \
    }                                                                             \
    INLINE void name(const Fold *fold, char *out, size_t at, size_t bytes) {      \
        for (; at + BLOCK_BYTES <= bytes; at += BLOCK_BYTES)                      \
            name##_block(fold, out, at, BLOCK_BYTES / sizeof(T));                 \
        name##_block(fold, out, at, (bytes - at) / sizeof(T));                    \
    }
#define DEFINE_PLAIN_FOLD(name, T, NEXT) DEFINE_FOLD(name, T, x[i], NEXT, acc[i])

/* A steady mean keeps in same[i] the value that all sources share, or else NaN. */
#define DEFINE_FLOAT_FOLDS(T)                                                                  \
    DEFINE_PLAIN_FOLD(sum_##T, T, acc[i] + x[i])                                               \
    DEFINE_PLAIN_FOLD(product_##T, T, acc[i] * x[i])                                           \
    DEFINE_PLAIN_FOLD(min_##T, T, (x[i] < acc[i]) | (x[i] != x[i]) ? x[i] : acc[i])            \
    DEFINE_PLAIN_FOLD(max_##T, T, (x[i] > acc[i]) | (x[i] != x[i]) ? x[i] : acc[i])            \
    DEFINE_FOLD(mean_##T, T, w * x[i], acc[i] + w * x[i], acc[i] / divisor)                    \
    DEFINE_FOLD(steady_mean_##T, T, (same[i] = x[i], w * x[i]),                                \
                (same[i] = x[i] == same[i] ? same[i] : (T)NAN, acc[i] + w * x[i]),             \
                (acc[i] /= divisor, same[i] == same[i] ? same[i] : acc[i]))

DEFINE_FLOAT_FOLDS(f32)
DEFINE_FLOAT_FOLDS(f64)
/* Unsigned, because signed overflow is undefined in C; it wraps, as in NumPy. */
DEFINE_PLAIN_FOLD(sum_i64, i64, (int64_t)((uint64_t)acc[i] + (uint64_t)x[i]))
DEFINE_PLAIN_FOLD(product_i64, i64, (int64_t)((uint64_t)acc[i] * (uint64_t)x[i]))
DEFINE_PLAIN_FOLD(min_i64, i64, x[i] < acc[i] ? x[i] : acc[i])
DEFINE_PLAIN_FOLD(max_i64, i64, x[i] > acc[i] ? x[i] : acc[i])
DEFINE_PLAIN_FOLD(and_i64, i64, acc[i] & x[i])
DEFINE_PLAIN_FOLD(or_i64, i64, acc[i] | x[i])
DEFINE_PLAIN_FOLD(xor_i64, i64, acc[i] ^ x[i])

#define CASE(TYPE, OP, function) \
    case TYPE * 16 + OP: function(fold, out, at, bytes); break;
#define COMMON_CASES(TYPE, T) \
    CASE(TYPE, SUM, sum_##T) CASE(TYPE, PRODUCT, product_##T) \
    CASE(TYPE, MIN, min_##T) CASE(TYPE, MAX, max_##T)
#define FLOAT_CASES(TYPE, T) \
    COMMON_CASES(TYPE, T) CASE(TYPE, MEAN, mean_##T) CASE(TYPE, STEADY_MEAN, steady_mean_##T)

/* The mean of gradients, written out: it fills both places from registers, and multiplies. That is
 * exact for a power of two of sources. Returns how far it has come. */
INLINE size_t even_mean_f32(const Fold *fold, char *out, char *echo, size_t bytes) {
    typedef float Vector __attribute__((vector_size(BLOCK_BYTES / 4), aligned(1), may_alias));
    const int count = fold->count;
    const float share = 1.0f / (float)count;
    size_t at = 0;
    for (; at + BLOCK_BYTES <= bytes; at += BLOCK_BYTES) {
        const Vector *x = (const Vector *)(fold->sources[0] + at);
        Vector a = x[0], b = x[1], c = x[2], d = x[3];
        for (int source = 1; source < count; source++) {
            x = (const Vector *)(fold->sources[source] + at);
            a += x[0], b += x[1], c += x[2], d += x[3];
        }
        a *= share, b *= share, c *= share, d *= share;
        Vector *result = (Vector *)(out + at);
        result[0] = a, result[1] = b, result[2] = c, result[3] = d;
        if (!echo) continue;
        if (at + STRIDE < bytes) claim_ahead(echo + at, BLOCK_BYTES);
        result = (Vector *)(echo + at);
        result[0] = a, result[1] = b, result[2] = c, result[3] = d;
    }
    return at;
}

INLINE void dispatch(const Fold *fold, char *out, char *echo, size_t bytes) {
    size_t at = 0;
    if (fold->type == FLOAT32 && fold->op == MEAN && fold->even && !(fold->count & (fold->count - 1)))
        at = even_mean_f32(fold, out, echo, bytes);
    switch (fold->type * 16 + fold->op) {
        FLOAT_CASES(FLOAT32, f32)
        FLOAT_CASES(FLOAT64, f64)
        COMMON_CASES(INT64, i64)
        CASE(INT64, BAND, and_i64) CASE(INT64, BOR, or_i64) CASE(INT64, BXOR, xor_i64)
    }
    if (echo) memcpy(echo + at, out + at, bytes - at);
}

#ifdef __x86_64__
__attribute__((target("avx2")))
static void dispatch_avx2(const Fold *fold, char *out, char *echo, size_t bytes) {
    dispatch(fold, out, echo, bytes);
}
#endif

void fold_into(const Fold *fold, char *out, char *echo, size_t bytes) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        dispatch_avx2(fold, out, echo, bytes);
        return;
    }
#endif
    dispatch(fold, out, echo, bytes);
}

size_t type_size(Type type) { return type == FLOAT32 ? 4 : 8; }

bool fold_supports(int type, int op) {
    if (type == INT64) return op == SUM || (op >= MIN && op <= BXOR);
    return (type == FLOAT32 || type == FLOAT64) && op >= SUM && op <= PRODUCT;
}

void fold_scale_weights(Fold *fold) {
    double least = fold->weights[0], most = least;
    for (int source = 1; source < fold->count; source++) {
        least = fmin(least, fold->weights[source]);
        most = fmax(most, fold->weights[source]);
    }
    fold->even = least == most;
    fold->divisor = 0;
    for (int source = 0; source < fold->count; source++) {
        double *weight = &fold->weights[source];
        /* A power of two rounds nothing; equal weights give exactly the plain mean. */
        *weight = fold->even ? 1 : ldexp(*weight, -ilogb(most));
        fold->divisor += *weight;
    }
}
