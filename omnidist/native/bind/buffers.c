/* The memory of a letter's parts, and the native path of transport/p2p/envelope.py. */
#include "common.h"

/* malloc would give long parts back to the system, and fresh pages cost several times the copy. So
 * the latest are kept, and one that nobody else holds any more is used again. */
#define KEPT_FROM (128 << 10)
#define KEPT_BYTES (16 << 20)

typedef struct {
    PyObject *part;
    size_t room;
} Kept;

static Kept kept[KEPT_BYTES / KEPT_FROM]; /* the oldest first; the GIL guards them */
static size_t kept_count, kept_bytes;

static Kept take_kept(size_t index) {
    Kept taken = kept[index];
    memmove(kept + index, kept + index + 1, (--kept_count - index) * sizeof *kept);
    kept_bytes -= taken.room;
    return taken;
}

static Kept find_room(size_t bytes) {
    for (size_t index = bytes < KEPT_FROM ? 0 : kept_count; index--;)
        if (Py_REFCNT(kept[index].part) == 1 && kept[index].room - bytes <= bytes / 2) return take_kept(index);
    PyObject *part = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes + ALIGNMENT);
    if (part && PySequence_DelSlice(part, 0, (Py_ssize_t)(-(size_t)PyByteArray_AsString(part) % ALIGNMENT))) Py_CLEAR(part);
    return (Kept){part, bytes};
}

/* A bytearray that loses a little at either end stays where it is. */
PyObject *new_part(size_t bytes) {
    if (bytes < 4 * ALIGNMENT) return PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)bytes);
    Kept found = find_room(bytes);
    if (found.part && PyByteArray_Resize(found.part, (Py_ssize_t)bytes)) Py_CLEAR(found.part);
    if (found.part && found.room >= KEPT_FROM && found.room <= KEPT_BYTES) {
        while (kept_bytes + found.room > KEPT_BYTES) Py_DecRef(take_kept(0).part);
        kept[kept_count++] = (Kept){Py_NewRef(found.part), found.room};
        kept_bytes += found.room;
    }
    return found.part;
}

Span *lay_out(PyObject *outline, PyObject *pairs, size_t room, size_t *bytes) {
    if (!PyBytes_Check(outline) || !PyList_Check(pairs)) return refuse("an outline and a list of spans"), NULL;
    const size_t parts = 1 + (size_t)PyList_Size(pairs), lead = room + (1 + parts) * sizeof(uint64_t);
    Span *spans = read_spans(pairs, 2, 1, bytes);
    Span *longer = spans ? PyMem_Realloc(spans, (1 + parts) * sizeof *spans + lead) : NULL;
    if (!longer && spans) PyErr_NoMemory();
    if (!longer) return PyMem_Free(spans), NULL;
    longer[0] = (Span){(char *)(longer + 1 + parts), lead};
    longer[1] = (Span){PyBytes_AsString(outline), (size_t)PyBytes_Size(outline)};
    *bytes += lead + longer[1].size;
    uint64_t *numbers = (uint64_t *)(longer[0].data + room);
    numbers[0] = parts;
    for (size_t part = 1; part <= parts; part++) numbers[part] = longer[part].size;
    return longer;
}

static PyObject *py_flatten(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *outline, *pairs;
    unsigned char room;
    size_t bytes;
    if (!PyArg_ParseTuple(args, "OOb", &outline, &pairs, &room)) return NULL;
    Span *spans = room % 8 ? (Span *)refuse("the room is not whole words") : lay_out(outline, pairs, room, &bytes);
    PyObject *flat = spans ? new_part(bytes) : NULL;
    if (flat) {
        char *to = PyByteArray_AsString(flat);
        PyThreadState *thread = bytes >= LONG_COPY ? PyEval_SaveThread() : NULL;
        pack(&(Cursor){spans, 0}, to, bytes);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyMem_Free(spans);
    return flat;
}

static PyObject *py_unflatten(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *pair, *parts;
    size_t left;
    uint64_t count = 0, length;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &pair)) return NULL;
    Span *spans = read_spans(pair, 0, 1, &left);
    if (!spans) return NULL;
    Cursor lengths = {spans, 0};
    if (left >= sizeof count) pack(&lengths, (char *)&count, sizeof count);
    parts = count < left / sizeof count ? PyList_New(0) : refuse("this is no flat letter");
    Cursor data = lengths;
    if (parts) skip(&data, count * sizeof count), left -= (1 + count) * sizeof count;
    for (size_t at = 0; parts && at < count; at++, left -= length) {
        pack(&lengths, (char *)&length, sizeof length);
        PyObject *part = length <= left ? new_part(length) : refuse("this is no flat letter");
        if (!keep(parts, part)) {
            Py_CLEAR(parts);
            break;
        }
        char *to = PyByteArray_AsString(part);
        PyThreadState *thread = length >= LONG_COPY ? PyEval_SaveThread() : NULL;
        pack(&data, to, length);
        if (thread) PyEval_RestoreThread(thread);
    }
    PyMem_Free(spans);
    return parts;
}

static PyObject *py_new_part(PyObject *Py_UNUSED(module), PyObject *length) {
    Py_ssize_t bytes = PyLong_AsSsize_t(length);
    return bytes < 0 || bytes > PY_SSIZE_T_MAX - ALIGNMENT ? refuse("no such length") : new_part((size_t)bytes);
}

PyMethodDef part_functions[] = {
    {"new_buffer", py_new_part, METH_O, NULL},
    {"flatten", py_flatten, METH_VARARGS, NULL},
    {"unflatten", py_unflatten, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
