/* Defines the module omnidist.native._native. _native.pyi documents its functions. */
#include "common.h"

#include "../core/moments.h"

static PyObject *py_compute_moments(PyObject *Py_UNUSED(module), PyObject *doubles) {
    char *values;
    Py_ssize_t bytes;
    if (PyBytes_AsStringAndSize(doubles, &values, &bytes)) return NULL;
    if (!bytes || bytes % 8) return PyErr_Format(PyExc_ValueError, "the bytes are not one or more whole doubles");
    Moments result = compute_moments(values, (size_t)bytes / 8);
    return Py_BuildValue("dddd", result.sum, result.squares, result.min, result.max);
}

static PyMethodDef functions[] = {
    {"compute_moments", py_compute_moments, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    PyMethodDef *tables[] = {channel_functions, matcher_functions, slot_functions, tensor_functions,
                             pickle_header_functions, mpi_functions, counter_functions, frame_functions,
                             torch_functions, payload_functions, mpi_context_functions, NULL};
    for (PyMethodDef **table = tables; module && *table; table++)
        if (PyModule_AddFunctions(module, *table)) Py_CLEAR(module);
    Class *classes[] = {&channel_class, &call_state_class, &frame_class, &matcher_class, &request_class,
                        &context_class, &slots_class, NULL};
    for (Class **class = classes; module && *class; class++)
        if (!((*class)->type = (PyTypeObject *)PyType_FromSpec(&(*class)->spec)) ||
            PyModule_AddType(module, (*class)->type))
            Py_CLEAR(module);
    return module;
}
