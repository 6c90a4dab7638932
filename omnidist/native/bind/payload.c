/* Frames payloads, and rebuilds them in new buffers: the fast path of transport/payload.py. */
#include "payload.h"

Span *frame_payload(PyObject *payload, size_t *bytes) {
    /* The result is the empty span, the count, and each length and buffer in turn. The numbers are stored behind it. */
    const size_t count = PyList_Check(payload) ? (size_t)PyList_Size(payload) : 0, used = 2 + 2 * count;
    Span *spans = parse_spans(payload, used + count / 2 + 1, 1, bytes);
    if (!spans) return NULL;
    uint64_t *numbers = (uint64_t *)(spans + used);
    const Span *given = spans + used + count / 2 + 1;
    numbers[0] = count, spans[0] = (Span){NULL, 0}, spans[1] = (Span){(char *)numbers, sizeof *numbers};
    for (size_t at = 1; at <= count; at++) {
        numbers[at] = given[at - 1].size;
        spans[2 * at] = (Span){(char *)&numbers[at], sizeof *numbers}, spans[2 * at + 1] = given[at - 1];
    }
    *bytes += (1 + count) * sizeof *numbers;
    return spans;
}

PyObject *reader_begin(Reader *reader) {
    *reader = (Reader){COUNT, {(char *)&reader->count, sizeof reader->count}, 0, 0, PyList_New(0)};
    return reader->buffers;
}

bool reader_advance(Reader *reader) {
    if (reader->stage == LENGTH) {
        PyObject *buffer = new_buffer(reader->length);
        if (!append_new(reader->buffers, buffer)) return false;
        reader->stage = DATA, reader->unfilled = (Span){PyByteArray_AsString(buffer), reader->length};
    } else {
        reader->stage = (uint64_t)PyList_Size(reader->buffers) == reader->count ? COMPLETE : LENGTH;
        reader->unfilled = (Span){(char *)&reader->length, sizeof reader->length};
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
    Span *spans = PyArg_ParseTuple(args, "O|b", &payload, &offset) ? frame_payload(payload, &bytes) : NULL;
    PyObject *joined = spans ? new_buffer(offset + bytes) : NULL;
    if (joined) {
        char *to = PyByteArray_AsString(joined) + offset;
        COPY(bytes, cursor_pack(&(Cursor){spans, 0}, to, bytes));
    }
    PyMem_Free(spans);
    return joined;
}

static PyObject *py_split_payload(PyObject *Py_UNUSED(module), PyObject *framed) {
    Span span;
    Reader reader;
    PyObject *buffers = parse_span(framed, &span) ? reader_begin(&reader) : NULL;
    if (buffers && !reader_feed(&reader, span)) Py_CLEAR(buffers);
    return buffers;
}

static PyObject *py_payload_length(PyObject *Py_UNUSED(module), PyObject *payload) {
    size_t bytes;
    Span *spans = parse_spans(payload, 0, 1, &bytes);
    PyMem_Free(spans);
    return spans ? PyLong_FromSize_t(bytes) : NULL;
}

PyMethodDef payload_functions[] = {
    {"payload_length", py_payload_length, METH_O, NULL},
    {"join_payload", py_join_payload, METH_VARARGS, NULL},
    {"split_payload", py_split_payload, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
