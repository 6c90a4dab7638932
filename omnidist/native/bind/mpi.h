/* Declares the fast path of MPI's collectives. */
#pragma once

#include "frame.h"
#include "mpi_buffers.h"

/* Takes the arguments of `Context.run` in compat/mpi/context.py. Returns True or the payloads received, or else as a
 * `FastPath` does. */
PyObject *try_mpi_collective(CallState *group, PyObject *spec, PyObject *sent, PyObject *received, PyObject *root,
                             PyObject *op);
