/* Allocates and lays out the buffers of envelopes: the fast path of transport/p2p/envelope.py. */
#include "common.h"

/* malloc would give long buffers back to the system, and fresh pages cost several times as much as copying into them.
 * So the latest buffers are cached, and one is reused when nothing else refers to it. */
#define MIN_CACHED_BYTES (128 << 10)
#define MAX_CACHE_BYTES (16 << 20)

typedef struct {
    PyObject *buffer;
    size_t capacity;
} Cached;

static Cached cache[MAX_CACHE_BYTES / MIN_CACHED_BYTES]; /* oldest first; guarded by the GIL */
static size_t cache_count, cache_bytes;

static Cached remove_cached(size_t index) {
    Cached taken = cache[index];
    memmove(cache + index, cache + index + 1, (--cache_count - index) * sizeof *cache);
    cache_bytes -= taken.capacity;
    return taken;
}

static Cached reuse_or_allocate(size_t bytes) {
    for (size_t index = bytes < MIN_CACHED_BYTES ? 0 : cache_count; index--;)
        if (Py_REFCNT(cache[index].buffer) == 1 && cache[index].capacity - bytes <= bytes / 2)
            return remove_cached(index);
    PyObject *buffer = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes + ALIGNMENT);
    if (buffer && PySequence_DelSlice(buffer, 0, (Py_ssize_t)(-(size_t)PyByteArray_AsString(buffer) % ALIGNMENT)))
        Py_CLEAR(buffer);
    return (Cached){buffer, bytes};
}

/* The data is aligned by trimming a longer bytearray, which relies on CPython leaving the rest of the data in place. */
PyObject *new_buffer(size_t bytes) {
    if (bytes < 4 * ALIGNMENT) return PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    Cached found = reuse_or_allocate(bytes);
    if (found.buffer && PyByteArray_Resize(found.buffer, (Py_ssize_t)bytes)) Py_CLEAR(found.buffer);
    if (found.buffer && found.capacity >= MIN_CACHED_BYTES && found.capacity <= MAX_CACHE_BYTES) {
        while (cache_bytes + found.capacity > MAX_CACHE_BYTES) Py_DecRef(remove_cached(0).buffer);
        cache[cache_count++] = (Cached){Py_NewRef(found.buffer), found.capacity};
        cache_bytes += found.capacity;
    }
    return found.buffer;
}

Span *lay_out_envelope(PyObject *header, PyObject *pairs, size_t reserved, size_t *bytes) {
    if (!PyBytes_Check(header) || !PyList_Check(pairs)) return value_error("expected a header and spans"), NULL;
    const size_t count = 1 + (size_t)PyList_Size(pairs), prefix = reserved + (1 + count) * sizeof(uint64_t);
    Span *spans = parse_spans(pairs, 2, 1, bytes);
    Span *longer = spans ? PyMem_Realloc(spans, (1 + count) * sizeof *spans + prefix) : NULL;
    if (!longer && spans) PyErr_NoMemory();
    if (!longer) return PyMem_Free(spans), NULL;
    longer[0] = (Span){(char *)(longer + 1 + count), prefix};
    longer[1] = (Span){PyBytes_AsString(header), (size_t)PyBytes_Size(header)};
    *bytes += prefix + longer[1].size;
    uint64_t *numbers = (uint64_t *)(longer[0].data + reserved);
    numbers[0] = count;
    for (size_t at = 1; at <= count; at++) numbers[at] = longer[at].size;
    return longer;
}

static PyObject *py_flatten(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *header, *pairs;
    unsigned char reserved;
    size_t bytes;
    if (!PyArg_ParseTuple(args, "OOb", &header, &pairs, &reserved)) return NULL;
    Span *spans = reserved % 8 ? (Span *)value_error("the offset is not whole words")
                               : lay_out_envelope(header, pairs, reserved, &bytes);
    PyObject *flat = spans ? new_buffer(bytes) : NULL;
    if (flat) {
        char *to = PyByteArray_AsString(flat);
        PyThreadState *thread = bytes >= LONG_COPY ? PyEval_SaveThread() : NULL;
        cursor_pack(&(Cursor){spans, 0}, to, bytes);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyMem_Free(spans);
    return flat;
}

static PyObject *py_unflatten(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *pair, *buffers;
    size_t left;
    uint64_t count = 0, length;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &pair)) return NULL;
    Span *spans = parse_spans(pair, 0, 1, &left);
    if (!spans) return NULL;
    Cursor lengths = {spans, 0};
    if (left >= sizeof count) cursor_pack(&lengths, (char *)&count, sizeof count);
    buffers = count < left / sizeof count ? PyList_New(0) : value_error("this is not a flattened envelope");
    Cursor data = lengths;
    if (buffers) cursor_skip(&data, count * sizeof count), left -= (1 + count) * sizeof count;
    for (size_t at = 0; buffers && at < count; at++, left -= length) {
        cursor_pack(&lengths, (char *)&length, sizeof length);
        PyObject *buffer = length <= left ? new_buffer(length) : value_error("this is not a flattened envelope");
        if (!append_new(buffers, buffer)) {
            Py_CLEAR(buffers);
            break;
        }
        char *to = PyByteArray_AsString(buffer);
        PyThreadState *thread = length >= LONG_COPY ? PyEval_SaveThread() : NULL;
        cursor_pack(&data, to, length);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyMem_Free(spans);
    return buffers;
}

static PyObject *py_new_buffer(PyObject *Py_UNUSED(module), PyObject *length) {
    Py_ssize_t bytes = PyLong_AsSsize_t(length);
    return bytes < 0 || bytes > PY_SSIZE_T_MAX - ALIGNMENT ? value_error("no such length") : new_buffer((size_t)bytes);
}

PyMethodDef buffer_functions[] = {
    {"new_buffer", py_new_buffer, METH_O, NULL},
    {"flatten", py_flatten, METH_VARARGS, NULL},
    {"unflatten", py_unflatten, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
