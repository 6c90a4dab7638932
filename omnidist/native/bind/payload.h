/* Declares the framing of a payload, which is a list of buffers; see transport/payload.py. */
#pragma once

#include "common.h"

#define ALIGNMENT 64 /* as in torch's tensors, since the last bits of a product may depend on the alignment */

/* Returns the spans of the framed payload, which the caller frees, and sets `bytes` to their total length. The first
 * span starts with `reserved` unset bytes, a multiple of 8, for a header. The payload must outlive the spans. */
Span *frame_payload(PyObject *payload, size_t reserved, size_t *bytes);

/* Returns an uninitialised bytearray. Unless it is short, its data is aligned to ALIGNMENT. */
PyObject *new_buffer(size_t bytes);

/* Rebuilds a payload from its framed bytes, as they arrive. It must not be moved meanwhile. */
typedef struct {
    enum { COUNT, LENGTHS, DATA, COMPLETE } stage;
    Span unfilled; /* the memory that the next bytes belong in */
    uint64_t count, next, lengths[8];
    PyObject *buffers; /* borrowed */
    Span joined;       /* without `buffers`: where all their bytes go, one after another */
} Reader;

/* Starts to read into new buffers, which it appends to the list `buffers`; or if that is NULL, into `joined`. */
void reader_begin(Reader *reader, PyObject *buffers, Span joined);

/* Finds the next memory to fill, once `unfilled` is empty. After an error it may be called again. */
bool reader_advance(Reader *reader);

/* Copies the next bytes to where they belong. */
bool reader_feed(Reader *reader, Span piece);
