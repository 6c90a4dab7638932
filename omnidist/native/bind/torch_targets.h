/* Declares how a call's target (a module, optimizer or tensor) is read into a `TensorList`, without being changed.
 * A function that cannot handle its argument returns false, and may or may not have raised an exception. */
#pragma once

#include "dlpack.h"
#include "collective.h"

/* Which of its target's tensors a call exchanges. Numbered as `TargetKind` in arrays/fastpath.py. */
typedef enum { GRADIENTS, STATE, TENSOR, VALUE } Kind;

/* The tensors of one collective. The Python lists here keep the tensors' memory alive, whatever other threads do. */
typedef struct {
    uint64_t signature; /* a hash: the caller's initial value, mixed with the names, dtypes and shapes */
    PyObject *members;  /* the target's tensors, one for each span */
    PyObject *tensors;  /* the tensors that the spans point into: the members, or their gradients */
    PyObject *storages;
    Span *spans;
    size_t count, bytes;
    Dtype dtype; /* of the first tensor */
    bool mixed;  /* whether another tensor has a different dtype */
    int visits;
    bool mixes_labels; /* set by the caller to put the parameters' labels (see arrays/pairing.py) into the signature */
    bool lacks_labels; /* whether one of the parameters has no label */
} TensorList;

typedef struct {
    const ExchangeTable *table;
    PyObject *tensor, *parameter, *module, *optimizer, *script_object; /* classes */
    PyObject *detach, *clone, *increment_version;
    PyObject *labels, *label_synced; /* the dict of labels in arrays/pairing.py, and the function that fills it */
} Torch;

extern Torch torch;

/* Call once, after `torch` has been filled in. */
bool look_up_torch_names(void);

/* These mix a value into the list's signature. */
void mix_number(TensorList *list, uint64_t term);
void mix_name(TensorList *list, PyObject *name);
void mix_layout(TensorList *list, const Layout *layout);

/* Fills `list`, which must be zero but for `signature` and `mixes_labels`. Release the list even after a failure. */
bool tensor_list_read(TensorList *list, PyObject *target, Kind kind);
void tensor_list_release(TensorList *list);
PyObject *spans_to_pairs(const TensorList *list);

/* Fills `layout` and `span`, and returns a new reference to the tensor's storage. Returns NULL unless the tensor is on
 * the CPU, contiguous, not a negated view, and within its storage. */
PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span);
