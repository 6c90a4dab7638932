/* Runs MPI's collectives: the fast path of compat/mpi. */
#include "mpi.h"

/* Numbered as in compat/mpi/context.py. */
enum { BARRIER, BROADCAST, GATHER, SCATTER, REDUCE, PATTERN = 7, ALL = 8, VECTOR = 16, OBJECTS = 32 };

static PyObject *in_place;

typedef struct {
    int rank, size, root;
    long kind;
    uint64_t signature;
    PyObject *sendbuf, *recvbuf, *op;
    MpiBuffer sent, received;
    Span out[MAX_RANKS], in[MAX_RANKS];
} MpiCall;

static bool is_in_place(PyObject *given) { return given == Py_None || given == in_place; }
static bool is_root(const MpiCall *call, int rank) { return call->root == EVERYONE || call->root == rank; }

static bool read_blocks(const MpiCall *call, MpiBuffer *buffer, PyObject *given, bool writable, Span *spans) {
    return mpi_buffer_parse(buffer, given, writable) &&
           (call->kind & VECTOR ? split_by_counts : split_evenly)(buffer, call->size, spans);
}

static bool plan_broadcast(MpiCall *call) {
    if (!read_one_block(&call->received, call->recvbuf, call->rank != call->root, &call->in[call->root])) return false;
    for (int rank = 0; call->rank == call->root && rank < call->size; rank++) call->out[rank] = call->in[call->root];
    return true;
}

static bool plan_gather(MpiCall *call) {
    Span own;
    const bool receives = is_root(call, call->rank);
    if (receives && !read_blocks(call, &call->received, call->recvbuf, true, call->in)) return false;
    if (receives && is_in_place(call->sendbuf)) own = call->in[call->rank];
    else if (!read_one_block(&call->sent, call->sendbuf, false, &own)) return false;
    for (int rank = 0; rank < call->size; rank++)
        if (is_root(call, rank)) call->out[rank] = own;
    return true;
}

static bool plan_scatter(MpiCall *call) {
    const bool sends = is_root(call, call->rank);
    if (sends && !read_blocks(call, &call->sent, call->sendbuf, false, call->out)) return false;
    if (call->root == EVERYONE) return read_blocks(call, &call->received, call->recvbuf, true, call->in);
    call->in[call->root] = call->out[call->root];
    return (sends && is_in_place(call->recvbuf)) ||
           read_one_block(&call->received, call->recvbuf, true, &call->in[call->root]);
}

/* Sets out[0] to the input, in[0] to the result's memory, and `sent.type`. Returns whether the buffers are usable. */
static bool plan_reduce(MpiCall *call) {
    Span *out = call->out, *in = call->in;
    const bool receives = is_root(call, call->rank);
    if (receives && !read_one_block(&call->received, call->recvbuf, true, in)) return false;
    if (receives && is_in_place(call->sendbuf)) {
        *out = *in;
        call->sent.type = call->received.type;
        return true;
    }
    if (!read_one_block(&call->sent, call->sendbuf, false, out)) return false;
    if (!receives) *in = *out;
    return !receives || (in->size == out->size && call->sent.type == call->received.type);
}

static bool overlap(Span a, Span b) {
    return (size_t)a.data - (size_t)b.data < b.size || (size_t)b.data - (size_t)a.data < a.size;
}

static bool plan(MpiCall *call, long op) {
    memset(call->out, 0, (size_t)call->size * sizeof(Span));
    memset(call->in, 0, (size_t)call->size * sizeof(Span));
    switch (call->kind & PATTERN) {
    case BROADCAST: return plan_broadcast(call);
    case GATHER: return plan_gather(call);
    case SCATTER: return plan_scatter(call);
    case REDUCE: return plan_reduce(call) && can_reduce(call->sent.type, (int)op);
    default: return (call->kind & PATTERN) == BARRIER;
    }
}

static Status exchange(Channel *channel, const MpiCall *call, long op) {
    double total_weight;
    if ((call->kind & PATTERN) == REDUCE)
        return channel_reduce(channel, call->signature + (uint64_t)(op << 8 | call->sent.type), call->out, call->in,
                              call->out->size, call->sent.type, (Op)op, 1, call->root, &total_weight);
    Alltoallv streams;
    Stream in[MAX_RANKS];
    alltoallv_begin(&streams, call->signature, (call->kind & PATTERN) != SCATTER);
    for (int rank = 0; rank < call->size; rank++)
        streams.out[rank] = stream_of(&call->out[rank]), in[rank] = stream_of(&call->in[rank]);
    return channel_alltoallv(channel, &streams, in);
}

static PyObject *run_call(CallState *group, void *context, size_t *bytes) {
    MpiCall *call = context;
    ChannelHandle *handle = (ChannelHandle *)group->transport;
    if (call->kind & OBJECTS)
        return count_exchange(group, alltoallv_payloads(handle, call->signature, call->sendbuf, Py_None, bytes));
    const long op = (call->kind & PATTERN) == REDUCE && keeps_denormals() ? -1 - code_of(call->op) : -1;
    call->sent = call->received = (MpiBuffer){0};
    PyObject *outcome;
    if (!plan(call, op) || overlap(call->sent.whole, call->received.whole)) {
        outcome = not_implemented();
    } else {
        outcome = count_exchange(group, outcome_of(WITHOUT_GIL(handle, exchange(&handle->channel, call, op))));
        for (int rank = 0; rank < call->size && (!*bytes || (call->kind & PATTERN) == SCATTER); rank++)
            *bytes += call->out[rank].size;
    }
    mpi_buffer_release(&call->sent);
    mpi_buffer_release(&call->received);
    return outcome;
}

PyObject *try_mpi_collective(CallState *group, PyObject *spec, PyObject *sent, PyObject *received, PyObject *given_root,
                             PyObject *op) {
    const long root = PyLong_AsLong(given_root);
    if (PyErr_Occurred() || root < 0 || root >= group->size || !has_channel(group)) return not_implemented();
    MpiCall call; /* no initialiser: that would clear the spans of all possible ranks */
    call.rank = group->rank, call.size = group->size, call.sendbuf = sent, call.recvbuf = received, call.op = op;
    call.kind = PyLong_AsLong(PyTuple_GetItem(spec, 1));
    call.root = call.kind & ALL ? EVERYONE : (int)root;
    call.signature = PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(spec, 2)) + ((uint64_t)group->rejected_calls << 32) +
                     ((uint64_t)root << 16) + 1;
    return count_call() ? run_in_frame(group, PyTuple_GetItem(spec, 0), run_call, &call) : NULL;
}

static PyObject *py_register_mpi(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *types, *marker;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &types, &marker)) return NULL;
    Py_INCREF(args); /* never released, so the borrowed references stay valid */
    mpi_codes = types, in_place = marker;
    Py_RETURN_NONE;
}

PyMethodDef mpi_functions[] = {{"register_mpi", py_register_mpi, METH_VARARGS, NULL}, {0}};
