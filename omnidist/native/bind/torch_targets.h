/* torch's modules, optimizers and tensors, read as one message. Nothing here is written to, and
 * whatever is not plainly understood makes a function return false, with or without an exception. */
#pragma once

#include "dlpack.h"
#include "collective.h"

/* What a call exchanges of its target. Numbered as in arrays/fastpath.py. */
typedef enum { GRADIENTS, STATE, TENSOR, VALUE } Kind;

/* The lists keep its memory alive, whatever other threads do to the target meanwhile. */
typedef struct {
    uint64_t signature; /* the caller's seed; then also of the names, dtypes and shapes */
    PyObject *members;  /* the target's tensors, one for each span */
    PyObject *tensors;  /* those that the spans point into: the members, or their gradients */
    PyObject *storages;
    Span *spans;
    size_t count, bytes;
    Dtype dtype; /* of the first tensor */
    bool mixed;  /* whether another has a different one */
    int visits;
    bool mixes_labels; /* set by the caller, for the signature to hold the parameters' labels */
    bool lacks_labels; /* whether one of those has none */
} TensorList;

typedef struct {
    const ExchangeTable *table;
    PyObject *tensor, *parameter, *module, *optimizer, *script_object; /* classes */
    PyObject *detach, *clone, *increment_version;
    PyObject *labels, *label_synced; /* of arrays/pairing.py */
} Torch;

extern Torch torch;

/* Once, when `torch` has been filled in. */
bool look_up_torch_names(void);

void mix_number(TensorList *list, uint64_t term);
void mix_name(TensorList *list, PyObject *name);
void mix_layout(TensorList *list, const Layout *layout);

/* The message must be zero but for what the caller sets, and be released whatever the outcome. */
bool tensor_list_read(TensorList *list, PyObject *target, Kind kind);
void tensor_list_release(TensorList *list);
PyObject *spans_to_pairs(const TensorList *list);

/* For a plain tensor whose elements lie in order on the CPU, a new reference to its storage. */
PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span);
