/* Plain tensors on their way into and out of letters. */
#pragma once

#include "torch_targets.h"

#define MAX_AXES 16

/* As it travels, it ends with the last axis. */
typedef struct {
    int64_t dtype, ndim, shape[MAX_AXES];
} TensorMeta;

static inline size_t meta_bytes(const TensorMeta *meta) { return (2 + (size_t)meta->ndim) * sizeof(int64_t); }

/* A new reference to the tensor's storage; or NULL, with or without an exception. */
PyObject *describe_tensor(PyObject *value, TensorMeta *meta, Span *span);

/* A tensor over a bytearray, of the form at the start of `forms`, which it moves on. */
PyObject *tensor_from_buffer(PyObject *data, Span *metas);

extern PyObject *pickle_loads;
