/* Computes sums, means and the other reductions, with one vectorized loop for each type and op. */
#include "reduce.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
/* glibc's loader picks the clone that suits the processor. It would do so before ThreadSanitizer has started. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__)
#define VECTORIZED static __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED static __attribute__((noinline))
#endif
#define FOR_EACH for (size_t i = 0; i < n; i++)
#define FOR_FOUR _Pragma("GCC unroll 4") for (int v = 0; v < 4; v++)
#define BLOCK_BYTES 128 /* four AVX2 registers, which hold a block while all sources are added */
#define SHRINK 0x1p-12  /* Scaling by this keeps a sum over MAX_RANKS finite, since weights are under 2. */

/* A tensor over somebody else's buffer need not be aligned. */
typedef float f32 __attribute__((aligned(1)));
typedef double f64 __attribute__((aligned(1)));
typedef int64_t i64 __attribute__((aligned(1)));
typedef int32_t i32 __attribute__((aligned(1)));
typedef uint16_t u16 __attribute__((aligned(1)));

/* Defines name(reducer, out, bytes). The expression NEXT combines the accumulator acc[i] with x[i]
 * of the current source. The expression LAST gives the result. */
#define DEFINE_OP(name, T, NEXT, LAST)                                                             \
    INLINE void name##_block(const Reducer *reducer, char *out, size_t at, size_t n) {             \
        T acc[BLOCK_BYTES / sizeof(T)];                                                            \
        const T *x = (const T *)(reducer->sources[0] + at);                                        \
        FOR_EACH acc[i] = x[i];                                                                    \
        for (int source = 1; source < reducer->count; source++) {                                  \
            x = (const T *)(reducer->sources[source] + at);                                        \
            FOR_EACH acc[i] = NEXT;                                                                \
        }                                                                                          \
        T *result = (T *)(out + at);                                                               \
        FOR_EACH result[i] = LAST;                                                                 \
    }                                                                                              \
    INLINE void name(const Reducer *reducer, char *out, size_t bytes) {                            \
        size_t at = 0;                                                                             \
        for (; at + BLOCK_BYTES <= bytes; at += BLOCK_BYTES)                                       \
            name##_block(reducer, out, at, BLOCK_BYTES / sizeof(T));                               \
        name##_block(reducer, out, at, (bytes - at) / sizeof(T));                                  \
    }
#define DEFINE_INT_OP(name, T, NEXT) DEFINE_OP(name, T, NEXT, acc[i])
/* Which of two NaNs survives depends on the instructions, so every NaN result becomes NAN. */
#define DEFINE_FLOAT_OP(name, T, NEXT) DEFINE_OP(name, T, NEXT, acc[i] == acc[i] ? acc[i] : (T)NAN)
#define DEFINE_FLOAT_OPS(T)                                                                        \
    DEFINE_FLOAT_OP(product_##T, T, acc[i] * x[i])                                                 \
    DEFINE_FLOAT_OP(min_##T, T, (x[i] < acc[i]) | (x[i] != x[i]) ? x[i] : acc[i])                  \
    DEFINE_FLOAT_OP(max_##T, T, (x[i] > acc[i]) | (x[i] != x[i]) ? x[i] : acc[i])
/* Unsigned, because signed overflow is undefined in C; it wraps, as in NumPy. */
#define DEFINE_INT_OPS(T, UNSIGNED)                                                                \
    DEFINE_INT_OP(sum_##T, T, (T)((UNSIGNED)acc[i] + (UNSIGNED)x[i]))                              \
    DEFINE_INT_OP(product_##T, T, (T)((UNSIGNED)acc[i] * (UNSIGNED)x[i]))                          \
    DEFINE_INT_OP(min_##T, T, x[i] < acc[i] ? x[i] : acc[i])                                       \
    DEFINE_INT_OP(max_##T, T, x[i] > acc[i] ? x[i] : acc[i])

DEFINE_FLOAT_OPS(f32)
DEFINE_FLOAT_OPS(f64)
DEFINE_INT_OPS(i32, uint32_t)
DEFINE_INT_OPS(i64, uint64_t)
DEFINE_INT_OP(and_i64, i64, acc[i] & x[i])
DEFINE_INT_OP(or_i64, i64, acc[i] | x[i])
DEFINE_INT_OP(xor_i64, i64, acc[i] ^ x[i])

/* Computes means one element at a time. A mean that is not finite may be due to an overflow in its sum, so it is
 * computed again from scaled-down values, and clamped between the smallest and the largest source. SUM uses this code
 * too, with weights and a divisor of 1, but keeps a result that has overflowed. */
#define DEFINE_ONE_MEAN(T)                                                                         \
    INLINE T scaled_mean_##T(const Reducer *reducer, size_t at, T scale, T *low, T *high) {        \
        T sum = -0.0;                                                                              \
        *low = *high = *(const T *)(reducer->sources[0] + at);                                     \
        for (int source = 0; source < reducer->count; source++) {                                  \
            T x = *(const T *)(reducer->sources[source] + at);                                     \
            sum += (T)reducer->weights[source] * (x * scale);                                      \
            *low = x < *low ? x : *low, *high = x > *high ? x : *high;                             \
        }                                                                                          \
        return sum / ((T)reducer->divisor * scale);                                                \
    }                                                                                              \
    static void means_one_by_one_##T(const Reducer *reducer, char *out, char *copy, size_t at, size_t end) { \
        for (T low, high; at < end; at += sizeof(T)) {                                             \
            T mean = scaled_mean_##T(reducer, at, 1, &low, &high);                                 \
            if (reducer->op == SUM) {                                                              \
                mean = mean != mean ? (T)NAN : mean;                                               \
            } else if (!isfinite(mean)) {                                                          \
                mean = scaled_mean_##T(reducer, at, SHRINK, &low, &high);                          \
                mean = mean != mean ? (T)NAN : mean < low ? low : mean > high ? high : mean;       \
            } else if (reducer->op == IDEMPOTENT_MEAN && low == high) {                            \
                mean = low;                                                                        \
            }                                                                                      \
            *(T *)(out + at) = mean;                                                               \
            if (copy) *(T *)(copy + at) = mean;                                                    \
        }                                                                                          \
    }

/* Computes means a block at a time, and writes both `out` and `copy` from registers. A block with a
 * mean that is not finite falls back to the code above. If `unweighted`, the weights are 1 and the
 * divisor is a power of two, so multiplying by its reciprocal is exact. */
#define DEFINE_MEAN(T, BASE)                                                                       \
    DEFINE_ONE_MEAN(T)                                                                             \
    INLINE void mean_##T(const Reducer *reducer, char *out, char *copy, size_t bytes,              \
                         bool unweighted, bool idempotent) {                                       \
        typedef BASE Vector __attribute__((vector_size(BLOCK_BYTES / 4), aligned(1), may_alias));  \
        typedef uint64_t Bits __attribute__((vector_size(BLOCK_BYTES / 4)));                       \
        const int count = reducer->count;                                                          \
        const T divisor = (T)reducer->divisor, reciprocal = 1 / divisor;                           \
        size_t at = 0;                                                                             \
        for (; at + BLOCK_BYTES <= bytes; at += BLOCK_BYTES) {                                     \
            const Vector *first = (const Vector *)(reducer->sources[0] + at);                      \
            Vector acc[4];                                                                         \
            Bits differ[4] = {0};                                                                  \
            FOR_FOUR acc[v] = first[v] * (unweighted ? 1 : (T)reducer->weights[0]);                \
            for (int source = 1; source < count; source++) {                                       \
                const Vector *x = (const Vector *)(reducer->sources[source] + at);                 \
                FOR_FOUR acc[v] += x[v] * (unweighted ? 1 : (T)reducer->weights[source]);          \
                FOR_FOUR differ[v] |= (Bits)(x[v] != first[v]);                                    \
            }                                                                                      \
            FOR_FOUR acc[v] = unweighted ? acc[v] * reciprocal : acc[v] / divisor;                 \
            Vector all = (acc[0] + acc[1]) + (acc[2] + acc[3]);                                    \
            Bits not_finite = (Bits)(all - all);                                                   \
            if (__builtin_expect(not_finite[0] | not_finite[1] | not_finite[2] | not_finite[3], 0)) { \
                means_one_by_one_##T(reducer, out, copy, at, at + BLOCK_BYTES);                    \
                continue;                                                                          \
            }                                                                                      \
            if (idempotent) FOR_FOUR acc[v] = (Vector)(((Bits)acc[v] & differ[v]) | ((Bits)first[v] & ~differ[v])); \
            FOR_FOUR ((Vector *)(out + at))[v] = acc[v];                                           \
            if (!copy) continue;                                                                   \
            if (at + PREFETCH_BYTES < bytes) prefetch_to_write(copy + at, BLOCK_BYTES);            \
            FOR_FOUR ((Vector *)(copy + at))[v] = acc[v];                                          \
        }                                                                                          \
        if (at < bytes) means_one_by_one_##T(reducer, out, copy, at, bytes);                       \
    }

DEFINE_MEAN(f32, float)
DEFINE_MEAN(f64, double)

#define CASE(TYPE, OP, function) \
    case TYPE * 16 + OP: function(reducer, out, bytes); break;
#define COMMON_CASES(TYPE, T) \
    CASE(TYPE, PRODUCT, product_##T) CASE(TYPE, MIN, min_##T) CASE(TYPE, MAX, max_##T)
#define FLOAT_CASES(TYPE, T) \
    COMMON_CASES(TYPE, T) \
    case TYPE * 16 + SUM: mean_##T(reducer, out, copy, bytes, true, false); return; \
    case TYPE * 16 + MEAN: mean_##T(reducer, out, copy, bytes, false, false); return; \
    case TYPE * 16 + IDEMPOTENT_MEAN: mean_##T(reducer, out, copy, bytes, false, true); return;

VECTORIZED void dispatch(const Reducer *reducer, Type type, char *out, char *copy, size_t bytes) {
    if (type == FLOAT32 && reducer->op == MEAN && reducer->equal_weights &&
        !(reducer->count & (reducer->count - 1))) {
        mean_f32(reducer, out, copy, bytes, true, false); /* the usual case for gradients */
        return;
    }
    switch (type * 16 + reducer->op) {
        FLOAT_CASES(FLOAT32, f32)
        FLOAT_CASES(FLOAT64, f64)
        COMMON_CASES(INT32, i32) CASE(INT32, SUM, sum_i32)
        COMMON_CASES(INT64, i64) CASE(INT64, SUM, sum_i64)
        CASE(INT64, BAND, and_i64) CASE(INT64, BOR, or_i64) CASE(INT64, BXOR, xor_i64)
    }
    if (copy) memcpy(copy, out, bytes);
}

/* ---- Types of 16 bits. The conversions round to the nearest even, without branches, so they vectorize. ---- */

typedef union { float real; uint32_t bits; } Word;

INLINE float widen(uint32_t bits, Type type) {
    if (type == BFLOAT16) return (Word){.bits = bits << 16}.real;
    const uint32_t rest = bits & 0x7FFF; /* Multiplying corrects the exponent's bias, for subnormals too. */
    const Word size = {(Word){.bits = rest << 13}.real * 0x1p112f};
    return (Word){.bits = size.bits | (rest >= 0x7C00) * 0x7F800000u | (bits & 0x8000) << 16}.real;
}

INLINE uint16_t narrow(float value, Type type) {
    const uint32_t bits = (Word){value}.bits, size = bits & 0x7FFFFFFF; /* The only NaN that a result can be is NAN. */
    if (type == BFLOAT16) return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    /* Adding a half leaves the bits of a subnormal result at the end of the mantissa. */
    const uint32_t small = (Word){(Word){.bits = size}.real + 0.5f}.bits - (Word){0.5f}.bits;
    const uint32_t normal = (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13, is_small = -(size < 113u << 23);
    const uint32_t finite = (small & is_small) | (normal & ~is_small);
    return (uint16_t)((bits >> 16 & 0x8000) | (finite < 0x7C00 ? finite : 0x7C00) | (size > 0x7F800000) * 0x200);
}

INLINE void reduce_widened(Reducer *reducer, Type type, char *out, char *copy, size_t bytes) {
    const int count = reducer->count;
    const size_t most = count <= 32 ? 512 : 32; /* elements of each source: few enough for the first-level cache */
    const char *sources[MAX_RANKS];
    memcpy(sources, reducer->sources, (size_t)count * sizeof *sources);
    for (size_t at = 0, n; at < bytes; at += 2 * n) {
        n = (bytes - at) / 2 < most ? (bytes - at) / 2 : most;
        for (int source = 0; source < count; source++) {
            float *wide = reducer->widened + source * most;
            FOR_EACH wide[i] = widen(((const u16 *)(sources[source] + at))[i], type);
            reducer->sources[source] = (const char *)wide;
        }
        dispatch(reducer, FLOAT32, (char *)reducer->widened, NULL, 4 * n);
        FOR_EACH ((u16 *)(out + at))[i] = narrow(reducer->widened[i], type);
    }
    if (copy) memcpy(copy, out, bytes);
}

VECTORIZED void reduce_16_bits(Reducer *reducer, char *out, char *copy, size_t bytes) {
    if (reducer->type == FLOAT16) reduce_widened(reducer, FLOAT16, out, copy, bytes);
    else reduce_widened(reducer, BFLOAT16, out, copy, bytes);
}

void reduce_into(Reducer *reducer, char *out, char *copy, size_t bytes) {
    if (reducer->type >= FLOAT16) reduce_16_bits(reducer, out, copy, bytes);
    else dispatch(reducer, reducer->type, out, copy, bytes);
}

size_t type_size(Type type) { return type >= FLOAT16 ? 2 : type == FLOAT32 || type == INT32 ? 4 : 8; }

bool can_reduce(int type, int op) {
    if (type == INT64 || type == INT32) return op == SUM || (op >= MIN && op <= (type == INT64 ? BXOR : PRODUCT));
    return type >= FLOAT32 && type <= BFLOAT16 && op >= SUM && op <= PRODUCT;
}

void scale_weights(Reducer *reducer) {
    double smallest = reducer->weights[0], largest = smallest;
    for (int source = 1; source < reducer->count; source++) {
        smallest = fmin(smallest, reducer->weights[source]);
        largest = fmax(largest, reducer->weights[source]);
    }
    reducer->equal_weights = smallest == largest || reducer->op == SUM;
    reducer->divisor = 0;
    for (int source = 0; source < reducer->count; source++) {
        double *weight = &reducer->weights[source];
        /* Scaling by a power of two rounds nothing. Equal weights give exactly the plain mean. */
        *weight = reducer->equal_weights ? 1 : ldexp(*weight, -ilogb(largest));
        reducer->divisor += *weight;
    }
    if (reducer->op == SUM) reducer->divisor = 1;
}
