/* Raises errors, parses spans and maps files, for all the bindings. */
#include "common.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include "../core/reduce.h"

PyObject *value_error(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

PyObject *raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

PyObject *not_implemented(void) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
    PyErr_Clear(); /* The Python path will meet the same problem, and report it properly. */
    return Py_NewRef(Py_NotImplemented);
}

int parse_rank_count(PyObject *number, void *out) {
    long size = PyLong_AsLong(number);
    *(int *)out = (int)size;
    return (size >= 1 && size <= MAX_RANKS) || value_error("the number of ranks is out of range");
}

bool parse_span(PyObject *given, Span *span) {
    Py_buffer view;
    if (!PyTuple_Check(given)) {
        if (PyObject_GetBuffer(given, &view, 0)) return false;
        *span = (Span){view.buf, (size_t)view.len};
        return PyBuffer_Release(&view), true;
    }
    if (PyTuple_Size(given) < 2) return value_error("a span is an address and a length");
    span->data = PyLong_AsVoidPtr(PyTuple_GetItem(given, 0));
    if (!PyErr_Occurred()) span->size = PyLong_AsSize_t(PyTuple_GetItem(given, 1));
    return !PyErr_Occurred() && (span->data || !span->size || value_error("a span is null"));
}

Span *parse_spans(PyObject *list, size_t prefix, size_t unit, size_t *bytes) {
    if (!PyList_Check(list)) return value_error("expected a list of spans"), NULL;
    const Py_ssize_t count = PyList_Size(list), first = prefix > 0;
    Span *spans = PyMem_Malloc((size_t)(first + count) * sizeof *spans + prefix);
    if (!spans) return PyErr_NoMemory(), NULL;
    if (prefix) spans[0] = (Span){(char *)(spans + first + count), prefix};
    *bytes = prefix;
    for (Py_ssize_t at = 0; at < count; at++) {
        Span *span = spans + first + at;
        if (!parse_span(PyList_GetItem(list, at), span)) return PyMem_Free(spans), NULL;
        if (span->size % unit || span->size > PY_SSIZE_T_MAX - *bytes)
            return PyMem_Free(spans), value_error("a span is too long, or not a whole number of elements"), NULL;
        *bytes += span->size;
    }
    return spans;
}

PyObject *span_to_pair(Span span) {
    PyObject *address = PyLong_FromVoidPtr(span.data), *length = PyLong_FromSize_t(span.size);
    PyObject *pair = address && length ? PyTuple_Pack(2, address, length) : NULL;
    Py_XDECREF(address);
    Py_XDECREF(length);
    return pair;
}

PyObject *spans_to_pairs(const Span *spans, size_t count) {
    PyObject *pairs = PyList_New(0);
    for (size_t at = 0; pairs && at < count; at++)
        if (!append_new(pairs, span_to_pair(spans[at]))) Py_CLEAR(pairs);
    return pairs;
}

char *map_file_start(int fd, uint64_t file_bytes, size_t bytes) {
    struct stat file;
    if (fstat(fd, &file)) return raise_errno(errno), NULL;
    if ((uint64_t)file.st_size != file_bytes) return value_error("the file has the wrong size"), NULL;
    char *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return mapping == MAP_FAILED ? (raise_errno(errno), NULL) : mapping;
}

void free_instance(void *instance) {
    PyTypeObject *type = Py_TYPE((PyObject *)instance);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(instance);
    Py_DECREF(type);
}

bool append_new(PyObject *list, PyObject *new) {
    bool ok = new && !PyList_Append(list, new);
    Py_XDECREF(new);
    return ok;
}
