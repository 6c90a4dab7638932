/* Declares the call frame: the checks and the bookkeeping around every collective. */
#pragma once

#include "collective.h"

/* The class `CallState` of control/group_state.py, which documents the fields. */
typedef struct {
    PyObject_HEAD
    PyObject *call, *failure, *settings, *transport;
    long long calls, exchanges, rejected_calls, exchanges_at_entry;
    int rank, size;
    bool is_busy;
} CallState;

/* Does what `Process.count_call` does. */
bool count_call(void);

/* Does what `current_communicator` does, and returns a new reference. */
CallState *current_group(void);

/* A fast path makes a whole collective, and sets `bytes` to how many this rank has contributed. It returns the result,
 * NotImplemented if it declines before any exchange, or None if the signatures differ. */
typedef PyObject *FastPath(CallState *group, void *context, size_t *bytes);

/* Runs a fast path as the collective `name`. Declines if the call needs the checks of the Python path. */
PyObject *run_in_frame(CallState *group, PyObject *name, FastPath *path, void *context);

static inline bool has_channel(const CallState *group) {
    return group->transport && PyObject_TypeCheck(group->transport, channel_class.type);
}

/* Counts an exchange unless it has raised, and passes its outcome on. */
static inline PyObject *count_exchange(CallState *group, PyObject *outcome) {
    group->exchanges += outcome != NULL;
    return outcome;
}
