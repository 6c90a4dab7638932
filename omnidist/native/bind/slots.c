/* The Python face of a shelf. */
#include "common.h"

#include <sys/mman.h>

#include "../core/slots.h"

#define CAPSULE "omnidist.shelf"

typedef struct {
    Shelf shelf;
    PyObject *file;
    bool is_busy;
} Holder;

static Holder *holder_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static void free_holder(PyObject *capsule) {
    Holder *holder = holder_of(capsule);
    shelf_unmap_slots(&holder->shelf);
    if (holder->shelf.front) munmap(holder->shelf.front, shelf_front_bytes());
    Py_XDECREF(holder->file);
    PyMem_Free(holder);
}

/* The caller frees the spans, and clears `is_busy`. */
static Span *begin_copy(Holder *holder, PyObject *pairs) {
    size_t bytes;
    if (holder->is_busy || !PyList_Check(pairs)) return refuse("the shelf is busy, or these are no spans"), NULL;
    Span *spans = read_spans(pairs, 0, 1, &bytes);
    if (spans && bytes != holder->shelf.bytes) return PyMem_Free(spans), refuse("the spans do not fit the shelf"), NULL;
    holder->is_busy = spans != NULL;
    return spans;
}

static PyObject *py_write(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyBytes_Check(args[2])) return refuse("see _native.pyi");
    uint64_t number = PyLong_AsUnsignedLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    Holder *holder = holder_of(capsule);
    Span extra = {PyBytes_AsString(args[2]), (size_t)PyBytes_Size(args[2])}, *spans = begin_copy(holder, args[0]);
    if (!spans) return NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = shelf_write(&holder->shelf, spans, number, extra);
    Py_END_ALLOW_THREADS
    holder->is_busy = false;
    PyMem_Free(spans);
    PyObject *readers = error ? raise_errno(error) : PyList_New(0);
    for (int reader = 0; readers && reader < holder->shelf.size; reader++) {
        if (shelf_take_request(&holder->shelf, reader) && !keep(readers, PyLong_FromLong(reader))) Py_CLEAR(readers);
    }
    return readers;
}

static PyObject *py_read(PyObject *capsule, PyObject *pairs) {
    Holder *holder = holder_of(capsule);
    if (!shelf_count(&holder->shelf)) return refuse("the shelf is empty");
    Span extra, *spans = begin_copy(holder, pairs);
    if (!spans) return NULL;
    unsigned long long count = shelf_pin(&holder->shelf, &extra.size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)extra.size);
    int error = 0;
    if (bytes) {
        extra.data = PyBytes_AsString(bytes);
        Py_BEGIN_ALLOW_THREADS
        error = shelf_read(&holder->shelf, spans, extra);
        Py_END_ALLOW_THREADS
    }
    shelf_unpin(&holder->shelf);
    holder->is_busy = false;
    PyMem_Free(spans);
    if (error) return Py_DecRef(bytes), raise_errno(error);
    return bytes ? Py_BuildValue("KN", count, bytes) : NULL;
}

static PyObject *py_count(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(shelf_count(&holder_of(capsule)->shelf));
}

static PyObject *py_ask(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    shelf_ask(&holder_of(capsule)->shelf);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"write", FAST(py_write)},
    {"read", py_read, METH_O, NULL},
    {"newest_version", py_count, METH_NOARGS, NULL},
    {"request_wakeup", py_ask, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyObject *py_shelf_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "O&", number_of_ranks, &size)) return NULL;
    return PyLong_FromUnsignedLongLong(shelf_file_bytes(size));
}

static PyObject *py_open_shelf(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *file;
    int fd, rank, size;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "OiiO&n", &file, &fd, &rank, number_of_ranks, &size, &bytes)) return NULL;
    if (rank < 0 || rank >= size || bytes < 0 || (uint64_t)bytes >> 39) return refuse("the rank or the length is out of range");
    Holder *holder = PyMem_Calloc(1, sizeof *holder);
    PyObject *capsule = holder ? PyCapsule_New(holder, CAPSULE, free_holder) : PyErr_NoMemory();
    if (!capsule) return PyMem_Free(holder), NULL;
    holder->file = Py_NewRef(file);
    holder->shelf.fd = fd, holder->shelf.rank = rank, holder->shelf.size = size, holder->shelf.bytes = (size_t)bytes;
    holder->shelf.front = map_front(fd, shelf_file_bytes(size), shelf_front_bytes());
    return bind_methods(capsule, holder->shelf.front ? methods : NULL);
}

PyMethodDef shelf_functions[] = {
    {"slots_bytes", py_shelf_bytes, METH_VARARGS, NULL},
    {"open_slots", py_open_shelf, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
