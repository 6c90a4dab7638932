/* Defines the class `Channel`, the `Transport` on shared memory: it checks the arguments, and releases the GIL. */
#include "collective.h"

#include <math.h>
#include <sys/mman.h>

#include "payload.h"

bool begin_step(ChannelHandle *handle) {
    if (handle->state != READY) return value_error("the channel is busy, closed or was interrupted");
    handle->state = BUSY;
    handle->thread = PyEval_SaveThread();
    return true;
}

Status end_step(ChannelHandle *handle, Status status) {
    PyEval_RestoreThread(handle->thread);
    handle->state = status == ABORTED ? BROKEN : READY;
    return status;
}

PyObject *outcome_of(Status status) { return status == ABORTED ? NULL : Py_NewRef(status == DONE ? Py_True : Py_None); }

static bool keep_waiting(void *context) {
    ChannelHandle *handle = context;
    PyEval_RestoreThread(handle->thread);
    const bool goes_on = !PyErr_CheckSignals() && succeeded(CALL(handle->poll));
    handle->thread = PyEval_SaveThread();
    return goes_on;
}

/* ---- Exchanges ---- */

static PyObject *py_reduce(ChannelHandle *handle, PyObject *args) {
    unsigned long long signature;
    PyObject *list;
    int type, op, root;
    double weight, total_weight;
    size_t bytes;
    if (!PyArg_ParseTuple(args, "KOiidi", &signature, &list, &type, &op, &weight, &root)) return NULL;
    if (!can_reduce(type, op)) return value_error("no such operation on this type");
    if (!(isfinite(weight) && weight >= 0)) return value_error("the weight is negative or not finite");
    Span *spans = parse_spans(list, 0, type_size(type), &bytes);
    if (!spans) return NULL;
    Status status = WITHOUT_GIL(
        handle, channel_reduce(&handle->channel, signature, spans, spans, bytes, type, op, weight, root,
                               &total_weight));
    PyMem_Free(spans);
    return status == DONE ? PyFloat_FromDouble(total_weight) : outcome_of(status);
}

static PyObject *py_broadcast(ChannelHandle *handle, PyObject *args) {
    unsigned long long signature;
    PyObject *list;
    int source;
    size_t bytes;
    if (!PyArg_ParseTuple(args, "KOi", &signature, &list, &source)) return NULL;
    if (source < 0 || source >= handle->channel.size) return value_error("the source is out of range");
    Span *spans = parse_spans(list, 0, 1, &bytes);
    if (!spans) return NULL;
    Status status = WITHOUT_GIL(handle, channel_broadcast(&handle->channel, signature, spans, bytes, source));
    PyMem_Free(spans);
    return outcome_of(status);
}

static bool feed_reader(void *readers, int sender, Span piece) {
    return reader_feed((Reader *)readers + sender, piece);
}

/* Runs an all-to-all-v of framed payloads. Returns a list of new buffers for each sender, or None. */
static PyObject *receive_new_buffers(ChannelHandle *handle, Alltoallv *exchange) {
    Reader readers[MAX_RANKS];
    PyObject *payloads = PyList_New(0);
    for (int rank = 0; payloads && rank < handle->channel.size; rank++) {
        reader_begin(&readers[rank], PyList_New(0), (Span){0});
        if (!append_new(payloads, readers[rank].buffers)) Py_CLEAR(payloads);
    }
    if (!payloads) return NULL;
    do {
        Status status = WITHOUT_GIL(handle, channel_alltoallv_step(&handle->channel, exchange));
        if (status != DONE) return Py_DecRef(payloads), outcome_of(status);
        handle->state = BUSY; /* Long copies release the GIL, and the slots must stay mapped meanwhile. */
        handle->state = channel_alltoallv_deliver(&handle->channel, exchange, feed_reader, readers) ? READY : BROKEN;
        if (handle->state == BROKEN) return Py_DecRef(payloads), NULL;
    } while (exchange->has_more);
    return payloads;
}

PyObject *alltoallv_payloads(ChannelHandle *handle, uint64_t signature, PyObject *sent, PyObject *received,
                             size_t *bytes) {
    const int size = handle->channel.size, count = PyList_Check(sent) ? (int)PyList_Size(sent) : -1;
    const bool allocates = received == Py_None;
    if ((count != 1 && count != size) || !(allocates || (PyList_Check(received) && PyList_Size(received) == size)))
        return value_error("the payloads do not fit the ranks");
    Alltoallv exchange;
    Stream in[MAX_RANKS];
    Span *parsed[2 * MAX_RANKS];
    PyObject *latest = NULL; /* of the payloads in `sent` that are not empty */
    alltoallv_begin(&exchange, signature, true);
    const int total = allocates ? count : count + size;
    int at = 0;
    for (; at < total; at++) {
        Stream *stream = at < count ? &exchange.out[at] : &in[at - count];
        PyObject *payload = at < count ? PyList_GetItem(sent, at) : PyList_GetItem(received, at - count);
        const bool is_framed = allocates && PyObject_IsTrue(payload) > 0;
        parsed[at] = is_framed ? frame_payload(payload, 0, &stream->left) : parse_spans(payload, 0, 1, &stream->left);
        if (!parsed[at]) break;
        stream->cursor = (Cursor){parsed[at], 0};
        if (at >= count || !stream->left || payload == latest) continue;
        exchange.same_for_all = !latest, latest = payload, *bytes += stream->left;
    }
    for (int rank = count; rank < size; rank++) exchange.out[rank] = exchange.out[0];
    PyObject *outcome = at < total  ? NULL
                        : allocates ? receive_new_buffers(handle, &exchange)
                                    : outcome_of(WITHOUT_GIL(
                                          handle, channel_alltoallv(&handle->channel, &exchange, in)));
    while (at) PyMem_Free(parsed[--at]);
    return outcome;
}

static PyObject *py_alltoallv(ChannelHandle *handle, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 && count != 3) return value_error("see `Transport`");
    const uint64_t signature = PyLong_AsUnsignedLongLongMask(args[0]);
    if (PyErr_Occurred()) return NULL;
    return alltoallv_payloads(handle, signature, args[1], count == 3 ? args[2] : Py_None, &(size_t){0});
}

/* ---- The rest ---- */

static int py_attach(ChannelHandle *handle, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int fd, rank, size, spin;
    Py_ssize_t chunk, sliced_from;
    PyObject *poll;
    if (!PyArg_ParseTuple(args, "iiipnnO", &fd, &rank, &size, &spin, &chunk, &sliced_from, &poll)) return -1;
    if (rank < 0 || rank >= size || size > MAX_RANKS) return value_error("the rank is out of range"), -1;
    if (chunk < 64 * size || (size_t)chunk > SLOT_BYTES || chunk % 64 || sliced_from < 0)
        return value_error("the chunk does not fit a slot"), -1;
    Channel *channel = &handle->channel;
    if (!(channel->segment = map_file_start(fd, segment_bytes(size), segment_bytes(size)))) return -1;
    channel->rank = rank, channel->size = size, channel->spin = spin;
    channel->chunk_bytes = (size_t)chunk, channel->sliced_from = (size_t)sliced_from;
    channel->keep_waiting = keep_waiting, channel->context = handle;
    handle->poll = Py_NewRef(poll), handle->state = READY;
    return 0;
}

static PyObject *py_close(ChannelHandle *handle, PyObject *Py_UNUSED(nothing)) {
    if (handle->state == BUSY) return value_error("the channel is busy");
    if (handle->channel.segment) munmap(handle->channel.segment, segment_bytes(handle->channel.size));
    handle->channel.segment = NULL, handle->state = BROKEN;
    Py_CLEAR(handle->poll);
    Py_RETURN_NONE;
}

static void free_channel(ChannelHandle *handle) {
    Py_XDECREF(py_close(handle, NULL));
    free_instance(handle);
}

static PyObject *py_seconds_waited(ChannelHandle *handle, PyObject *Py_UNUSED(nothing)) {
    return PyFloat_FromDouble((double)handle->channel.waited_nanoseconds / 1e9);
}

static PyObject *py_mark_arrival(ChannelHandle *handle, PyObject *round) {
    if (handle->channel.segment) channel_mark_arrival(&handle->channel, (uint32_t)PyLong_AsUnsignedLongMask(round));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *py_count_arrivals(ChannelHandle *handle, PyObject *round) {
    const uint32_t number = (uint32_t)PyLong_AsUnsignedLongMask(round);
    if (PyErr_Occurred()) return NULL;
    return PyLong_FromLong(handle->channel.segment ? channel_count_arrivals(&handle->channel, number) : 0);
}

static PyMethodDef methods[] = {
    {"reduce", METHOD(py_reduce, METH_VARARGS)},
    {"broadcast", METHOD(py_broadcast, METH_VARARGS)},
    {"alltoallv", FASTCALL(py_alltoallv)},
    {"close", METHOD(py_close, METH_NOARGS)},
    {"seconds_waited", METHOD(py_seconds_waited, METH_NOARGS)},
    {"mark_arrival", METHOD(py_mark_arrival, METH_O)},
    {"count_arrivals", METHOD(py_count_arrivals, METH_O)},
    {NULL, NULL, 0, NULL},
};

Class channel_class = CLASS("Channel", sizeof(ChannelHandle), {Py_tp_init, py_attach}, {Py_tp_dealloc, free_channel},
                            {Py_tp_methods, methods});

static PyObject *py_segment_bytes(PyObject *Py_UNUSED(module), PyObject *number) {
    int size;
    return parse_rank_count(number, &size) ? PyLong_FromSize_t(segment_bytes(size)) : NULL;
}

PyMethodDef channel_functions[] = {{"segment_bytes", py_segment_bytes, METH_O, NULL}, {0}};
