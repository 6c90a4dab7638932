/* Plain tensors on their way into and out of letters. */
#pragma once

#include "torch_targets.h"

#define MAX_AXES 16

/* As it travels, it ends with the last axis. */
typedef struct {
    int64_t dtype, ndim, shape[MAX_AXES];
} Form;

static inline size_t form_bytes(const Form *form) { return (2 + (size_t)form->ndim) * sizeof(int64_t); }

/* A new reference to the tensor's storage; or NULL, with or without an exception. */
PyObject *tensor_describe(PyObject *value, Form *form, Span *span);

/* A tensor over a bytearray, of the form at the start of `forms`, which it moves on. */
PyObject *tensor_adopt(PyObject *data, Span *forms);

extern PyObject *pickle_loads;
