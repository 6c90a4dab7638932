/* The statistics of one rank's own values. NumPy would take five calls for them. */
#pragma once

#include <stddef.h>

typedef struct {
    double sum;
    double squares; /* of the distances from the mean */
    double min, max; /* NaN if any value is */
} Moments;

/* Of `count` doubles, at least one. They need not be aligned. */
Moments compute_moments(const char *values, size_t count);
