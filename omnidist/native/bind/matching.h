/* Declares MPI-style matching: a table of posted receives, and one of the envelopes that no receive has wanted yet.
 * Except for `clear_tables`, no function releases the GIL or runs Python code, so each is one atomic step. */
#pragma once

#include "common.h"

#define ANY INT64_MIN /* as a source or a tag */
#define BUCKETS 1024

typedef struct {
    uint64_t mailbox;
    int64_t source, tag;
} Key;

typedef struct {
    Key key;
    int64_t ack_tag; /* with which the sender wants to hear that it was taken, or 0 */
    uint64_t length, cost;
    PyObject *buffers; /* NULL if the bytes have gone straight to a receive's target */
} Envelope;

/* An entry of a hash table whose buckets are circular lists, oldest first. */
typedef struct Link {
    struct Link *next, *previous;
    Key key;
} Link;

/* The class `Request` of transport/p2p/matcher.py, which documents the fields. */
typedef struct {
    PyObject_HEAD
    Link link; /* is in the table of posted receives while its `next` is set */
    uint64_t order; /* of posting; 0 before that, and UINT64_MAX if it found its envelope at once */
    PyObject *target, *owner;
    Span span; /* of `target` */
    Envelope envelope;
    bool is_done, is_cancelled;
} Request;

typedef struct {
    Link posted[BUCKETS], unexpected[BUCKETS];
    uint64_t posts;
} Tables;

/* Reads a mailbox id, and a source and a tag that may be None. */
bool parse_key(PyObject *mailbox, PyObject *source, PyObject *tag, Key *key);
Request *new_request(Key key);

/* The table holds a reference to each posted receive. `unpost` passes that reference to its caller. */
void add_posted(Tables *tables, Request *request, bool at_front);
Request *first_posted(Tables *tables, Key key);
void unpost(Request *request);

/* `add_unexpected` takes over the envelope's buffers, even if it fails, and `take_unexpected` passes them on. */
bool add_unexpected(Tables *tables, Envelope envelope, bool at_front);
const Envelope *find_unexpected(Tables *tables, Key key);
Envelope take_unexpected(const Envelope *found);

void clear_tables(Tables *tables);
