/* Defines the base class of `Context` in compat/mpi/context.py. Its methods are the fast paths of MPI's calls.
 * Each takes the arguments of a Python function from `register_mpi_paths`, and calls that for anything unusual. */
#include "../core/futex.h"
#include "matcher.h"
#include "mpi.h"
#include "payload.h"

#define QUICK_WAIT_NANOSECONDS 1000000 /* as in runtime/p2p_context.py */
#define CHECK_NANOSECONDS 100000000    /* between a poll's checks that its source has not failed */
#define ANY_SOURCE (-2)
#define ANY_TAG (-1)

typedef struct {
    PyObject_HEAD
    PyObject *group, *router, *ranks;
    unsigned long long mailbox_id;
    long checked_source;
    int64_t checked_until;
} Context;

static struct { PyObject *run, *send, *receive, *probe, *wait_for, *result_of, *dump, *load, *sent, *object; } python;

static PyObject *call_python(PyObject *function, Context *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *last) {
    if (PyErr_Occurred() && !succeeded(not_implemented())) return NULL;
    PyObject *all[7] = {0};
    memcpy(all, args, (size_t)count * sizeof *all);
    all[count] = last;
    return CALL(function, self, all[0], all[1], all[2], all[3], all[4], all[5]);
}

static long as_int(PyObject *given) { return PyLong_CheckExact(given) ? PyLong_AsLong(given) : LONG_MIN; }

/* Reads a rank and a tag. Returns whether both are valid and usual; `may_be_any` allows ANY_SOURCE and ANY_TAG. */
static bool read_key(const Context *self, PyObject *given_rank, PyObject *given_tag, bool may_be_any, Key *key) {
    const long rank = as_int(given_rank), tag = as_int(given_tag);
    const bool is_member = rank >= 0 && rank < ((CallState *)self->group)->size;
    *key = (Key){self->mailbox_id, is_member ? PyLong_AsLong(PyTuple_GetItem(self->ranks, rank)) : ANY,
                 tag < 0 ? ANY : tag};
    return (is_member || (may_be_any && rank == ANY_SOURCE)) && tag >= (may_be_any ? ANY_TAG : 0) && tag <= INT32_MAX &&
           !PyErr_Occurred();
}

static PyObject *py_run(Context *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return value_error("see `Context.run`");
    PyObject *outcome = try_mpi_collective((CallState *)self->group, args[0], args[1], args[2], args[3], args[4]);
    if (outcome == Py_None || outcome == Py_NotImplemented)
        return Py_DecRef(outcome), call_python(python.run, self, args, count, outcome == Py_None ? Py_True : Py_False);
    if (outcome && channels_poll_early && matcher_read((Matcher *)self->router, NULL) < 0) Py_CLEAR(outcome);
    return outcome;
}

/* Waits until the request is done, in Python if that takes long. If the wait fails, it withdraws the request. */
static bool wait_for(Context *self, Request *request, PyObject *call) {
    const int is_done = matcher_wait((Matcher *)self->router, request, QUICK_WAIT_NANOSECONDS);
    if (is_done > 0 || (!is_done && succeeded(CALL(python.wait_for, request, call)))) return true;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(matcher_put_back((Matcher *)self->router, (PyObject *)request));
    PyErr_Restore(type, error, traceback);
    return false;
}

static PyObject *py_send(Context *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 6) return value_error("see `send`");
    PyObject *call = args[0], *given = args[1], *mode = args[5], *payload = NULL;
    const bool is_buffer = args[2] == Py_True;
    Key to;
    MpiBuffer buffer = {0};
    uint64_t prefix[HEADER_BYTES / 8 + 2] = {[HEADER_BYTES / 8] = 1};
    Span one[2] = {{(char *)prefix, sizeof prefix}}, *framed = one;
    if (!read_key(self, args[3], args[4], false, &to) || as_int(args[3]) == ((CallState *)self->group)->rank ||
        (is_buffer && !read_one_block(&buffer, given, false, &one[1])))
        return mpi_buffer_release(&buffer), call_python(python.send, self, args, count, NULL);
    if (is_buffer) prefix[HEADER_BYTES / 8 + 1] = one[1].size;
    else framed = (payload = CALL(python.dump, given)) ? frame_payload(payload, HEADER_BYTES, &(size_t){0}) : NULL;
    Matcher *router = (Matcher *)self->router;
    const size_t ack_from = mode == Py_None ? NEVER : PyLong_AsSize_t(mode);
    PyObject *ack = framed && count_call() ? matcher_send(router, to, framed, ack_from) : NULL;
    if (!is_buffer) PyMem_Free(framed), Py_XDECREF(payload);
    mpi_buffer_release(&buffer);
    if (!ack || ack == Py_None) return ack ? (Py_DecRef(ack), Py_NewRef(python.sent)) : NULL;
    ((Request *)ack)->owner = Py_NewRef((PyObject *)self);
    if (call == Py_None ? matcher_read(router, NULL) < 0 : !wait_for(self, (Request *)ack, call)) Py_CLEAR(ack);
    return ack;
}

static void free_buffer(PyObject *capsule) {
    MpiBuffer *buffer = PyCapsule_GetPointer(capsule, NULL);
    mpi_buffer_release(buffer);
    PyMem_Free(buffer);
}

/* Makes the buffer argument the request's target, which keeps its memory in place. */
static bool set_target(Request *request, PyObject *given) {
    MpiBuffer *buffer = PyMem_Calloc(1, sizeof *buffer);
    if (!buffer || !(request->target = PyCapsule_New(buffer, NULL, free_buffer))) return PyMem_Free(buffer), false;
    return read_one_block(buffer, given, true, &request->span);
}

static PyObject *py_receive(Context *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return value_error("see `receive`");
    PyObject *call = args[0], *status = args[4], *result = NULL;
    Matcher *router = (Matcher *)self->router;
    Key key;
    Request *request = read_key(self, args[2], args[3], true, &key) ? new_request(key) : NULL;
    if (!request || (args[1] != python.object && !set_target(request, args[1])))
        return Py_XDECREF((PyObject *)request), call_python(python.receive, self, args, count, NULL);
    request->owner = Py_NewRef((PyObject *)self);
    if (!count_call()) return Py_DecRef((PyObject *)request), NULL;
    if (call == Py_None) {
        if (matcher_post(router, request)) result = Py_NewRef((PyObject *)request);
    } else if (wait_for(self, request, call)) {
        const bool is_truncated = request->target && request->envelope.buffers;
        if (status != Py_None || is_truncated) result = CALL(python.result_of, request, status, Py_True);
        else result = request->target ? Py_NewRef(Py_None) : CALL(python.load, request->envelope.buffers);
    }
    Py_DECREF(request);
    return result;
}

static PyObject *py_probe(Context *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return value_error("see `probe`");
    Key key;
    const long source = args[0] == Py_None && read_key(self, args[1], args[2], true, &key) ? as_int(args[1]) : LONG_MIN;
    if (source == self->checked_source && now_ns() < self->checked_until) {
        const int found = count_call() ? matcher_read((Matcher *)self->router, &key) : -1;
        if (found < 1) return found ? NULL : Py_NewRef(Py_False);
    }
    PyObject *found = call_python(python.probe, self, args, count, NULL);
    if (found == Py_False && source != LONG_MIN)
        self->checked_source = source, self->checked_until = now_ns() + CHECK_NANOSECONDS;
    return found;
}

static void free_context(Context *self) {
    Py_XDECREF(self->group), Py_XDECREF(self->router), Py_XDECREF(self->ranks);
    free_instance(self);
}

static PyMethodDef methods[] = {
    {"run", FASTCALL(py_run)}, {"send", FASTCALL(py_send)}, {"receive", FASTCALL(py_receive)},
    {"probe", FASTCALL(py_probe)}, {0},
};

static PyMemberDef members[] = {
    MEMBER(Context, group, T_OBJECT), MEMBER(Context, router, T_OBJECT), MEMBER(Context, ranks, T_OBJECT),
    MEMBER(Context, mailbox_id, T_ULONGLONG), {0},
};

Class context_class = CLASS("ContextBase", sizeof(Context), {Py_tp_dealloc, free_context}, {Py_tp_methods, methods},
                            {Py_tp_members, members});

static PyObject *py_register_mpi_paths(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OOOOOOOOOO", &python.run, &python.send, &python.receive, &python.probe,
                          &python.wait_for, &python.result_of, &python.dump, &python.load, &python.sent,
                          &python.object))
        return NULL;
    Py_INCREF(args); /* never released, so the borrowed references stay valid */
    Py_RETURN_NONE;
}

PyMethodDef mpi_context_functions[] = {{"register_mpi_paths", py_register_mpi_paths, METH_VARARGS, NULL}, {0}};
