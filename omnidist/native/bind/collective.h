/* Declares the handle by which Python holds a channel, and how to call it without the GIL. */
#pragma once

#include "common.h"

#include "../core/collective.h"

typedef enum { READY, BUSY, BROKEN } HandleState; /* BROKEN: closed, or abandoned halfway */

typedef struct {
    Channel channel; /* Its `segment` is NULL once the channel is closed. */
    PyObject *poll;
    PyThreadState *thread;
    HandleState state;
} ChannelHandle;

/* Runs `call` without the GIL, and sets `status`. After ABORTED, an exception has been raised. */
#define WITHOUT_GIL(handle, status, call)                   \
    do {                                                    \
        handle->state = BUSY;                               \
        handle->thread = PyEval_SaveThread();               \
        status = call;                                      \
        PyEval_RestoreThread(handle->thread);               \
        handle->state = status == ABORTED ? BROKEN : READY; \
    } while (0)

/* Converts a capsule to a `ChannelHandle *`. Raises and returns 0 unless the channel is READY. */
int parse_ready_handle(PyObject *capsule, void *out);
