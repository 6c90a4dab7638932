/* Walks a module, optimizer or tensor to find its memory, and computes the call's signature. */
#include "torch_targets.h"

#include <string.h>

#define MAX_TENSORS 100000 /* as in calls/signature.py */
#define MAX_VISITS (4 * MAX_TENSORS)
#define MAX_DEPTH 64 /* ends the walk of a module that contains itself */

Torch torch;

/* The first four name the methods of nn.Module that the walk imitates. The walk fails if a module overrides one. */
enum { NAMED_MODULES, PARAMETERS, NAMED_PARAMETERS, NAMED_BUFFERS, METHODS,
       MODULE_TABLE = METHODS, PARAMETER_TABLE, BUFFER_TABLE, GROUPS, GROUP_TENSORS, GROUP_NAMES,
       GRAD, IS_NEG, STORAGE, STORAGE_ADDRESS, STORAGE_LENGTH, NAMES };
static const char *const spellings[NAMES] = {
    "named_modules", "parameters", "named_parameters", "named_buffers",
    "_modules", "_parameters", "_buffers", "param_groups", "params", "param_names",
    "grad", "is_neg", "untyped_storage", "data_ptr", "nbytes"};
static PyObject *names[NAMES], *module_methods[METHODS], *is_neg, *storage_of;

bool look_up_torch_names(void) {
    for (int name = 0; name < NAMES; name++)
        if (!(names[name] = PyUnicode_InternFromString(spellings[name]))) return false;
    for (int name = 0; name < METHODS; name++)
        if (!(module_methods[name] = PyObject_GetAttr(torch.module, names[name]))) return false;
    return (is_neg = PyObject_GetAttr(torch.tensor, names[IS_NEG])) &&
           (storage_of = PyObject_GetAttr(torch.tensor, names[STORAGE]));
}

/* ---- The signature ---- */

void mix_number(TensorList *list, uint64_t term) {
    uint64_t product = (list->signature + term + 1) * 0x9E3779B97F4A7C15;
    list->signature = product ^ product >> 29;
}

void mix_name(TensorList *list, PyObject *name) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    if (!text) PyErr_Clear(), length = 0; /* Count it as empty: torch could not use it as a name either. */
    mix_number(list, (uint64_t)length);
    for (Py_ssize_t at = 0; at < length; at++) mix_number(list, (unsigned char)text[at]);
}

void mix_layout(TensorList *list, const Layout *layout) {
    mix_number(list, (uint64_t)layout->ndim << 16 | layout->dtype.kind << 8 | layout->dtype.bits);
    for (int axis = 0; axis < layout->ndim; axis++) mix_number(list, (uint64_t)layout->shape[axis]);
}

/* ---- The walk visits the tensors in the same order as arrays/modules.py. Any look-up may run Python code, so the walk
 * holds a reference to the object that it is visiting. ---- */

typedef struct {
    TensorList *list;
    Kind kind;
    int table; /* PARAMETER_TABLE or BUFFER_TABLE */
    int depth;
} Walk;
typedef bool Visit(Walk walk, PyObject *item);

/* Accepts exactly a Tensor or a Parameter. A subclass may report any shape or address. */
static bool is_plain(PyObject *item) {
    return (PyObject *)Py_TYPE(item) == torch.parameter || (PyObject *)Py_TYPE(item) == torch.tensor;
}

static bool inherits_method(PyObject *module, int name) {
    PyObject *method = PyObject_GetAttr((PyObject *)Py_TYPE(module), names[name]);
    Py_XDECREF(method);
    return method == module_methods[name];
}

static bool visit_deeper(Walk walk, PyObject *borrowed, Visit *visit) {
    if (++walk.depth > MAX_DEPTH || ++walk.list->visits > MAX_VISITS) return false;
    Py_INCREF(borrowed);
    bool ok = visit(walk, borrowed);
    Py_DECREF(borrowed);
    return ok;
}

static bool visit_items(Walk walk, PyObject *sequence, Visit *visit) {
    if (!sequence || !(PyList_CheckExact(sequence) || PyTuple_CheckExact(sequence))) return false;
    PyObject *items = PySequence_Tuple(sequence);
    bool ok = items != NULL;
    for (Py_ssize_t at = 0; ok && at < PyTuple_Size(items); at++)
        ok = visit_deeper(walk, PyTuple_GetItem(items, at), visit);
    Py_XDECREF(items);
    return ok;
}

static bool visit_table(Walk walk, PyObject *module, int name, Visit *visit) {
    PyObject *table = PyObject_GenericGetAttr(module, names[name]), *key, *value;
    if (table && PyDict_Check(table) && !PyDict_CheckExact(table)) { /* A subclass may keep its own order. */
        PyObject *ordered = table;
        table = PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, ordered, NULL);
        Py_DECREF(ordered);
    }
    bool ok = table && PyDict_CheckExact(table);
    for (Py_ssize_t at = 0; ok && PyDict_Next(table, &at, &key, &value);) {
        if (value == Py_None) continue;
        mix_name(walk.list, key);
        ok = visit_deeper(walk, value, visit);
    }
    mix_number(walk.list, (uint64_t)name);
    Py_XDECREF(table);
    return ok;
}

static bool mix_label(TensorList *list, PyObject *tensor) {
    PyObject *id = PyLong_FromVoidPtr(tensor), *label = id ? PyDict_GetItem(torch.labels, id) : NULL;
    Py_XDECREF(id);
    mix_number(list, label ? PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(label, 0)) : 0);
    list->lacks_labels |= !label;
    return id != NULL;
}

static bool visit_tensor(Walk walk, PyObject *tensor) {
    bool has_label = walk.list->mixes_labels && walk.table == PARAMETER_TABLE;
    return is_plain(tensor) && (!has_label || mix_label(walk.list, tensor)) &&
           !PyList_Append(walk.list->members, tensor);
}

/* A quantized layer keeps its weights in a ScriptObject, not among its parameters or buffers. */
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
    return inherits_method(module, NAMED_MODULES) && visit_table(walk, module, walk.table, visit_tensor) &&
           visit_table(walk, module, MODULE_TABLE, visit_module);
}

static bool visit_name(Walk walk, PyObject *name) { return mix_name(walk.list, name), true; }

static bool visit_group(Walk walk, PyObject *group) {
    if (!PyDict_CheckExact(group)) return false;
    PyObject *labels = PyDict_GetItem(group, names[GROUP_NAMES]);
    return (!labels || visit_items(walk, labels, visit_name)) &&
           visit_items(walk, PyDict_GetItem(group, names[GROUP_TENSORS]), visit_tensor);
}

static bool visit_target(Walk walk, PyObject *target) {
    if (is_plain(target)) return visit_tensor(walk, target);
    if (PyType_IsSubtype(Py_TYPE(target), (PyTypeObject *)torch.module)) {
        if (!inherits_method(target, PARAMETERS) || !inherits_method(target, NAMED_PARAMETERS) ||
            !visit_module(walk, target))
            return false;
        walk.table = BUFFER_TABLE;
        return walk.kind != STATE || (inherits_method(target, NAMED_BUFFERS) && visit_module(walk, target));
    }
    if (!PyType_IsSubtype(Py_TYPE(target), (PyTypeObject *)torch.optimizer))
        return visit_items(walk, target, visit_target);
    PyObject *groups = PyObject_GetAttr(target, names[GROUPS]);
    bool ok = visit_items(walk, groups, visit_group);
    Py_XDECREF(groups);
    return ok;
}

/* ---- Layouts ---- */

/* DLPack cannot say that a view is conjugated, and describes 4-bit integers as bytes. */
static bool is_unambiguous(Dtype dtype) {
    return dtype.lanes == 1 && dtype.kind != DLPACK_COMPLEX && (dtype.bits >= 16 || dtype.kind == DLPACK_BOOL);
}

/* Sets `span`. Returns false unless the elements lie in logical order, without gaps. */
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

static size_t call_for_size(PyObject *storage, int name) {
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
    /* The storage may have been freed or shrunk under its tensor, or have no memory at all. */
    size_t start = call_for_size(storage, STORAGE_ADDRESS), length = start ? call_for_size(storage, STORAGE_LENGTH) : 0;
    if (PyErr_Occurred() || torch.table->get_layout(tensor, layout) ||
        layout->device != DLPACK_CPU || !find_span(layout, span) ||
        (span->size && (span->size > length || (size_t)span->data - start > length - span->size)))
        Py_CLEAR(storage);
    return storage;
}

static bool add_tensor(TensorList *list, PyObject *tensor, Span *span) {
    if (!is_plain(tensor) || PyList_Append(list->tensors, tensor)) return false;
    Layout layout;
    PyObject *storage = locate_tensor(tensor, &layout, span);
    bool ok = storage && is_unambiguous(layout.dtype) && !PyList_Append(list->storages, storage);
    Py_XDECREF(storage);
    if (!ok) return false;
    mix_layout(list, &layout);
    if (!list->dtype.lanes) list->dtype = layout.dtype;
    list->mixed |= memcmp(&list->dtype, &layout.dtype, sizeof(Dtype)) != 0;
    return true;
}

static bool add_gradient(TensorList *list, PyObject *parameter, Span *span) {
    PyObject *gradient = PyObject_GetAttr(parameter, names[GRAD]);
    mix_number(list, gradient == Py_None);
    bool ok = gradient && (gradient == Py_None || add_tensor(list, gradient, span));
    Py_XDECREF(gradient);
    return ok;
}

/* ---- Overlap ---- */

static int by_address(const void *left, const void *right) {
    const Span *a = *(Span *const *)left, *b = *(Span *const *)right;
    if (a->data != b->data) return (size_t)a->data < (size_t)b->data ? -1 : 1;
    return a < b ? -1 : a > b;
}

/* Empties the span of a tensor that is listed again, as a tied parameter is. Returns false for any other overlap. */
static bool drop_repeats(TensorList *list, Span **sorted) {
    size_t count = 0;
    for (Span *span = list->spans; span < list->spans + list->count; span++)
        if (span->size) sorted[count++] = span;
    qsort(sorted, count, sizeof *sorted, by_address);
    for (size_t at = 1, last = 0; at < count; at++) {
        if ((size_t)sorted[at]->data >= (size_t)sorted[last]->data + sorted[last]->size) {
            last = at;
            continue;
        }
        Py_ssize_t first = sorted[last] - list->spans, repeat = sorted[at] - list->spans;
        if (PyList_GetItem(list->members, first) != PyList_GetItem(list->members, repeat)) return false;
        sorted[at]->size = 0;
    }
    return true;
}

bool tensor_list_read(TensorList *list, PyObject *target, Kind kind) {
    Walk walk = {list, kind, PARAMETER_TABLE, 0};
    if (!(list->members = PyList_New(0)) || !(list->tensors = PyList_New(0)) ||
        !(list->storages = PyList_New(0)) ||
        !(kind == GRADIENTS || kind == STATE ? visit_target : visit_tensor)(walk, target))
        return false;
    size_t count = list->count = (size_t)PyList_Size(list->members);
    /* After the spans comes room for a pointer to each, which `drop_repeats` sorts. */
    if (count > MAX_TENSORS || !(list->spans = PyMem_Calloc(count, sizeof(Span) + sizeof(Span *))))
        return false;
    for (size_t at = 0; at < count; at++) {
        PyObject *member = PyList_GetItem(list->members, (Py_ssize_t)at);
        if (!(kind == GRADIENTS ? add_gradient : add_tensor)(list, member, &list->spans[at]))
            return false;
    }
    if (!drop_repeats(list, (Span **)(list->spans + count))) return false;
    for (size_t at = 0; at < count; at++) {
        mix_number(list, list->spans[at].size);
        list->bytes += list->spans[at].size;
    }
    return list->bytes > 0;
}

PyObject *spans_to_pairs(const TensorList *list) {
    PyObject *pairs = PyList_New((Py_ssize_t)list->count);
    for (size_t at = 0; pairs && at < list->count; at++) {
        PyObject *pair = span_to_pair(list->spans[at]);
        if (!pair || PyList_SetItem(pairs, (Py_ssize_t)at, pair)) Py_CLEAR(pairs);
    }
    return pairs;
}

void tensor_list_release(TensorList *list) {
    Py_XDECREF(list->members);
    Py_XDECREF(list->tensors);
    Py_XDECREF(list->storages);
    PyMem_Free(list->spans);
}
