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
} Message;

typedef struct {
    const ExchangeTable *table;
    PyObject *tensor, *parameter, *module, *optimizer, *script_object; /* classes */
    PyObject *detach, *clone, *increment_version;
    PyObject *labels, *label_synced; /* of arrays/pairing.py */
} Torch;

extern Torch torch;

/* Once, when `torch` has been filled in. */
bool message_prepare(void);

void message_mix(Message *message, uint64_t term);
void message_mix_name(Message *message, PyObject *name);
void message_mix_layout(Message *message, const Layout *layout);

/* The message must be zero but for what the caller sets, and be released whatever the outcome. */
bool message_read(Message *message, PyObject *target, Kind kind);
void message_release(Message *message);
PyObject *list_of_spans(const Message *message);

/* For a plain tensor whose elements lie in order on the CPU, a new reference to its storage. */
PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span);
