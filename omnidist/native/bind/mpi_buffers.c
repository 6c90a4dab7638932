/* Parses the buffer arguments of mpi4py's calls: the fast path of compat/mpi/buffers.py. */
#include "mpi_buffers.h"

#include "torch_targets.h"

/* Python's PyBUF_ flags. */
enum { WRITABLE = 0x1, WITH_FORMAT = 0x4, ANY_CONTIGUOUS = 0x98 };

PyObject *mpi_codes;

long code_of(PyObject *key) {
    PyObject *code = key && !PyList_CheckExact(key) ? PyDict_GetItemWithError(mpi_codes, key) : NULL;
    if (!code && PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Clear(); /* The key may be the caller's counts, which need not be hashable. */
    return code ? PyLong_AsLong(code) : 0;
}

static long code_of_format(const char *format) {
    static long by_character[256];
    if (!format) format = "B";
    long *known = format[0] && !format[1] ? &by_character[(unsigned char)format[0]] : NULL;
    if (known && *known) return *known;
    PyObject *key = PyUnicode_FromString(format);
    long code = code_of(key);
    Py_XDECREF(key);
    return known ? *known = code : code;
}

/* `read_view` and `read_tensor` set `buffer->whole`, and return the elements' code in `mpi_codes`, or 0 on failure. */

static long read_view(MpiBuffer *buffer, PyObject *object, bool writable) {
    if (PyObject_GetBuffer(object, &buffer->view, ANY_CONTIGUOUS | WITH_FORMAT | (writable ? WRITABLE : 0))) return 0;
    buffer->whole = (Span){buffer->view.buf, (size_t)buffer->view.len};
    return code_of_format(buffer->view.format);
}

static long read_tensor(MpiBuffer *buffer, PyObject *tensor) {
    if (!result_is(PyObject_GetAttr(tensor, NAME("requires_grad")), Py_False)) return 0;
    Layout layout;
    if (!(buffer->storage = locate_tensor(tensor, &layout, &buffer->whole))) return 0;
    const bool is_long = layout.dtype.bits == 64;
    if (layout.dtype.bits < 32 || (layout.dtype.kind != DLPACK_FLOAT && layout.dtype.kind != DLPACK_INT)) return 0;
    return code_of_format(layout.dtype.kind == DLPACK_FLOAT ? (is_long ? "d" : "f") : (is_long ? "q" : "i"));
}

static PyObject *optional_item(PyObject *tuple, Py_ssize_t index) {
    PyObject *found = PyTuple_GetItem(tuple, index);
    return found == Py_None ? NULL : found;
}

bool mpi_buffer_parse(MpiBuffer *buffer, PyObject *given, bool writable) {
    long declared = 0;
    if (PyList_CheckExact(given) || PyTuple_CheckExact(given)) {
        PyObject *items = buffer->items = PySequence_Tuple(given);
        Py_ssize_t count = items ? PyTuple_Size(items) : 0;
        if (count < 2 || count > 4) return false;
        given = PyTuple_GetItem(items, 0);
        if ((declared = code_of(optional_item(items, count - 1))) < 0) return false;
        if (!declared && count > 2 && optional_item(items, count - 1)) return false;
        PyObject *counts = buffer->counts = count > 2 || !declared ? optional_item(items, 1) : NULL;
        if (count == 4) buffer->displacements = optional_item(items, 2);
        else if (counts && PyTuple_Check(counts) && PyTuple_Size(counts) != 2) return false;
        else if (counts && PyTuple_Check(counts))
            buffer->counts = optional_item(counts, 0), buffer->displacements = optional_item(counts, 1);
    }
    const bool is_tensor = torch.table && (PyObject *)Py_TYPE(given) == torch.tensor;
    const long own = is_tensor ? read_tensor(buffer, given) : read_view(buffer, given, writable);
    buffer->unit = (size_t)(declared ? declared : own) / 256;
    buffer->type = !declared || declared == own ? own % 256 : NO_TYPE;
    return own;
}

void mpi_buffer_release(MpiBuffer *buffer) {
    if (buffer->view.obj) PyBuffer_Release(&buffer->view);
    Py_XDECREF(buffer->items);
    Py_XDECREF(buffer->storage);
}

/* Converts a count. One that is negative or not an int comes out too large for any buffer. */
static size_t to_size(PyObject *object) { return object ? (size_t)PyNumber_AsSsize_t(object, NULL) : SIZE_MAX; }

static size_t size_at(PyObject *sequence, int index, int length) {
    PyObject *found = PySequence_Size(sequence) == length ? PySequence_GetItem(sequence, index) : NULL;
    size_t value = to_size(found);
    Py_XDECREF(found);
    return value;
}

static bool slice_buffer(const MpiBuffer *buffer, size_t start, size_t count, Span *span) {
    const size_t units = buffer->whole.size / buffer->unit;
    if (start > units || count > units - start) return false;
    *span = (Span){buffer->whole.size ? buffer->whole.data + start * buffer->unit : NULL, count * buffer->unit};
    return true;
}

bool split_evenly(const MpiBuffer *buffer, int blocks, Span *spans) {
    const size_t stride = buffer->unit * (size_t)blocks;
    if (buffer->displacements || (!buffer->counts && buffer->whole.size % stride)) return false;
    const size_t count = buffer->counts ? to_size(buffer->counts) : buffer->whole.size / stride;
    for (int block = 0; block < blocks; block++)
        if (!slice_buffer(buffer, (size_t)block * count, count, &spans[block])) return false;
    return true;
}

bool split_by_counts(const MpiBuffer *buffer, int blocks, Span *spans) {
    if (!buffer->counts || PyLong_CheckExact(buffer->counts)) return split_evenly(buffer, blocks, spans);
    size_t start = 0;
    for (int block = 0; block < blocks; block++) {
        size_t count = size_at(buffer->counts, block, blocks);
        if (buffer->displacements && !PyErr_Occurred()) start = size_at(buffer->displacements, block, blocks);
        if (!slice_buffer(buffer, start, count, &spans[block])) return false;
        start += count;
    }
    return true;
}
