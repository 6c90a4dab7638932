/* Declares how a plain tensor becomes metadata and bytes for a message, and back.
 * A plain tensor is exactly a torch.Tensor, with no attributes of its own, a dtype listed in torch_tensors.c, at most
 * MAX_AXES axes, and memory that `locate_tensor` accepts. */
#pragma once

#include "torch_targets.h"

#define MAX_AXES 16

/* A tensor's metadata. Only the first `ndim` entries of `shape` are sent. */
typedef struct {
    int64_t dtype, ndim, shape[MAX_AXES];
} TensorMeta;

static inline size_t meta_bytes(const TensorMeta *meta) { return (2 + (size_t)meta->ndim) * sizeof(int64_t); }

/* Fills `meta` and `span` for a plain tensor, and returns a new reference to its storage. For any
 * other value it returns NULL, with or without an exception. */
PyObject *describe_tensor(PyObject *value, TensorMeta *meta, Span *span);

/* Returns a tensor over `data`, which `owner` keeps alive. Unaligned data, or data without an owner, is copied. */
PyObject *tensor_over(PyObject *owner, Span data, Dtype dtype, size_t ndim, const int64_t *shape);

/* Returns a tensor over the bytearray `data`. It reads one TensorMeta from `metas`, and advances that span. */
PyObject *tensor_from_buffer(PyObject *data, Span *metas);

extern PyObject *pickle_loads;
