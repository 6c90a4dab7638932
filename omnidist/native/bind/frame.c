/* Keeps a group's busy flag and counters around each collective, on the fast paths and on the Python path.
 * Python handles no signal between two lines of C, so no interrupt can leave a group busy. */
#include "frame.h"

/* ---- The process: see runtime/process.py ---- */

static struct {
    PyObject *arguments; /* keeps the others alive */
    PyObject *object, *pending_failures, *no_collectives_scopes, *call_observers;
    unsigned long main_thread;
    long long calls;
} process;
static PyObject *current_communicator, *stopwatch_class;

static bool is_usual_caller(void) {
    return PyThread_get_thread_ident() == process.main_thread && !PyList_Size(process.pending_failures);
}

bool count_call(void) {
    return is_usual_caller() ? ++process.calls : succeeded(CALL_METHOD(process.object, "count_call"));
}

CallState *current_group(void) {
    PyObject *stack = is_usual_caller() ? PyObject_GetAttr(process.object, NAME("group_stack")) : NULL;
    const bool is_usual = stack && result_is(PyObject_GetAttr(stack, NAME("is_used")), Py_False);
    PyObject *world = is_usual ? PyObject_GetAttr(process.object, NAME("world")) : NULL, *group;
    if (world && world != Py_None) process.calls++, group = PyObject_GetAttr(world, NAME("communicator"));
    else group = PyErr_Occurred() ? NULL : CALL(current_communicator);
    Py_XDECREF(world), Py_XDECREF(stack);
    return (CallState *)group;
}

/* ---- The frame ---- */

typedef enum { MADE, DECLINED, REJECTED } Ending;

static bool has_failed(const CallState *group) { return group->failure && group->failure != Py_None; }

static void enter(CallState *group, PyObject *name) {
    PyObject *earlier = group->call;
    group->is_busy = true, group->call = Py_NewRef(name), group->calls++, group->exchanges_at_entry = group->exchanges;
    Py_XDECREF(earlier);
}

/* Calls a method of the group, even while an exception is set. If it `takes_error`, it gets that exception. */
static void call_despite_error(CallState *group, PyObject *method, bool takes_error) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    if (succeeded(PyObject_CallMethodObjArgs((PyObject *)group, method, takes_error ? error : NULL, NULL)))
        PyErr_Restore(type, error, traceback);
    else
        Py_XDECREF(type), Py_XDECREF(error), Py_XDECREF(traceback);
}

/* Ends the call, and returns `outcome`, whose reference it steals. */
static PyObject *leave(CallState *group, Ending ending, PyObject *outcome) {
    group->is_busy = false, group->calls -= ending != MADE, group->rejected_calls += ending == REJECTED;
    if (!has_failed(group)) return outcome;
    call_despite_error(group, NAME("free_resources"), false);
    return PyErr_Occurred() ? (Py_XDECREF(outcome), NULL) : outcome;
}

static bool needs_python(CallState *group) {
    return has_failed(group) || PyList_Size(process.no_collectives_scopes) ||
           !result_is(PyObject_GetAttr(group->settings, NAME("strict")), Py_False) ||
           !result_is(PyObject_GetAttr(group->settings, NAME("trace")), Py_False);
}

PyObject *run_in_frame(CallState *group, PyObject *name, FastPath *path, void *context) {
    PyObject *stopwatch = PyList_Size(process.call_observers) ? CALL(stopwatch_class, group) : Py_NewRef(Py_None);
    if (!stopwatch || group->is_busy || needs_python(group)) return Py_XDECREF(stopwatch), not_implemented();
    enter(group, name);
    size_t bytes = 0;
    PyObject *outcome = path(group, context, &bytes);
    const bool falls_back = outcome == Py_None || outcome == Py_NotImplemented;
    if (!outcome) call_despite_error(group, NAME("abandon_exchange"), true);
    else if (!falls_back && stopwatch != Py_None &&
             !succeeded(PyObject_CallMethod(stopwatch, "report", "On", name, bytes)))
        Py_CLEAR(outcome);
    Py_DECREF(stopwatch);
    return leave(group, falls_back ? DECLINED : MADE, outcome);
}

/* ---- The class `Frame` of calls/call.py, for the Python path ---- */

static CallState *group_of(PyObject *frame) {
    PyObject *group = PyObject_GetAttr(frame, NAME("group"));
    if (!group || PyObject_TypeCheck(group, call_state_class.type)) return (CallState *)group;
    return Py_DecRef(group), value_error("a frame's group must be a `CallState`"), NULL;
}

/* Returns whether a frame's hooks would do nothing, unless the call raises. */
static bool skips_hooks(CallState *group) {
    return !group->rejected_calls && !PyList_Size(process.call_observers) && !needs_python(group);
}

static PyObject *py_enter(PyObject *frame, PyObject *Py_UNUSED(nothing)) {
    CallState *group = group_of(frame);
    PyObject *name = group ? PyObject_GetAttr(frame, NAME("name")) : NULL, *outcome = NULL;
    if (name && group->is_busy) {
        outcome = CALL_METHOD(frame, "_raise_busy");
    } else if (name) {
        enter(group, name);
        const bool has_begun = skips_hooks(group) || succeeded(CALL_METHOD(frame, "_begin"));
        outcome = has_begun ? Py_NewRef(frame) : leave(group, REJECTED, NULL);
    }
    Py_XDECREF(name), Py_XDECREF((PyObject *)group);
    return outcome;
}

static PyObject *py_exit(PyObject *frame, PyObject *const *args, Py_ssize_t count) {
    CallState *group = count == 3 ? group_of(frame) : (CallState *)value_error("see `Frame`");
    if (!group) return NULL;
    const bool is_rejected = args[1] != Py_None && group->exchanges == group->exchanges_at_entry;
    PyObject *outcome = args[1] == Py_None && skips_hooks(group)
                            ? Py_NewRef(Py_None)
                            : CALL_METHOD(frame, "_end", args[1], is_rejected ? Py_True : Py_False);
    outcome = leave(group, is_rejected ? REJECTED : MADE, outcome);
    Py_DECREF(group);
    return outcome;
}

static PyMethodDef methods[] = {{"__enter__", py_enter, METH_NOARGS, NULL}, {"__exit__", FASTCALL(py_exit)}, {0}};
Class frame_class = CLASS("Frame", sizeof(PyObject), {Py_tp_methods, methods});

static void free_call_state(CallState *group) {
    Py_XDECREF(group->call), Py_XDECREF(group->failure), Py_XDECREF(group->settings), Py_XDECREF(group->transport);
    free_instance(group);
}

static PyMemberDef members[] = {
    MEMBER(CallState, call, T_OBJECT),       MEMBER(CallState, failure, T_OBJECT),
    MEMBER(CallState, settings, T_OBJECT),   MEMBER(CallState, transport, T_OBJECT),
    MEMBER(CallState, calls, T_LONGLONG),    MEMBER(CallState, exchanges, T_LONGLONG),
    MEMBER(CallState, rank, T_INT),          MEMBER(CallState, rejected_calls, T_LONGLONG),
    MEMBER(CallState, size, T_INT),          MEMBER(CallState, is_busy, T_BOOL),
    {0},
};
Class call_state_class =
    CLASS("CallState", sizeof(CallState), {Py_tp_dealloc, free_call_state}, {Py_tp_members, members});

/* ---- Setting up ---- */

static PyObject *py_register_process(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OO!O!O!k", &process.object, &PyList_Type,
                          &process.pending_failures, &PyList_Type, &process.no_collectives_scopes, &PyList_Type,
                          &process.call_observers, &process.main_thread))
        return NULL;
    PyObject *earlier = process.arguments;
    process.arguments = Py_NewRef(args), process.calls = 0;
    Py_XDECREF(earlier);
    Py_RETURN_NONE;
}

static PyObject *py_register_frame(PyObject *Py_UNUSED(module), PyObject *args) {
    if (!PyArg_ParseTuple(args, "OO", &current_communicator, &stopwatch_class)) return NULL;
    Py_INCREF(args); /* never released, so the borrowed references stay valid */
    Py_RETURN_NONE;
}

static PyObject *py_calls_counted(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLongLong(process.calls);
}

PyMethodDef frame_functions[] = {
    {"register_process", py_register_process, METH_VARARGS, NULL},
    {"register_frame", py_register_frame, METH_VARARGS, NULL},
    {"calls_counted", py_calls_counted, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
