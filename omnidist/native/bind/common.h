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
#include <structmember.h>

#include "../core/span.h"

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

/* These fill the rest of a PyMethodDef, or all of a PyMemberDef. */
#define METHOD(function, flags) (PyCFunction)(void (*)(void))function, flags, NULL
#define FASTCALL(function) METHOD(function, METH_FASTCALL)
#define MEMBER(Struct, field, type) {#field, type, offsetof(Struct, field), 0, NULL}

/* Gives a string literal as an interned Python string, which is made only once. */
#define NAME(text) ({ static PyObject *name_; name_ ? name_ : (name_ = PyUnicode_InternFromString(text)); })
#define CALL(function, ...) PyObject_CallFunctionObjArgs(function, ##__VA_ARGS__, NULL)
#define CALL_METHOD(object, name, ...) PyObject_CallMethodObjArgs((PyObject *)(object), NAME(name), ##__VA_ARGS__, NULL)

/* Runs a statement that copies this many bytes, and releases the GIL meanwhile if they are many. */
#define LONG_COPY (512 << 10)
#define COPY(bytes, statement)                                                   \
    do {                                                                         \
        PyThreadState *thread = (bytes) >= LONG_COPY ? PyEval_SaveThread() : NULL; \
        statement;                                                               \
        if (thread) PyEval_RestoreThread(thread);                                \
    } while (0)

PyObject *value_error(const char *why);
PyObject *raise_errno(int error);

/* Returns NotImplemented, so that the caller takes the Python path. Clears any `Exception`. */
PyObject *not_implemented(void);

/* Converts a number of ranks to an int, for PyArg_ParseTuple's "O&". */
int parse_rank_count(PyObject *number, void *out);

/* Converts a contiguous bytes-like object, or a tuple that starts with an address and a length. */
bool parse_span(PyObject *given, Span *span);

/* Converts a list of those, which must outlive them, to an array of spans, which the caller frees. Every length must be
 * a multiple of `unit`. A span of `prefix` unset bytes comes first, unless that is 0. Sets `bytes` to the total. */
Span *parse_spans(PyObject *list, size_t prefix, size_t unit, size_t *bytes);
PyObject *span_to_pair(Span span);
PyObject *spans_to_pairs(const Span *spans, size_t count);

/* Maps the first `bytes` of a file, which must be `file_bytes` long. */
char *map_file_start(int fd, uint64_t file_bytes, size_t bytes);

/* Appends `new` and steals the reference. Returns false if `new` is NULL or the append fails. */
bool append_new(PyObject *list, PyObject *new);

/* Releases a call's result, and returns whether there was one, or whether it was `expected`. */
static inline bool succeeded(PyObject *result) { return Py_XDECREF(result), result != NULL; }
static inline bool result_is(PyObject *result, PyObject *expected) { return Py_XDECREF(result), result == expected; }

/* Ends the `tp_dealloc` of one of the extension's classes. */
void free_instance(void *instance);

extern PyMethodDef channel_functions[], matcher_functions[], slot_functions[], tensor_functions[],
    pickle_header_functions[], mpi_functions[], counter_functions[], frame_functions[], torch_functions[],
    payload_functions[], mpi_context_functions[];

/* The extension's classes. The module's initialiser creates each `type` from its `spec`. */
typedef struct {
    PyType_Spec spec;
    PyTypeObject *type;
} Class;
#define CLASS(name, bytes, ...) \
    {{"omnidist.native._native." name, bytes, 0, Py_TPFLAGS_BASETYPE, (PyType_Slot[]){__VA_ARGS__, {0, NULL}}}, NULL}
extern Class channel_class, call_state_class, frame_class, matcher_class, request_class, context_class, slots_class;
