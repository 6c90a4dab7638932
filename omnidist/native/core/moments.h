/* Declares the statistics of one rank's own values, for which NumPy would take five calls. */
#pragma once

#include <stddef.h>

typedef struct {
    double sum;
    double squares; /* of the distances from the mean */
    double min, max; /* NaN if any value is */
} Moments;

/* Takes `count` doubles, at least one. They need not be aligned. */
Moments compute_moments(const char *values, size_t count);
