/* Declares the framing of a payload, which is a list of buffers; see transport/payload.py. */
#pragma once

#include "common.h"

/* Returns the spans of the framed payload, which the caller frees, and sets `bytes` to their total length. The first
 * span is empty, for a header of the caller's. The payload must outlive the spans. */
Span *frame_payload(PyObject *payload, size_t *bytes);

/* Rebuilds a payload from its framed bytes, as they arrive. It must not be moved meanwhile. */
typedef struct {
    enum { COUNT, LENGTH, DATA, COMPLETE } stage;
    Span unfilled; /* the memory that the current stage has yet to fill */
    uint64_t count, length;
    PyObject *buffers; /* borrowed */
} Reader;

/* Returns the new list to which the reader will add the buffers. */
PyObject *reader_begin(Reader *reader);

/* Starts the next stage, once `unfilled` is empty. After an error it may be called again. */
bool reader_advance(Reader *reader);

/* Copies the next bytes to where they belong. */
bool reader_feed(Reader *reader, Span piece);
