#include "torch_tensors.h"

/* As in arrays/message_codec.py, which gives torch's names for them. */
static const Dtype dtypes[] = {
    {DLPACK_FLOAT, 32, 1}, {DLPACK_INT, 64, 1}, {DLPACK_UINT, 8, 1}, {DLPACK_BOOL, 8, 1},
    {DLPACK_FLOAT, 64, 1}, {DLPACK_FLOAT, 16, 1}, {DLPACK_BFLOAT, 16, 1}, {DLPACK_INT, 32, 1},
    {DLPACK_INT, 16, 1}, {DLPACK_INT, 8, 1},
};
#define DTYPES ((Py_ssize_t)(sizeof dtypes / sizeof *dtypes))
static PyObject *torchs_dtypes, *dtype_name;
PyObject *pickle_loads;

static PyObject *py_know_dtypes(PyObject *Py_UNUSED(module), PyObject *known) {
    if (!torch.table || !PyTuple_Check(known) || PyTuple_Size(known) != DTYPES) return refuse("see _native.pyi");
    if (!(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
    PyObject *pickle = PyImport_ImportModule("pickle");
    pickle_loads = pickle ? PyObject_GetAttrString(pickle, "loads") : NULL;
    Py_XDECREF(pickle);
    if (!pickle_loads) return NULL;
    torchs_dtypes = Py_NewRef(known);
    Py_RETURN_NONE;
}

/* From torch's own dtype, since DLPack passes 4-bit integers off as bytes. */
static Py_ssize_t dtype_of(PyObject *tensor) {
    PyObject *dtype = PyObject_GetAttr(tensor, dtype_name);
    Py_XDECREF(dtype);
    Py_ssize_t code = 0;
    while (code < DTYPES && PyTuple_GetItem(torchs_dtypes, code) != dtype) code++;
    return code;
}

static bool has_attributes(PyObject *tensor) {
    PyObject *attributes = PyObject_GenericGetDict(tensor, NULL);
    bool found = !attributes || PyDict_Size(attributes);
    Py_XDECREF(attributes);
    return found;
}

PyObject *tensor_describe(PyObject *value, Form *form, Span *span) {
    if (!torchs_dtypes || (PyObject *)Py_TYPE(value) != torch.tensor) return NULL;
    if ((form->dtype = dtype_of(value)) == DTYPES || has_attributes(value)) return NULL;
    Layout layout;
    PyObject *storage = locate_tensor(value, &layout, span);
    if (!storage || layout.ndim > MAX_AXES) return Py_XDECREF(storage), NULL;
    for (form->ndim = 0; form->ndim < layout.ndim; form->ndim++) form->shape[form->ndim] = layout.shape[form->ndim];
    return storage;
}

static PyObject *py_describe(PyObject *Py_UNUSED(module), PyObject *value) {
    Form form;
    Span span;
    PyObject *storage = tensor_describe(value, &form, &span);
    if (!storage) return declined();
    PyObject *bytes = PyBytes_FromStringAndSize((char *)&form, (Py_ssize_t)form_bytes(&form));
    return Py_BuildValue("NNN", bytes, pair_of(span), storage);
}

typedef struct {
    Managed managed; /* Its context is the bytearray, or else NULL if the data follows. */
    int64_t axes[];  /* the shape, then the strides */
} Adopted;

/* Any thread may drop a tensor. */
static void release(Managed *managed) {
    if (managed->context && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->context);
        PyGILState_Release(state);
    }
    free(managed);
}

static bool read_form(Span *forms, Form *form) {
    memcpy(form, forms->data, least(forms->size, sizeof *form));
    if (forms->size < 2 * sizeof(int64_t) || (uint64_t)form->dtype >= DTYPES || (uint64_t)form->ndim > MAX_AXES ||
        forms->size < form_bytes(form))
        return false;
    *forms = (Span){forms->data + form_bytes(form), forms->size - form_bytes(form)};
    return true;
}

PyObject *tensor_adopt(PyObject *part, Span *forms) {
    Form form;
    if (!torchs_dtypes || !PyByteArray_Check(part) || !read_form(forms, &form)) return refuse("this is no tensor's form and data");
    Span data = {PyByteArray_AsString(part), (size_t)PyByteArray_Size(part)};
    const size_t ndim = (size_t)form.ndim;
    const bool copies = (size_t)data.data % ALIGNMENT || !data.size;
    Adopted *adopted = malloc(sizeof *adopted + (2 * ndim + 1) * sizeof(int64_t) + (copies ? data.size + ALIGNMENT : 0));
    if (!adopted) return PyErr_NoMemory();
    int64_t *shape = adopted->axes, *strides = shape + ndim, stride = 1;
    bool overflows = false, is_empty = false;
    for (size_t axis = ndim; axis--;) {
        shape[axis] = form.shape[axis];
        strides[axis] = stride;
        is_empty |= !shape[axis];
        overflows |= shape[axis] < 0 || __builtin_mul_overflow(stride, shape[axis] ? shape[axis] : 1, &stride);
    }
    const Dtype dtype = dtypes[form.dtype];
    if (overflows || data.size % (dtype.bits / 8) || data.size / (dtype.bits / 8) != (is_empty ? 0 : (size_t)stride))
        return free(adopted), refuse("the data does not fit the tensor's form");
    char *room = (char *)(strides + ndim);
    if (copies) data.data = memcpy(room + -(size_t)room % ALIGNMENT, data.data, data.size);
    adopted->managed = (Managed){DLPACK_MAJOR, 0, copies ? NULL : Py_NewRef(part), release, 0,
                                 {data.data, DLPACK_CPU, 0, (int32_t)ndim, dtype, shape, strides, 0}};
    void *tensor;
    return torch.table->adopt(&adopted->managed, &tensor) ? NULL : tensor;
}

static PyObject *py_adopt(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyBytes_Check(args[1])) return refuse("see _native.pyi");
    return tensor_adopt(args[0], &(Span){PyBytes_AsString(args[1]), (size_t)PyBytes_Size(args[1])});
}

static PyObject *py_read_state(PyObject *Py_UNUSED(module), PyObject *target) {
    Message message = {0};
    PyObject *pairs = torch.table && message_read(&message, target, STATE) ? list_of_spans(&message) : NULL;
    PyObject *answer = pairs ? Py_BuildValue("KNOO", (unsigned long long)message.signature, pairs, message.tensors, message.storages)
                             : declined();
    message_release(&message);
    return answer;
}

PyMethodDef tensor_functions[] = {
    {"register_dtypes", py_know_dtypes, METH_O, NULL},
    {"describe_tensor", py_describe, METH_O, NULL},
    {"tensor_from_buffer", FAST(py_adopt)},
    {"read_state", py_read_state, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
