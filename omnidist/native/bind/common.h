/* Declares what all the bindings share. A function that returns NULL or 0 has raised an error. */
#pragma once

/* No format string may use "#", since a wheel must run on Pythons older than the headers that built it. For "#" those
 * Pythons need PY_SSIZE_T_CLEAN, which the headers ignore from 3.13 on. */
#include <Python.h>

/* From 3.12 on, Python's own macros do not increment the reference count, which older Pythons need. */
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
#define LONG_COPY (64 << 10) /* A copy of this many bytes or more releases the GIL. */
#define ALIGNMENT 64 /* as in torch's tensors, since the last bits of a product may depend on the alignment */

PyObject *value_error(const char *why);
PyObject *raise_errno(int error);

/* Returns NotImplemented, so that the caller takes the Python path. Clears any `Exception`. */
PyObject *not_implemented(void);

/* Converts a number of ranks to an int, for PyArg_ParseTuple's "O&". */
int parse_rank_count(PyObject *number, void *out);

/* Converts a list of (address, length) pairs to an array of spans, which the caller frees. The array starts with
 * `reserved` unset spans. Every length must be a multiple of `unit`. Sets `bytes` to the total length. */
Span *parse_spans(PyObject *pairs, size_t reserved, size_t unit, size_t *bytes);
PyObject *span_to_pair(Span span);

/* Maps the first `bytes` of a file, which must be `file_bytes` long. */
char *map_file_start(int fd, uint64_t file_bytes, size_t bytes);

/* Returns a dict of the methods, bound to the capsule, or NULL if `methods` is NULL. It always steals the capsule. */
PyObject *bind_methods(PyObject *capsule, PyMethodDef *methods);

/* Appends `new` and steals the reference. Returns false if `new` is NULL or the append fails. */
bool append_new(PyObject *list, PyObject *new);

/* Returns an uninitialised bytearray. Unless it is short, its data is aligned to ALIGNMENT. */
PyObject *new_buffer(size_t bytes);

/* Returns the spans of an envelope as it travels: `reserved` unset bytes, the number of buffers,
 * their lengths, and the buffers, of which `header` is the first. The caller frees the spans. */
Span *lay_out_envelope(PyObject *header, PyObject *pairs, size_t reserved, size_t *bytes);

extern PyMethodDef channel_functions[], ring_functions[], slot_functions[], tensor_functions[], buffer_functions[],
    pickle_header_functions[], mpi_functions[], counter_functions[];
