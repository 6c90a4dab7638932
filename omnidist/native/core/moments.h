/* Declares `compute_moments`, which summarises one rank's own values in one call, where NumPy would take five. */
#pragma once

#include <stddef.h>

typedef struct {
    double sum;
    double squares; /* the sum of the squared distances from the mean */
    double min, max; /* NaN if any value is */
} Moments;

/* Takes `count` doubles, at least one. They need not be aligned. */
Moments compute_moments(const char *values, size_t count);
