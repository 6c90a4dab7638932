#include "reduce.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define EACH for (size_t i = 0; i < n; i++)
#define FOUR _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++)
#define BLOCK_BYTES 128 /* four AVX2 registers: a block stays in them from source to source */
#define SHRINK 0x1p-12  /* Weights are under 2, so this keeps a sum over MAX_RANKS finite. */

/* A tensor over somebody else's buffer need not be aligned. */
typedef float f32 __attribute__((aligned(1)));
typedef double f64 __attribute__((aligned(1)));
typedef int64_t i64 __attribute__((aligned(1)));
typedef int32_t i32 __attribute__((aligned(1)));

/* Defines name(fold, out, bytes). NEXT continues the accumulator acc[i] with x, the current source;
 * LAST is the result. */
#define DEFINE_FOLD(name, T, NEXT, LAST)                                                           \
    INLINE void name##_block(const Fold *fold, char *out, size_t at, size_t n) {                   \
        T acc[BLOCK_BYTES / sizeof(T)];                                                            \
        const T *x = (const T *)(fold->sources[0] + at);                                           \
        EACH acc[i] = x[i];                                                                        \
        for (int source = 1; source < fold->count; source++) {                                     \
            x = (const T *)(fold->sources[source] + at);                                           \
            EACH acc[i] = NEXT;                                                                    \
        }                                                                                          \
        T *result = (T *)(out + at);                                                               \
        EACH result[i] = LAST;                                                                     \
    }                                                                                              \
    INLINE void name(const Fold *fold, char *out, size_t bytes) {                                  \
        size_t at = 0;                                                                             \
        for (; at + BLOCK_BYTES <= bytes; at += BLOCK_BYTES)                                       \
            name##_block(fold, out, at, BLOCK_BYTES / sizeof(T));                                  \
        name##_block(fold, out, at, (bytes - at) / sizeof(T));                                     \
    }
#define DEFINE_PLAIN_FOLD(name, T, NEXT) DEFINE_FOLD(name, T, NEXT, acc[i])
/* Which of two NaNs survives depends on the instructions, so all are made the same one. */
#define DEFINE_FLOAT_FOLD(name, T, NEXT) DEFINE_FOLD(name, T, NEXT, acc[i] == acc[i] ? acc[i] : (T)NAN)
#define DEFINE_FLOAT_FOLDS(T)                                                                      \
    DEFINE_FLOAT_FOLD(product_##T, T, acc[i] * x[i])                                               \
    DEFINE_FLOAT_FOLD(min_##T, T, (x[i] < acc[i]) | (x[i] != x[i]) ? x[i] : acc[i])                \
    DEFINE_FLOAT_FOLD(max_##T, T, (x[i] > acc[i]) | (x[i] != x[i]) ? x[i] : acc[i])
/* Unsigned, because signed overflow is undefined in C; it wraps, as in NumPy. */
#define DEFINE_INT_FOLDS(T, UNSIGNED)                                                              \
    DEFINE_PLAIN_FOLD(sum_##T, T, (T)((UNSIGNED)acc[i] + (UNSIGNED)x[i]))                          \
    DEFINE_PLAIN_FOLD(product_##T, T, (T)((UNSIGNED)acc[i] * (UNSIGNED)x[i]))                      \
    DEFINE_PLAIN_FOLD(min_##T, T, x[i] < acc[i] ? x[i] : acc[i])                                   \
    DEFINE_PLAIN_FOLD(max_##T, T, x[i] > acc[i] ? x[i] : acc[i])

DEFINE_FLOAT_FOLDS(f32)
DEFINE_FLOAT_FOLDS(f64)
DEFINE_INT_FOLDS(i32, uint32_t)
DEFINE_INT_FOLDS(i64, uint64_t)
DEFINE_PLAIN_FOLD(and_i64, i64, acc[i] & x[i])
DEFINE_PLAIN_FOLD(or_i64, i64, acc[i] | x[i])
DEFINE_PLAIN_FOLD(xor_i64, i64, acc[i] ^ x[i])

/* The mean of one element. If it is not finite it may only have overflowed on the way: then it is
 * taken again in smaller units, and held between its least and its greatest source.
 * A sum is a mean with weights of 1 and a divisor of 1, which may overflow. */
#define DEFINE_ONE_MEAN(T)                                                                         \
    INLINE T mean_in_units_##T(const Fold *fold, size_t at, T unit, T *low, T *high) {             \
        T sum = -0.0;                                                                              \
        *low = *high = *(const T *)(fold->sources[0] + at);                                        \
        for (int source = 0; source < fold->count; source++) {                                     \
            T x = *(const T *)(fold->sources[source] + at);                                        \
            sum += (T)fold->weights[source] * (x * unit);                                          \
            *low = x < *low ? x : *low, *high = x > *high ? x : *high;                             \
        }                                                                                          \
        return sum / ((T)fold->divisor * unit);                                                    \
    }                                                                                              \
    static void means_one_by_one_##T(const Fold *fold, char *out, char *echo, size_t at, size_t end) {\
        for (T low, high; at < end; at += sizeof(T)) {                                             \
            T mean = mean_in_units_##T(fold, at, 1, &low, &high);                                  \
            if (fold->op == SUM) {                                                                 \
                mean = mean != mean ? (T)NAN : mean;                                               \
            } else if (!isfinite(mean)) {                                                          \
                mean = mean_in_units_##T(fold, at, SHRINK, &low, &high);                           \
                mean = mean != mean ? (T)NAN : mean < low ? low : mean > high ? high : mean;       \
            } else if (fold->op == STEADY_MEAN && low == high) {                                   \
                mean = low;                                                                        \
            }                                                                                      \
            *(T *)(out + at) = mean;                                                               \
            if (echo) *(T *)(echo + at) = mean;                                                    \
        }                                                                                          \
    }

/* The same for whole blocks of finite means. It fills both places from registers. If `plain`, the
 * weights are 1 and the divisor is a power of two, so that multiplying is exact. */
#define DEFINE_MEAN(T, BASE)                                                                       \
    DEFINE_ONE_MEAN(T)                                                                             \
    INLINE void mean_##T(const Fold *fold, char *out, char *echo, size_t bytes, bool plain, bool steady) {\
        typedef BASE Vector __attribute__((vector_size(BLOCK_BYTES / 4), aligned(1), may_alias));  \
        typedef uint64_t Bits __attribute__((vector_size(BLOCK_BYTES / 4)));                       \
        const int count = fold->count;                                                             \
        const T divisor = (T)fold->divisor, share = 1 / divisor;                                   \
        size_t at = 0;                                                                             \
        for (; at + BLOCK_BYTES <= bytes; at += BLOCK_BYTES) {                                     \
            const Vector *first = (const Vector *)(fold->sources[0] + at);                         \
            Vector acc[4];                                                                         \
            Bits differ[4] = {0};                                                                  \
            FOUR acc[v] = first[v] * (plain ? 1 : (T)fold->weights[0]);                            \
            for (int source = 1; source < count; source++) {                                       \
                const Vector *x = (const Vector *)(fold->sources[source] + at);                    \
                FOUR acc[v] += x[v] * (plain ? 1 : (T)fold->weights[source]);                      \
                FOUR differ[v] |= (Bits)(x[v] != first[v]);                                        \
            }                                                                                      \
            FOUR acc[v] = plain ? acc[v] * share : acc[v] / divisor;                               \
            Vector all = (acc[0] + acc[1]) + (acc[2] + acc[3]);                                    \
            Bits odd = (Bits)(all - all);                                                          \
            if (__builtin_expect(odd[0] | odd[1] | odd[2] | odd[3], 0)) {                          \
                means_one_by_one_##T(fold, out, echo, at, at + BLOCK_BYTES);                       \
                continue;                                                                          \
            }                                                                                      \
            if (steady) FOUR acc[v] = (Vector)(((Bits)acc[v] & differ[v]) | ((Bits)first[v] & ~differ[v]));\
            FOUR ((Vector *)(out + at))[v] = acc[v];                                               \
            if (!echo) continue;                                                                   \
            if (at + STRIDE < bytes) claim_ahead(echo + at, BLOCK_BYTES);                          \
            FOUR ((Vector *)(echo + at))[v] = acc[v];                                              \
        }                                                                                          \
        if (at < bytes) means_one_by_one_##T(fold, out, echo, at, bytes);                          \
    }

DEFINE_MEAN(f32, float)
DEFINE_MEAN(f64, double)

#define CASE(TYPE, OP, function) \
    case TYPE * 16 + OP: function(fold, out, bytes); break;
#define COMMON_CASES(TYPE, T) \
    CASE(TYPE, PRODUCT, product_##T) CASE(TYPE, MIN, min_##T) CASE(TYPE, MAX, max_##T)
#define FLOAT_CASES(TYPE, T) \
    COMMON_CASES(TYPE, T) \
    case TYPE * 16 + SUM: mean_##T(fold, out, echo, bytes, true, false); return; \
    case TYPE * 16 + MEAN: mean_##T(fold, out, echo, bytes, false, false); return; \
    case TYPE * 16 + STEADY_MEAN: mean_##T(fold, out, echo, bytes, false, true); return;

INLINE void dispatch(const Fold *fold, char *out, char *echo, size_t bytes) {
    if (fold->type == FLOAT32 && fold->op == MEAN && fold->even && !(fold->count & (fold->count - 1))) {
        mean_f32(fold, out, echo, bytes, true, false); /* that of gradients, as a rule */
        return;
    }
    switch (fold->type * 16 + fold->op) {
        FLOAT_CASES(FLOAT32, f32)
        FLOAT_CASES(FLOAT64, f64)
        COMMON_CASES(INT32, i32) CASE(INT32, SUM, sum_i32)
        COMMON_CASES(INT64, i64) CASE(INT64, SUM, sum_i64)
        CASE(INT64, BAND, and_i64) CASE(INT64, BOR, or_i64) CASE(INT64, BXOR, xor_i64)
    }
    if (echo) memcpy(echo, out, bytes);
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

size_t type_size(Type type) { return type == FLOAT32 || type == INT32 ? 4 : 8; }

bool fold_supports(int type, int op) {
    if (type == INT64 || type == INT32) return op == SUM || (op >= MIN && op <= (type == INT64 ? BXOR : PRODUCT));
    return (type == FLOAT32 || type == FLOAT64) && op >= SUM && op <= PRODUCT;
}

void fold_scale_weights(Fold *fold) {
    double least = fold->weights[0], most = least;
    for (int source = 1; source < fold->count; source++) {
        least = fmin(least, fold->weights[source]);
        most = fmax(most, fold->weights[source]);
    }
    fold->even = least == most || fold->op == SUM;
    fold->divisor = 0;
    for (int source = 0; source < fold->count; source++) {
        double *weight = &fold->weights[source];
        /* A power of two rounds nothing; equal weights give exactly the plain mean. */
        *weight = fold->even ? 1 : ldexp(*weight, -ilogb(most));
        fold->divisor += *weight;
    }
    if (fold->op == SUM) fold->divisor = 1;
}
