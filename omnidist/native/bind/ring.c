/* The Python face of the lanes: a letter goes in as spans, and comes out as bytearrays. */
#include "common.h"

#include <sys/mman.h>

#include "../core/futex.h"
#include "../core/ring.h"

#define CAPSULE "omnidist.lanes"

/* In a lane it is followed by the parts' lengths, and then by the parts. */
typedef struct {
    int64_t time;
    uint64_t context;
    int64_t tag;
    uint64_t cost, parts;
} Header;

/* The letter that is being read from one lane. `gap` is the rest of the stage that it is at. */
typedef struct {
    enum { IDLE, HEADER, LENGTHS, PARTS } stage;
    Span gap;
    Header header;
    uint64_t *lengths;
    PyObject *parts;
} Arrival;

typedef struct {
    Lanes lanes;
    int index_of[MAX_RANKS], ranks[MAX_RANKS]; /* between the job's ranks and this host's */
    PyObject *file, *append;
    PyThread_type_lock writing;
    bool is_reading, is_closed;
    int64_t backlog_limit, letter_overhead, part_overhead;
    struct { int64_t spent; Arrival arrival; } peers[];
} Office;

static void drop_arrival(Arrival *arrival) {
    PyMem_Free(arrival->lengths);
    Py_XDECREF(arrival->parts);
    *arrival = (Arrival){0};
}

static void free_office(PyObject *capsule) {
    Office *office = PyCapsule_GetPointer(capsule, CAPSULE);
    for (int peer = 0; peer < office->lanes.size; peer++) drop_arrival(&office->peers[peer].arrival);
    if (office->lanes.front) munmap(office->lanes.front, lanes_front_bytes(office->lanes.size));
    if (office->writing) PyThread_free_lock(office->writing);
    Py_XDECREF(office->file);
    Py_XDECREF(office->append);
    PyMem_Free(office);
}

/* The functions are bound to the capsule. */
static Office *office_of(PyObject *capsule) { return PyCapsule_GetPointer(capsule, CAPSULE); }

static int peer_of(const Office *office, PyObject *rank) {
    long number = PyLong_AsLong(rank);
    int index = number >= 0 && number < MAX_RANKS ? office->index_of[number] : -1;
    return index < 0 ? (refuse("no such rank on this host"), -1) : index;
}

/* ---- Sending ---- */

/* Returns 0, an errno, or else -1 if the reader has too much unread. */
static int write_letter(Office *office, int peer, const Span *spans, size_t bytes, uint64_t cost) {
    int64_t *spent = &office->peers[peer].spent;
    if (cost && !lanes_has_credit(&office->lanes, peer, *spent - office->backlog_limit + 1)) return -1;
    int error = lanes_write(&office->lanes, peer, spans, bytes);
    if (!error) *spent += (int64_t)cost;
    return error;
}

static PyObject *py_send(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 6) return refuse("see _native.pyi");
    Office *office = office_of(capsule);
    size_t bytes, room = offsetof(Header, parts);
    int peer = peer_of(office, args[0]), error;
    Header header = {now(), PyLong_AsUnsignedLongLong(args[1]), PyLong_AsLongLong(args[2]), 0, 0};
    Span *spans = PyErr_Occurred() ? NULL : lay_out(args[4], args[5], room, &bytes);
    if (!spans) return NULL;
    const int64_t overhead = office->letter_overhead + (1 + PyList_Size(args[5])) * office->part_overhead;
    header.cost = args[3] == Py_True ? bytes + (uint64_t)overhead : 0;
    memcpy(spans[0].data, &header, room);

    PyThreadState *thread = NULL;
    if (bytes >= LONG_COPY || !PyThread_acquire_lock(office->writing, NOWAIT_LOCK)) {
        thread = PyEval_SaveThread();
        PyThread_acquire_lock(office->writing, WAIT_LOCK);
    }
    error = write_letter(office, peer, spans, bytes, header.cost);
    PyThread_release_lock(office->writing);
    if (thread) PyEval_RestoreThread(thread);
    PyMem_Free(spans);
    return error > 0 ? raise_errno(error) : PyBool_FromLong(!error);
}

/* ---- Collecting. These return 1 if the stage is complete, 0 if more must come, or -1 and raise. ---- */

static int fill_gap(Office *office, int peer) {
    Span *gap = &office->peers[peer].arrival.gap;
    PyThreadState *thread = gap->size >= LONG_COPY ? PyEval_SaveThread() : NULL;
    int error = lanes_read(&office->lanes, peer, gap);
    if (thread) PyEval_RestoreThread(thread);
    return error ? (raise_errno(error), -1) : !gap->size;
}

static int read_header(Office *office, int peer) {
    Arrival *arrival = &office->peers[peer].arrival;
    if (arrival->stage == IDLE) *arrival = (Arrival){HEADER, .gap = {(char *)&arrival->header, sizeof(Header)}};
    return arrival->stage == HEADER ? fill_gap(office, peer) : 1;
}

/* After a failure it can be tried again: a stage begins only once its memory is there. */
static int read_rest(Office *office, int peer) {
    Arrival *arrival = &office->peers[peer].arrival;
    if (arrival->stage == HEADER) {
        size_t bytes = arrival->header.parts * sizeof(uint64_t);
        if (!arrival->parts && !(arrival->parts = PyList_New(0))) return -1;
        if (!(arrival->lengths = PyMem_Malloc(bytes))) return PyErr_NoMemory(), -1;
        arrival->gap = (Span){(char *)arrival->lengths, bytes};
        arrival->stage = LENGTHS;
    }
    for (;; arrival->stage = PARTS) {
        int filled = fill_gap(office, peer);
        size_t next = (size_t)PyList_Size(arrival->parts);
        if (filled < 1 || next == arrival->header.parts) return filled;
        PyObject *part = new_part(arrival->lengths[next]);
        if (!keep(arrival->parts, part)) return -1;
        arrival->gap = (Span){PyByteArray_AsString(part), arrival->lengths[next]};
    }
}

static int hand_over(Office *office, int peer) {
    Arrival *arrival = &office->peers[peer].arrival;
    Header *header = &arrival->header;
    PyObject *letter = Py_BuildValue("KiLKO", (unsigned long long)header->context, office->ranks[peer],
                                     (long long)header->tag, (unsigned long long)header->cost, arrival->parts);
    PyObject *answer = letter ? PyObject_CallFunctionObjArgs(office->append, letter, NULL) : NULL;
    Py_XDECREF(letter);
    Py_XDECREF(answer);
    if (answer) drop_arrival(arrival);
    return answer ? 1 : -1;
}

/* The oldest letter that is whole. One that is still being written holds up no other. */
static int collect(Office *office) {
    uint64_t unfinished[MAX_RANKS / 64] = {0};
    for (;;) {
        int oldest = -1, outcome;
        for (int peer = -1; (peer = lanes_next_writer(&office->lanes, peer + 1)) >= 0;) {
            if (unfinished[peer / 64] >> peer % 64 & 1) continue;
            if ((outcome = read_header(office, peer)) < 0) return -1;
            int64_t time = office->peers[peer].arrival.header.time;
            if (outcome && (oldest < 0 || time < office->peers[oldest].arrival.header.time)) oldest = peer;
        }
        if (oldest < 0) return 0;
        if ((outcome = read_rest(office, oldest)) < 0) return -1;
        if (!outcome) unfinished[oldest / 64] |= (uint64_t)1 << oldest % 64;
        else if (lanes_ends_void(&office->lanes, oldest)) drop_arrival(&office->peers[oldest].arrival);
        else return hand_over(office, oldest);
    }
}

static PyObject *py_collect(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    Office *office = office_of(capsule);
    if (office->is_reading || office->is_closed) Py_RETURN_FALSE; /* A finaliser may come in between. */
    office->is_reading = true;
    int outcome = collect(office);
    office->is_reading = false;
    return outcome < 0 ? NULL : PyBool_FromLong(outcome);
}

/* ---- The rest ---- */

static PyObject *py_credit(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return refuse("see _native.pyi");
    int peer = peer_of(office_of(capsule), args[0]);
    long long amount = peer < 0 ? 0 : PyLong_AsLongLong(args[1]);
    if (PyErr_Occurred()) return NULL;
    lanes_credit(&office_of(capsule)->lanes, peer, amount);
    Py_RETURN_NONE;
}

static PyObject *py_rung(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(lanes_rung(&office_of(capsule)->lanes));
}

static PyObject *py_ring(PyObject *capsule, PyObject *rank) {
    int peer = peer_of(office_of(capsule), rank);
    if (peer < 0) return NULL;
    lanes_ring(&office_of(capsule)->lanes, peer);
    Py_RETURN_NONE;
}

static PyObject *py_sleep(PyObject *capsule, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return refuse("see _native.pyi");
    const Lanes *lanes = &office_of(capsule)->lanes;
    uint32_t rung = (uint32_t)PyLong_AsUnsignedLong(args[0]);
    double seconds = PyFloat_AsDouble(args[1]);
    if (PyErr_Occurred() || !(seconds >= 0 && seconds < 1)) return refuse("a count, and under a second");
    Py_BEGIN_ALLOW_THREADS
    lanes_sleep(lanes, rung, (long)(seconds * 1e9), args[2] == Py_True);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *py_announce(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    lanes_announce(&office_of(capsule)->lanes);
    Py_RETURN_NONE;
}

static PyObject *py_news(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromUnsignedLong(lanes_news(&office_of(capsule)->lanes));
}

static PyObject *py_close(PyObject *capsule, PyObject *Py_UNUSED(nothing)) {
    Office *office = office_of(capsule);
    if (office->is_reading) return refuse("the lanes are being read");
    office->is_closed = true;
    lanes_close(&office->lanes);
    for (int peer = 0; peer < office->lanes.size; peer++) drop_arrival(&office->peers[peer].arrival);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"send", FAST(py_send)},
    {"deliver_next", py_collect, METH_NOARGS, NULL},
    {"add_credit", FAST(py_credit)},
    {"doorbell_sequence", py_rung, METH_NOARGS, NULL},
    {"ring_doorbell", py_ring, METH_O, NULL},
    {"wait_for_doorbell", FAST(py_sleep)},
    {"announce_change", py_announce, METH_NOARGS, NULL},
    {"change_count", py_news, METH_NOARGS, NULL},
    {"close", py_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyObject *py_lanes_bytes(PyObject *Py_UNUSED(module), PyObject *args) {
    int size;
    if (!PyArg_ParseTuple(args, "O&", number_of_ranks, &size)) return NULL;
    return PyLong_FromUnsignedLongLong(lanes_file_bytes(size));
}

static PyObject *py_open_lanes(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *file, *ranks, *rank, *append;
    int fd, spin;
    long long limit, per_letter, per_part;
    if (!PyArg_ParseTuple(args, "OiO!Op(LLL)O", &file, &fd, &PyTuple_Type, &ranks, &rank, &spin, &limit,
                          &per_letter, &per_part, &append))
        return NULL;
    Py_ssize_t size = PyTuple_Size(ranks);
    if (size > MAX_RANKS) return refuse("the number of ranks is out of range");
    Office *office = PyMem_Calloc(1, sizeof *office + (size_t)size * sizeof *office->peers);
    PyObject *capsule = office ? PyCapsule_New(office, CAPSULE, free_office) : PyErr_NoMemory();
    if (!capsule) return PyMem_Free(office), NULL;
    office->file = Py_NewRef(file);
    office->append = Py_NewRef(append);
    office->backlog_limit = limit, office->letter_overhead = per_letter, office->part_overhead = per_part;
    office->lanes.fd = fd, office->lanes.size = (int)size, office->lanes.spin = spin;
    memset(office->index_of, -1, sizeof office->index_of);
    for (int index = 0; index < size; index++) {
        long number = PyLong_AsLong(PyTuple_GetItem(ranks, index));
        if (number < 0 || number >= MAX_RANKS) return Py_DecRef(capsule), refuse("a rank is out of range");
        office->index_of[office->ranks[index] = (int)number] = index;
    }
    if (!(office->writing = PyThread_allocate_lock())) PyErr_NoMemory();
    else if ((office->lanes.rank = peer_of(office, rank)) >= 0)
        office->lanes.front = map_front(fd, lanes_file_bytes((int)size), lanes_front_bytes((int)size));
    return bind_methods(capsule, office->lanes.front ? methods : NULL);
}

PyMethodDef lanes_functions[] = {
    {"rings_bytes", py_lanes_bytes, METH_VARARGS, NULL},
    {"open_rings", py_open_lanes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
