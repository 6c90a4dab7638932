/* What the kernel's Python faces share. Those that return NULL or 0 have raised. */
#pragma once

/* A wheel must run on Pythons older than the headers that built it. So no format string may use "#":
 * from 3.13 on the headers ignore PY_SSIZE_T_CLEAN, without which older Pythons refuse it. */
#include <Python.h>

/* From 3.12 on these take no reference, since the constants are immortal there. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#include <stdbool.h>

#include "../core/span.h"

#define FASTCALL(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL
#define LONG_COPY (64 << 10) /* worth giving up the GIL for */
#define ALIGNMENT 64 /* of torch's own tensors. The bits of a product may depend on it. */

PyObject *value_error(const char *why);
PyObject *raise_errno(int error);

/* NotImplemented, in place of any ordinary exception that has been raised. */
PyObject *not_implemented(void);

/* Sets an int; for PyArg_ParseTuple's "O&". */
int parse_rank_count(PyObject *number, void *out);

/* From a list of addresses, each with its length, behind `room` unset spans. The caller frees them. */
Span *parse_spans(PyObject *pairs, size_t reserved, size_t unit, size_t *bytes);
PyObject *span_to_pair(Span span);

/* Maps the start of a file, which must have the given length. */
char *map_file_start(int fd, uint64_t file_bytes, size_t bytes);

/* A dict of the methods, bound to the capsule, whose reference it takes over. NULL without methods. */
PyObject *bind_methods(PyObject *capsule, PyMethodDef *methods);

/* Appends a new reference, or NULL, and gives it up. */
bool append_new(PyObject *list, PyObject *new);

/* An unset bytearray. Unless it is short, its data is aligned. */
PyObject *new_buffer(size_t bytes);

/* A letter as it travels: `room` unset bytes, the number of its parts, their lengths, and the parts.
 * The first span holds all but the parts. The caller frees the spans. */
Span *lay_out_envelope(PyObject *header, PyObject *pairs, size_t reserved, size_t *bytes);

extern PyMethodDef channel_functions[], ring_functions[], slot_functions[], tensor_functions[], buffer_functions[],
    pickle_header_functions[], mpi_functions[];
