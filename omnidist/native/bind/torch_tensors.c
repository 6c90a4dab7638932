/* Describes plain tensors for sending, and creates tensors over received buffers, by DLPack. */
#include "torch_tensors.h"

#include "payload.h"

/* In the order of `_DTYPES` in arrays/codec.py. */
static const Dtype dtypes[] = {
    {DLPACK_FLOAT, 32, 1}, {DLPACK_INT, 64, 1}, {DLPACK_UINT, 8, 1}, {DLPACK_BOOL, 8, 1},
    {DLPACK_FLOAT, 64, 1}, {DLPACK_FLOAT, 16, 1}, {DLPACK_BFLOAT, 16, 1}, {DLPACK_INT, 32, 1},
    {DLPACK_INT, 16, 1}, {DLPACK_INT, 8, 1},
};
#define DTYPES ((Py_ssize_t)(sizeof dtypes / sizeof *dtypes))
static PyObject *torch_dtypes;
PyObject *pickle_loads;

static PyObject *py_register_dtypes(PyObject *Py_UNUSED(module), PyObject *known) {
    if (!torch.table || !PyTuple_Check(known) || PyTuple_Size(known) != DTYPES) return value_error("see _native.pyi");
    PyObject *pickle = PyImport_ImportModule("pickle");
    pickle_loads = pickle ? PyObject_GetAttrString(pickle, "loads") : NULL;
    Py_XDECREF(pickle);
    if (!pickle_loads) return NULL;
    torch_dtypes = Py_NewRef(known);
    Py_RETURN_NONE;
}

/* Returns the tensor's index in `dtypes`, or DTYPES if none. It asks torch, since DLPack calls 4-bit integers bytes. */
static Py_ssize_t dtype_of(PyObject *tensor) {
    PyObject *dtype = PyObject_GetAttr(tensor, NAME("dtype"));
    Py_XDECREF(dtype);
    Py_ssize_t code = 0;
    while (code < DTYPES && PyTuple_GetItem(torch_dtypes, code) != dtype) code++;
    return code;
}

static bool has_attributes(PyObject *tensor) {
    PyObject *attributes = PyObject_GenericGetDict(tensor, NULL);
    bool found = !attributes || PyDict_Size(attributes);
    Py_XDECREF(attributes);
    return found;
}

PyObject *describe_tensor(PyObject *value, TensorMeta *meta, Span *span) {
    if (!torch_dtypes || (PyObject *)Py_TYPE(value) != torch.tensor) return NULL;
    if ((meta->dtype = dtype_of(value)) == DTYPES || has_attributes(value)) return NULL;
    Layout layout;
    PyObject *storage = locate_tensor(value, &layout, span);
    if (!storage || layout.ndim > MAX_AXES) return Py_XDECREF(storage), NULL;
    for (meta->ndim = 0; meta->ndim < layout.ndim; meta->ndim++) meta->shape[meta->ndim] = layout.shape[meta->ndim];
    return storage;
}

static PyObject *py_describe_tensor(PyObject *Py_UNUSED(module), PyObject *value) {
    TensorMeta meta;
    Span span;
    PyObject *storage = describe_tensor(value, &meta, &span);
    if (!storage) return not_implemented();
    PyObject *bytes = PyBytes_FromStringAndSize((char *)&meta, (Py_ssize_t)meta_bytes(&meta));
    return Py_BuildValue("NNN", bytes, span_to_pair(span), storage);
}

typedef struct {
    Managed managed; /* Its context is the bytearray, or NULL if the data was copied to the memory after `axes`. */
    int64_t axes[];  /* the shape, then the strides */
} Wrapper;

/* Takes the GIL, since any thread may drop a tensor. */
static void free_wrapper(Managed *managed) {
    if (managed->context && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF((PyObject *)managed->context);
        PyGILState_Release(state);
    }
    free(managed);
}

static bool read_meta(Span *metas, TensorMeta *meta) {
    memcpy(meta, metas->data, min_size(metas->size, sizeof *meta));
    if (metas->size < 2 * sizeof(int64_t) || (uint64_t)meta->dtype >= DTYPES || (uint64_t)meta->ndim > MAX_AXES ||
        metas->size < meta_bytes(meta))
        return false;
    *metas = (Span){metas->data + meta_bytes(meta), metas->size - meta_bytes(meta)};
    return true;
}

PyObject *tensor_over(PyObject *owner, Span data, Dtype dtype, size_t ndim, const int64_t *lengths) {
    const bool copies = !owner || (size_t)data.data % ALIGNMENT || !data.size;
    Wrapper *wrapper = malloc(sizeof *wrapper + (2 * ndim + 1) * sizeof(int64_t) +
                              (copies ? data.size + ALIGNMENT : 0));
    if (!wrapper) return PyErr_NoMemory();
    int64_t *shape = wrapper->axes, *strides = shape + ndim, stride = 1;
    bool overflows = false, is_empty = false;
    for (size_t axis = ndim; axis--;) {
        shape[axis] = lengths[axis];
        strides[axis] = stride;
        is_empty |= !shape[axis];
        overflows |= shape[axis] < 0 || __builtin_mul_overflow(stride, shape[axis] ? shape[axis] : 1, &stride);
    }
    if (overflows || data.size % (dtype.bits / 8) || data.size / (dtype.bits / 8) != (is_empty ? 0 : (size_t)stride))
        return free(wrapper), value_error("the data does not fit the tensor's metadata");
    char *tail = (char *)(strides + ndim);
    if (copies) data.data = memcpy(tail + -(size_t)tail % ALIGNMENT, data.data, data.size);
    wrapper->managed = (Managed){DLPACK_MAJOR, 0, copies ? NULL : Py_NewRef(owner), free_wrapper, 0,
                                 {data.data, DLPACK_CPU, 0, (int32_t)ndim, dtype, shape, strides, 0}};
    void *tensor;
    return torch.table->to_tensor(&wrapper->managed, &tensor) ? NULL : tensor;
}

PyObject *tensor_from_buffer(PyObject *buffer, Span *metas) {
    TensorMeta meta;
    if (!torch_dtypes || !PyByteArray_Check(buffer) || !read_meta(metas, &meta))
        return value_error("this is not a tensor's metadata and data");
    const Span data = {PyByteArray_AsString(buffer), (size_t)PyByteArray_Size(buffer)};
    return tensor_over(buffer, data, dtypes[meta.dtype], (size_t)meta.ndim, meta.shape);
}

static PyObject *py_tensor_from_buffer(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyBytes_Check(args[1])) return value_error("see _native.pyi");
    return tensor_from_buffer(args[0], &(Span){PyBytes_AsString(args[1]), (size_t)PyBytes_Size(args[1])});
}

static PyObject *py_read_state(PyObject *Py_UNUSED(module), PyObject *target) {
    TensorList list = {0};
    PyObject *pairs = torch.table && tensor_list_read(&list, target, STATE) ? PyList_New(0) : NULL;
    for (size_t at = 0; pairs && at < list.count; at++)
        if (!append_new(pairs, span_to_pair(list.entries[at].span))) Py_CLEAR(pairs);
    const Entry *first = list.entries, *end = first + list.count;
    PyObject *answer = !pairs ? not_implemented()
                              : Py_BuildValue("KNNN", (unsigned long long)list.signature, pairs,
                                              collect(first, end, offsetof(Entry, tensor)),
                                              collect(first, end, offsetof(Entry, storage)));
    tensor_list_release(&list);
    return answer;
}

PyMethodDef tensor_functions[] = {
    {"register_dtypes", py_register_dtypes, METH_O, NULL},
    {"describe_tensor", py_describe_tensor, METH_O, NULL},
    {"tensor_from_buffer", FASTCALL(py_tensor_from_buffer)},
    {"read_state", py_read_state, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
