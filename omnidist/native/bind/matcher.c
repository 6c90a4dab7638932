/* Defines the class `Matcher` of transport/p2p/matcher.py, which documents its methods. This one also has the rings.
 * It reads them with the GIL held, and lets other threads run only between two steps, so reading needs no lock. */
#include "matcher.h"

#include <sys/mman.h>

#include "../core/collective.h"
#include "../core/ring.h"
#include "payload.h"

/* As in transport/p2p/matcher.py. */
#define BACKLOG_BYTES (64 << 20)
#define CREDIT_BYTES (1 << 20)
#define ACKS 0
#define CREDIT_TAG (-1)
#define ENVELOPE_OVERHEAD 1536
#define BUFFER_OVERHEAD 256

#define READ_BYTES (4 << 20)       /* the most that is read before other threads get the GIL */
#define BYTES_PER_NANOSECOND 6     /* the speed of a slow copy */
#define PATIENCE_NANOSECONDS 300000 /* the longest wait for a reader to make room */

/* Precedes each framed payload in a ring. */
typedef struct {
    int64_t sent_at;
    uint64_t mailbox;
    int64_t tag, ack_tag;
    uint64_t credit, length;
} Header;
_Static_assert(sizeof(Header) == HEADER_BYTES, "see matcher.h");

/* The envelope that is being read from one ring. */
typedef struct {
    enum { IDLE, HAS_HEADER, READING } stage;
    Header header;
    Reader reader;
    Request *claim;    /* the receive whose target is being filled, if any */
    PyObject *buffers; /* or else the list that the envelope will have */
} Incoming;

struct Matcher {
    PyObject_HEAD
    int rank;
    Rings *rings; /* Until `use_rings`, they have this rank alone, for its doorbell. */
    Tables *tables;
    Incoming *incoming;                                 /* by ring */
    short ring_of[MAX_RANKS], world_rank_of[MAX_RANKS]; /* `ring_of` is -1 for a rank without a ring */
    struct { uint64_t sent, credited, read, reported; } flows[MAX_RANKS]; /* the sums of costs, by world rank */
    PyThread_type_lock write_lock;
    unsigned long writer; /* the thread that holds that lock */
    PyObject *file, *open_ids, *dropped_from;
    PyObject *acks; /* those yet to be sent, each as -tag * MAX_RANKS + rank */
    long long dropped, ack_tags;
    bool has_posted_receives;
};

static void ring_own_doorbell(Matcher *self) { doorbell_ring(self->rings, self->rings->rank); }

static bool parse_rank(PyObject *given, int *rank) {
    const long number = PyLong_AsLong(given);
    *rank = (int)number;
    return (number >= 0 && number < MAX_RANKS) || value_error("no such rank");
}

/* ---- Matching ---- */

static bool queue_ack(Matcher *self, int rank, long long tag) {
    return append_new(self->acks, PyLong_FromLongLong(-tag * MAX_RANKS + rank));
}

/* Records that the envelope no longer takes this rank's memory, and queues an acknowledgement if one is due. */
static bool release(Matcher *self, Envelope *envelope) {
    const int source = (int)envelope->key.source;
    __auto_type flow = &self->flows[source];
    const bool owes = envelope->cost && (flow->read += envelope->cost) - flow->reported >= CREDIT_BYTES;
    const long long tag = envelope->ack_tag ? envelope->ack_tag : CREDIT_TAG;
    const bool is_due = owes || envelope->ack_tag;
    envelope->cost = envelope->cost > 0, envelope->ack_tag = 0; /* in case it is put back */
    if (owes) flow->reported = flow->read;
    return !is_due || queue_ack(self, source, tag);
}

static bool complete(Matcher *self, Request *request, Envelope envelope) {
    if (request->target && envelope.buffers && envelope.length <= request->span.size) {
        Cursor cursor = {&request->span, 0};
        for (Py_ssize_t at = 0; at < PyList_Size(envelope.buffers); at++) {
            PyObject *buffer = PyList_GetItem(envelope.buffers, at);
            cursor_unpack(&cursor, PyByteArray_AsString(buffer), (size_t)PyByteArray_Size(buffer));
        }
        Py_CLEAR(envelope.buffers);
    }
    request->envelope = envelope, request->is_done = true;
    return release(self, &request->envelope);
}

static bool drop(Matcher *self, Envelope envelope) {
    Py_DECREF(envelope.buffers);
    envelope.ack_tag = 0;
    if (!envelope.cost) return true;
    PyObject *source = PyLong_FromLongLong(envelope.key.source);
    const bool ok = source && !PySet_Add(self->dropped_from, source) && release(self, &envelope);
    self->dropped++;
    return Py_XDECREF(source), ok;
}

/* Keeps an envelope for a later receive, if its mailbox is open. */
static bool keep(Matcher *self, Envelope envelope, bool at_front) {
    PyObject *id = PyLong_FromUnsignedLongLong(envelope.key.mailbox);
    const bool is_open = !id || PySet_Contains(self->open_ids, id);
    Py_XDECREF(id);
    return is_open ? add_unexpected(self->tables, envelope, at_front) : drop(self, envelope);
}

/* Gives an envelope to `claim`, whose reference it steals; or else to the first posted receive that matches. */
static bool dispatch(Matcher *self, Envelope envelope, Request *claim, bool at_front) {
    Request *request = claim ? claim : first_posted(self->tables, envelope.key);
    if (request && !claim) unpost(request);
    const bool ok = request ? complete(self, request, envelope) : keep(self, envelope, at_front);
    ring_own_doorbell(self); /* Another thread may be waiting for it. */
    return Py_XDECREF((PyObject *)request), ok;
}

static uint64_t cost_of(const Matcher *self, int peer, const Header *header, uint64_t buffers) {
    if (header->tag < 0 || header->ack_tag) return 0;
    return peer == self->rank ? 1 : header->length + ENVELOPE_OVERHEAD + BUFFER_OVERHEAD * buffers;
}

static bool arrive(Matcher *self, int source, const Header *header, uint64_t count, PyObject *buffers, Request *claim) {
    if (header->credit > self->flows[source].credited) self->flows[source].credited = header->credit;
    const Envelope envelope = {{header->mailbox, source, header->tag}, claim ? 0 : header->ack_tag, header->length,
                               cost_of(self, source, header, count), buffers};
    return dispatch(self, envelope, claim, false);
}

static bool post(Matcher *self, Request *request, bool at_front) {
    const Envelope *found = find_unexpected(self->tables, request->link.key);
    if (found) request->order = UINT64_MAX;
    else add_posted(self->tables, request, at_front);
    return !found || complete(self, request, take_unexpected(found));
}

/* ---- Reading the rings ---- */

/* Returns a new list. No garbage is collected meanwhile, since a finaliser might use this matcher. */
static PyObject *new_list(void) {
    const bool was_enabled = PyGC_Disable();
    PyObject *list = PyList_New(0);
    if (was_enabled) PyGC_Enable();
    return list;
}

/* Returns a list with a copy of the span's bytes, which are the first of `length`. */
static PyObject *copy_to_list(Span span, size_t length) {
    PyObject *list = new_list(), *buffer = list ? new_buffer(length) : NULL;
    if (buffer) copy_bytes(PyByteArray_AsString(buffer), span.data, span.size);
    if (list && !append_new(list, buffer)) Py_CLEAR(list);
    return list;
}

/* Starts to read an envelope: straight into the target of the receive that it matches, if it has one with room.
 * That counts as taking it, so that the acknowledgement travels during the copy. */
static bool begin_reading(Matcher *self, Incoming *incoming, int source) {
    const Header *header = &incoming->header;
    Request *request = first_posted(self->tables, (Key){header->mailbox, source, header->tag});
    if (request && request->target && header->length <= request->span.size) unpost(incoming->claim = request);
    else if (!(incoming->buffers = new_list())) return false;
    reader_begin(&incoming->reader, incoming->buffers, (Span){request ? request->span.data : NULL, header->length});
    incoming->stage = READING;
    return !(incoming->claim && header->ack_tag) || queue_ack(self, source, header->ack_tag);
}

/* Reads more of an envelope. Returns 1 after progress, 0 if more bytes must arrive, or -1 on an error. */
static int read_envelope(Matcher *self, int ring) {
    Incoming *incoming = &self->incoming[ring];
    Reader *reader = &incoming->reader;
    const int source = self->world_rank_of[ring];
    int error = 0;
    if (incoming->stage == HAS_HEADER) {
        if (!begin_reading(self, incoming, source)) return -1;
        if (incoming->claim && incoming->header.ack_tag) return 1; /* to send the acknowledgement first */
    }
    while (reader->stage != COMPLETE) {
        Span span = {reader->unfilled.data, min_size(reader->unfilled.size, READ_BYTES)};
        const size_t wanted = span.size;
        error = rings_read(self->rings, ring, &span);
        reader->unfilled = (Span){span.data, reader->unfilled.size - (wanted - span.size)};
        if (error == ECANCELED) break;
        if (error) return raise_errno(error), -1;
        if (span.size) return 0;
        if (reader->unfilled.size) {
            PyEval_RestoreThread(PyEval_SaveThread()); /* Let other threads run. */
            return 1;
        }
        if (!reader_advance(reader)) return -1;
    }
    Request *claim = incoming->claim;
    PyObject *buffers = incoming->buffers;
    incoming->stage = IDLE, incoming->claim = NULL, incoming->buffers = NULL;
    if (!error) return arrive(self, source, &incoming->header, reader->count, buffers, claim) ? 1 : -1;
    const bool ok = !claim || post(self, claim, true); /* The sender has aborted the envelope. */
    return Py_XDECREF(buffers), Py_XDECREF((PyObject *)claim), ok ? 1 : -1;
}

/* Reads from the oldest envelope that has bytes to read, so one that is still being written delays no other. */
static int read_oldest(Matcher *self) {
    int oldest = -1;
    for (int ring = -1; (ring = rings_next_writer(self->rings, ring + 1)) >= 0;) {
        Incoming *incoming = &self->incoming[ring];
        const bool needs_bytes = incoming->stage != READING || incoming->reader.unfilled.size;
        if (needs_bytes && !rings_has_data(self->rings, ring)) continue;
        if (incoming->stage == IDLE) { /* A header is always published whole. */
            const int error = rings_read(self->rings, ring, &(Span){(char *)&incoming->header, sizeof(Header)});
            if (error) return raise_errno(error), -1;
            incoming->stage = HAS_HEADER;
        }
        if (oldest < 0 || incoming->header.sent_at < self->incoming[oldest].header.sent_at) oldest = ring;
    }
    return oldest < 0 ? 0 : read_envelope(self, oldest) < 0 ? -1 : 1;
}

/* ---- Writing ---- */

/* Waits briefly for room, since fresh pages in the overflow area cost many times as much as a copy. Meanwhile it reads,
 * for the reader may itself be waiting to write to this rank. Returns 0 or an errno. */
static int write_stream(Matcher *self, int ring, Stream stream) {
    bool has_begun = false, wrote;
    int error = 0;
    for (int64_t since = 0; stream.left;) {
        COPY(stream.left, wrote = rings_write_some(self->rings, ring, &stream, has_begun));
        has_begun |= wrote;
        if (!stream.left) return 0;
        const int outcome = read_oldest(self);
        if (outcome < 0) PyErr_Clear(); /* This write must finish. A ring that cannot be read fails again. */
        const int64_t now = now_ns(), waited = now - (since = wrote || outcome > 0 || !since ? now : since);
        if (waited > (int64_t)min_size(stream.left / BYTES_PER_NANOSECOND, PATIENCE_NANOSECONDS)) break;
        if (waited) spin_or_yield(self->rings->spin, waited);
    }
    COPY(stream.left, error = rings_write_rest(self->rings, ring, &stream, has_begun));
    return error;
}

static bool lock_for_writing(Matcher *self) {
    const unsigned long thread = PyThread_get_thread_ident();
    if (self->writer == thread) return value_error("a finaliser cannot send while it interrupts another send");
    if (!PyThread_acquire_lock(self->write_lock, NOWAIT_LOCK)) {
        Py_BEGIN_ALLOW_THREADS
        PyThread_acquire_lock(self->write_lock, WAIT_LOCK);
        Py_END_ALLOW_THREADS
    }
    self->writer = thread;
    return true;
}

static void unlock(Matcher *self) { self->writer = 0, PyThread_release_lock(self->write_lock); }

static uint64_t count_buffers(const Span *framed) { return *(const uint64_t *)(framed->data + sizeof(Header)); }

/* Sends an envelope by its ring, or else by the subclass's `_send_elsewhere`. */
static bool transmit(Matcher *self, int rank, Header header, Span *framed) {
    header.credit = self->flows[rank].reported = self->flows[rank].read;
    if (!self->file || self->ring_of[rank] < 0 || rank == self->rank)
        return succeeded(PyObject_CallMethod((PyObject *)self, "_send_elsewhere", "iKLLKN", rank, header.mailbox,
                                             header.tag, header.ack_tag, header.credit,
                                             spans_to_pairs(framed + 1, count_buffers(framed))));
    if (!lock_for_writing(self)) return false;
    header.sent_at = now_ns();
    memcpy(framed->data, &header, sizeof header);
    const Stream stream = {{framed, 0}, framed->size + header.length};
    const int error = self->file ? write_stream(self, self->ring_of[rank], stream) : 0;
    unlock(self);
    return !error || raise_errno(error);
}

/* Sends the acknowledgements that are due, unless a write is under way. Its thread then sends them afterwards. */
static bool send_acks(Matcher *self) {
    while (PyList_Size(self->acks) && !self->writer) {
        PyObject *ack = Py_NewRef(PyList_GetItem(self->acks, 0));
        const long long number = PyLong_AsLongLong(ack);
        uint64_t framed[sizeof(Header) / 8 + 1] = {0};
        const Header header = {.mailbox = ACKS, .tag = -(number / MAX_RANKS)};
        const bool ok = !PyList_SetSlice(self->acks, 0, 1, NULL) &&
                        transmit(self, (int)(number % MAX_RANKS), header, &(Span){(char *)framed, sizeof framed});
        if (!ok) PyList_Append(self->acks, ack); /* Try again later: it does no harm if it arrives twice. */
        Py_DECREF(ack);
        if (!ok) return false;
    }
    return true;
}

/* Reads the rings until `request` is done, or an envelope for `key` is kept, or else to their end. */
static bool make_progress(Matcher *self, const Request *request, const Key *key) {
    for (int outcome = 1; outcome; ) {
        const bool has_found = request ? request->is_done : key && find_unexpected(self->tables, *key);
        if ((outcome = has_found ? 0 : read_oldest(self)) < 0 || !send_acks(self)) return false;
    }
    return true;
}

/* Returns 1 or 0, or -1 on an error. */
static int has_room(Matcher *self, int rank) {
    __auto_type flow = &self->flows[rank];
    const uint64_t limit = BACKLOG_BYTES + CREDIT_BYTES;
    if (flow->sent >= flow->credited + limit && !make_progress(self, NULL, NULL)) return -1;
    return flow->sent < flow->credited + limit;
}

/* ---- The methods ---- */

static PyObject *none_if(bool ok) { return ok ? Py_NewRef(Py_None) : NULL; }

PyObject *matcher_send(Matcher *self, Key to, Span *framed, size_t ack_from) {
    const int rank = (int)to.source, room = ack_from == NEVER ? 1 : has_room(self, rank);
    Header header = {.mailbox = to.mailbox, .tag = to.tag};
    for (size_t at = 1; at <= count_buffers(framed); at++) header.length += framed[at].size;
    const bool wants_ack = header.length >= ack_from || !room;
    if (wants_ack) header.ack_tag = CREDIT_TAG - ++self->ack_tags;
    Request *ack = room >= 0 && wants_ack ? new_request((Key){ACKS, rank, header.ack_tag}) : NULL;
    if (room < 0 || (wants_ack && !ack)) return NULL;
    if (ack) add_posted(self->tables, ack, false);
    const bool is_sent = transmit(self, rank, header, framed);
    if (is_sent) self->flows[rank].sent += cost_of(self, rank, &header, count_buffers(framed));
    else if (ack && ack->link.next) unpost(ack), Py_DECREF(ack);
    if (is_sent && send_acks(self)) return ack ? (PyObject *)ack : Py_NewRef(Py_None);
    return Py_XDECREF((PyObject *)ack), NULL;
}

static PyObject *py_send(Matcher *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return value_error("see `Matcher`");
    Key to;
    const size_t ack_from = args[4] == Py_None ? NEVER : PyLong_AsSize_t(args[4]);
    const bool ok = parse_rank(args[0], &(int){0}) && parse_key(args[1], args[0], args[2], &to);
    Span *framed = ok ? frame_payload(args[3], sizeof(Header), &(size_t){0}) : NULL;
    PyObject *ack = framed ? matcher_send(self, to, framed, ack_from) : NULL;
    return PyMem_Free(framed), ack;
}

static PyObject *py_has_room(Matcher *self, PyObject *given) {
    int rank;
    const int room = parse_rank(given, &rank) ? has_room(self, rank) : -1;
    return room < 0 ? NULL : PyBool_FromLong(room);
}

static PyObject *py_deliver(Matcher *self, PyObject *args) {
    int source;
    Header header = {0};
    PyObject *rank, *buffers;
    if (!PyArg_ParseTuple(args, "OKLLKO!", &rank, &header.mailbox, &header.tag, &header.ack_tag, &header.credit,
                          &PyList_Type, &buffers) || !parse_rank(rank, &source))
        return NULL;
    const Py_ssize_t count = PyList_Size(buffers);
    for (Py_ssize_t at = 0; at < count; at++) {
        if (!PyByteArray_Check(PyList_GetItem(buffers, at))) return value_error("the buffers must be bytearrays");
        header.length += (uint64_t)PyByteArray_Size(PyList_GetItem(buffers, at));
    }
    /* What is in the rings has come earlier. */
    return none_if(make_progress(self, NULL, NULL) &&
                   arrive(self, source, &header, (uint64_t)count, Py_NewRef(buffers), NULL) && send_acks(self));
}

static Request *as_request(PyObject *given) {
    return Py_TYPE(given) == request_class.type ? (Request *)given : (Request *)value_error("expected a `Request`");
}

bool matcher_post(Matcher *self, Request *request) {
    channels_poll_early = self->has_posted_receives = true;
    return (request->order || post(self, request, false)) && send_acks(self);
}

static PyObject *py_post(Matcher *self, PyObject *given) {
    return none_if(as_request(given) && matcher_post(self, (Request *)given));
}

int matcher_wait(Matcher *self, Request *request, int64_t left) {
    if (!request->order && !post(self, request, false)) return -1;
    for (int64_t deadline = 0;;) {
        if (!make_progress(self, request, NULL)) return -1;
        if (request->is_done || left <= 0) return request->is_done;
        const uint32_t sequence = doorbell_sequence(self->rings);
        const int64_t now = now_ns();
        left = (deadline = deadline ? deadline : now + left) - now;
        Py_BEGIN_ALLOW_THREADS
        doorbell_wait(self->rings, sequence, (long)left, true);
        Py_END_ALLOW_THREADS
    }
}

static PyObject *py_wait(Matcher *self, PyObject *const *args, Py_ssize_t count) {
    const double seconds = count == 2 ? PyFloat_AsDouble(args[1]) : -1;
    if (!(seconds >= 0 && seconds < 1)) return value_error("wait for under a second");
    const int is_done = as_request(args[0]) ? matcher_wait(self, (Request *)args[0], (int64_t)(seconds * 1e9)) : -1;
    return is_done < 0 ? NULL : PyBool_FromLong(is_done);
}

static PyObject *py_receive(Matcher *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *is_done = py_wait(self, args, count);
    Request *request = count && Py_TYPE(args[0]) == request_class.type ? (Request *)args[0] : NULL;
    if (request && request->link.next) unpost(request), request->order = 0, Py_DecRef(args[0]);
    return is_done;
}

int matcher_read(Matcher *self, const Key *key) {
    return make_progress(self, NULL, key) ? key && find_unexpected(self->tables, *key) : -1;
}

static PyObject *py_find(Matcher *self, PyObject *const *args, Py_ssize_t count) {
    Key key;
    if (count != 3) return value_error("see `Matcher`");
    if (!parse_key(args[0], args[1], args[2], &key)) return NULL;
    const Envelope *found = find_unexpected(self->tables, key);
    return found ? Py_BuildValue("LLK", found->key.source, found->key.tag, found->length) : Py_NewRef(Py_None);
}

static PyObject *py_probe(Matcher *self, PyObject *const *args, Py_ssize_t count) {
    Key key;
    if (count == 3 && !(parse_key(args[0], args[1], args[2], &key) && make_progress(self, NULL, &key))) return NULL;
    return py_find(self, args, count);
}

static PyObject *py_make_progress(Matcher *self, PyObject *Py_UNUSED(nothing)) {
    return none_if(make_progress(self, NULL, NULL));
}

static PyObject *py_cancel(Matcher *self, PyObject *given) {
    Request *request = as_request(given);
    if (!request || !request->link.next) return none_if(request);
    unpost(request), Py_DECREF(request);
    request->is_done = request->is_cancelled = true;
    ring_own_doorbell(self);
    return none_if(true);
}

/* Lets the rest of an envelope go to a new buffer, in place of the target that it has been filling. */
static bool redirect(Incoming *incoming) {
    Reader *reader = &incoming->reader;
    const bool has_begun = reader->stage == DATA && reader->next;
    const Span filled = {reader->joined.data, has_begun ? reader->joined.size - reader->unfilled.size : 0};
    if (!(incoming->buffers = copy_to_list(filled, reader->joined.size))) return false;
    reader->joined.data = PyByteArray_AsString(PyList_GetItem(incoming->buffers, 0));
    if (has_begun) reader->unfilled.data = reader->joined.data + filled.size;
    Py_CLEAR(incoming->claim);
    return true;
}

PyObject *matcher_put_back(Matcher *self, PyObject *given) {
    Request *request = as_request(given);
    if (!request || request->link.next) return request ? py_cancel(self, given) : NULL;
    for (int ring = 0; !request->is_done && ring < self->rings->size; ring++)
        if (self->incoming[ring].claim == request) return none_if(redirect(&self->incoming[ring]));
    if (!request->is_done || request->is_cancelled) Py_RETURN_NONE;
    Envelope envelope = request->envelope;
    if (!envelope.buffers)
        envelope.buffers = copy_to_list((Span){request->span.data, envelope.length}, envelope.length);
    if (envelope.buffers) request->envelope.buffers = NULL, request->is_cancelled = true;
    return none_if(envelope.buffers && dispatch(self, envelope, NULL, true));
}

static PyObject *py_drop_unread(Matcher *self, PyObject *mailbox) {
    Key key;
    bool ok = parse_key(mailbox, Py_None, Py_None, &key);
    for (const Envelope *found; ok && (found = find_unexpected(self->tables, key));)
        ok = drop(self, take_unexpected(found));
    return none_if(ok);
}

/* ---- Doorbells ---- */

static PyObject *py_doorbell_sequence(Matcher *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(doorbell_sequence(self->rings));
}

static PyObject *py_ring_doorbell(Matcher *self, PyObject *given) {
    int rank;
    if (parse_rank(given, &rank) && self->ring_of[rank] >= 0) doorbell_ring(self->rings, self->ring_of[rank]);
    return none_if(!PyErr_Occurred());
}

static PyObject *py_wait_for_doorbell(Matcher *self, PyObject *args) {
    unsigned sequence;
    double seconds;
    int spin_first;
    if (!PyArg_ParseTuple(args, "Idp", &sequence, &seconds, &spin_first)) return NULL;
    if (!(seconds >= 0 && seconds < 1)) return value_error("wait for under a second");
    Py_BEGIN_ALLOW_THREADS
    doorbell_wait(self->rings, sequence, (long)(seconds * 1e9), spin_first);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_announce_change(Matcher *self, PyObject *Py_UNUSED(nothing)) {
    rings_announce_change(self->rings);
    return none_if(true);
}

static PyObject *py_change_count(Matcher *self, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(rings_change_count(self->rings));
}

/* ---- Opening and closing ---- */

/* Maps private memory that is all zero, which is a valid state for rings. */
static char *map_zeros(char *at, int size) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
    char *mapping = mmap(at, rings_mapped_bytes(size), PROT_READ | PROT_WRITE, flags, -1, 0);
    return mapping == MAP_FAILED ? (char *)raise_errno(errno) : mapping;
}

static int py_init(Matcher *self, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    int rank;
    PyObject *given;
    if (!PyArg_ParseTuple(args, "O", &given) || !parse_rank(given, &rank)) return -1;
    memset(self->ring_of, -1, sizeof self->ring_of);
    self->rank = rank, self->ring_of[rank] = 0, self->write_lock = PyThread_allocate_lock();
    self->rings = calloc(1, sizeof(Rings)), self->tables = calloc(1, sizeof(Tables));
    self->incoming = calloc(MAX_RANKS, sizeof(Incoming));
    self->open_ids = PySet_New(NULL), self->dropped_from = PySet_New(NULL), self->acks = PyList_New(0);
    if (!(self->write_lock && self->rings && self->tables && self->incoming)) PyErr_NoMemory();
    else self->rings->mapping = map_zeros(NULL, self->rings->size = 1);
    return PyErr_Occurred() ? -1 : 0;
}

static PyObject *py_use_rings(Matcher *self, PyObject *args) {
    PyObject *file, *ranks;
    int fd, spin, size, rank;
    if (!PyArg_ParseTuple(args, "OiO!p", &file, &fd, &PyTuple_Type, &ranks, &spin)) return NULL;
    if ((size = (int)PyTuple_Size(ranks)) > MAX_RANKS) return value_error("the number of ranks is out of range");
    char *mapping = map_file_start(fd, rings_file_bytes(size), rings_mapped_bytes(size));
    if (!mapping) return NULL;
    Rings *rings = self->rings;
    munmap(rings->mapping, rings_mapped_bytes(rings->size));
    rings->mapping = mapping, rings->fd = fd, rings->size = size, rings->spin = spin, self->file = Py_NewRef(file);
    for (short ring = 0; ring < size && parse_rank(PyTuple_GetItem(ranks, ring), &rank); ring++)
        self->ring_of[self->world_rank_of[ring] = (short)rank] = ring;
    rings->rank = self->ring_of[self->rank];
    return none_if(!PyErr_Occurred());
}

static PyObject *py_close(Matcher *self, PyObject *Py_UNUSED(nothing)) {
    if (!lock_for_writing(self)) return NULL;
    /* Other threads may still look at the mapping, so it is replaced and not removed. */
    if (self->file) rings_close(self->rings), map_zeros(self->rings->mapping, self->rings->size);
    Py_CLEAR(self->file);
    self->rings->spin = false;
    unlock(self);
    for (Incoming *incoming = self->incoming; incoming < self->incoming + self->rings->size; incoming++) {
        Py_CLEAR(incoming->claim);
        Py_CLEAR(incoming->buffers);
    }
    clear_tables(self->tables);
    return none_if(!PyErr_Occurred());
}

static void free_matcher(Matcher *self) {
    if (self->rings && self->rings->mapping) munmap(self->rings->mapping, rings_mapped_bytes(self->rings->size));
    if (self->tables) clear_tables(self->tables);
    if (self->write_lock) PyThread_free_lock(self->write_lock);
    free(self->rings), free(self->tables), free(self->incoming);
    Py_XDECREF(self->file), Py_XDECREF(self->open_ids), Py_XDECREF(self->dropped_from), Py_XDECREF(self->acks);
    free_instance(self);
}

static PyMethodDef methods[] = {
    {"send", FASTCALL(py_send)},
    {"has_room", METHOD(py_has_room, METH_O)},
    {"deliver", METHOD(py_deliver, METH_VARARGS)},
    {"post", METHOD(py_post, METH_O)},
    {"wait", FASTCALL(py_wait)},
    {"receive", FASTCALL(py_receive)},
    {"find", FASTCALL(py_find)},
    {"probe", FASTCALL(py_probe)},
    {"make_progress", METHOD(py_make_progress, METH_NOARGS)},
    {"cancel", METHOD(py_cancel, METH_O)},
    {"put_back", METHOD(matcher_put_back, METH_O)},
    {"drop_unread", METHOD(py_drop_unread, METH_O)},
    {"doorbell_sequence", METHOD(py_doorbell_sequence, METH_NOARGS)},
    {"ring_doorbell", METHOD(py_ring_doorbell, METH_O)},
    {"wait_for_doorbell", METHOD(py_wait_for_doorbell, METH_VARARGS)},
    {"announce_change", METHOD(py_announce_change, METH_NOARGS)},
    {"change_count", METHOD(py_change_count, METH_NOARGS)},
    {"use_rings", METHOD(py_use_rings, METH_VARARGS)},
    {"close", METHOD(py_close, METH_NOARGS)},
    {0},
};

static PyMemberDef members[] = {
    {"open_ids", T_OBJECT, offsetof(Matcher, open_ids), READONLY, NULL},
    {"dropped_from", T_OBJECT, offsetof(Matcher, dropped_from), READONLY, NULL},
    MEMBER(Matcher, dropped, T_LONGLONG),
    MEMBER(Matcher, has_posted_receives, T_BOOL),
    {0},
};

Class matcher_class = CLASS("Matcher", sizeof(Matcher), {Py_tp_init, py_init}, {Py_tp_dealloc, free_matcher},
                            {Py_tp_methods, methods}, {Py_tp_members, members});

static PyObject *py_rings_bytes(PyObject *Py_UNUSED(module), PyObject *number) {
    int size;
    return parse_rank_count(number, &size) ? PyLong_FromUnsignedLongLong(rings_file_bytes(size)) : NULL;
}

PyMethodDef matcher_functions[] = {{"rings_bytes", py_rings_bytes, METH_O, NULL}, {0}};
