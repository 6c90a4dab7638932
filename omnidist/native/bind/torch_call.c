/* A whole collective in C, from the user's target to the result. */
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

static PyObject *unfinished(Status status) { return status == MISMATCH ? Py_NewRef(Py_None) : NULL; }

/* The source of a broadcast, or the weight of a reduction. */
static bool read_argument(Exchange *exchange, Message *message, PyObject *argument, long size) {
    if (exchange->op == BROADCAST) {
        long source = PyLong_CheckExact(argument) ? PyLong_AsLong(argument) : -1;
        message_mix(message, (uint64_t)(exchange->source = (int)source));
        return source >= 0 && source < size;
    }
    message_mix(message, argument == Py_None);
    if (argument == Py_None) exchange->weight = 1;
    else if (PyLong_CheckExact(argument)) exchange->weight = PyLong_AsDouble(argument);
    else if (PyFloat_Check(argument)) exchange->weight = PyFloat_AsDouble(argument);
    return exchange->weight > 0 && isfinite(exchange->weight);
}

/* Whether the message can be exchanged as it lies. */
static bool choose_type(Exchange *exchange, const Message *message) {
    Dtype dtype = message->dtype;
    if (exchange->op == BROADCAST) return true;
    if (dtype.kind == DLPACK_FLOAT && dtype.bits >= 32) exchange->type = dtype.bits == 32 ? FLOAT32 : FLOAT64;
    else if (dtype.kind == DLPACK_INT && dtype.bits == 64) exchange->type = INT64;
    else return false;
    return !message->mixed && fold_supports(exchange->type, exchange->op);
}

static Status exchange_in_python(const Exchange *exchange, const Message *message) {
    unsigned long long signature = message->signature;
    PyObject *spans = list_of_spans(message), *answer = NULL;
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

static Status run(const Exchange *exchange, const Message *message) {
    Handle *handle;
    Status status;
    double total_weight;
    if (!PyCapsule_CheckExact(exchange->transport)) return exchange_in_python(exchange, message);
    if (!usable_handle(exchange->transport, &handle)) return ABORTED;
    Channel *channel = &handle->channel;
    WITHOUT_GIL(handle, status,
                exchange->op == BROADCAST
                    ? channel_broadcast(channel, message->signature, message->spans, message->bytes, exchange->source)
                    : channel_reduce(channel, message->signature, message->spans, message->spans, message->bytes,
                                     exchange->type, exchange->op, exchange->weight, EVERYONE, &total_weight));
    return status;
}

static PyObject *in_place(Exchange *exchange, Message *message, PyObject *target, Kind kind) {
    if (!message_read(message, target, kind) || !choose_type(exchange, message)) return declined();
    Status status = run(exchange, message);
    if (status != DONE) return unfinished(status);
    /* Writing by pointer goes unseen by autograd, which could then use a stale saved tensor. */
    PyObject *done = PyObject_CallFunctionObjArgs(torch.increment_version, message->tensors, NULL);
    Py_XDECREF(done);
    if (done && exchange->op == BROADCAST && message->lacks_labels) {
        done = PyObject_CallFunctionObjArgs(torch.label_synced, message->members, NULL);
        Py_XDECREF(done);
    }
    return done ? PyLong_FromSize_t(message->bytes) : NULL;
}

static PyObject *of_tensor(Exchange *exchange, Message *message, PyObject *tensor) {
    Message original = {0}; /* read first, since torch itself would crash on freed storage */
    bool understood = message_read(&original, tensor, VALUE) && choose_type(exchange, &original);
    PyObject *detached = understood ? PyObject_CallFunctionObjArgs(torch.detach, tensor, NULL) : NULL;
    PyObject *copy = detached ? PyObject_CallFunctionObjArgs(torch.clone, detached, NULL) : NULL, *answer;
    if (copy && message_read(message, copy, VALUE) && choose_type(exchange, message)) {
        Status status = run(exchange, message);
        answer = status == DONE ? Py_NewRef(copy) : unfinished(status);
    } else {
        answer = declined();
    }
    Py_XDECREF(copy);
    Py_XDECREF(detached);
    message_release(&original);
    return answer;
}

typedef struct {
    Managed managed;
    union { double real; int64_t whole; };
} Scalar;

static void free_scalar(Managed *managed) { free(managed); }

static PyObject *of_number(Exchange *exchange, const Message *seed, PyObject *number) {
    Scalar scalar = {.managed = {.major = DLPACK_MAJOR, .release = free_scalar}};
    bool is_real = PyFloat_Check(number);
    if (is_real) scalar.real = PyFloat_AsDouble(number);
    else if ((scalar.whole = PyLong_AsLongLong(number)) == -1 && PyErr_Occurred()) return declined();
    else if ((is_real = exchange->op == MEAN)) scalar.real = (double)scalar.whole;

    Span span = {(char *)&scalar.real, sizeof scalar.real};
    Message message = {.signature = seed->signature, .spans = &span, .count = 1, .bytes = span.size,
                       .dtype = {is_real ? DLPACK_FLOAT : DLPACK_INT, 64, 1}};
    static int64_t no_axes;
    Layout layout = {.device = DLPACK_CPU, .dtype = message.dtype, .shape = &no_axes, .strides = &no_axes};
    message_mix_layout(&message, &layout);
    message_mix(&message, span.size);
    if (!choose_type(exchange, &message)) return declined();
    Status status = run(exchange, &message);
    if (status != DONE) return unfinished(status);

    Scalar *kept = malloc(sizeof *kept);
    if (!kept) return PyErr_NoMemory();
    *kept = scalar;
    layout.data = (char *)&kept->real;
    kept->managed.layout = layout;
    void *result;
    return torch.table->adopt(&kept->managed, &result) ? NULL : result;
}

PyObject *py_attempt(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 9 || !torch.table) return PyErr_SetString(PyExc_TypeError, "see _native.pyi"), NULL;
    long size = PyLong_AsLong(args[1]), rejected_calls = PyLong_AsLong(args[2]), kind = PyLong_AsLong(args[4]);
    Exchange exchange = {args[0], args[5], .op = args[5] == Py_None ? BROADCAST : (int)PyLong_AsLong(args[5])};
    if (PyErr_Occurred()) return NULL;
    PyObject *target = args[6], *answer;
    Message message = {.signature = (uint64_t)rejected_calls};
    if (args[8] != Py_None) message_mix(&message, PyLong_AsUnsignedLongLongMask(args[8]));
    else message.mixes_labels = size > 1 && (kind == GRADIENTS || kind == STATE);
    message_mix_name(&message, args[3]);
    message_mix(&message, (uint64_t)exchange.op);

    if (!read_argument(&exchange, &message, args[7], size)) answer = declined();
    else if (kind != VALUE) answer = in_place(&exchange, &message, target, (Kind)kind);
    else if (PyFloat_Check(target) || PyLong_CheckExact(target)) answer = of_number(&exchange, &message, target);
    else answer = of_tensor(&exchange, &message, target);
    message_release(&message);
    return answer;
}

PyObject *py_know_torch(PyObject *Py_UNUSED(module), PyObject *args) {
    Torch known;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "OO!O!O!O!O!OOOO!O", &capsule, &PyType_Type, &known.tensor, &PyType_Type,
                          &known.parameter, &PyType_Type, &known.module, &PyType_Type, &known.optimizer,
                          &PyType_Type, &known.script_object, &known.detach, &known.clone,
                          &known.increment_version, &PyDict_Type, &known.labels, &known.label_synced))
        return NULL;
    known.table = PyCapsule_IsValid(capsule, DLPACK_CAPSULE) ? PyCapsule_GetPointer(capsule, DLPACK_CAPSULE) : NULL;
    if (!known.table || known.table->major != DLPACK_MAJOR || !known.table->describe) return Py_NewRef(Py_False);
    Py_INCREF(args); /* for good */
    torch = known;
    if (!message_prepare()) return torch.table = NULL, NULL;
    return Py_NewRef(Py_True);
}
