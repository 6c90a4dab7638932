/* A buffer as mpi4py's callers give it: bare, or in a list with counts, displacements and a type.
 * The native path of compat/mpi/buffers.py. Whatever is not plainly right makes a function return
 * false, with or without an exception. */
#pragma once

#include "common.h"

#ifdef Py_LIMITED_API /* The stable ABI names these from 3.11 on, and 3.10 has the same. */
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
    PyObject *items, *storage; /* They hold what the rest points to. */
    PyObject *counts, *displacements; /* NULL if not given */
    Span whole;
    size_t unit;
    int type; /* in which it can be reduced, or NO_TYPE */
} MpiBuffer;

/* A dict from datatypes, typecodes and formats to 256 * their unit + their type; and from operations
 * to -1 - the kernel's. `code_of` gives 0 for any other key. */
extern PyObject *mpi_codes;
long code_of(PyObject *key);

/* The buffer must be zero at first, and be released whatever the outcome. */
bool mpi_buffer_parse(MpiBuffer *buffer, PyObject *given, bool writable);
void mpi_buffer_release(MpiBuffer *buffer);

/* Of anything that is bytes in one piece. The object must outlive the span. */
bool span_of_bytes(PyObject *object, Span *span);

/* Cuts it into blocks: of one count and side by side, or else as for MPI's calls that end in "v". */
bool split_evenly(const MpiBuffer *buffer, int blocks, Span *spans);
bool split_by_counts(const MpiBuffer *buffer, int blocks, Span *spans);
