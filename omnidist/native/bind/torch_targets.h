/* Declares how a module, optimizer or tensor is read into a `TensorList`, without changing it. A
 * function that meets anything unusual returns false, with or without an exception. */
#pragma once

#include "dlpack.h"
#include "collective.h"

/* What a call exchanges of its target. Numbered as in arrays/fastpath.py. */
typedef enum { GRADIENTS, STATE, TENSOR, VALUE } Kind;

/* The tensors of one collective. Its lists keep their memory alive, whatever other threads do. */
typedef struct {
    uint64_t signature; /* the caller's seed, mixed with the names, dtypes and shapes */
    PyObject *members;  /* the target's tensors, one for each span */
    PyObject *tensors;  /* those that the spans point into: the members, or their gradients */
    PyObject *storages;
    Span *spans;
    size_t count, bytes;
    Dtype dtype; /* of the first tensor */
    bool mixed;  /* whether another tensor has a different dtype */
    int visits;
    bool mixes_labels; /* set by the caller to put the parameters' labels into the signature */
    bool lacks_labels; /* whether one of the parameters has no label */
} TensorList;

typedef struct {
    const ExchangeTable *table;
    PyObject *tensor, *parameter, *module, *optimizer, *script_object; /* classes */
    PyObject *detach, *clone, *increment_version;
    PyObject *labels, *label_synced; /* of arrays/pairing.py */
} Torch;

extern Torch torch;

/* Call once, after `torch` has been filled in. */
bool look_up_torch_names(void);

/* These mix a value into the list's signature. */
void mix_number(TensorList *list, uint64_t term);
void mix_name(TensorList *list, PyObject *name);
void mix_layout(TensorList *list, const Layout *layout);

/* The list must be zero except for what the caller sets. Release it even after a failure. */
bool tensor_list_read(TensorList *list, PyObject *target, Kind kind);
void tensor_list_release(TensorList *list);
PyObject *spans_to_pairs(const TensorList *list);

/* Fills `layout` and `span` for a plain, contiguous CPU tensor, and returns a new reference to its
 * storage. Returns NULL for any other tensor. */
PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span);
