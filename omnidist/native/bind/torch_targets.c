#include "torch_targets.h"

#include <string.h>

#define MAX_TENSORS 100000 /* as in arrays/plan.py */
#define MAX_VISITS (4 * MAX_TENSORS)
#define MAX_DEPTH 64 /* ends the walk of a module that holds itself */

Torch torch;

/* The first four are the methods of a module that the walk stands in for. */
enum { NAMED_MODULES, PARAMETERS, NAMED_PARAMETERS, NAMED_BUFFERS, METHODS,
       MODULE_TABLE = METHODS, PARAMETER_TABLE, BUFFER_TABLE, GROUPS, GROUP_TENSORS, GROUP_NAMES,
       GRAD, IS_NEG, STORAGE, STORAGE_ADDRESS, STORAGE_LENGTH, NAMES };
static const char *const spellings[NAMES] = {
    "named_modules", "parameters", "named_parameters", "named_buffers",
    "_modules", "_parameters", "_buffers", "param_groups", "params", "param_names",
    "grad", "is_neg", "untyped_storage", "data_ptr", "nbytes"};
static PyObject *names[NAMES], *module_methods[METHODS], *is_neg, *storage_of;

bool message_prepare(void) {
    for (int name = 0; name < NAMES; name++)
        if (!(names[name] = PyUnicode_InternFromString(spellings[name]))) return false;
    for (int name = 0; name < METHODS; name++)
        if (!(module_methods[name] = PyObject_GetAttr(torch.module, names[name]))) return false;
    return (is_neg = PyObject_GetAttr(torch.tensor, names[IS_NEG])) &&
           (storage_of = PyObject_GetAttr(torch.tensor, names[STORAGE]));
}

/* ---- The signature ---- */

void message_mix(Message *message, uint64_t term) {
    uint64_t product = (message->signature + term + 1) * 0x9E3779B97F4A7C15;
    message->signature = product ^ product >> 29;
}

void message_mix_name(Message *message, PyObject *name) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    if (!text) PyErr_Clear(), length = 0; /* torch would make no name of it either */
    message_mix(message, (uint64_t)length);
    for (Py_ssize_t at = 0; at < length; at++) message_mix(message, (unsigned char)text[at]);
}

void message_mix_layout(Message *message, const Layout *layout) {
    message_mix(message, (uint64_t)layout->ndim << 16 | layout->dtype.kind << 8 | layout->dtype.bits);
    for (int axis = 0; axis < layout->ndim; axis++) message_mix(message, (uint64_t)layout->shape[axis]);
}

/* ---- The walk, in the order of arrays/modules.py. Python code may run at any look-up, so it
 * holds a reference to whatever it is looking at. ---- */

typedef struct {
    Message *message;
    Kind kind;
    int table; /* PARAMETER_TABLE or BUFFER_TABLE */
    int depth;
} Walk;
typedef bool Visit(Walk walk, PyObject *item);

/* A subclass may answer for its shape or its address in any way it likes. */
static bool is_plain(PyObject *item) {
    return (PyObject *)Py_TYPE(item) == torch.parameter || (PyObject *)Py_TYPE(item) == torch.tensor;
}

static bool keeps_method(PyObject *module, int name) {
    PyObject *method = PyObject_GetAttr((PyObject *)Py_TYPE(module), names[name]);
    Py_XDECREF(method);
    return method == module_methods[name];
}

static bool visit_deeper(Walk walk, PyObject *borrowed, Visit *visit) {
    if (++walk.depth > MAX_DEPTH || ++walk.message->visits > MAX_VISITS) return false;
    Py_INCREF(borrowed);
    bool understood = visit(walk, borrowed);
    Py_DECREF(borrowed);
    return understood;
}

static bool visit_items(Walk walk, PyObject *sequence, Visit *visit) {
    if (!sequence || !(PyList_CheckExact(sequence) || PyTuple_CheckExact(sequence))) return false;
    PyObject *items = PySequence_Tuple(sequence);
    bool understood = items != NULL;
    for (Py_ssize_t at = 0; understood && at < PyTuple_Size(items); at++)
        understood = visit_deeper(walk, PyTuple_GetItem(items, at), visit);
    Py_XDECREF(items);
    return understood;
}

static bool visit_table(Walk walk, PyObject *module, int name, Visit *visit) {
    PyObject *table = PyObject_GenericGetAttr(module, names[name]), *key, *value;
    if (table && PyDict_Check(table) && !PyDict_CheckExact(table)) { /* It has an order of its own. */
        PyObject *ordered = table;
        table = PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, ordered, NULL);
        Py_DECREF(ordered);
    }
    bool understood = table && PyDict_CheckExact(table);
    for (Py_ssize_t at = 0; understood && PyDict_Next(table, &at, &key, &value);) {
        if (value == Py_None) continue;
        message_mix_name(walk.message, key);
        understood = visit_deeper(walk, value, visit);
    }
    message_mix(walk.message, (uint64_t)name);
    Py_XDECREF(table);
    return understood;
}

static bool mix_label(Message *message, PyObject *tensor) {
    PyObject *id = PyLong_FromVoidPtr(tensor), *label = id ? PyDict_GetItem(torch.labels, id) : NULL;
    Py_XDECREF(id);
    message_mix(message, label ? PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(label, 0)) : 0);
    message->lacks_labels |= !label;
    return id != NULL;
}

static bool visit_tensor(Walk walk, PyObject *tensor) {
    bool has_label = walk.message->mixes_labels && walk.table == PARAMETER_TABLE;
    return is_plain(tensor) && (!has_label || mix_label(walk.message, tensor)) &&
           !PyList_Append(walk.message->members, tensor);
}

/* A quantized layer keeps its weights in such an object, and in neither of its tables. */
static bool has_script_object(PyObject *module) {
    PyObject *attributes = PyObject_GenericGetDict(module, NULL), *value;
    bool found = !attributes;
    for (Py_ssize_t at = 0; !found && PyDict_Next(attributes, &at, NULL, &value);)
        found = (PyObject *)Py_TYPE(value) == torch.script_object;
    Py_XDECREF(attributes);
    return found;
}

static bool visit_module(Walk walk, PyObject *module) {
    if (walk.table == BUFFER_TABLE && has_script_object(module)) return false;
    return keeps_method(module, NAMED_MODULES) && visit_table(walk, module, walk.table, visit_tensor) &&
           visit_table(walk, module, MODULE_TABLE, visit_module);
}

static bool visit_name(Walk walk, PyObject *name) { return message_mix_name(walk.message, name), true; }

static bool visit_group(Walk walk, PyObject *group) {
    if (!PyDict_CheckExact(group)) return false;
    PyObject *labels = PyDict_GetItem(group, names[GROUP_NAMES]);
    return (!labels || visit_items(walk, labels, visit_name)) &&
           visit_items(walk, PyDict_GetItem(group, names[GROUP_TENSORS]), visit_tensor);
}

static bool visit_target(Walk walk, PyObject *target) {
    if (is_plain(target)) return visit_tensor(walk, target);
    if (PyType_IsSubtype(Py_TYPE(target), (PyTypeObject *)torch.module)) {
        if (!keeps_method(target, PARAMETERS) || !keeps_method(target, NAMED_PARAMETERS) ||
            !visit_module(walk, target))
            return false;
        walk.table = BUFFER_TABLE;
        return walk.kind != STATE || (keeps_method(target, NAMED_BUFFERS) && visit_module(walk, target));
    }
    if (!PyType_IsSubtype(Py_TYPE(target), (PyTypeObject *)torch.optimizer))
        return visit_items(walk, target, visit_target);
    PyObject *groups = PyObject_GetAttr(target, names[GROUPS]);
    bool understood = visit_items(walk, groups, visit_group);
    Py_XDECREF(groups);
    return understood;
}

/* ---- Layouts ---- */

/* DLPack cannot say that a view is conjugated, and passes 4-bit integers off as bytes. */
static bool is_unambiguous(Dtype dtype) {
    return dtype.lanes == 1 && dtype.kind != DLPACK_COMPLEX && (dtype.bits >= 16 || dtype.kind == DLPACK_BOOL);
}

/* False unless the elements lie in logical order, without gaps. */
static bool find_span(const Layout *layout, Span *span) {
    size_t elements = 1;
    bool is_contiguous = true;
    for (int axis = layout->ndim - 1; axis >= 0; axis--) {
        if (layout->shape[axis] > 1 && layout->strides) is_contiguous &= (size_t)layout->strides[axis] == elements;
        elements *= (size_t)layout->shape[axis];
    }
    *span = (Span){(char *)((size_t)layout->data + layout->offset), elements * (layout->dtype.bits / 8)};
    return is_contiguous || !elements;
}

static size_t ask(PyObject *storage, int name) {
    PyObject *answer = PyObject_CallMethodObjArgs(storage, names[name], NULL);
    size_t number = answer ? PyLong_AsSize_t(answer) : 0;
    Py_XDECREF(answer);
    return PyErr_Occurred() ? 0 : number;
}

PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span) {
    PyObject *negated = PyObject_CallFunctionObjArgs(is_neg, tensor, NULL);
    Py_XDECREF(negated);
    PyObject *storage = negated == Py_False ? PyObject_CallFunctionObjArgs(storage_of, tensor, NULL) : NULL;
    if (!storage) return NULL;
    /* It may have been freed or shrunk under its tensor, or have no memory at all. */
    size_t start = ask(storage, STORAGE_ADDRESS), length = start ? ask(storage, STORAGE_LENGTH) : 0;
    if (PyErr_Occurred() || torch.table->describe(tensor, layout) || layout->device != DLPACK_CPU || !find_span(layout, span) ||
        (span->size && (span->size > length || (size_t)span->data - start > length - span->size)))
        Py_CLEAR(storage);
    return storage;
}

static bool add_tensor(Message *message, PyObject *tensor, Span *span) {
    if (!is_plain(tensor) || PyList_Append(message->tensors, tensor)) return false;
    Layout layout;
    PyObject *storage = locate_tensor(tensor, &layout, span);
    bool understood = storage && is_unambiguous(layout.dtype) && !PyList_Append(message->storages, storage);
    Py_XDECREF(storage);
    if (!understood) return false;
    message_mix_layout(message, &layout);
    if (!message->dtype.lanes) message->dtype = layout.dtype;
    message->mixed |= memcmp(&message->dtype, &layout.dtype, sizeof(Dtype)) != 0;
    return true;
}

static bool add_gradient(Message *message, PyObject *parameter, Span *span) {
    PyObject *gradient = PyObject_GetAttr(parameter, names[GRAD]);
    message_mix(message, gradient == Py_None);
    bool understood = gradient && (gradient == Py_None || add_tensor(message, gradient, span));
    Py_XDECREF(gradient);
    return understood;
}

/* ---- Overlap ---- */

static int by_address(const void *left, const void *right) {
    const Span *a = *(Span *const *)left, *b = *(Span *const *)right;
    if (a->data != b->data) return (size_t)a->data < (size_t)b->data ? -1 : 1;
    return a < b ? -1 : a > b;
}

/* Empties the spans of a member that has come up before. Any other overlap is not understood. */
static bool drop_repeats(Message *message, Span **sorted) {
    size_t count = 0;
    for (Span *span = message->spans; span < message->spans + message->count; span++)
        if (span->size) sorted[count++] = span;
    qsort(sorted, count, sizeof *sorted, by_address);
    for (size_t at = 1, last = 0; at < count; at++) {
        if ((size_t)sorted[at]->data >= (size_t)sorted[last]->data + sorted[last]->size) {
            last = at;
            continue;
        }
        Py_ssize_t first = sorted[last] - message->spans, repeat = sorted[at] - message->spans;
        if (PyList_GetItem(message->members, first) != PyList_GetItem(message->members, repeat)) return false;
        sorted[at]->size = 0;
    }
    return true;
}

bool message_read(Message *message, PyObject *target, Kind kind) {
    Walk walk = {message, kind, PARAMETER_TABLE, 0};
    if (!(message->members = PyList_New(0)) || !(message->tensors = PyList_New(0)) ||
        !(message->storages = PyList_New(0)) ||
        !(kind == GRADIENTS || kind == STATE ? visit_target : visit_tensor)(walk, target))
        return false;
    size_t count = message->count = (size_t)PyList_Size(message->members);
    /* Behind the spans is the room to sort them in. */
    if (count > MAX_TENSORS || !(message->spans = PyMem_Calloc(count, sizeof(Span) + sizeof(Span *))))
        return false;
    for (size_t at = 0; at < count; at++) {
        PyObject *member = PyList_GetItem(message->members, (Py_ssize_t)at);
        if (!(kind == GRADIENTS ? add_gradient : add_tensor)(message, member, &message->spans[at]))
            return false;
    }
    if (!drop_repeats(message, (Span **)(message->spans + count))) return false;
    for (size_t at = 0; at < count; at++) {
        message_mix(message, message->spans[at].size);
        message->bytes += message->spans[at].size;
    }
    return message->bytes > 0;
}

PyObject *list_of_spans(const Message *message) {
    PyObject *pairs = PyList_New((Py_ssize_t)message->count);
    for (size_t at = 0; pairs && at < message->count; at++) {
        PyObject *pair = pair_of(message->spans[at]);
        if (!pair || PyList_SetItem(pairs, (Py_ssize_t)at, pair)) Py_CLEAR(pairs);
    }
    return pairs;
}

void message_release(Message *message) {
    Py_XDECREF(message->members);
    Py_XDECREF(message->tensors);
    Py_XDECREF(message->storages);
    PyMem_Free(message->spans);
}
