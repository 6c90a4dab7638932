/* The Python face of a channel: checks arguments and hands the GIL back and forth. */
#include "collective.h"

#include <math.h>
#include <sys/mman.h>

#define CAPSULE "omnidist.channel"

static bool keep_waiting(void *context) {
    Handle *handle = context;
    PyEval_RestoreThread(handle->thread);
    PyObject *answer = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(handle->poll);
    Py_XDECREF(answer);
    handle->thread = PyEval_SaveThread();
    return answer != NULL;
}

static int any_handle(PyObject *capsule, void *out) {
    return (*(Handle **)out = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

int usable_handle(PyObject *capsule, void *out) {
    if (!any_handle(capsule, out)) return 0;
    if ((*(Handle **)out)->state == READY) return 1;
    return refuse("the channel is busy, closed or was interrupted"), 0;
}

static void unmap(Handle *handle) {
    if (handle->channel.segment) munmap(handle->channel.segment, segment_bytes(handle->channel.size));
    handle->channel.segment = NULL;
    handle->state = BROKEN;
    Py_CLEAR(handle->poll);
}

static void free_handle(PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    unmap(handle);
    PyMem_Free(handle);
}

static PyObject *py_segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "O&", number_of_ranks, &size)) return NULL;
    return PyLong_FromSize_t(segment_bytes(size));
}

static PyObject *py_attach(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, rank, size, spin;
    Py_ssize_t chunk, sliced_from;
    PyObject *poll;
    if (!PyArg_ParseTuple(args, "iiipnnO", &fd, &rank, &size, &spin, &chunk, &sliced_from, &poll))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS) return refuse("the rank is out of range");
    if (chunk < 64 * size || (size_t)chunk > SLOT_BYTES || chunk % 64 || sliced_from < 0)
        return refuse("the chunk does not fit a slot");
    char *segment = map_front(fd, segment_bytes(size), segment_bytes(size));
    if (!segment) return NULL;
    Handle *handle = PyMem_Calloc(1, sizeof *handle);
    if (!handle) return munmap(segment, segment_bytes(size)), PyErr_NoMemory();
    handle->channel = (Channel){.segment = segment, .rank = rank, .size = size, .spin = spin,
                                .chunk_bytes = (size_t)chunk, .sliced_from = (size_t)sliced_from,
                                .keep_waiting = keep_waiting, .context = handle};
    handle->poll = Py_NewRef(poll);
    return PyCapsule_New(handle, CAPSULE, free_handle);
}

static PyObject *py_close(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!handle) return NULL;
    if (handle->state == BUSY) return refuse("the channel is busy");
    unmap(handle);
    return Py_NewRef(Py_None);
}

static PyObject *py_reduce(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *pairs;
    int type, op, root;
    double weight, total_weight;
    size_t bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&KO!iidi", usable_handle, &handle, &signature, &PyList_Type, &pairs,
                          &type, &op, &weight, &root))
        return NULL;
    if (!fold_supports(type, op)) return refuse("no such operation on this type");
    if (!(isfinite(weight) && weight >= 0)) return refuse("the weight is negative or not finite");
    Span *spans = read_spans(pairs, 0, type_size(type), &bytes);
    if (!spans) return NULL;
    WITHOUT_GIL(handle, status,
                channel_reduce(&handle->channel, signature, spans, spans, bytes, type, op, weight, root, &total_weight));
    PyMem_Free(spans);
    if (status == ABORTED) return NULL;
    return status == MISMATCH ? Py_NewRef(Py_None) : PyFloat_FromDouble(total_weight);
}

static PyObject *py_broadcast(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *pairs;
    int source;
    size_t bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&KO!i", usable_handle, &handle, &signature, &PyList_Type, &pairs, &source))
        return NULL;
    if (source < 0 || source >= handle->channel.size) return refuse("the source is out of range");
    Span *spans = read_spans(pairs, 0, 1, &bytes);
    if (!spans) return NULL;
    WITHOUT_GIL(handle, status, channel_broadcast(&handle->channel, signature, spans, bytes, source));
    PyMem_Free(spans);
    return status == ABORTED ? NULL : PyBool_FromLong(status == DONE);
}

/* Whether there is a length for each rank, and they account for this rank's `bytes`. */
static bool read_lengths(const Channel *channel, PyObject *list, int root, size_t bytes, size_t *lengths) {
    if (root < 0 || root >= channel->size || PyList_Size(list) != channel->size) return false;
    for (int rank = 0; rank < channel->size; rank++) {
        lengths[rank] = PyLong_AsSize_t(PyList_GetItem(list, rank));
        bool is_here = channel->rank == root || channel->rank == rank;
        if (PyErr_Occurred() || (is_here && __builtin_sub_overflow(bytes, lengths[rank], &bytes))) return false;
    }
    return !bytes && !lengths[root];
}

static PyObject *py_route(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *pairs, *list;
    int root, inward;
    size_t bytes, lengths[MAX_RANKS];
    Status status = ABORTED;
    if (!PyArg_ParseTuple(args, "O&KO!O!ip", usable_handle, &handle, &signature, &PyList_Type, &pairs,
                          &PyList_Type, &list, &root, &inward))
        return NULL;
    Span *spans = read_spans(pairs, 0, 1, &bytes);
    if (!spans) return NULL;
    if (read_lengths(&handle->channel, list, root, bytes, lengths))
        WITHOUT_GIL(handle, status, channel_route(&handle->channel, signature, spans, lengths, root, inward));
    else
        refuse("the root and the lengths do not fit the message");
    PyMem_Free(spans);
    return status == ABORTED ? NULL : PyBool_FromLong(status == DONE);
}

/* A list with a bytearray for each part; points the parts at them. */
static PyObject *allocate_parts(Span *parts, int count) {
    PyObject *list = PyList_New(count);
    for (int rank = 0; list && rank < count; rank++) {
        PyObject *part = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)parts[rank].size);
        if (!part) return Py_DecRef(list), NULL;
        parts[rank].data = PyByteArray_AsString(part);
        PyList_SetItem(list, rank, part);
    }
    return list;
}

static PyObject *py_all_gather(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *payload;
    Span parts[MAX_RANKS];
    Status status;
    if (!PyArg_ParseTuple(args, "O&KS", usable_handle, &handle, &signature, &payload)) return NULL;
    Span own = {PyBytes_AsString(payload), (size_t)PyBytes_Size(payload)};
    WITHOUT_GIL(handle, status, channel_all_gather_sizes(&handle->channel, signature, own, parts));
    if (status != DONE) return status == ABORTED ? NULL : Py_NewRef(Py_None);

    handle->state = BUSY; /* allocating may run the collector, and so any code */
    PyObject *list = allocate_parts(parts, handle->channel.size);
    if (!list) return handle->state = BROKEN, NULL;
    WITHOUT_GIL(handle, status, channel_all_gather_data(&handle->channel, own, parts));
    if (status == ABORTED) Py_CLEAR(list);
    return list;
}

static PyObject *py_waited(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    return handle ? PyFloat_FromDouble((double)handle->channel.waited_nanoseconds / 1e9) : NULL;
}

static PyObject *py_mark(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned round;
    if (!PyArg_ParseTuple(args, "O&I", any_handle, &handle, &round)) return NULL;
    if (handle->channel.segment) channel_mark(&handle->channel, round);
    return Py_NewRef(Py_None);
}

static PyObject *py_count(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned round;
    if (!PyArg_ParseTuple(args, "O&I", any_handle, &handle, &round)) return NULL;
    return PyLong_FromLong(handle->channel.segment ? channel_count(&handle->channel, round) : 0);
}

static PyObject *py_poll_early(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    channels_ask_early = true;
    Py_RETURN_NONE;
}

PyMethodDef channel_functions[] = {
    {"segment_bytes", py_segment_bytes, METH_VARARGS, NULL},
    {"attach", py_attach, METH_VARARGS, NULL},
    {"close", py_close, METH_O, NULL},
    {"reduce", py_reduce, METH_VARARGS, NULL},
    {"broadcast", py_broadcast, METH_VARARGS, NULL},
    {"gather_scatter", py_route, METH_VARARGS, NULL},
    {"all_gather", py_all_gather, METH_VARARGS, NULL},
    {"seconds_waited", py_waited, METH_O, NULL},
    {"enable_early_polling", py_poll_early, METH_NOARGS, NULL},
    {"mark_arrival", py_mark, METH_VARARGS, NULL},
    {"count_arrivals", py_count, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
