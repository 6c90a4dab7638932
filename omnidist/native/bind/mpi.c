/* Runs MPI's collectives and finds the buffers of its messages: the fast path of compat/mpi. */
#include "mpi_buffers.h"
#include "mpi_objects.h"

/* Numbered as in compat/mpi/patterns.py. */
enum { BARRIER, BROADCAST, GATHER, SCATTER, REDUCE, PATTERN = 7, ALL = 8, VECTOR = 16, OBJECTS = 32 };

static PyObject *in_place;

typedef struct {
    int rank, size, root;
    long kind;
    PyObject *sendbuf, *recvbuf;
    MpiBuffer sent, received;
    Span out[MAX_RANKS], in[MAX_RANKS];
} MpiCall;

static bool is_in_place(PyObject *given) { return given == Py_None || given == in_place; }
static bool is_root(const MpiCall *call, int rank) { return call->root == EVERYONE || call->root == rank; }

static bool read_one_block(MpiBuffer *buffer, PyObject *given, bool writable, Span *span) {
    return mpi_buffer_parse(buffer, given, writable) && split_evenly(buffer, 1, span);
}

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
    if (sends && is_in_place(call->recvbuf)) return call->in[call->root] = call->out[call->root], true;
    return read_one_block(&call->received, call->recvbuf, true, &call->in[call->root]);
}

/* Sets out[0] to the input, in[0] to the result's memory, and `sent.type`. Returns whether the buffers are usable. */
static bool plan_reduce(MpiCall *call) {
    Span *out = call->out, *in = call->in;
    const bool receives = is_root(call, call->rank);
    if (receives && !read_one_block(&call->received, call->recvbuf, true, in)) return false;
    if (receives && is_in_place(call->sendbuf)) return *out = *in, call->sent.type = call->received.type, true;
    if (!read_one_block(&call->sent, call->sendbuf, false, out)) return false;
    if (!receives) return *in = *out, true;
    return in->size == out->size && call->sent.type == call->received.type;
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
    default: return true;
    }
}

static Status exchange(Channel *channel, uint64_t signature, const MpiCall *call, long op) {
    double total_weight;
    if ((call->kind & PATTERN) != REDUCE)
        return channel_alltoallv(channel, signature, call->out, call->in, (call->kind & PATTERN) != SCATTER);
    return channel_reduce(channel, signature + (uint64_t)(op << 8 | call->sent.type),
                          call->out, call->in, call->out->size,
                          call->sent.type, (Op)op, 1, call->root, &total_weight);
}

/* torch can make a rank flush denormals to 0. Such a rank's reductions would give different bits from its peers'. */
static bool keeps_denormals(void) {
    volatile float tiny = 0x1p-140f;
    return tiny != 0;
}

static PyObject *py_try_mpi_collective(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 8 || !mpi_codes) return value_error("see _native.pyi");
    ChannelHandle *handle;
    if (!parse_ready_handle(args[0], &handle)) return NULL;
    MpiCall call; /* no initialiser: that would clear the spans of all possible ranks */
    call.rank = handle->channel.rank, call.size = handle->channel.size;
    call.kind = PyLong_AsLong(args[3]), call.sendbuf = args[4], call.recvbuf = args[5];
    const long pattern = call.kind & PATTERN, root = PyLong_AsLong(args[6]);
    if (PyErr_Occurred() || root < 0 || root >= call.size) return not_implemented();
    call.root = call.kind & ALL ? EVERYONE : (int)root;
    const uint64_t signature = PyLong_AsUnsignedLongLongMask(args[1]) +
                               (PyLong_AsUnsignedLongLongMask(args[2]) << 32) + ((uint64_t)root << 16) + 1;
    if (call.kind & OBJECTS) {
        const bool from_root = pattern == BROADCAST || pattern == SCATTER;
        return alltoallv_objects(handle, signature, call.sendbuf, pattern != SCATTER,
                                 from_root ? call.root : EVERYONE, from_root ? EVERYONE : call.root);
    }
    const long op = pattern == REDUCE && keeps_denormals() ? -1 - code_of(args[7]) : -1;
    call.sent = call.received = (MpiBuffer){0};

    PyObject *answer = NULL;
    Status status;
    if (!plan(&call, op) || overlap(call.sent.whole, call.received.whole)) {
        answer = not_implemented();
    } else if (parse_ready_handle(args[0], &handle)) { /* Check again: reading a buffer can run Python code. */
        WITHOUT_GIL(handle, status, exchange(&handle->channel, signature, &call, op));
        if (status != ABORTED) answer = Py_NewRef(status == DONE ? Py_True : Py_None);
    }
    mpi_buffer_release(&call.sent);
    mpi_buffer_release(&call.received);
    return answer;
}

static PyObject *py_span_of_mpi_buffer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !mpi_codes) return value_error("see _native.pyi");
    MpiBuffer buffer = {0};
    Span span;
    PyObject *answer = read_one_block(&buffer, args[0], args[1] == Py_True, &span)
        ? span_to_pair(span) : not_implemented();
    mpi_buffer_release(&buffer);
    return answer;
}

static PyObject *py_spans_of_buffers(PyObject *Py_UNUSED(module), PyObject *buffers) {
    PyObject *pairs = PyList_Check(buffers) ? PyList_New(0) : value_error("see _native.pyi");
    Span span;
    for (Py_ssize_t at = 0; pairs && at < PyList_Size(buffers); at++)
        if (!span_of_bytes(PyList_GetItem(buffers, at), &span) || !append_new(pairs, span_to_pair(span)))
            Py_CLEAR(pairs);
    return pairs;
}

static PyObject *py_fill_mpi_buffer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !mpi_codes || !PyByteArray_Check(args[1])) return value_error("see _native.pyi");
    MpiBuffer buffer = {0};
    Span span;
    bool fits = read_one_block(&buffer, args[0], true, &span) && (size_t)PyByteArray_Size(args[1]) <= span.size;
    if (fits) {
        Span data = {PyByteArray_AsString(args[1]), (size_t)PyByteArray_Size(args[1])};
        PyThreadState *thread = data.size >= LONG_COPY ? PyEval_SaveThread() : NULL;
        copy_bytes(span.data, data.data, data.size);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyObject *answer = fits ? Py_NewRef(Py_True) : not_implemented();
    mpi_buffer_release(&buffer);
    return answer;
}

static PyObject *py_register_mpi(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *types, *marker;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &types, &marker)) return NULL;
    Py_INCREF(args); /* never released, so the borrowed references stay valid */
    mpi_codes = types, in_place = marker;
    Py_RETURN_NONE;
}

PyMethodDef mpi_functions[] = {
    {"register_mpi", py_register_mpi, METH_VARARGS, NULL},
    {"try_mpi_collective", FASTCALL(py_try_mpi_collective)},
    {"span_of_mpi_buffer", FASTCALL(py_span_of_mpi_buffer)},
    {"spans_of_buffers", py_spans_of_buffers, METH_O, NULL},
    {"fill_mpi_buffer", FASTCALL(py_fill_mpi_buffer)},
    {NULL, NULL, 0, NULL},
};
