/* The native path of arrays/message_codec.py, for a small tree of dicts, lists and tuples with plain
 * tensors, numbers and strings in it. The outline is the tensors' forms and then an ordinary pickle,
 * in which each tensor is the next of the buffers. Writing that here takes a third of pickle's time. */
#include "torch_tensors.h"

#define MOST 128 /* tensors and containers */
#define PICKLE_BYTES 4096
#define START "\x80\x05"
#define NEXT_BUFFER "\x97"
#define ONE_TENSOR START NEXT_BUFFER "."

typedef struct {
    PyObject *spans, *held;
    size_t count, form_bytes, pickle_bytes;
    PyObject *seen[MOST]; /* held. Only pickle itself can say that two are one. */
    char text[MOST * sizeof(Form) + PICKLE_BYTES], pickle[PICKLE_BYTES];
} Outline;

static bool put(Outline *outline, const void *bytes, size_t length) {
    if (length > PICKLE_BYTES - outline->pickle_bytes) return false;
    memcpy(outline->pickle + outline->pickle_bytes, bytes, length);
    outline->pickle_bytes += length;
    return true;
}

#define PUT(outline, opcodes) put(outline, opcodes, sizeof opcodes - 1)

static bool put_number(Outline *outline, uint64_t number, int bytes, bool is_big_endian) {
    unsigned char digits[8];
    for (int at = 0; at < bytes; at++) digits[is_big_endian ? bytes - 1 - at : at] = (unsigned char)(number >> 8 * at);
    return put(outline, digits, (size_t)bytes);
}

static bool is_new(Outline *outline, PyObject *value) {
    for (size_t at = 0; at < outline->count; at++)
        if (outline->seen[at] == value) return false;
    if (outline->count == MOST) return false;
    outline->seen[outline->count++] = Py_NewRef(value);
    return true;
}

static bool put_tensor(Outline *outline, PyObject *tensor) {
    Form form;
    Span span;
    if (!keep(outline->held, tensor_describe(tensor, &form, &span)) || !keep(outline->spans, pair_of(span))) return false;
    memcpy(outline->text + outline->form_bytes, &form, form_bytes(&form));
    outline->form_bytes += form_bytes(&form);
    return PUT(outline, NEXT_BUFFER);
}

static bool put_value(Outline *outline, PyObject *value);

/* From a copy, since Python code may run while a tensor is looked at, and change the container. */
static bool put_items(Outline *outline, PyObject *copy) {
    bool understood = copy && PUT(outline, "(");
    PyObject *key, *item;
    if (understood && PyDict_CheckExact(copy))
        for (Py_ssize_t at = 0; understood && PyDict_Next(copy, &at, &key, &item);)
            understood = put_value(outline, key) && put_value(outline, item);
    else
        for (Py_ssize_t at = 0; understood && at < PyTuple_Size(copy); at++)
            understood = put_value(outline, PyTuple_GetItem(copy, at));
    Py_XDECREF(copy);
    return understood;
}

static bool put_value(Outline *outline, PyObject *value) {
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t length;
        const char *text = PyUnicode_GetLength(value) > PICKLE_BYTES ? NULL : PyUnicode_AsUTF8AndSize(value, &length);
        return text && PUT(outline, "X") && put_number(outline, (uint64_t)length, 4, false) && put(outline, text, (size_t)length);
    }
    if (PyLong_CheckExact(value)) {
        long long number = PyLong_AsLongLong(value);
        return !PyErr_Occurred() && PUT(outline, "\x8a\x08") && put_number(outline, (uint64_t)number, 8, false);
    }
    if (PyFloat_CheckExact(value)) {
        union { double real; uint64_t bits; } number = {PyFloat_AsDouble(value)};
        return PUT(outline, "G") && put_number(outline, number.bits, 8, true);
    }
    if (value == Py_None) return PUT(outline, "N");
    if (PyBool_Check(value)) return value == Py_True ? PUT(outline, "\x88") : PUT(outline, "\x89");
    if (!is_new(outline, value)) return false;
    if (!PyDict_CheckExact(value) && !PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return put_tensor(outline, value);
    if (PyObject_Size(value) > PICKLE_BYTES) return false;
    if (PyDict_CheckExact(value)) return put_items(outline, PyDict_Copy(value)) && PUT(outline, "d");
    return put_items(outline, PySequence_Tuple(value)) && (PyList_CheckExact(value) ? PUT(outline, "l") : PUT(outline, "t"));
}

static PyObject *py_pack(PyObject *Py_UNUSED(module), PyObject *value) {
    Outline outline; /* no initialiser: that would clear all the text */
    outline.count = outline.form_bytes = outline.pickle_bytes = 0;
    outline.spans = PyList_New(0), outline.held = PyList_New(0);
    PyObject *answer;
    if (outline.spans && outline.held && PUT(&outline, START) && put_value(&outline, value) && PUT(&outline, ".")) {
        memcpy(outline.text + outline.form_bytes, outline.pickle, outline.pickle_bytes);
        PyObject *text = PyBytes_FromStringAndSize(outline.text, (Py_ssize_t)(outline.form_bytes + outline.pickle_bytes));
        answer = text ? PyTuple_Pack(3, text, outline.spans, outline.held) : NULL;
        Py_XDECREF(text);
    } else {
        answer = declined();
    }
    while (outline.count) Py_DecRef(outline.seen[--outline.count]);
    Py_XDECREF(outline.spans);
    Py_XDECREF(outline.held);
    return answer;
}

static PyObject *unpickle(Span pickle, PyObject *buffers) {
    if (pickle.size == sizeof ONE_TENSOR - 1 && !memcmp(pickle.data, ONE_TENSOR, pickle.size))
        return Py_XNewRef(PyList_GetItem(buffers, 0));
    static PyObject *keyword;
    if (!keyword && !(keyword = PyUnicode_InternFromString("buffers"))) return NULL;
    PyObject *args = Py_BuildValue("(N)", PyMemoryView_FromMemory(pickle.data, (Py_ssize_t)pickle.size, 0x100 /* to read */));
    PyObject *keywords = args ? PyDict_New() : NULL;
    PyObject *value = keywords && !PyDict_SetItem(keywords, keyword, buffers) ? PyObject_Call(pickle_loads, args, keywords) : NULL;
    Py_XDECREF(keywords);
    Py_XDECREF(args);
    return value;
}

static PyObject *py_unpack(PyObject *Py_UNUSED(module), PyObject *parts) {
    PyObject *outline = PyList_Check(parts) ? PyList_GetItem(parts, 0) : NULL;
    if (!outline || !PyByteArray_Check(outline) || !pickle_loads) return refuse("see _native.pyi");
    Py_INCREF(outline);
    Span rest = {PyByteArray_AsString(outline), (size_t)PyByteArray_Size(outline)};
    PyObject *buffers = PyList_GetSlice(parts, 1, PY_SSIZE_T_MAX);
    for (Py_ssize_t at = 0; buffers && rest.size && *rest.data != *START; at++) {
        PyObject *data = PyList_GetItem(buffers, at), *tensor = data ? tensor_adopt(data, &rest) : NULL;
        if (!tensor || PyList_SetItem(buffers, at, tensor)) Py_CLEAR(buffers);
    }
    PyObject *value = buffers ? unpickle(rest, buffers) : NULL;
    Py_XDECREF(buffers);
    Py_DECREF(outline);
    return value;
}

PyMethodDef outline_functions[] = {
    {"encode_value", py_pack, METH_O, NULL},
    {"decode_value", py_unpack, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
