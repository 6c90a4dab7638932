/* The Python face of the kernel: checks arguments and hands the GIL back and forth.
 * _kernel.pyi documents the functions. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "channel.h"
#include "scan.h"

#define CAPSULE "omnidist.channel"

typedef enum { READY, BUSY, BROKEN } State; /* BROKEN: closed, or abandoned halfway */

typedef struct {
    Channel channel; /* its segment is NULL once closed */
    PyObject *poll;
    PyThreadState *thread;
    State state;
} Handle;

static PyObject *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

static bool keep_waiting(void *context) {
    Handle *handle = context;
    PyEval_RestoreThread(handle->thread);
    PyObject *answer = PyErr_CheckSignals() ? NULL : PyObject_CallNoArgs(handle->poll);
    Py_XDECREF(answer);
    handle->thread = PyEval_SaveThread();
    return answer != NULL;
}

#define WITHOUT_GIL(handle, status, call)                   \
    do {                                                    \
        handle->state = BUSY;                               \
        handle->thread = PyEval_SaveThread();               \
        status = call;                                      \
        PyEval_RestoreThread(handle->thread);               \
        handle->state = status == ABORTED ? BROKEN : READY; \
    } while (0)

static int any_handle(PyObject *capsule, void *out) {
    return (*(Handle **)out = PyCapsule_GetPointer(capsule, CAPSULE)) != NULL;
}

static int usable_handle(PyObject *capsule, void *out) {
    if (!any_handle(capsule, out)) return 0;
    if ((*(Handle **)out)->state == READY) return 1;
    return refuse("the channel is busy, closed or was interrupted"), 0;
}

static void unmap(Handle *handle) {
    if (handle->channel.segment) munmap(handle->channel.segment, segment_bytes(handle->channel.size));
    handle->channel.segment = NULL;
    handle->state = BROKEN;
    Py_CLEAR(handle->poll);
}

static void free_handle(PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    unmap(handle);
    PyMem_Free(handle);
}

static PyObject *py_segment_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "i", &size)) return NULL;
    if (size < 1 || size > MAX_RANKS) return refuse("the number of ranks is out of range");
    return PyLong_FromSize_t(segment_bytes(size));
}

static PyObject *py_attach(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd, rank, size, spin;
    Py_ssize_t chunk, sliced_from;
    PyObject *poll;
    struct stat file;
    if (!PyArg_ParseTuple(args, "iiipnnO", &fd, &rank, &size, &spin, &chunk, &sliced_from, &poll))
        return NULL;
    if (rank < 0 || rank >= size || size > MAX_RANKS) return refuse("the rank is out of range");
    if (chunk < 64 * size || (size_t)chunk > SLOT_BYTES || chunk % 64 || sliced_from < 0)
        return refuse("the chunk does not fit a slot");
    if (fstat(fd, &file)) return PyErr_SetFromErrno(PyExc_OSError);
    if ((size_t)file.st_size != segment_bytes(size)) return refuse("the segment has the wrong size");

    Handle *handle = PyMem_Calloc(1, sizeof *handle);
    if (!handle) return PyErr_NoMemory();
    char *segment = mmap(NULL, segment_bytes(size), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (segment == MAP_FAILED) {
        PyErr_SetFromErrno(PyExc_OSError);
        PyMem_Free(handle);
        return NULL;
    }
    handle->channel = (Channel){.segment = segment, .rank = rank, .size = size, .spin = spin,
                                .chunk_bytes = (size_t)chunk, .sliced_from = (size_t)sliced_from,
                                .keep_waiting = keep_waiting, .context = handle};
    handle->poll = Py_NewRef(poll);
    return PyCapsule_New(handle, CAPSULE, free_handle);
}

static PyObject *py_close(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!handle) return NULL;
    if (handle->state == BUSY) return refuse("the channel is busy");
    unmap(handle);
    return Py_NewRef(Py_None);
}

/* Pairs a list of addresses with a tuple of lengths. The caller frees the result. */
static Span *read_spans(PyObject *addresses, PyObject *lengths, size_t unit, size_t *bytes) {
    Py_ssize_t count = PyList_Size(addresses);
    if (count != PyTuple_Size(lengths)) return refuse("each address needs one length"), NULL;
    Span *spans = PyMem_New(Span, (size_t)count);
    if (!spans) return PyErr_NoMemory(), NULL;
    *bytes = 0;
    for (Span *span = spans; span < spans + count; span++) {
        span->data = PyLong_AsVoidPtr(PyList_GetItem(addresses, span - spans));
        if (!PyErr_Occurred()) span->size = PyLong_AsSize_t(PyTuple_GetItem(lengths, span - spans));
        if (!PyErr_Occurred() &&
            (span->size % unit || (span->size && !span->data) || span->size > PY_SSIZE_T_MAX - *bytes))
            refuse("a span is null, too long, or not a whole number of elements");
        if (PyErr_Occurred()) return PyMem_Free(spans), NULL;
        *bytes += span->size;
    }
    return spans;
}

static PyObject *py_reduce(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *addresses, *lengths;
    int type, op;
    double weight, total_weight;
    size_t bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&KO!O!iid", usable_handle, &handle, &signature, &PyList_Type,
                          &addresses, &PyTuple_Type, &lengths, &type, &op, &weight))
        return NULL;
    if (!fold_supports(type, op)) return refuse("no such operation on this type");
    if (!(isfinite(weight) && weight >= 0)) return refuse("the weight is negative or not finite");
    Span *spans = read_spans(addresses, lengths, type_size(type), &bytes);
    if (!spans) return NULL;
    WITHOUT_GIL(handle, status,
                channel_reduce(&handle->channel, signature, spans, bytes, type, op, weight, &total_weight));
    PyMem_Free(spans);
    if (status == ABORTED) return NULL;
    return status == MISMATCH ? Py_NewRef(Py_None) : PyFloat_FromDouble(total_weight);
}

static PyObject *py_broadcast(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *addresses, *lengths;
    int source;
    size_t bytes;
    Status status;
    if (!PyArg_ParseTuple(args, "O&KO!O!i", usable_handle, &handle, &signature, &PyList_Type,
                          &addresses, &PyTuple_Type, &lengths, &source))
        return NULL;
    if (source < 0 || source >= handle->channel.size) return refuse("the source is out of range");
    Span *spans = read_spans(addresses, lengths, 1, &bytes);
    if (!spans) return NULL;
    WITHOUT_GIL(handle, status, channel_broadcast(&handle->channel, signature, spans, bytes, source));
    PyMem_Free(spans);
    return status == ABORTED ? NULL : PyBool_FromLong(status == DONE);
}

/* A list with a bytearray for each part; points the parts at them. */
static PyObject *allocate_parts(Span *parts, int count) {
    PyObject *list = PyList_New(count);
    for (int rank = 0; list && rank < count; rank++) {
        PyObject *part = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)parts[rank].size);
        if (!part) return Py_DecRef(list), NULL;
        parts[rank].data = PyByteArray_AsString(part);
        PyList_SetItem(list, rank, part);
    }
    return list;
}

static PyObject *py_all_gather(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned long long signature;
    PyObject *payload;
    Span parts[MAX_RANKS];
    Status status;
    if (!PyArg_ParseTuple(args, "O&KS", usable_handle, &handle, &signature, &payload)) return NULL;
    Span own = {PyBytes_AsString(payload), (size_t)PyBytes_Size(payload)};
    WITHOUT_GIL(handle, status, channel_all_gather_sizes(&handle->channel, signature, own, parts));
    if (status != DONE) return status == ABORTED ? NULL : Py_NewRef(Py_None);

    handle->state = BUSY; /* allocating may run the collector, and so any code */
    PyObject *list = allocate_parts(parts, handle->channel.size);
    if (!list) return handle->state = BROKEN, NULL;
    WITHOUT_GIL(handle, status, channel_all_gather_data(&handle->channel, own, parts));
    if (status == ABORTED) Py_CLEAR(list);
    return list;
}

static PyObject *py_waited(PyObject *Py_UNUSED(module), PyObject *capsule) {
    Handle *handle = PyCapsule_GetPointer(capsule, CAPSULE);
    return handle ? PyFloat_FromDouble((double)handle->channel.waited_nanoseconds / 1e9) : NULL;
}

static PyObject *py_mark(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned round;
    if (!PyArg_ParseTuple(args, "O&I", any_handle, &handle, &round)) return NULL;
    if (handle->channel.segment) channel_mark(&handle->channel, round);
    return Py_NewRef(Py_None);
}

static PyObject *py_count(PyObject *Py_UNUSED(module), PyObject *args) {
    Handle *handle;
    unsigned round;
    if (!PyArg_ParseTuple(args, "O&I", any_handle, &handle, &round)) return NULL;
    return PyLong_FromLong(handle->channel.segment ? channel_count(&handle->channel, round) : 0);
}

static PyObject *py_scan(PyObject *Py_UNUSED(module), PyObject *doubles) {
    char *values;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(doubles, &values, &bytes)) return NULL;
    if (!bytes || bytes % 8) return refuse("the bytes are not one or more whole doubles");
    Scan result = scan(values, (size_t)bytes / 8);
    return Py_BuildValue("dddd", result.sum, result.squares, result.min, result.max);
}

static PyMethodDef methods[] = {
    {"segment_bytes", py_segment_bytes, METH_VARARGS, NULL},
    {"attach", py_attach, METH_VARARGS, NULL},
    {"close", py_close, METH_O, NULL},
    {"reduce", py_reduce, METH_VARARGS, NULL},
    {"broadcast", py_broadcast, METH_VARARGS, NULL},
    {"all_gather", py_all_gather, METH_VARARGS, NULL},
    {"waited", py_waited, METH_O, NULL},
    {"mark", py_mark, METH_VARARGS, NULL},
    {"count", py_count, METH_VARARGS, NULL},
    {"scan", py_scan, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) { return PyModule_Create(&definition); }
