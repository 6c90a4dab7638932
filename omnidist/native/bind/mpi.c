/* The native path of compat/mpi: a whole collective on buffers, and the buffer of a message. */
#include "mpi_buffers.h"
#include "mpi_objects.h"

/* Numbered as in compat/mpi/patterns.py. */
enum { BARRIER, BROADCAST, GATHER, SCATTER, REDUCE, PATTERN = 7, ALL = 8, VECTOR = 16, OBJECTS = 32 };

static PyObject *in_place;

typedef struct {
    int rank, size, root;
    long kind;
    PyObject *sendbuf, *recvbuf;
    Buffer sent, received;
    Span out[MAX_RANKS], in[MAX_RANKS];
} Call;

static bool is_in_place(PyObject *given) { return given == Py_None || given == in_place; }
static bool is_root(const Call *call, int rank) { return call->root == EVERYONE || call->root == rank; }

static bool read_one(Buffer *buffer, PyObject *given, bool writable, Span *span) {
    return buffer_read(buffer, given, writable) && buffer_blocks(buffer, 1, span);
}

static bool read_each(const Call *call, Buffer *buffer, PyObject *given, bool writable, Span *spans) {
    return buffer_read(buffer, given, writable) &&
           (call->kind & VECTOR ? buffer_vector : buffer_blocks)(buffer, call->size, spans);
}

static bool plan_broadcast(Call *call) {
    if (!read_one(&call->received, call->recvbuf, call->rank != call->root, &call->in[call->root])) return false;
    for (int rank = 0; call->rank == call->root && rank < call->size; rank++) call->out[rank] = call->in[call->root];
    return true;
}

static bool plan_gather(Call *call) {
    Span own;
    const bool receives = is_root(call, call->rank);
    if (receives && !read_each(call, &call->received, call->recvbuf, true, call->in)) return false;
    if (receives && is_in_place(call->sendbuf)) own = call->in[call->rank];
    else if (!read_one(&call->sent, call->sendbuf, false, &own)) return false;
    for (int rank = 0; rank < call->size; rank++)
        if (is_root(call, rank)) call->out[rank] = own;
    return true;
}

static bool plan_scatter(Call *call) {
    const bool sends = is_root(call, call->rank);
    if (sends && !read_each(call, &call->sent, call->sendbuf, false, call->out)) return false;
    if (call->root == EVERYONE) return read_each(call, &call->received, call->recvbuf, true, call->in);
    if (sends && is_in_place(call->recvbuf)) return call->in[call->root] = call->out[call->root], true;
    return read_one(&call->received, call->recvbuf, true, &call->in[call->root]);
}

/* Sets the first span each way, and the type of what is sent. */
static bool plan_reduce(Call *call) {
    Span *out = call->out, *in = call->in;
    const bool receives = is_root(call, call->rank);
    if (receives && !read_one(&call->received, call->recvbuf, true, in)) return false;
    if (receives && is_in_place(call->sendbuf)) return *out = *in, call->sent.type = call->received.type, true;
    if (!read_one(&call->sent, call->sendbuf, false, out)) return false;
    if (!receives) return *in = *out, true;
    return in->size == out->size && call->sent.type == call->received.type;
}

static bool overlap(Span a, Span b) { return (size_t)a.data - (size_t)b.data < b.size || (size_t)b.data - (size_t)a.data < a.size; }

static bool plan(Call *call, long op) {
    memset(call->out, 0, (size_t)call->size * sizeof(Span));
    memset(call->in, 0, (size_t)call->size * sizeof(Span));
    switch (call->kind & PATTERN) {
    case BROADCAST: return plan_broadcast(call);
    case GATHER: return plan_gather(call);
    case SCATTER: return plan_scatter(call);
    case REDUCE: return plan_reduce(call) && fold_supports(call->sent.type, (int)op);
    default: return true;
    }
}

static Status exchange(Channel *channel, uint64_t signature, const Call *call, long op) {
    double total_weight;
    if ((call->kind & PATTERN) != REDUCE)
        return channel_deal(channel, signature, call->out, call->in, (call->kind & PATTERN) != SCATTER);
    return channel_reduce(channel, signature + (uint64_t)(op << 8 | call->sent.type), call->out, call->in, call->out->size,
                          call->sent.type, (Op)op, 1, call->root, &total_weight);
}

/* Flushing denormals to 0, as torch can, would give this rank other bits. */
static bool keeps_denormals(void) {
    volatile float tiny = 0x1p-140f;
    return tiny != 0;
}

static PyObject *py_attempt_mpi(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 8 || !mpi_codes) return refuse("see _native.pyi");
    Handle *handle;
    if (!usable_handle(args[0], &handle)) return NULL;
    Call call; /* no initialiser: that would clear the spans of all possible ranks */
    call.rank = handle->channel.rank, call.size = handle->channel.size;
    call.kind = PyLong_AsLong(args[3]), call.sendbuf = args[4], call.recvbuf = args[5];
    const long pattern = call.kind & PATTERN, root = PyLong_AsLong(args[6]);
    if (PyErr_Occurred() || root < 0 || root >= call.size) return declined();
    call.root = call.kind & ALL ? EVERYONE : (int)root;
    const uint64_t signature = PyLong_AsUnsignedLongLongMask(args[1]) + (PyLong_AsUnsignedLongLongMask(args[2]) << 32) + ((uint64_t)root << 16) + 1;
    if (call.kind & OBJECTS) {
        const bool is_outward = pattern == BROADCAST || pattern == SCATTER;
        return deal_parcels(handle, signature, call.sendbuf, pattern != SCATTER, is_outward ? call.root : EVERYONE, is_outward ? EVERYONE : call.root);
    }
    const long op = pattern == REDUCE && keeps_denormals() ? -1 - code_of(args[7]) : -1;
    call.sent = call.received = (Buffer){0};

    PyObject *answer = NULL;
    Status status;
    if (!plan(&call, op) || overlap(call.sent.whole, call.received.whole)) {
        answer = declined();
    } else if (usable_handle(args[0], &handle)) { /* Reading a buffer may have run any code. */
        WITHOUT_GIL(handle, status, exchange(&handle->channel, signature, &call, op));
        if (status != ABORTED) answer = Py_NewRef(status == DONE ? Py_True : Py_None);
    }
    buffer_release(&call.sent);
    buffer_release(&call.received);
    return answer;
}

static PyObject *py_span_of_buffer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !mpi_codes) return refuse("see _native.pyi");
    Buffer buffer = {0};
    Span span;
    PyObject *answer = read_one(&buffer, args[0], args[1] == Py_True, &span) ? pair_of(span) : declined();
    buffer_release(&buffer);
    return answer;
}

static PyObject *py_spans_of_parts(PyObject *Py_UNUSED(module), PyObject *parts) {
    PyObject *pairs = PyList_Check(parts) ? PyList_New(0) : refuse("see _native.pyi");
    Span span;
    for (Py_ssize_t at = 0; pairs && at < PyList_Size(parts); at++)
        if (!span_of_bytes(PyList_GetItem(parts, at), &span) || !keep(pairs, pair_of(span))) Py_CLEAR(pairs);
    return pairs;
}

static PyObject *py_fill_buffer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !mpi_codes || !PyByteArray_Check(args[1])) return refuse("see _native.pyi");
    Buffer buffer = {0};
    Span span;
    bool fits = read_one(&buffer, args[0], true, &span) && (size_t)PyByteArray_Size(args[1]) <= span.size;
    if (fits) {
        Span data = {PyByteArray_AsString(args[1]), (size_t)PyByteArray_Size(args[1])};
        PyThreadState *thread = data.size >= LONG_COPY ? PyEval_SaveThread() : NULL;
        copy_bytes(span.data, data.data, data.size);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyObject *answer = fits ? Py_NewRef(Py_True) : declined();
    buffer_release(&buffer);
    return answer;
}

static PyObject *py_know_mpi(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *types, *marker;
    if (!PyArg_ParseTuple(args, "O!O", &PyDict_Type, &types, &marker)) return NULL;
    Py_INCREF(args); /* for good */
    mpi_codes = types, in_place = marker;
    Py_RETURN_NONE;
}

PyMethodDef mpi_functions[] = {
    {"register_mpi", py_know_mpi, METH_VARARGS, NULL},
    {"try_mpi_collective", FAST(py_attempt_mpi)},
    {"span_of_mpi_buffer", FAST(py_span_of_buffer)},
    {"spans_of_buffers", py_spans_of_parts, METH_O, NULL},
    {"fill_mpi_buffer", FAST(py_fill_buffer)},
    {NULL, NULL, 0, NULL},
};
