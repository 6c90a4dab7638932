/* Encodes and decodes messages: the fast path of arrays/codec.py.
 * It encodes small nested dicts, lists and tuples of numbers, strings and plain tensors (see torch_tensors.h) in a
 * third of pickle's time. A message's pickle header is the tensors' metadata, followed by an ordinary pickle in which
 * each tensor is the next out-of-band buffer. The string literals below are pickle's opcodes. */
#include "torch_tensors.h"

#define MAX_OBJECTS 128 /* tensors and containers */
#define PICKLE_BYTES 4096
#define START "\x80\x05"
#define NEXT_BUFFER "\x97"
#define ONE_TENSOR START NEXT_BUFFER "."

typedef struct {
    PyObject *spans, *held;
    bool keeps_grad;
    size_t count, meta_bytes, pickle_bytes;
    PyObject *seen[MAX_OBJECTS]; /* owned references; a value that holds an object twice takes the Python path */
    char text[MAX_OBJECTS * sizeof(TensorMeta) + PICKLE_BYTES], pickle[PICKLE_BYTES];
} Writer;

static bool put(Writer *writer, const void *bytes, size_t length) {
    if (length > PICKLE_BYTES - writer->pickle_bytes) return false;
    memcpy(writer->pickle + writer->pickle_bytes, bytes, length);
    writer->pickle_bytes += length;
    return true;
}

#define PUT(writer, opcodes) put(writer, opcodes, sizeof opcodes - 1)

static bool put_number(Writer *writer, uint64_t number, int bytes, bool is_big_endian) {
    unsigned char digits[8];
    for (int at = 0; at < bytes; at++) digits[is_big_endian ? bytes - 1 - at : at] = (unsigned char)(number >> 8 * at);
    return put(writer, digits, (size_t)bytes);
}

static bool record_if_new(Writer *writer, PyObject *value) {
    for (size_t at = 0; at < writer->count; at++)
        if (writer->seen[at] == value) return false;
    if (writer->count == MAX_OBJECTS) return false;
    writer->seen[writer->count++] = Py_NewRef(value);
    return true;
}

static bool put_tensor(Writer *writer, PyObject *tensor) {
    TensorMeta meta;
    Span span;
    if (!append_new(writer->held, describe_tensor(tensor, &meta, &span)) ||
        !append_new(writer->spans, span_to_pair(span))) return false;
    if (writer->keeps_grad && !result_is(PyObject_GetAttr(tensor, NAME("requires_grad")), Py_False)) return false;
    memcpy(writer->text + writer->meta_bytes, &meta, meta_bytes(&meta));
    writer->meta_bytes += meta_bytes(&meta);
    return PUT(writer, NEXT_BUFFER);
}

static bool put_value(Writer *writer, PyObject *value);

/* Writes the items of `copy`, and steals the reference to it. The caller passes a copy of its container, since the
 * original could be changed by Python code that runs while a tensor is inspected. */
static bool put_items(Writer *writer, PyObject *copy) {
    bool ok = copy && PUT(writer, "(");
    PyObject *key, *item;
    if (ok && PyDict_CheckExact(copy))
        for (Py_ssize_t at = 0; ok && PyDict_Next(copy, &at, &key, &item);)
            ok = put_value(writer, key) && put_value(writer, item);
    else
        for (Py_ssize_t at = 0; ok && at < PyTuple_Size(copy); at++)
            ok = put_value(writer, PyTuple_GetItem(copy, at));
    Py_XDECREF(copy);
    return ok;
}

static bool put_value(Writer *writer, PyObject *value) {
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t length;
        const char *text = PyUnicode_GetLength(value) > PICKLE_BYTES ? NULL : PyUnicode_AsUTF8AndSize(value, &length);
        return text && PUT(writer, "X") && put_number(writer, (uint64_t)length, 4, false) &&
               put(writer, text, (size_t)length);
    }
    if (PyLong_CheckExact(value)) {
        long long number = PyLong_AsLongLong(value);
        return !PyErr_Occurred() && PUT(writer, "\x8a\x08") && put_number(writer, (uint64_t)number, 8, false);
    }
    if (PyFloat_CheckExact(value)) {
        union { double real; uint64_t bits; } number = {PyFloat_AsDouble(value)};
        return PUT(writer, "G") && put_number(writer, number.bits, 8, true);
    }
    if (value == Py_None) return PUT(writer, "N");
    if (PyBool_Check(value)) return value == Py_True ? PUT(writer, "\x88") : PUT(writer, "\x89");
    if (!record_if_new(writer, value)) return false;
    if (!PyDict_CheckExact(value) && !PyList_CheckExact(value) && !PyTuple_CheckExact(value))
        return put_tensor(writer, value);
    if (PyObject_Size(value) > PICKLE_BYTES) return false;
    if (PyDict_CheckExact(value)) return put_items(writer, PyDict_Copy(value)) && PUT(writer, "d");
    return put_items(writer, PySequence_Tuple(value)) &&
           (PyList_CheckExact(value) ? PUT(writer, "l") : PUT(writer, "t"));
}

static PyObject *py_encode_value(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return value_error("see _native.pyi");
    Writer writer; /* no initialiser: that would clear all the text */
    writer.keeps_grad = args[1] == Py_True;
    writer.count = writer.meta_bytes = writer.pickle_bytes = 0;
    writer.spans = PyList_New(0), writer.held = PyList_New(0);
    PyObject *answer;
    if (writer.spans && writer.held && PUT(&writer, START) && put_value(&writer, args[0]) && PUT(&writer, ".")) {
        memcpy(writer.text + writer.meta_bytes, writer.pickle, writer.pickle_bytes);
        PyObject *text = PyBytes_FromStringAndSize(writer.text, (Py_ssize_t)(writer.meta_bytes + writer.pickle_bytes));
        answer = text && !PyList_Insert(writer.spans, 0, text) ? PyTuple_Pack(2, writer.spans, writer.held) : NULL;
        Py_XDECREF(text);
    } else {
        answer = succeeded(not_implemented()) ? Py_NewRef(Py_None) : NULL;
    }
    while (writer.count) Py_DecRef(writer.seen[--writer.count]);
    Py_XDECREF(writer.spans);
    Py_XDECREF(writer.held);
    return answer;
}

static PyObject *unpickle(Span pickle, PyObject *buffers) {
    if (pickle.size == sizeof ONE_TENSOR - 1 && !memcmp(pickle.data, ONE_TENSOR, pickle.size))
        return Py_XNewRef(PyList_GetItem(buffers, 0));
    PyObject *args = Py_BuildValue(
        "(N)", PyMemoryView_FromMemory(pickle.data, (Py_ssize_t)pickle.size, 0x100 /* PyBUF_READ */));
    PyObject *keywords = args ? PyDict_New() : NULL;
    PyObject *value = keywords && !PyDict_SetItem(keywords, NAME("buffers"), buffers)
        ? PyObject_Call(pickle_loads, args, keywords) : NULL;
    Py_XDECREF(keywords);
    Py_XDECREF(args);
    return value;
}

static PyObject *py_decode_value(PyObject *Py_UNUSED(module), PyObject *given) {
    PyObject *header = PyList_Check(given) ? PyList_GetItem(given, 0) : NULL;
    if (!header || !PyByteArray_Check(header) || !pickle_loads) return value_error("see _native.pyi");
    Py_INCREF(header);
    Span rest = {PyByteArray_AsString(header), (size_t)PyByteArray_Size(header)};
    PyObject *buffers = PyList_GetSlice(given, 1, PY_SSIZE_T_MAX);
    for (Py_ssize_t at = 0; buffers && rest.size && *rest.data != *START; at++) {
        PyObject *data = PyList_GetItem(buffers, at), *tensor = data ? tensor_from_buffer(data, &rest) : NULL;
        if (!tensor || PyList_SetItem(buffers, at, tensor)) Py_CLEAR(buffers);
    }
    PyObject *value = buffers ? unpickle(rest, buffers) : NULL;
    Py_XDECREF(buffers);
    Py_DECREF(header);
    return value;
}

PyMethodDef pickle_header_functions[] = {
    {"encode_value", FASTCALL(py_encode_value)},
    {"decode_value", py_decode_value, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
