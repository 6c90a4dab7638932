/* The native path. _native.pyi documents both functions. */
#pragma once

#include "collective.h"

PyObject *py_know_torch(PyObject *module, PyObject *args);
PyObject *py_attempt(PyObject *module, PyObject *const *args, Py_ssize_t count);
