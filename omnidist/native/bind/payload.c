/* Frames payloads, and rebuilds them in new or reused buffers: the fast path of transport/payload.py. */
#include "payload.h"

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

Span *frame_payload(PyObject *payload, size_t reserved, size_t *bytes) {
    const size_t count = PyList_Check(payload) ? (size_t)PyList_Size(payload) : 0;
    const size_t prefix = reserved + (1 + count) * sizeof(uint64_t);
    Span *spans = parse_spans(payload, prefix, 1, bytes);
    if (!spans) return NULL;
    uint64_t *numbers = (uint64_t *)(spans->data + reserved);
    numbers[0] = count;
    for (size_t at = 1; at <= count; at++) numbers[at] = spans[at].size;
    return spans;
}

void reader_begin(Reader *reader, PyObject *buffers, Span joined) {
    reader->stage = COUNT, reader->unfilled = (Span){(char *)&reader->count, sizeof reader->count};
    reader->next = 0, reader->buffers = buffers, reader->joined = joined;
}

bool reader_advance(Reader *reader) {
    const size_t batch = sizeof reader->lengths / sizeof *reader->lengths;
    if (reader->stage != DATA) {
        /* `next` lengths have been read. Allocate for those of the latest batch, and then ask for another. */
        for (size_t at; reader->buffers && (at = (size_t)PyList_Size(reader->buffers)) < reader->next;)
            if (!append_new(reader->buffers, new_buffer(reader->lengths[at % batch]))) return false;
        const size_t more = min_size(batch, reader->count - reader->next);
        reader->stage = more ? LENGTHS : DATA, reader->next = more ? reader->next + more : 0;
        reader->unfilled = (Span){(char *)reader->lengths, more * sizeof(uint64_t)};
    } else if (reader->next == (reader->buffers ? reader->count : 1)) {
        reader->stage = COMPLETE;
    } else {
        PyObject *buffer = reader->buffers ? PyList_GetItem(reader->buffers, (Py_ssize_t)reader->next) : NULL;
        reader->unfilled =
            buffer ? (Span){PyByteArray_AsString(buffer), (size_t)PyByteArray_Size(buffer)} : reader->joined;
        reader->next++;
    }
    return true;
}

bool reader_feed(Reader *reader, Span piece) {
    while (reader->stage != COMPLETE) {
        const size_t length = min_size(reader->unfilled.size, piece.size);
        COPY(length, copy_bytes(reader->unfilled.data, piece.data, length));
        piece = (Span){piece.data + length, piece.size - length};
        reader->unfilled = (Span){reader->unfilled.data + length, reader->unfilled.size - length};
        if (reader->unfilled.size) break;
        if (!reader_advance(reader)) return false;
    }
    return true;
}

static PyObject *py_join_payload(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *payload;
    unsigned char offset = 0;
    size_t bytes;
    if (!PyArg_ParseTuple(args, "O|b", &payload, &offset)) return NULL;
    Span *spans =
        offset % 8 ? (Span *)value_error("the offset is not whole words") : frame_payload(payload, offset, &bytes);
    PyObject *joined = spans ? new_buffer(bytes) : NULL;
    char *to = joined ? PyByteArray_AsString(joined) : NULL;
    if (joined) COPY(bytes, cursor_pack(&(Cursor){spans, 0}, to, bytes));
    PyMem_Free(spans);
    return joined;
}

static PyObject *py_split_payload(PyObject *Py_UNUSED(module), PyObject *framed) {
    Span span;
    Reader reader;
    PyObject *buffers = parse_span(framed, &span) ? PyList_New(0) : NULL;
    reader_begin(&reader, buffers, (Span){0});
    if (buffers && !reader_feed(&reader, span)) Py_CLEAR(buffers);
    return buffers;
}

static PyObject *py_new_buffer(PyObject *Py_UNUSED(module), PyObject *length) {
    Py_ssize_t bytes = PyLong_AsSsize_t(length);
    return bytes < 0 || bytes > PY_SSIZE_T_MAX - ALIGNMENT ? value_error("no such length") : new_buffer((size_t)bytes);
}

static PyObject *py_payload_length(PyObject *Py_UNUSED(module), PyObject *payload) {
    size_t bytes;
    Span *spans = parse_spans(payload, 0, 1, &bytes);
    PyMem_Free(spans);
    return spans ? PyLong_FromSize_t(bytes) : NULL;
}

PyMethodDef payload_functions[] = {
    {"payload_length", py_payload_length, METH_O, NULL},
    {"new_buffer", py_new_buffer, METH_O, NULL},
    {"join_payload", py_join_payload, METH_VARARGS, NULL},
    {"split_payload", py_split_payload, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
