/* Declares the parser of mpi4py's buffer arguments: a bare buffer, or a list that adds counts, displacements or a type.
 * A function that cannot handle its argument returns false, and may or may not have raised an exception. */
#pragma once

#include "common.h"

#define NO_TYPE 255

typedef struct {
    Py_buffer view;
    PyObject *items, *storage; /* These keep alive what the other fields point to. */
    PyObject *counts, *displacements; /* NULL if not given */
    Span whole;
    size_t unit;
    int type; /* the `Type` in which it can be reduced, or NO_TYPE */
} MpiBuffer;

/* A dict that maps datatypes, typecodes and formats to 256 * (bytes per element) + `Type`, and
 * operations to -1 - `Op`. `code_of` looks a key up, and returns 0 if it is missing. */
extern PyObject *mpi_codes;
long code_of(PyObject *key);

/* Fills `buffer`, which must start zeroed, from the argument `given`. Release `buffer` even after a failure. */
bool mpi_buffer_parse(MpiBuffer *buffer, PyObject *given, bool writable);
void mpi_buffer_release(MpiBuffer *buffer);

/* These split a buffer into `blocks` spans: equal and adjacent, or by counts and displacements as in MPI_Gatherv. */
bool split_evenly(const MpiBuffer *buffer, int blocks, Span *spans);
bool split_by_counts(const MpiBuffer *buffer, int blocks, Span *spans);

static inline bool read_one_block(MpiBuffer *buffer, PyObject *given, bool writable, Span *span) {
    return mpi_buffer_parse(buffer, given, writable) && split_evenly(buffer, 1, span);
}
