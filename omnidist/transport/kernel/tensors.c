/* Tensors on their way into and out of letters, and a target's as spans. exchange/values.py and
 * exchange/weights.py have the plain path, which takes whatever these decline. */
#include "message.h"

#define MAX_AXES 64

/* As in exchange/values.py, which gives torch's names for them. */
static const Dtype dtypes[] = {
    {DLPACK_FLOAT, 32, 1}, {DLPACK_INT, 64, 1}, {DLPACK_UINT, 8, 1}, {DLPACK_BOOL, 8, 1},
    {DLPACK_FLOAT, 64, 1}, {DLPACK_FLOAT, 16, 1}, {DLPACK_BFLOAT, 16, 1}, {DLPACK_INT, 32, 1},
    {DLPACK_INT, 16, 1}, {DLPACK_INT, 8, 1},
};
#define DTYPES ((Py_ssize_t)(sizeof dtypes / sizeof *dtypes))
static PyObject *torchs_dtypes, *dtype_name;

static PyObject *py_know_dtypes(PyObject *Py_UNUSED(module), PyObject *known) {
    if (!torch.table || !PyTuple_Check(known) || PyTuple_Size(known) != DTYPES) return refuse("see _kernel.pyi");
    if (!(dtype_name = PyUnicode_InternFromString("dtype"))) return NULL;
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

static PyObject *py_describe(PyObject *Py_UNUSED(module), PyObject *tensor) {
    if (!torchs_dtypes || (PyObject *)Py_TYPE(tensor) != torch.tensor) return declined();
    Layout layout;
    Span span;
    int64_t form[1 + MAX_AXES] = {dtype_of(tensor)};
    PyObject *storage = form[0] == DTYPES || has_attributes(tensor) ? NULL : locate_tensor(tensor, &layout, &span);
    if (!storage || layout.ndim > MAX_AXES) return Py_XDECREF(storage), declined();
    for (int axis = 0; axis < layout.ndim; axis++) form[1 + axis] = layout.shape[axis];
    return Py_BuildValue("y#NN", (char *)form, (Py_ssize_t)sizeof *form * (1 + layout.ndim), pair_of(span), storage);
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

static PyObject *py_adopt(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !torchs_dtypes || !PyByteArray_Check(args[0]) || !PyByteArray_Check(args[1]) == !PyBytes_Check(args[1]))
        return refuse("see _kernel.pyi");
    Span data = {PyByteArray_AsString(args[0]), (size_t)PyByteArray_Size(args[0])};
    int64_t form[1 + MAX_AXES];
    size_t length = (size_t)PyObject_Size(args[1]), ndim = length / sizeof *form - 1;
    if (ndim > MAX_AXES || length % sizeof *form) return refuse("this is no tensor's form");
    memcpy(form, PyBytes_Check(args[1]) ? PyBytes_AsString(args[1]) : PyByteArray_AsString(args[1]), length);
    if (form[0] < 0 || form[0] >= DTYPES) return refuse("this is no tensor's form");

    const bool copies = (size_t)data.data % ALIGNMENT || !data.size;
    Adopted *adopted = malloc(sizeof *adopted + (2 * ndim + 1) * sizeof(int64_t) + (copies ? data.size + ALIGNMENT : 0));
    if (!adopted) return PyErr_NoMemory();
    int64_t *shape = adopted->axes, *strides = shape + ndim, stride = 1;
    bool overflows = false, is_empty = false;
    for (size_t axis = ndim; axis--;) {
        shape[axis] = form[1 + axis];
        strides[axis] = stride;
        is_empty |= !shape[axis];
        overflows |= shape[axis] < 0 || __builtin_mul_overflow(stride, shape[axis] ? shape[axis] : 1, &stride);
    }
    const Dtype dtype = dtypes[form[0]];
    if (overflows || data.size % (dtype.bits / 8) || data.size / (dtype.bits / 8) != (is_empty ? 0 : (size_t)stride))
        return free(adopted), refuse("the data does not fit the tensor's form");
    char *room = (char *)(strides + ndim);
    if (copies) data.data = memcpy(room + -(size_t)room % ALIGNMENT, data.data, data.size);
    adopted->managed = (Managed){DLPACK_MAJOR, 0, copies ? NULL : Py_NewRef(args[0]), release, 0,
                                 {data.data, DLPACK_CPU, 0, (int32_t)ndim, dtype, shape, strides, 0}};
    void *tensor;
    return torch.table->adopt(&adopted->managed, &tensor) ? NULL : tensor;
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
    {"know_dtypes", py_know_dtypes, METH_O, NULL},
    {"describe", py_describe, METH_O, NULL},
    {"adopt", FAST(py_adopt)},
    {"read_state", py_read_state, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
