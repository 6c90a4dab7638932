/* Walks a module, optimizer or tensor to find its memory, and computes the call's signature. */
#include "torch_targets.h"

#include "../core/reduce.h"

#define MAX_TENSORS 100000 /* as in calls/signature.py */
#define MAX_VISITS (4 * MAX_TENSORS)
#define MAX_DEPTH 64 /* ends the walk of a module that contains itself */

Torch torch;

/* The walk imitates these methods of nn.Module, and fails if a module overrides one of them. */
enum { NAMED_MODULES, PARAMETERS, NAMED_PARAMETERS, NAMED_BUFFERS, METHODS };
static const char *const spellings[] = {"named_modules", "parameters", "named_parameters", "named_buffers"};
static PyObject *method_names[METHODS], *module_methods[METHODS];

bool look_up_torch_methods(void) {
    for (int at = 0; at < METHODS; at++)
        if (!(method_names[at] = PyUnicode_InternFromString(spellings[at])) ||
            !(module_methods[at] = PyObject_GetAttr(torch.module, method_names[at])))
            return false;
    return true;
}

static bool inherits_method(PyObject *module, int at) {
    return result_is(PyObject_GetAttr((PyObject *)Py_TYPE(module), method_names[at]), module_methods[at]);
}

bool is_usual_mode(void) {
    for (Py_ssize_t at = 0; at < PyList_Size(torch.mode_checks); at++)
        if (!result_is(CALL(PyList_GetItem(torch.mode_checks, at)), Py_False)) return false;
    return keeps_denormals() && result_is(PyObject_GetAttr(torch.module, NAME("__getattr__")), torch.module_getattr);
}

/* ---- The signature ---- */

void mix_number(uint64_t *hash, uint64_t term) {
    uint64_t product = (*hash + term + 1) * 0x9E3779B97F4A7C15;
    *hash = product ^ product >> 29;
}

void mix_name(uint64_t *hash, PyObject *name) {
    Py_ssize_t length = 0;
    const char *text = PyUnicode_AsUTF8AndSize(name, &length);
    if (!text) PyErr_Clear(), length = 0; /* Count it as empty: torch could not use it as a name either. */
    mix_number(hash, (uint64_t)length);
    for (Py_ssize_t at = 0; at < length; at++) mix_number(hash, (unsigned char)text[at]);
}

void mix_entry(uint64_t *hash, const Entry *entry) {
    mix_number(hash, entry->row_hash);
    mix_number(hash, (uint64_t)entry->rows << 1 | !entry->span.size);
}

uint64_t hash_row(const Layout *layout) {
    uint64_t hash = layout->dtype.kind << 8 | layout->dtype.bits;
    for (int axis = 1; axis < layout->ndim; axis++) mix_number(&hash, (uint64_t)layout->shape[axis]);
    return hash;
}

/* ---- The walk visits the tensors in the same order as arrays/modules.py. Any look-up may run Python code, so the walk
 * holds a reference to the object that it is visiting. ---- */

typedef struct {
    TensorList *list;
    Kind kind;
    bool is_of_buffers; /* or else of parameters */
    int depth;
} Walk;
typedef bool Visit(Walk walk, PyObject *item);

/* Accepts exactly a Tensor or a Parameter. A subclass may report any shape or address. */
static bool is_plain(PyObject *item) {
    return (PyObject *)Py_TYPE(item) == torch.parameter || (PyObject *)Py_TYPE(item) == torch.tensor;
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

static bool visit_table(Walk walk, PyObject *module, PyObject *name, Visit *visit) {
    PyObject *table = PyObject_GenericGetAttr(module, name), *key, *value;
    if (table && PyDict_Check(table) && !PyDict_CheckExact(table)) { /* A subclass may keep its own order. */
        PyObject *ordered = table;
        table = CALL((PyObject *)&PyDict_Type, ordered);
        Py_DECREF(ordered);
    }
    bool ok = table && PyDict_CheckExact(table);
    for (Py_ssize_t at = 0; ok && PyDict_Next(table, &at, &key, &value);) {
        if (value == Py_None) continue;
        mix_name(&walk.list->signature, key);
        ok = visit_deeper(walk, value, visit);
    }
    mix_number(&walk.list->signature, UINT32_MAX); /* marks the end of the table */
    Py_XDECREF(table);
    return ok;
}

static bool mix_label(TensorList *list, PyObject *tensor) {
    PyObject *id = PyLong_FromVoidPtr(tensor), *label = id ? PyDict_GetItem(torch.labels, id) : NULL;
    Py_XDECREF(id);
    mix_number(&list->signature, label ? PyLong_AsUnsignedLongLongMask(PyTuple_GetItem(label, 0)) : 0);
    list->lacks_labels |= !label;
    return id != NULL;
}

static bool visit_tensor(Walk walk, PyObject *tensor) {
    TensorList *list = walk.list;
    if (!is_plain(tensor) || (list->mixes_labels && !walk.is_of_buffers && !mix_label(list, tensor))) return false;
    if (!list->count || (list->count >= 8 && !(list->count & (list->count - 1)))) { /* Double the room when full. */
        Entry *entries = PyMem_Realloc(list->entries, (list->count ? 2 * list->count : 8) * sizeof *entries);
        if (!entries) return false;
        list->entries = entries;
    }
    list->entries[list->count++] = (Entry){.member = Py_NewRef(tensor)};
    return list->count <= MAX_TENSORS;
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
    if (walk.is_of_buffers && has_script_object(module)) return false;
    return inherits_method(module, NAMED_MODULES) &&
           visit_table(walk, module, walk.is_of_buffers ? NAME("_buffers") : NAME("_parameters"), visit_tensor) &&
           visit_table(walk, module, NAME("_modules"), visit_module);
}

static bool visit_name(Walk walk, PyObject *name) {
    mix_name(&walk.list->signature, name);
    return true;
}

static bool visit_group(Walk walk, PyObject *group) {
    if (!PyDict_CheckExact(group)) return false;
    PyObject *labels = PyDict_GetItem(group, NAME("param_names"));
    return (!labels || visit_items(walk, labels, visit_name)) &&
           visit_items(walk, PyDict_GetItem(group, NAME("params")), visit_tensor);
}

static bool visit_target(Walk walk, PyObject *target) {
    if (is_plain(target)) return visit_tensor(walk, target);
    if (PyType_IsSubtype(Py_TYPE(target), (PyTypeObject *)torch.module)) {
        if (!inherits_method(target, PARAMETERS) || !inherits_method(target, NAMED_PARAMETERS) ||
            !visit_module(walk, target))
            return false;
        walk.is_of_buffers = true;
        return walk.kind != STATE || (inherits_method(target, NAMED_BUFFERS) && visit_module(walk, target));
    }
    if (!PyType_IsSubtype(Py_TYPE(target), (PyTypeObject *)torch.optimizer))
        return visit_items(walk, target, visit_target);
    PyObject *groups = PyObject_GetAttr(target, NAME("param_groups"));
    bool ok = visit_items(walk, groups, visit_group);
    Py_XDECREF(groups);
    return ok;
}

/* Visits a pair of a tensor, and a list of tensors or None. */
static bool visit_pair(Walk walk, PyObject *pair) {
    PyObject *items = PyTuple_GetItem(pair, 1);
    return items && visit_tensor(walk, PyTuple_GetItem(pair, 0)) &&
           (items == Py_None || visit_items(walk, items, visit_tensor));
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

static size_t size_from(PyObject *answer) {
    size_t number = answer ? PyLong_AsSize_t(answer) : 0;
    Py_XDECREF(answer);
    return number == SIZE_MAX ? 0 : number;
}

/* Calls a method without arguments. Once that proves to be a C function of the object's class, it is called directly,
 * which takes half the time. So each `known` must be used for objects of one class of torch's only. */
static PyObject *call_getter(PyObject *object, PyObject *name, PyCFunction *known) {
    if (*known) return (*known)(object, NULL);
    PyObject *method = PyObject_GetAttr(object, name), *result = method ? CALL(method) : NULL;
    if (result && PyCFunction_Check(method) && PyCFunction_GetFlags(method) == METH_NOARGS &&
        PyCFunction_GetSelf(method) == object)
        *known = PyCFunction_GetFunction(method);
    return Py_XDECREF(method), result;
}
#define GET(object, name) ({ static PyCFunction known; call_getter(object, NAME(name), &known); })

PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span) {
    PyObject *storage = result_is(GET(tensor, "is_neg"), Py_False) ? GET(tensor, "untyped_storage") : NULL;
    if (!storage || !PyObject_TypeCheck(storage, (PyTypeObject *)torch.storage)) return Py_XDECREF(storage), NULL;
    /* The storage may have been freed or shrunk under its tensor, or have no memory at all. */
    size_t start = size_from(GET(storage, "data_ptr"));
    size_t length = start ? size_from(GET(storage, "nbytes")) : 0;
    if (PyErr_Occurred() || torch.table->get_layout(tensor, layout) ||
        layout->device != DLPACK_CPU || !find_span(layout, span) ||
        (span->size && (span->size > length || (size_t)span->data - start > length - span->size)))
        Py_CLEAR(storage);
    return storage;
}

static bool read_entry(Entry *entry, Kind kind) {
    entry->tensor = kind == GRADIENTS ? PyObject_GetAttr(entry->member, NAME("grad")) : Py_NewRef(entry->member);
    if (entry->tensor == Py_None) {
        Py_CLEAR(entry->tensor);
        return true;
    }
    Layout layout;
    if (!entry->tensor || !is_plain(entry->tensor) ||
        !(entry->storage = locate_tensor(entry->tensor, &layout, &entry->span)))
        return false;
    entry->dtype = layout.dtype, entry->row_hash = hash_row(&layout), entry->rows = layout.ndim ? layout.shape[0] : -1;
    return is_unambiguous(layout.dtype);
}

/* ---- Overlap ---- */

static int by_address(const void *left, const void *right) {
    const Entry *a = *(Entry *const *)left, *b = *(Entry *const *)right;
    if (a->span.data != b->span.data) return (size_t)a->span.data < (size_t)b->span.data ? -1 : 1;
    return a < b ? -1 : a > b;
}

/* Empties the span of a tensor that is listed again, as a tied parameter is. Returns false for any other overlap. */
static bool drop_repeats(TensorList *list) {
    Entry **sorted = PyMem_New(Entry *, list->count);
    size_t count = 0;
    bool ok = sorted;
    for (Entry *entry = list->entries; ok && entry < list->entries + list->count; entry++)
        if (entry->span.size) sorted[count++] = entry;
    if (ok) qsort(sorted, count, sizeof *sorted, by_address);
    for (size_t at = 1, last = 0; ok && at < count; at++) {
        if ((size_t)sorted[at]->span.data >= (size_t)sorted[last]->span.data + sorted[last]->span.size) last = at;
        else ok = sorted[at]->member == sorted[last]->member, sorted[at]->span.size = 0;
    }
    PyMem_Free(sorted);
    return ok;
}

bool tensor_list_read(TensorList *list, PyObject *target, Kind kind) {
    Walk walk = {list, kind, false, 0};
    if (!(kind <= STATE ? visit_target : kind >= ALL_GATHERED ? visit_pair : visit_tensor)(walk, target)) return false;
    for (size_t at = 0; at < list->count; at++)
        if (!read_entry(&list->entries[at], kind)) return false;
    if (list->count > 1 && !drop_repeats(list)) return false;
    for (size_t at = 0; at < list->count; at++) {
        mix_entry(&list->signature, &list->entries[at]);
        list->bytes += list->entries[at].span.size;
    }
    return list->bytes > 0;
}

PyObject *collect(const Entry *first, const Entry *end, size_t offset) {
    PyObject *objects = PyList_New(0);
    for (; objects && first < end; first++) {
        PyObject *object = *(PyObject **)((char *)first + offset);
        if (object && PyList_Append(objects, object)) Py_CLEAR(objects);
    }
    return objects;
}

void tensor_list_release(TensorList *list) {
    for (size_t at = 0; at < list->count; at++) {
        Py_DECREF(list->entries[at].member);
        Py_XDECREF(list->entries[at].tensor);
        Py_XDECREF(list->entries[at].storage);
    }
    PyMem_Free(list->entries);
}
