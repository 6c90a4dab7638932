/* Computes the sum, squared deviations, minimum and maximum of an array of doubles. */
#include "moments.h"

#include <math.h>

#define LANES 8         /* independent accumulators, which the compiler turns into vectors */
#define LONGEST_RUN 256 /* A longer array is summed in halves, to limit rounding errors. */

typedef double f64 __attribute__((aligned(1)));

/* Runs STEP for each of the n values. `i` is the value's index, and `lane` is the index of its accumulator. */
#define IN_LANES(STEP)                                                      \
    size_t at = 0;                                                          \
    for (; at + LANES <= n; at += LANES)                                    \
        for (size_t lane = 0, i = at; lane < LANES; lane++, i++) { STEP; }  \
    for (size_t lane = 0, i = at; i < n; lane++, i++) { STEP; }

#define DEFINE_SUM(name, TERM)                                                              \
    static double name(const f64 *x, size_t n, double centre) {                             \
        if (n > LONGEST_RUN) return name(x, n / 2, centre) + name(x + n / 2, n - n / 2, centre); \
        double sums[LANES] = {0}, total = 0;                                                \
        IN_LANES(double distance = x[i] - centre; sums[lane] += TERM)                       \
        for (size_t lane = 0; lane < LANES; lane++) total += sums[lane];                    \
        return total;                                                                       \
    }

DEFINE_SUM(sum_of_distances, distance)
DEFINE_SUM(sum_of_squares, distance * distance)

static void find_extremes(const f64 *x, size_t n, Moments *result) {
    double low[LANES], high[LANES];
    for (size_t lane = 0; lane < LANES; lane++) low[lane] = high[lane] = x[0];
    IN_LANES(low[lane] = x[i] < low[lane] ? x[i] : low[lane];
             high[lane] = x[i] > high[lane] ? x[i] : high[lane])
    result->min = result->max = x[0];
    for (size_t lane = 0; lane < LANES; lane++) {
        if (low[lane] < result->min) result->min = low[lane];
        if (high[lane] > result->max) result->max = high[lane];
    }
}

Moments compute_moments(const char *values, size_t count) {
    const f64 *x = (const f64 *)values;
    Moments result = {.sum = sum_of_distances(x, count, 0)};
    result.squares = sum_of_squares(x, count, result.sum / (double)count);
    find_extremes(x, count, &result);
    if (isnan(result.sum)) /* Either a value is NaN, or there are infinities of both signs. */
        for (size_t i = 0; i < count; i++)
            if (isnan(x[i])) result.min = result.max = NAN;
    return result;
}
