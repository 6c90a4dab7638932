/* Declares the fast path's two entry points. _native.pyi documents them. */
#pragma once

#include "collective.h"

PyObject *py_register_torch(PyObject *module, PyObject *args);
PyObject *py_try_collective(PyObject *module, PyObject *const *args, Py_ssize_t count);
