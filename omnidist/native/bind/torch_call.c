/* Runs a whole collective on torch's objects, as the C half of arrays/fastpath.py. */
#include "torch_call.h"

#include <math.h>

#include "torch_targets.h"

#define BROADCAST (-1) /* in place of an operation */

typedef struct {
    PyObject *transport; /* a channel's capsule, or else an object with the methods of `Transport` */
    PyObject *given_op;
    int op, source;
    Type type;
    double weight;
} Exchange;

static PyObject *failure_result(Status status) { return status == MISMATCH ? Py_NewRef(Py_None) : NULL; }

/* Reads the source of a broadcast, or the weight of a reduction. Returns whether it is usable. */
static bool read_argument(Exchange *exchange, TensorList *list, PyObject *argument, long size) {
    if (exchange->op == BROADCAST) {
        long source = PyLong_CheckExact(argument) ? PyLong_AsLong(argument) : -1;
        mix_number(list, (uint64_t)(exchange->source = (int)source));
        return source >= 0 && source < size;
    }
    mix_number(list, argument == Py_None);
    if (argument == Py_None) exchange->weight = 1;
    else if (PyLong_CheckExact(argument)) exchange->weight = PyLong_AsDouble(argument);
    else if (PyFloat_Check(argument)) exchange->weight = PyFloat_AsDouble(argument);
    return exchange->weight > 0 && isfinite(exchange->weight);
}

/* Chooses the reduction's type. Returns whether the tensors can be exchanged without conversion. */
static bool choose_type(Exchange *exchange, const TensorList *list) {
    Dtype dtype = list->dtype;
    if (exchange->op == BROADCAST) return true;
    if (dtype.kind == DLPACK_FLOAT && dtype.bits >= 32) exchange->type = dtype.bits == 32 ? FLOAT32 : FLOAT64;
    else if (dtype.kind == DLPACK_INT && dtype.bits == 64) exchange->type = INT64;
    else return false;
    return !list->mixed && can_reduce(exchange->type, exchange->op);
}

static Status exchange_in_python(const Exchange *exchange, const TensorList *list) {
    unsigned long long signature = list->signature;
    PyObject *spans = spans_to_pairs(list), *answer = NULL;
    if (spans && exchange->op == BROADCAST)
        answer = PyObject_CallMethod(exchange->transport, "broadcast", "KOi", signature, spans, exchange->source);
    else if (spans)
        answer = PyObject_CallMethod(exchange->transport, "reduce", "KOiOdi", signature, spans,
                                     exchange->type, exchange->given_op, exchange->weight, EVERYONE);
    Status status = !answer ? ABORTED : answer == Py_None || answer == Py_False ? MISMATCH : DONE;
    Py_XDECREF(answer);
    Py_XDECREF(spans);
    return status;
}

static Status run_exchange(const Exchange *exchange, const TensorList *list) {
    ChannelHandle *handle;
    Status status;
    double total_weight;
    if (!PyCapsule_CheckExact(exchange->transport)) return exchange_in_python(exchange, list);
    if (!parse_ready_handle(exchange->transport, &handle)) return ABORTED;
    Channel *channel = &handle->channel;
    WITHOUT_GIL(handle, status,
                exchange->op == BROADCAST
                    ? channel_broadcast(channel, list->signature, list->spans, list->bytes, exchange->source)
                    : channel_reduce(channel, list->signature, list->spans, list->spans, list->bytes,
                                     exchange->type, exchange->op, exchange->weight, EVERYONE, &total_weight));
    return status;
}

static PyObject *run_in_place(Exchange *exchange, TensorList *list, PyObject *target, Kind kind) {
    if (!tensor_list_read(list, target, kind) || !choose_type(exchange, list)) return not_implemented();
    Status status = run_exchange(exchange, list);
    if (status != DONE) return failure_result(status);
    /* Autograd does not see writes through a pointer, and could then use a stale saved tensor. */
    PyObject *done = PyObject_CallFunctionObjArgs(torch.increment_version, list->tensors, NULL);
    Py_XDECREF(done);
    if (done && exchange->op == BROADCAST && list->lacks_labels) {
        done = PyObject_CallFunctionObjArgs(torch.label_synced, list->members, NULL);
        Py_XDECREF(done);
    }
    return done ? PyLong_FromSize_t(list->bytes) : NULL;
}

static PyObject *run_on_tensor(Exchange *exchange, TensorList *list, PyObject *tensor) {
    TensorList original = {0}; /* Check the tensor before cloning it, since torch would crash on freed storage. */
    bool ok = tensor_list_read(&original, tensor, VALUE) && choose_type(exchange, &original);
    PyObject *detached = ok ? PyObject_CallFunctionObjArgs(torch.detach, tensor, NULL) : NULL;
    PyObject *copy = detached ? PyObject_CallFunctionObjArgs(torch.clone, detached, NULL) : NULL, *answer;
    if (copy && tensor_list_read(list, copy, VALUE) && choose_type(exchange, list)) {
        Status status = run_exchange(exchange, list);
        answer = status == DONE ? Py_NewRef(copy) : failure_result(status);
    } else {
        answer = not_implemented();
    }
    Py_XDECREF(copy);
    Py_XDECREF(detached);
    tensor_list_release(&original);
    return answer;
}

typedef struct {
    Managed managed;
    union { double real; int64_t integer; };
} Scalar;

static void free_scalar(Managed *managed) { free(managed); }

static PyObject *run_on_number(Exchange *exchange, const TensorList *seed, PyObject *number) {
    Scalar scalar = {.managed = {.major = DLPACK_MAJOR, .release = free_scalar}};
    bool is_real = PyFloat_Check(number);
    if (is_real) scalar.real = PyFloat_AsDouble(number);
    else if ((scalar.integer = PyLong_AsLongLong(number)) == -1 && PyErr_Occurred()) return not_implemented();
    else if ((is_real = exchange->op == MEAN)) scalar.real = (double)scalar.integer;

    Span span = {(char *)&scalar.real, sizeof scalar.real};
    TensorList list = {.signature = seed->signature, .spans = &span, .count = 1, .bytes = span.size,
                       .dtype = {is_real ? DLPACK_FLOAT : DLPACK_INT, 64, 1}};
    static int64_t no_axes;
    Layout layout = {.device = DLPACK_CPU, .dtype = list.dtype, .shape = &no_axes, .strides = &no_axes};
    mix_layout(&list, &layout);
    mix_number(&list, span.size);
    if (!choose_type(exchange, &list)) return not_implemented();
    Status status = run_exchange(exchange, &list);
    if (status != DONE) return failure_result(status);

    Scalar *kept = malloc(sizeof *kept);
    if (!kept) return PyErr_NoMemory();
    *kept = scalar;
    layout.data = (char *)&kept->real;
    kept->managed.layout = layout;
    void *result;
    return torch.table->to_tensor(&kept->managed, &result) ? NULL : result;
}

PyObject *py_try_collective(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 9 || !torch.table) return PyErr_SetString(PyExc_TypeError, "see _native.pyi"), NULL;
    long size = PyLong_AsLong(args[1]), rejected_calls = PyLong_AsLong(args[2]), kind = PyLong_AsLong(args[4]);
    Exchange exchange = {args[0], args[5], .op = args[5] == Py_None ? BROADCAST : (int)PyLong_AsLong(args[5])};
    if (PyErr_Occurred()) return NULL;
    PyObject *target = args[6], *answer;
    TensorList list = {.signature = (uint64_t)rejected_calls};
    if (args[8] != Py_None) mix_number(&list, PyLong_AsUnsignedLongLongMask(args[8]));
    else list.mixes_labels = size > 1 && (kind == GRADIENTS || kind == STATE);
    mix_name(&list, args[3]);
    mix_number(&list, (uint64_t)exchange.op);

    if (!read_argument(&exchange, &list, args[7], size)) answer = not_implemented();
    else if (kind != VALUE) answer = run_in_place(&exchange, &list, target, (Kind)kind);
    else if (PyFloat_Check(target) || PyLong_CheckExact(target)) answer = run_on_number(&exchange, &list, target);
    else answer = run_on_tensor(&exchange, &list, target);
    tensor_list_release(&list);
    return answer;
}

PyObject *py_register_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    Torch known;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OO!O!O!O!O!OOOO!O", &capsule, &PyType_Type, &known.tensor, &PyType_Type,
                          &known.parameter, &PyType_Type, &known.module, &PyType_Type, &known.optimizer,
                          &PyType_Type, &known.script_object, &known.detach, &known.clone,
                          &known.increment_version, &PyDict_Type, &known.labels, &known.label_synced))
        return NULL;
    known.table = PyCapsule_IsValid(capsule, DLPACK_CAPSULE) ? PyCapsule_GetPointer(capsule, DLPACK_CAPSULE) : NULL;
    if (!known.table || known.table->major != DLPACK_MAJOR || !known.table->get_layout) return Py_NewRef(Py_False);
    Py_INCREF(args); /* never released, so the borrowed references stay valid */
    torch = known;
    if (!look_up_torch_names()) return torch.table = NULL, NULL;
    return Py_NewRef(Py_True);
}
