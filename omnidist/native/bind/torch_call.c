/* Runs a whole collective on torch's objects, as the C half of arrays/fastpath.py. */
#include <math.h>

#include "frame.h"
#include "torch_tensors.h"

#define COPIED (-1)      /* in place of an operation or a `Type`: the data is not reduced */
#define UNSUPPORTED (-2) /* in place of a `Type` */

typedef struct {
    CallState *group;
    PyObject *target, *argument, *given_op;
    Kind kind;
    int op, root;
    double weight;
    TensorList list;
} TorchCall;

/* Reads the root of a copy, or the weight of a reduction. Returns whether it is usable. */
static bool read_argument(TorchCall *call) {
    PyObject *argument = call->argument;
    const bool has_no_root = call->kind == ROWS || call->kind == ALL_GATHERED;
    call->root = has_no_root ? EVERYONE : 0; /* A mean of a module's state copies its integers from rank 0. */
    if (has_no_root) return true;
    if (call->op == COPIED) {
        const long root = PyLong_CheckExact(argument) ? PyLong_AsLong(argument) : -1;
        mix_number(&call->list.signature, (uint64_t)(call->root = (int)root));
        return root >= 0 && root < call->group->size;
    }
    mix_number(&call->list.signature, argument == Py_None);
    if (argument == Py_None) call->weight = 1;
    else if (PyLong_CheckExact(argument)) call->weight = PyLong_AsDouble(argument);
    else if (PyFloat_Check(argument)) call->weight = PyFloat_AsDouble(argument);
    return call->weight > 0 && isfinite(call->weight);
}

/* Tells autograd of writes through pointers. Otherwise it could use a stale saved tensor. */
static bool mark_written(const Entry *first, const Entry *end) {
    PyObject *tensors = collect(first, end, offsetof(Entry, tensor));
    const bool ok = tensors && succeeded(CALL(torch.increment_version, tensors));
    return Py_XDECREF(tensors), ok;
}

/* ---- Reductions and broadcasts, on any transport ---- */

/* Returns the `Type` in which the call reduces tensors of this dtype. */
static int type_of(const TorchCall *call, Dtype dtype) {
    const bool is_float = dtype.kind == DLPACK_FLOAT || dtype.kind == DLPACK_BFLOAT;
    if (call->op == COPIED || (call->kind == STATE && !is_float)) return COPIED; /* as for BatchNorm's counter */
    int type = dtype.kind == DLPACK_INT && dtype.bits == 64 ? INT64 : UNSUPPORTED;
    if (is_float && dtype.bits >= 32) type = dtype.bits == 32 ? FLOAT32 : FLOAT64;
    else if (is_float && has_channel(call->group)) type = dtype.kind == DLPACK_FLOAT ? FLOAT16 : BFLOAT16;
    return can_reduce(type, call->op) ? type : UNSUPPORTED;
}

/* Reduces or broadcasts the spans in place. Returns as `outcome_of` does. */
static PyObject *exchange(const TorchCall *call, const Span *spans, size_t count, size_t bytes, int type) {
    const unsigned long long signature = call->list.signature;
    PyObject *transport = call->group->transport;
    if (has_channel(call->group)) {
        ChannelHandle *handle = (ChannelHandle *)transport;
        Channel *channel = &handle->channel;
        return outcome_of(WITHOUT_GIL(
            handle, type == COPIED ? channel_broadcast(channel, signature, spans, bytes, call->root)
                                   : channel_reduce(channel, signature, spans, spans, bytes, type, call->op,
                                                    call->weight, EVERYONE, &(double){0})));
    }
    PyObject *pairs = spans_to_pairs(spans, count);
    PyObject *answer = type == COPIED ? PyObject_CallMethod(transport, "broadcast", "KNi", signature, pairs, call->root)
                                      : PyObject_CallMethod(transport, "reduce", "KNiOdi", signature, pairs, type,
                                                            call->given_op, call->weight, EVERYONE);
    Py_XDECREF(answer);
    return outcome_of(!answer ? ABORTED : answer == Py_None ? MISMATCH : DONE);
}

/* Makes one exchange for each type among the listed tensors. Returns True, or else as a `FastPath` does. */
static PyObject *exchange_list(TorchCall *call) {
    const Entry *first = call->list.entries, *end = first + call->list.count;
    unsigned types = 0;
    for (const Entry *entry = first; entry < end; entry++)
        if (entry->tensor) types |= 1u << (type_of(call, entry->dtype) - UNSUPPORTED);
    Span *spans = types & 1 ? NULL : PyMem_New(Span, call->list.count);
    PyObject *outcome = Py_NewRef(spans ? Py_True : Py_NotImplemented);
    for (; types && outcome == Py_True; types &= types - 1) {
        const int type = __builtin_ctz(types) + UNSUPPORTED;
        size_t count = 0, bytes = 0;
        for (const Entry *entry = first; entry < end; entry++)
            if (entry->tensor && type_of(call, entry->dtype) == type) bytes += (spans[count++] = entry->span).size;
        Py_DECREF(outcome);
        outcome = count_exchange(call->group, exchange(call, spans, count, bytes, type));
    }
    PyMem_Free(spans);
    return outcome;
}

static PyObject *run_in_place(TorchCall *call) {
    TensorList *list = &call->list;
    if (!tensor_list_read(list, call->target, call->kind)) return not_implemented();
    PyObject *outcome = exchange_list(call);
    const Entry *first = list->entries, *end = first + list->count;
    if (outcome == Py_True && !mark_written(first, end)) Py_CLEAR(outcome);
    if (outcome == Py_True && call->op == COPIED && list->lacks_labels) {
        PyObject *members = collect(first, end, offsetof(Entry, member));
        if (!members || !succeeded(CALL(torch.label_synced, members))) Py_CLEAR(outcome);
        Py_XDECREF(members);
    }
    return outcome;
}

/* Returns `result` in place of an outcome of True. It steals both references. */
static PyObject *on_success(PyObject *outcome, PyObject *result) {
    return outcome == Py_True ? (Py_DecRef(outcome), result) : (Py_XDECREF(result), outcome);
}

static PyObject *run_on_tensor(TorchCall *call) {
    TensorList original = {0}; /* Check the tensor before cloning it, since torch would crash on freed storage. */
    const bool ok = tensor_list_read(&original, call->target, VALUE) && type_of(call, original.entries->dtype) >= 0;
    PyObject *detached = ok ? CALL(torch.detach, call->target) : NULL;
    PyObject *copy = detached ? CALL(torch.clone, detached) : NULL;
    Py_XDECREF(detached);
    tensor_list_release(&original);
    const bool is_read = copy && tensor_list_read(&call->list, copy, VALUE);
    return on_success(is_read ? exchange_list(call) : not_implemented(), copy);
}

static PyObject *run_on_number(TorchCall *call) {
    union { double real; int64_t integer; } number;
    bool is_real = PyFloat_Check(call->target);
    if (is_real) number.real = PyFloat_AsDouble(call->target);
    else if ((number.integer = PyLong_AsLongLong(call->target)) == -1 && PyErr_Occurred()) return not_implemented();
    else if ((is_real = call->op == MEAN)) number.real = (double)number.integer;
    const Layout layout = {.dtype = {is_real ? DLPACK_FLOAT : DLPACK_INT, 64, 1}};
    const int type = type_of(call, layout.dtype);
    if (type == UNSUPPORTED) return not_implemented();
    const Span span = {(char *)&number, call->list.bytes = sizeof number};
    mix_entry(&call->list.signature, &(Entry){.span = span, .row_hash = hash_row(&layout), .rows = -1});
    PyObject *outcome = count_exchange(call->group, exchange(call, &span, 1, span.size, type));
    return on_success(outcome, outcome == Py_True ? tensor_over(NULL, span, layout.dtype, 0, NULL) : NULL);
}

/* ---- Gathers and scatters, on shared memory ---- */

/* Sends `own` to the root, or to every rank, which fills `all`. With `is_reversed`, the data moves the other way. */
static PyObject *gather(TorchCall *call, const Span *own, const Span *all, bool is_reversed) {
    CallState *group = call->group;
    ChannelHandle *handle = (ChannelHandle *)group->transport;
    const bool is_root = call->root == EVERYONE || call->root == group->rank;
    Alltoallv streams;
    Stream in[MAX_RANKS], *of_own = is_reversed ? in : streams.out, *of_all = is_reversed ? streams.out : in;
    alltoallv_begin(&streams, call->list.signature, !is_reversed);
    for (int rank = 0; rank < group->size; rank++) {
        of_own[rank] = call->root == EVERYONE || call->root == rank ? stream_of(own) : (Stream){0};
        of_all[rank] = is_root ? stream_of(&all[rank]) : (Stream){0};
    }
    return count_exchange(group, outcome_of(WITHOUT_GIL(handle, channel_alltoallv(&handle->channel, &streams, in))));
}

/* The target lists this rank's tensor and then, on a root, a tensor for each rank. */
static PyObject *run_with_list(TorchCall *call) {
    TensorList *list = &call->list;
    const uint64_t seed = list->signature;
    const size_t others = call->root == EVERYONE || call->root == call->group->rank ? (size_t)call->group->size : 0;
    if (!tensor_list_read(list, call->target, call->kind) || list->count != 1 + others) return not_implemented();
    const Entry *own = list->entries;
    Span all[MAX_RANKS];
    for (size_t rank = 0; rank < others; rank++) {
        const Entry *item = own + 1 + rank;
        if (item->row_hash != own->row_hash || item->rows != own->rows || !item->span.size) return not_implemented();
        all[rank] = item->span;
    }
    list->signature = seed, list->bytes = own->span.size * (call->kind == SCATTERED ? others : 1);
    mix_entry(&list->signature, own);
    PyObject *outcome = gather(call, &own->span, all, call->kind == SCATTERED);
    if (outcome == Py_True &&
        !(call->kind == SCATTERED ? mark_written(own, own + 1) : mark_written(own + 1, own + 1 + others)))
        Py_CLEAR(outcome);
    return outcome;
}

/* Returns a new tensor like `own`, but with this many rows, and finds its memory. */
static PyObject *allocate_rows(const Entry *own, int64_t rows, TensorList *list) {
    Layout layout;
    PyObject *shape = torch.table->get_layout(own->tensor, &layout) ? NULL : Py_BuildValue("[L]", (long long)rows);
    for (int axis = 1; shape && axis < layout.ndim; axis++)
        if (!append_new(shape, PyLong_FromLongLong(layout.shape[axis]))) Py_CLEAR(shape);
    PyObject *tensor = shape ? CALL_METHOD(own->tensor, "new_empty", shape) : NULL;
    Py_XDECREF(shape);
    if (tensor && !(tensor_list_read(list, tensor, TENSOR) && list->entries->row_hash == own->row_hash))
        Py_CLEAR(tensor);
    return tensor;
}

/* Gathers the numbers of rows, and then the rows. The result is allocated first, for equal numbers, since a torch mode
 * may make that impossible, and the call can be declined only before its first exchange. */
static PyObject *run_on_rows(TorchCall *call) {
    TensorList *list = &call->list, results[2] = {{0}, {0}}, *result = results;
    const uint64_t seed = list->signature;
    if (!tensor_list_read(list, call->target, ROWS)) return not_implemented();
    const Entry *own = list->entries;
    const int size = call->group->size;
    int64_t rows = llabs(own->rows), counts[MAX_RANKS], total = 0;
    Span all[MAX_RANKS];
    for (int rank = 0; rank < size; rank++) all[rank] = (Span){(char *)&counts[rank], sizeof rows};
    list->signature = seed + own->row_hash;
    PyObject *joined = allocate_rows(own, size * rows, result);
    PyObject *outcome = joined ? gather(call, &(Span){(char *)&rows, sizeof rows}, all, false) : not_implemented();
    if (outcome == Py_True) {
        for (int rank = 0; rank < size; rank++) total += counts[rank];
        if (total != size * rows) Py_DECREF(joined), joined = allocate_rows(own, total, ++result);
        Py_CLEAR(outcome);
        if (!joined && !PyErr_Occurred()) value_error("the tensor was changed during the call");
        for (int rank = 0; joined && rank < size; rank++)
            all[rank] = (Span){rank ? all[rank - 1].data + all[rank - 1].size : result->entries->span.data,
                               own->span.size / (size_t)rows * (size_t)counts[rank]};
        if (joined) outcome = gather(call, &own->span, all, false);
    }
    tensor_list_release(&results[0]), tensor_list_release(&results[1]);
    return on_success(outcome, joined);
}

/* ---- Entry points ---- */

static PyObject *run_call(CallState *group, void *context, size_t *bytes) {
    TorchCall *call = context;
    PyObject *outcome;
    if (!read_argument(call) || (call->kind >= ROWS && !has_channel(group))) outcome = not_implemented();
    else if (call->kind >= ROWS) outcome = (call->kind == ROWS ? run_on_rows : run_with_list)(call);
    else if (call->kind != VALUE) outcome = run_in_place(call);
    else if (PyFloat_Check(call->target) || PyLong_CheckExact(call->target)) outcome = run_on_number(call);
    else outcome = run_on_tensor(call);
    *bytes = call->list.bytes;
    return outcome;
}

static PyObject *py_try_collective(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 6 || !torch.table) return value_error("see _native.pyi");
    if (!is_usual_mode()) return not_implemented();
    PyObject *name = args[0], *op = args[2], *tag = args[3];
    TorchCall call = {current_group(), args[4], args[5], op, (Kind)PyLong_AsLong(args[1]),
                      .op = op == Py_None ? COPIED : (int)PyLong_AsLong(op)};
    if (!call.group) return NULL;
    TensorList *list = &call.list;
    list->signature = (uint64_t)call.group->rejected_calls;
    if (tag != Py_None) mix_number(&list->signature, PyLong_AsUnsignedLongLongMask(tag));
    else list->mixes_labels = call.group->size > 1 && call.kind <= STATE;
    mix_name(&list->signature, name);
    mix_number(&list->signature, (uint64_t)call.op);
    PyObject *outcome = run_in_frame(call.group, name, run_call, &call);
    tensor_list_release(list);
    Py_DECREF(call.group);
    return outcome;
}

static PyObject *py_register_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    Torch known;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OO!O!O!O!O!O!OOOOO!O!O", &capsule, &PyType_Type, &known.tensor, &PyType_Type,
                          &known.parameter, &PyType_Type, &known.module, &PyType_Type, &known.optimizer,
                          &PyType_Type, &known.script_object, &PyType_Type, &known.storage,
                          &known.detach, &known.clone, &known.increment_version,
                          &known.module_getattr, &PyList_Type, &known.mode_checks, &PyDict_Type, &known.labels,
                          &known.label_synced))
        return NULL;
    known.table = PyCapsule_IsValid(capsule, DLPACK_CAPSULE) ? PyCapsule_GetPointer(capsule, DLPACK_CAPSULE) : NULL;
    if (!known.table || known.table->major != DLPACK_MAJOR || !known.table->get_layout) Py_RETURN_FALSE;
    Py_INCREF(args); /* never released, so the borrowed references stay valid */
    torch = known;
    if (look_up_torch_methods()) Py_RETURN_TRUE;
    torch.table = NULL;
    return NULL;
}

PyMethodDef torch_functions[] = {
    {"register_torch", py_register_torch, METH_VARARGS, NULL},
    {"try_collective", FASTCALL(py_try_collective)},
    {NULL, NULL, 0, NULL},
};
