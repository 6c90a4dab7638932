/* A channel as Python holds it, and the functions of the module that work on one. */
#pragma once

#include "common.h"

#include "../core/collective.h"

typedef enum { READY, BUSY, BROKEN } HandleState; /* BROKEN: closed, or abandoned halfway */

typedef struct {
    Channel channel; /* its segment is NULL once closed */
    PyObject *poll;
    PyThreadState *thread;
    HandleState state;
} ChannelHandle;

/* After ABORTED, an exception has been raised. */
#define WITHOUT_GIL(handle, status, call)                   \
    do {                                                    \
        handle->state = BUSY;                               \
        handle->thread = PyEval_SaveThread();               \
        status = call;                                      \
        PyEval_RestoreThread(handle->thread);               \
        handle->state = status == ABORTED ? BROKEN : READY; \
    } while (0)

/* Sets a `Handle *`, or raises and returns 0. */
int parse_ready_handle(PyObject *capsule, void *out);
