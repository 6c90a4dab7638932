/* Exposes the channel's collectives to Python: checks the arguments, and releases the GIL. */
#include "collective.h"

#include <math.h>
#include <sys/mman.h>

#define CAPSULE "omnidist.channel"

static bool keep_waiting(void *context) {
    ChannelHandle *handle = context;
    PyEval_RestoreThread(handle->thread);
    PyObject *answer = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(handle->poll);
    Py_XDECREF(answer);
    handle->thread = PyEval_SaveThread();
    return answer != NULL;
}

static int parse_handle(PyObject *capsule, void *out) {
    return (*(ChannelHandle **)out = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

int parse_ready_handle(PyObject *capsule, void *out) {
    if (!parse_handle(capsule, out)) return 0;
    if ((*(ChannelHandle **)out)->state == READY) return 1;
    return value_error("the channel is busy, closed or was interrupted"), 0;
}

static void unmap(ChannelHandle *handle) {
    if (handle->channel.segment) munmap(handle->channel.segment, segment_bytes(handle->channel.size));
    handle->channel.segment = NULL;
    handle->state = BROKEN;
    Py_CLEAR(handle->poll);
}

static void free_handle(PyObject *capsule) {
    ChannelHandle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    unmap(handle);
    PyMem_Free(handle);
}

static PyObject *py_segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "O&", parse_rank_count, &size)) return NULL;
    return PyLong_FromSize_t(segment_bytes(size));
}

static PyObject *py_attach(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, rank, size, spin;
    Py_ssize_t chunk, sliced_from;
    PyObject *poll;
    if (!PyArg_ParseTuple(args, "iiipnnO", &fd, &rank, &size, &spin, &chunk, &sliced_from, &poll))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS) return value_error("the rank is out of range");
    if (chunk < 64 * size || (size_t)chunk > SLOT_BYTES || chunk % 64 || sliced_from < 0)
        return value_error("the chunk does not fit a slot");
    char *segment = map_file_start(fd, segment_bytes(size), segment_bytes(size));
    if (!segment) return NULL;
    ChannelHandle *handle = PyMem_Calloc(1, sizeof *handle);
    if (!handle) return munmap(segment, segment_bytes(size)), PyErr_NoMemory();
    handle->channel = (Channel){.segment = segment, .rank = rank, .size = size, .spin = spin,
                                .chunk_bytes = (size_t)chunk, .sliced_from = (size_t)sliced_from,
                                .keep_waiting = keep_waiting, .context = handle};
    handle->poll = Py_NewRef(poll);
    return PyCapsule_New(handle, CAPSULE, free_handle);
}

static PyObject *py_close(PyObject *Py_UNUSED(module), PyObject *capsule) {
    ChannelHandle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!handle) return NULL;
    if (handle->state == BUSY) return value_error("the channel is busy");
    unmap(handle);
    return Py_NewRef(Py_None);
}

static PyObject *py_reduce(PyObject *Py_UNUSED(module), PyObject *args) {
    ChannelHandle *handle;
    unsigned long long signature;
    PyObject *pairs;
    int type, op, root;
    double weight, total_weight;
    size_t bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&KO!iidi", parse_ready_handle, &handle, &signature, &PyList_Type, &pairs,
                          &type, &op, &weight, &root))
        return NULL;
    if (!can_reduce(type, op)) return value_error("no such operation on this type");
    if (!(isfinite(weight) && weight >= 0)) return value_error("the weight is negative or not finite");
    Span *spans = parse_spans(pairs, 0, type_size(type), &bytes);
    if (!spans) return NULL;
    WITHOUT_GIL(handle, status,
                channel_reduce(&handle->channel, signature, spans, spans, bytes, type, op,
                               weight, root, &total_weight));
    PyMem_Free(spans);
    if (status == ABORTED) return NULL;
    return status == MISMATCH ? Py_NewRef(Py_None) : PyFloat_FromDouble(total_weight);
}

static PyObject *py_broadcast(PyObject *Py_UNUSED(module), PyObject *args) {
    ChannelHandle *handle;
    unsigned long long signature;
    PyObject *pairs;
    int source;
    size_t bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&KO!i", parse_ready_handle, &handle, &signature, &PyList_Type, &pairs, &source))
        return NULL;
    if (source < 0 || source >= handle->channel.size) return value_error("the source is out of range");
    Span *spans = parse_spans(pairs, 0, 1, &bytes);
    if (!spans) return NULL;
    WITHOUT_GIL(handle, status, channel_broadcast(&handle->channel, signature, spans, bytes, source));
    PyMem_Free(spans);
    return status == ABORTED ? NULL : PyBool_FromLong(status == DONE);
}

/* Copies `list` to `lengths`. Returns whether there is one length for each rank, and `bytes` agrees with them. */
static bool read_lengths(const Channel *channel, PyObject *list, int root, size_t bytes, size_t *lengths) {
    if (root < 0 || root >= channel->size || PyList_Size(list) != channel->size) return false;
    for (int rank = 0; rank < channel->size; rank++) {
        lengths[rank] = PyLong_AsSize_t(PyList_GetItem(list, rank));
        bool is_here = channel->rank == root || channel->rank == rank;
        if (PyErr_Occurred() || (is_here && __builtin_sub_overflow(bytes, lengths[rank], &bytes))) return false;
    }
    return !bytes && !lengths[root];
}

static PyObject *py_gather_scatter(PyObject *Py_UNUSED(module), PyObject *args) {
    ChannelHandle *handle;
    unsigned long long signature;
    PyObject *pairs, *list;
    int root, to_root;
    size_t bytes, lengths[MAX_RANKS];
    Status status = ABORTED;
    if (!PyArg_ParseTuple(args, "O&KO!O!ip", parse_ready_handle, &handle, &signature, &PyList_Type, &pairs,
                          &PyList_Type, &list, &root, &to_root))
        return NULL;
    Span *spans = parse_spans(pairs, 0, 1, &bytes);
    if (!spans) return NULL;
    if (read_lengths(&handle->channel, list, root, bytes, lengths))
        WITHOUT_GIL(handle, status, channel_gather_scatter(&handle->channel, signature, spans, lengths, root, to_root));
    else
        value_error("the root and the lengths do not fit the spans");
    PyMem_Free(spans);
    return status == ABORTED ? NULL : PyBool_FromLong(status == DONE);
}

/* Returns a list with a new bytearray for each payload, and points the payloads' spans at them. */
static PyObject *allocate_payloads(Span *payloads, int count) {
    PyObject *list = PyList_New(count);
    for (int rank = 0; list && rank < count; rank++) {
        PyObject *payload = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)payloads[rank].size);
        if (!payload) return Py_DecRef(list), NULL;
        payloads[rank].data = PyByteArray_AsString(payload);
        PyList_SetItem(list, rank, payload);
    }
    return list;
}

static PyObject *py_all_gather(PyObject *Py_UNUSED(module), PyObject *args) {
    ChannelHandle *handle;
    unsigned long long signature;
    PyObject *payload;
    Span payloads[MAX_RANKS];
    Status status;
    if (!PyArg_ParseTuple(args, "O&KS", parse_ready_handle, &handle, &signature, &payload)) return NULL;
    Span own = {PyBytes_AsString(payload), (size_t)PyBytes_Size(payload)};
    WITHOUT_GIL(handle, status, channel_all_gather_sizes(&handle->channel, signature, own, payloads));
    if (status != DONE) return status == ABORTED ? NULL : Py_NewRef(Py_None);

    handle->state = BUSY; /* Allocating may run the garbage collector, whose finalisers could use the channel. */
    PyObject *list = allocate_payloads(payloads, handle->channel.size);
    if (!list) return handle->state = BROKEN, NULL;
    WITHOUT_GIL(handle, status, channel_all_gather_data(&handle->channel, own, payloads));
    if (status == ABORTED) Py_CLEAR(list);
    return list;
}

static PyObject *py_seconds_waited(PyObject *Py_UNUSED(module), PyObject *capsule) {
    ChannelHandle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    return handle ? PyFloat_FromDouble((double)handle->channel.waited_nanoseconds / 1e9) : NULL;
}

static PyObject *py_mark_arrival(PyObject *Py_UNUSED(module), PyObject *args) {
    ChannelHandle *handle;
    unsigned round;
    if (!PyArg_ParseTuple(args, "O&I", parse_handle, &handle, &round)) return NULL;
    if (handle->channel.segment) channel_mark_arrival(&handle->channel, round);
    return Py_NewRef(Py_None);
}

static PyObject *py_count_arrivals(PyObject *Py_UNUSED(module), PyObject *args) {
    ChannelHandle *handle;
    unsigned round;
    if (!PyArg_ParseTuple(args, "O&I", parse_handle, &handle, &round)) return NULL;
    return PyLong_FromLong(handle->channel.segment ? channel_count_arrivals(&handle->channel, round) : 0);
}

static PyObject *py_enable_early_polling(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    channels_poll_early = true;
    Py_RETURN_NONE;
}

PyMethodDef channel_functions[] = {
    {"segment_bytes", py_segment_bytes, METH_VARARGS, NULL},
    {"attach", py_attach, METH_VARARGS, NULL},
    {"close", py_close, METH_O, NULL},
    {"reduce", py_reduce, METH_VARARGS, NULL},
    {"broadcast", py_broadcast, METH_VARARGS, NULL},
    {"gather_scatter", py_gather_scatter, METH_VARARGS, NULL},
    {"all_gather", py_all_gather, METH_VARARGS, NULL},
    {"seconds_waited", py_seconds_waited, METH_O, NULL},
    {"enable_early_polling", py_enable_early_polling, METH_NOARGS, NULL},
    {"mark_arrival", py_mark_arrival, METH_VARARGS, NULL},
    {"count_arrivals", py_count_arrivals, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
