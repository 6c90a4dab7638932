/* Declares the class `Channel`, by which Python holds a channel, and how to call it without the GIL. */
#pragma once

#include "common.h"

#include "../core/collective.h"

typedef struct {
    PyObject_HEAD
    Channel channel; /* Its `segment` is NULL once the channel is closed. */
    PyObject *poll;
    PyThreadState *thread;
    enum { BROKEN, READY, BUSY } state; /* BROKEN: closed, or abandoned halfway */
} ChannelHandle;

/* Runs `call` without the GIL, and gives its `Status`. After ABORTED, an exception has been raised. */
#define WITHOUT_GIL(handle, call) (begin_step(handle) ? end_step(handle, call) : ABORTED)
bool begin_step(ChannelHandle *handle);
Status end_step(ChannelHandle *handle, Status status);

/* Returns True for DONE, None for MISMATCH, and NULL for ABORTED. */
PyObject *outcome_of(Status status);

/* Does the work of `Transport.alltoallv`, and adds the number of bytes sent to `bytes`. */
PyObject *alltoallv_payloads(ChannelHandle *handle, uint64_t signature, PyObject *sent, PyObject *received,
                             size_t *bytes);
