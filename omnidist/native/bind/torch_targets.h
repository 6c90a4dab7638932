/* Declares how a call's target (a module, optimizer or tensor) is read into a `TensorList`, without being changed.
 * A function that cannot handle its argument returns false, and may or may not have raised an exception. */
#pragma once

#include "dlpack.h"
#include "common.h"

/* Which of its target's tensors a call exchanges. Numbered as `TargetKind` in arrays/fastpath.py. */
typedef enum { GRADIENTS, STATE, TENSOR, VALUE, ROWS, ALL_GATHERED, GATHERED, SCATTERED } Kind;

/* One of the target's tensors. The references keep its memory alive, whatever other threads do. */
typedef struct {
    PyObject *member;
    PyObject *tensor; /* what `span` points into: the member, or its gradient; NULL if that is None */
    PyObject *storage;
    Span span;
    Dtype dtype;
    uint64_t row_hash; /* of the dtype, and of all axes but the first */
    int64_t rows;      /* the length of the first axis, or -1 for a scalar */
} Entry;

typedef struct {
    uint64_t signature; /* a hash: the caller's initial value, mixed with the names, dtypes and shapes */
    Entry *entries;
    size_t count, bytes;
    int visits;
    bool mixes_labels; /* set by the caller to put the parameters' labels (see arrays/pairing.py) into the signature */
    bool lacks_labels; /* whether one of the parameters has no label */
} TensorList;

typedef struct {
    const ExchangeTable *table;
    PyObject *tensor, *parameter, *module, *optimizer, *script_object, *storage; /* classes */
    PyObject *detach, *clone, *increment_version;
    PyObject *module_getattr; /* nn.Module's own method, which fx replaces while it traces */
    PyObject *mode_checks; /* a list of functions, one of which returns True while torch traces or captures */
    PyObject *labels, *label_synced; /* the dict of labels in arrays/pairing.py, and the function that fills it */
} Torch;

extern Torch torch;

/* Call once, after `torch` has been filled in. */
bool look_up_torch_methods(void);

/* Returns whether torch runs in the usual way; see `mode_guard` in calls/modes.py. */
bool is_usual_mode(void);

/* These mix a value into a hash. */
void mix_number(uint64_t *hash, uint64_t term);
void mix_name(uint64_t *hash, PyObject *name);
void mix_entry(uint64_t *hash, const Entry *entry);
uint64_t hash_row(const Layout *layout);

/* Fills `list`, which must be zero but for `signature` and `mixes_labels`. Release the list even after a failure. */
bool tensor_list_read(TensorList *list, PyObject *target, Kind kind);
void tensor_list_release(TensorList *list);

/* Returns a list with one field, at this offset, of each entry from `first` to `end`. It leaves out NULLs. */
PyObject *collect(const Entry *first, const Entry *end, size_t offset);

/* Fills `layout` and `span`, and returns a new reference to the tensor's storage. Returns NULL unless the tensor is on
 * the CPU, contiguous, not a negated view, and within its storage. */
PyObject *locate_tensor(PyObject *tensor, Layout *layout, Span *span);
