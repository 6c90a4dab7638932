/* Declares what all the bindings share. A function that returns NULL or 0 has raised an error. */
#pragma once

/* A wheel must run on Pythons older than the headers that built it, so no format string may use
 * "#". From 3.13 on the headers ignore PY_SSIZE_T_CLEAN, which older Pythons need for that. */
#include <Python.h>

/* From 3.12 on, Python's own macros take no reference, which would be a bug on older Pythons. */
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
#define LONG_COPY (64 << 10) /* bytes that are worth releasing the GIL for */
#define ALIGNMENT 64 /* like torch's tensors. The last bits of a product may depend on it. */

PyObject *value_error(const char *why);
PyObject *raise_errno(int error);

/* Returns NotImplemented, so that the caller takes the Python path. Clears any `Exception`. */
PyObject *not_implemented(void);

/* Converts a number of ranks to an int, for PyArg_ParseTuple's "O&". */
int parse_rank_count(PyObject *number, void *out);

/* Converts a list of (address, length) pairs, with lengths in multiples of `unit`, to spans that
 * the caller frees. They follow `reserved` unset spans. Sets `bytes` to their total length. */
Span *parse_spans(PyObject *pairs, size_t reserved, size_t unit, size_t *bytes);
PyObject *span_to_pair(Span span);

/* Maps the start of a file, which must have the given length. */
char *map_file_start(int fd, uint64_t file_bytes, size_t bytes);

/* Returns a dict of the methods, bound to the capsule, or NULL if `methods` is NULL. Either way it
 * steals the reference to the capsule. */
PyObject *bind_methods(PyObject *capsule, PyMethodDef *methods);

/* Appends `new` and steals the reference. Returns false if `new` is NULL or the append fails. */
bool append_new(PyObject *list, PyObject *new);

/* Returns an uninitialised bytearray. Unless it is short, its data is aligned to ALIGNMENT. */
PyObject *new_buffer(size_t bytes);

/* Returns the spans of an envelope as it travels: `reserved` unset bytes, the number of buffers,
 * their lengths, and the buffers, of which `header` is the first. The caller frees the spans. */
Span *lay_out_envelope(PyObject *header, PyObject *pairs, size_t reserved, size_t *bytes);

extern PyMethodDef channel_functions[], ring_functions[], slot_functions[], tensor_functions[], buffer_functions[],
    pickle_header_functions[], mpi_functions[];
