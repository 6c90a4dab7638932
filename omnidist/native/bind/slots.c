/* Exposes core/slots.c (the buffers behind `PublishedParams`) to Python, as `Slots` in transport/p2p/slots.py. */
#include "common.h"

#include <sys/mman.h>

#include "../core/slots.h"

#define CAPSULE "omnidist.slots"

typedef struct {
    Slots slots;
    PyObject *file;
    bool is_busy;
} SlotsHandle;

static SlotsHandle *handle_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static void free_handle(PyObject *capsule) {
    SlotsHandle *handle = handle_of(capsule);
    slots_unmap(&handle->slots);
    if (handle->slots.mapping) munmap(handle->slots.mapping, slots_mapped_bytes());
    Py_XDECREF(handle->file);
    PyMem_Free(handle);
}

/* Parses the spans of a version and sets `is_busy`. The caller frees the spans, and clears the flag. */
static Span *begin_copy(SlotsHandle *handle, PyObject *pairs) {
    size_t bytes;
    if (handle->is_busy || !PyList_Check(pairs)) return value_error("the slots are busy, or these are not spans"), NULL;
    Span *spans = parse_spans(pairs, 0, 1, &bytes);
    if (spans && bytes != handle->slots.bytes)
        return PyMem_Free(spans), value_error("the spans do not fit a slot"), NULL;
    handle->is_busy = spans != NULL;
    return spans;
}

static PyObject *py_write(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyBytes_Check(args[2])) return value_error("see _native.pyi");
    uint64_t version = PyLong_AsUnsignedLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    SlotsHandle *handle = handle_of(capsule);
    Span extra = {PyBytes_AsString(args[2]), (size_t)PyBytes_Size(args[2])}, *spans = begin_copy(handle, args[0]);
    if (!spans) return NULL;
    int error;
    Py_BEGIN_ALLOW_THREADS
    error = slots_write(&handle->slots, spans, version, extra);
    Py_END_ALLOW_THREADS
    handle->is_busy = false;
    PyMem_Free(spans);
    PyObject *readers = error ? raise_errno(error) : PyList_New(0);
    for (int reader = 0; readers && reader < handle->slots.size; reader++) {
        if (slots_take_request(&handle->slots, reader) && !append_new(readers, PyLong_FromLong(reader)))
            Py_CLEAR(readers);
    }
    return readers;
}

static PyObject *py_read(PyObject *capsule, PyObject *pairs) {
    SlotsHandle *handle = handle_of(capsule);
    if (!slots_newest_version(&handle->slots)) return value_error("the slots are empty");
    Span extra, *spans = begin_copy(handle, pairs);
    if (!spans) return NULL;
    unsigned long long version = slots_pin(&handle->slots, &extra.size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)extra.size);
    int error = 0;
    if (bytes) {
        extra.data = PyBytes_AsString(bytes);
        Py_BEGIN_ALLOW_THREADS
        error = slots_read(&handle->slots, spans, extra);
        Py_END_ALLOW_THREADS
    }
    slots_unpin(&handle->slots);
    handle->is_busy = false;
    PyMem_Free(spans);
    if (error) return Py_DecRef(bytes), raise_errno(error);
    return bytes ? Py_BuildValue("KN", version, bytes) : NULL;
}

static PyObject *py_newest_version(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(slots_newest_version(&handle_of(capsule)->slots));
}

static PyObject *py_request_wakeup(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    slots_request_wakeup(&handle_of(capsule)->slots);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"write", FASTCALL(py_write)},
    {"read", py_read, METH_O, NULL},
    {"newest_version", py_newest_version, METH_NOARGS, NULL},
    {"request_wakeup", py_request_wakeup, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyObject *py_slots_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "O&", parse_rank_count, &size)) return NULL;
    return PyLong_FromUnsignedLongLong(slots_file_bytes(size));
}

static PyObject *py_open_slots(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *file;
    int fd, rank, size;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "OiiO&n", &file, &fd, &rank, parse_rank_count, &size, &bytes)) return NULL;
    if (rank < 0 || rank >= size || bytes < 0 || (uint64_t)bytes >> 39)
        return value_error("the rank or the length is out of range");
    SlotsHandle *handle = PyMem_Calloc(1, sizeof *handle);
    PyObject *capsule = handle ? PyCapsule_New(handle, CAPSULE, free_handle) : PyErr_NoMemory();
    if (!capsule) return PyMem_Free(handle), NULL;
    handle->file = Py_NewRef(file);
    handle->slots.fd = fd, handle->slots.rank = rank, handle->slots.size = size, handle->slots.bytes = (size_t)bytes;
    handle->slots.mapping = map_file_start(fd, slots_file_bytes(size), slots_mapped_bytes());
    return bind_methods(capsule, handle->slots.mapping ? methods : NULL);
}

PyMethodDef slot_functions[] = {
    {"slots_bytes", py_slots_bytes, METH_VARARGS, NULL},
    {"open_slots", py_open_slots, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
