/* Declares the parser of mpi4py's buffer arguments: a bare buffer, or a list that adds counts, displacements or a type.
 * A function that cannot handle its argument returns false, and may or may not have raised an exception. */
#pragma once

#include "common.h"

#ifdef Py_LIMITED_API /* The stable ABI declares these only from 3.11 on, but 3.10 has them too. */
typedef struct {
    void *buf;
    PyObject *obj;
    Py_ssize_t len, itemsize;
    int readonly, ndim;
    char *format;
    void *shape, *strides, *suboffsets, *internal;
} Py_buffer;
int PyObject_GetBuffer(PyObject *object, Py_buffer *view, int flags);
void PyBuffer_Release(Py_buffer *view);
#endif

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

/* Finds the span of any contiguous bytes-like object. The object must outlive the span. */
bool span_of_bytes(PyObject *object, Span *span);

/* These split a buffer into `blocks` spans: equal and adjacent, or by counts and displacements as in MPI_Gatherv. */
bool split_evenly(const MpiBuffer *buffer, int blocks, Span *spans);
bool split_by_counts(const MpiBuffer *buffer, int blocks, Span *spans);
