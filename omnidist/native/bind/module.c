/* The kernel as a Python module. _native.pyi documents the functions. */
#include "collective.h"
#include "torch_call.h"
#include "../core/moments.h"

static PyObject *py_scan(PyObject *Py_UNUSED(module), PyObject *doubles) {
    char *values;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(doubles, &values, &bytes)) return NULL;
    if (!bytes || bytes % 8) return PyErr_Format(PyExc_ValueError, "the bytes are not one or more whole doubles");
    Scan result = scan(values, (size_t)bytes / 8);
    return Py_BuildValue("dddd", result.sum, result.squares, result.min, result.max);
}

static PyMethodDef functions[] = {
    {"register_torch", py_know_torch, METH_VARARGS, NULL},
    {"try_collective", FAST(py_attempt)},
    {"compute_moments", py_scan, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyMethodDef *tables[] = {channel_functions, lanes_functions, shelf_functions, tensor_functions, part_functions,
                             outline_functions, mpi_functions, NULL};
    for (PyMethodDef **table = tables; module && *table; table++)
        if (PyModule_AddFunctions(module, *table)) Py_CLEAR(module);
    return module;
}
