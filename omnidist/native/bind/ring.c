/* Sends and receives envelopes over the rings: they go in as spans, and come out as bytearrays. */
#include "common.h"

#include <sys/mman.h>

#include "../core/futex.h"
#include "../core/ring.h"

#define CAPSULE "omnidist.rings"

/* The header of each envelope in a ring. The buffers' lengths follow it, and then the buffers. */
typedef struct {
    int64_t sent_at;
    uint64_t mailbox;
    int64_t tag;
    uint64_t cost, buffers;
} Frame;

/* The envelope that is being read from one ring. `unfilled` is the memory that the current stage has yet to fill. */
typedef struct {
    enum { IDLE, FRAME, LENGTHS, BUFFERS } stage;
    Span unfilled;
    Frame frame;
    uint64_t *lengths;
    PyObject *buffers;
} Incoming;

typedef struct {
    Rings rings;
    int index_of[MAX_RANKS], world_ranks[MAX_RANKS]; /* from world rank to ring index, and back */
    PyObject *file, *deliver;
    PyThread_type_lock write_lock;
    bool is_reading, is_closed;
    int64_t backlog_limit, envelope_overhead, buffer_overhead;
    struct { int64_t spent; Incoming incoming; } peers[];
} RingsHandle;

static void drop_incoming(Incoming *incoming) {
    PyMem_Free(incoming->lengths);
    Py_XDECREF(incoming->buffers);
    *incoming = (Incoming){0};
}

static void free_handle(PyObject *capsule) {
    RingsHandle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    for (int peer = 0; peer < handle->rings.size; peer++) drop_incoming(&handle->peers[peer].incoming);
    if (handle->rings.mapping) munmap(handle->rings.mapping, rings_mapped_bytes(handle->rings.size));
    if (handle->write_lock) PyThread_free_lock(handle->write_lock);
    Py_XDECREF(handle->file);
    Py_XDECREF(handle->deliver);
    PyMem_Free(handle);
}

static RingsHandle *handle_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static int peer_of(const RingsHandle *handle, PyObject *rank) {
    long number = PyLong_AsLong(rank);
    int index = number >= 0 && number < MAX_RANKS ? handle->index_of[number] : -1;
    return index < 0 ? (value_error("no such rank on this host"), -1) : index;
}

/* ---- Sending ---- */

/* Returns 0 or an errno. Returns -1, and writes nothing, if `cost` is not 0 and the reader's backlog is full. */
static int write_envelope(RingsHandle *handle, int peer, const Span *spans, size_t bytes, uint64_t cost) {
    int64_t *spent = &handle->peers[peer].spent;
    if (cost && !rings_has_credit(&handle->rings, peer, *spent - handle->backlog_limit + 1)) return -1;
    int error = rings_write(&handle->rings, peer, spans, bytes);
    if (!error) *spent += (int64_t)cost;
    return error;
}

static PyObject *py_send(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 6) return value_error("see _native.pyi");
    RingsHandle *handle = handle_of(capsule);
    size_t bytes, reserved = offsetof(Frame, buffers);
    int peer = peer_of(handle, args[0]), error;
    Frame frame = {now_ns(), PyLong_AsUnsignedLongLong(args[1]), PyLong_AsLongLong(args[2]), 0, 0};
    Span *spans = PyErr_Occurred() ? NULL : lay_out_envelope(args[4], args[5], reserved, &bytes);
    if (!spans) return NULL;
    const int64_t overhead = handle->envelope_overhead + (1 + PyList_Size(args[5])) * handle->buffer_overhead;
    frame.cost = args[3] == Py_True ? bytes + (uint64_t)overhead : 0;
    memcpy(spans[0].data, &frame, reserved);

    PyThreadState *thread = NULL;
    if (bytes >= LONG_COPY || !PyThread_acquire_lock(handle->write_lock, NOWAIT_LOCK)) {
        thread = PyEval_SaveThread();
        PyThread_acquire_lock(handle->write_lock, WAIT_LOCK);
    }
    error = write_envelope(handle, peer, spans, bytes, frame.cost);
    PyThread_release_lock(handle->write_lock);
    if (thread) PyEval_RestoreThread(thread);
    PyMem_Free(spans);
    return error > 0 ? raise_errno(error) : PyBool_FromLong(!error);
}

/* ---- Receiving. These return 1 when done, 0 if more bytes must arrive, or -1 on an error. ---- */

static int fill_stage(RingsHandle *handle, int peer) {
    Span *unfilled = &handle->peers[peer].incoming.unfilled;
    PyThreadState *thread = unfilled->size >= LONG_COPY ? PyEval_SaveThread() : NULL;
    int error = rings_read(&handle->rings, peer, unfilled);
    if (thread) PyEval_RestoreThread(thread);
    return error ? (raise_errno(error), -1) : !unfilled->size;
}

static int read_frame(RingsHandle *handle, int peer) {
    Incoming *incoming = &handle->peers[peer].incoming;
    if (incoming->stage == IDLE) *incoming = (Incoming){FRAME, .unfilled = {(char *)&incoming->frame, sizeof(Frame)}};
    return incoming->stage == FRAME ? fill_stage(handle, peer) : 1;
}

/* Reads the lengths and the buffers. It can be retried after a failure, since each stage allocates before it reads. */
static int read_rest(RingsHandle *handle, int peer) {
    Incoming *incoming = &handle->peers[peer].incoming;
    if (incoming->stage == FRAME) {
        size_t bytes = incoming->frame.buffers * sizeof(uint64_t);
        if (!incoming->buffers && !(incoming->buffers = PyList_New(0))) return -1;
        if (!(incoming->lengths = PyMem_Malloc(bytes))) return PyErr_NoMemory(), -1;
        incoming->unfilled = (Span){(char *)incoming->lengths, bytes};
        incoming->stage = LENGTHS;
    }
    for (;; incoming->stage = BUFFERS) {
        int filled = fill_stage(handle, peer);
        size_t next = (size_t)PyList_Size(incoming->buffers);
        if (filled < 1 || next == incoming->frame.buffers) return filled;
        PyObject *buffer = new_buffer(incoming->lengths[next]);
        if (!append_new(incoming->buffers, buffer)) return -1;
        incoming->unfilled = (Span){PyByteArray_AsString(buffer), incoming->lengths[next]};
    }
}

static int deliver_envelope(RingsHandle *handle, int peer) {
    Incoming *incoming = &handle->peers[peer].incoming;
    Frame *frame = &incoming->frame;
    PyObject *envelope = Py_BuildValue("KiLKO", (unsigned long long)frame->mailbox, handle->world_ranks[peer],
                                       (long long)frame->tag, (unsigned long long)frame->cost, incoming->buffers);
    PyObject *answer = envelope ? PyObject_CallFunctionObjArgs(handle->deliver, envelope, NULL) : NULL;
    Py_XDECREF(envelope);
    Py_XDECREF(answer);
    if (answer) drop_incoming(incoming);
    return answer ? 1 : -1;
}

/* Delivers the oldest complete envelope. One that is still being written does not delay those of other writers. */
static int deliver_next(RingsHandle *handle) {
    uint64_t unfinished[MAX_RANKS / 64] = {0};
    for (;;) {
        int oldest = -1, outcome;
        for (int peer = -1; (peer = rings_next_writer(&handle->rings, peer + 1)) >= 0;) {
            if (unfinished[peer / 64] >> peer % 64 & 1) continue;
            if ((outcome = read_frame(handle, peer)) < 0) return -1;
            int64_t sent_at = handle->peers[peer].incoming.frame.sent_at;
            if (outcome && (oldest < 0 || sent_at < handle->peers[oldest].incoming.frame.sent_at)) oldest = peer;
        }
        if (oldest < 0) return 0;
        if ((outcome = read_rest(handle, oldest)) < 0) return -1;
        if (!outcome) unfinished[oldest / 64] |= (uint64_t)1 << oldest % 64;
        else if (rings_write_was_aborted(&handle->rings, oldest)) drop_incoming(&handle->peers[oldest].incoming);
        else return deliver_envelope(handle, oldest);
    }
}

static PyObject *py_deliver_next(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    RingsHandle *handle = handle_of(capsule);
    if (handle->is_reading || handle->is_closed) Py_RETURN_FALSE; /* A finaliser may call this during a read. */
    handle->is_reading = true;
    int outcome = deliver_next(handle);
    handle->is_reading = false;
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

/* ---- Credit, doorbells, opening and closing ---- */

static PyObject *py_add_credit(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return value_error("see _native.pyi");
    int peer = peer_of(handle_of(capsule), args[0]);
    long long amount = peer < 0 ? 0 : PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    rings_add_credit(&handle_of(capsule)->rings, peer, amount);
    Py_RETURN_NONE;
}

static PyObject *py_doorbell_sequence(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(doorbell_sequence(&handle_of(capsule)->rings));
}

static PyObject *py_ring_doorbell(PyObject *capsule, PyObject *rank) {
    int peer = peer_of(handle_of(capsule), rank);
    if (peer < 0) return NULL;
    doorbell_ring(&handle_of(capsule)->rings, peer);
    Py_RETURN_NONE;
}

static PyObject *py_wait_for_doorbell(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return value_error("see _native.pyi");
    const Rings *rings = &handle_of(capsule)->rings;
    uint32_t sequence = (uint32_t)PyLong_AsUnsignedLong(args[0]);
    double seconds = PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred() || !(seconds >= 0 && seconds < 1)) return value_error("a count, and under a second");
    Py_BEGIN_ALLOW_THREADS
    doorbell_wait(rings, sequence, (long)(seconds * 1e9), args[2] == Py_True);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_announce_change(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    rings_announce_change(&handle_of(capsule)->rings);
    Py_RETURN_NONE;
}

static PyObject *py_change_count(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(rings_change_count(&handle_of(capsule)->rings));
}

static PyObject *py_close(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    RingsHandle *handle = handle_of(capsule);
    if (handle->is_reading) return value_error("the rings are being read");
    handle->is_closed = true;
    rings_close(&handle->rings);
    for (int peer = 0; peer < handle->rings.size; peer++) drop_incoming(&handle->peers[peer].incoming);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"send", FASTCALL(py_send)},
    {"deliver_next", py_deliver_next, METH_NOARGS, NULL},
    {"add_credit", FASTCALL(py_add_credit)},
    {"doorbell_sequence", py_doorbell_sequence, METH_NOARGS, NULL},
    {"ring_doorbell", py_ring_doorbell, METH_O, NULL},
    {"wait_for_doorbell", FASTCALL(py_wait_for_doorbell)},
    {"announce_change", py_announce_change, METH_NOARGS, NULL},
    {"change_count", py_change_count, METH_NOARGS, NULL},
    {"close", py_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyObject *py_rings_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "O&", parse_rank_count, &size)) return NULL;
    return PyLong_FromUnsignedLongLong(rings_file_bytes(size));
}

static PyObject *py_open_rings(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *file, *world_ranks, *rank, *deliver;
    int fd, spin;
    long long limit, per_envelope, per_buffer;
    if (!PyArg_ParseTuple(args, "OiO!Op(LLL)O", &file, &fd, &PyTuple_Type, &world_ranks, &rank, &spin, &limit,
                          &per_envelope, &per_buffer, &deliver))
        return NULL;
    Py_ssize_t size = PyTuple_Size(world_ranks);
    if (size > MAX_RANKS) return value_error("the number of ranks is out of range");
    RingsHandle *handle = PyMem_Calloc(1, sizeof *handle + (size_t)size * sizeof *handle->peers);
    PyObject *capsule = handle ? PyCapsule_New(handle, CAPSULE, free_handle) : PyErr_NoMemory();
    if (!capsule) return PyMem_Free(handle), NULL;
    handle->file = Py_NewRef(file);
    handle->deliver = Py_NewRef(deliver);
    handle->backlog_limit = limit, handle->envelope_overhead = per_envelope, handle->buffer_overhead = per_buffer;
    handle->rings.fd = fd, handle->rings.size = (int)size, handle->rings.spin = spin;
    memset(handle->index_of, -1, sizeof handle->index_of);
    for (int index = 0; index < size; index++) {
        long number = PyLong_AsLong(PyTuple_GetItem(world_ranks, index));
        if (number < 0 || number >= MAX_RANKS) return Py_DecRef(capsule), value_error("a rank is out of range");
        handle->index_of[handle->world_ranks[index] = (int)number] = index;
    }
    if (!(handle->write_lock = PyThread_allocate_lock())) PyErr_NoMemory();
    else if ((handle->rings.rank = peer_of(handle, rank)) >= 0)
        handle->rings.mapping = map_file_start(fd, rings_file_bytes((int)size), rings_mapped_bytes((int)size));
    return bind_methods(capsule, handle->rings.mapping ? methods : NULL);
}

PyMethodDef ring_functions[] = {
    {"rings_bytes", py_rings_bytes, METH_VARARGS, NULL},
    {"open_rings", py_open_rings, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
