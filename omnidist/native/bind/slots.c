/* Defines the base class of `Slots` in transport/p2p/slots.py, which holds the versions of `PublishedParams`. */
#include "common.h"

#include <sys/mman.h>

#include "../core/slots.h"

typedef struct {
    PyObject_HEAD
    Slots slots;
    PyObject *file;
    bool is_busy;
} SlotsHandle;

static void free_handle(SlotsHandle *handle) {
    slots_unmap(&handle->slots);
    if (handle->slots.mapping) munmap(handle->slots.mapping, slots_mapped_bytes());
    Py_XDECREF(handle->file);
    free_instance(handle);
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

static PyObject *py_write(SlotsHandle *handle, PyObject *const *args, Py_ssize_t count) {
    if (count != 3 || !PyBytes_Check(args[2])) return value_error("see `Slots`");
    uint64_t version = PyLong_AsUnsignedLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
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

static PyObject *py_read(SlotsHandle *handle, PyObject *pairs) {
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

static PyObject *py_newest_version(SlotsHandle *handle, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLongLong(slots_newest_version(&handle->slots));
}

static PyObject *py_request_wakeup(SlotsHandle *handle, PyObject *Py_UNUSED(nothing)) {
    slots_request_wakeup(&handle->slots);
    Py_RETURN_NONE;
}

static int py_attach(SlotsHandle *handle, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *file;
    int fd, rank, size;
    Py_ssize_t bytes;
    if (!PyArg_ParseTuple(args, "OiiO&n", &file, &fd, &rank, parse_rank_count, &size, &bytes)) return -1;
    if (rank < 0 || rank >= size || bytes < 0 || (uint64_t)bytes >> 39)
        return value_error("the rank or the length is out of range"), -1;
    handle->file = Py_NewRef(file);
    handle->slots.fd = fd, handle->slots.rank = rank, handle->slots.size = size, handle->slots.bytes = (size_t)bytes;
    handle->slots.mapping = map_file_start(fd, slots_file_bytes(size), slots_mapped_bytes());
    return handle->slots.mapping ? 0 : -1;
}

static PyMethodDef methods[] = {
    {"write", FASTCALL(py_write)},
    {"read", METHOD(py_read, METH_O)},
    {"newest_version", METHOD(py_newest_version, METH_NOARGS)},
    {"request_wakeup", METHOD(py_request_wakeup, METH_NOARGS)},
    {NULL, NULL, 0, NULL},
};

Class slots_class = CLASS("SlotsBase", sizeof(SlotsHandle), {Py_tp_init, py_attach}, {Py_tp_dealloc, free_handle},
                          {Py_tp_methods, methods});

static PyObject *py_slots_bytes(PyObject *Py_UNUSED(module), PyObject *number) {
    int size;
    return parse_rank_count(number, &size) ? PyLong_FromUnsignedLongLong(slots_file_bytes(size)) : NULL;
}

PyMethodDef slot_functions[] = {{"slots_bytes", py_slots_bytes, METH_O, NULL}, {0}};
