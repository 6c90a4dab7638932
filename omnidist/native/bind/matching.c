/* Finds the oldest envelope or posted receive that matches, in constant time, and defines the class `Request`. */
#include "matching.h"

#define PATTERNS 4 /* An envelope matches its own key, and that key with any source, any tag, or both. */
#define CONTAINER(Type, field, pointer) ((Type *)((char *)(pointer) - offsetof(Type, field)))

typedef struct {
    Envelope envelope;
    Link links[PATTERNS];
} Unexpected;

static Key pattern_of(Key key, int pattern) {
    return (Key){key.mailbox, pattern & 1 ? ANY : key.source, pattern & 2 ? ANY : key.tag};
}

static Link *bucket_of(Link *table, Key key) {
    const uint64_t mixed =
        ((key.mailbox + (uint64_t)key.source) * 0x9E3779B97F4A7C15 + (uint64_t)key.tag) * 0xBF58476D1CE4E5B9;
    Link *head = &table[(mixed >> 54) % BUCKETS];
    if (!head->next) head->next = head->previous = head;
    return head;
}

static void insert(Link *table, Link *link, bool at_front) {
    Link *head = bucket_of(table, link->key);
    link->previous = at_front ? head : head->previous, link->next = link->previous->next;
    link->previous->next = link->next->previous = link;
}

static void detach(Link *link) {
    link->previous->next = link->next, link->next->previous = link->previous;
    link->next = NULL;
}

static Link *find(Link *table, Key key) {
    for (Link *head = bucket_of(table, key), *link = head->next; link != head; link = link->next)
        if (!memcmp(&link->key, &key, sizeof key)) return link;
    return NULL;
}

void add_posted(Tables *tables, Request *request, bool at_front) {
    if (!request->order) request->order = ++tables->posts;
    insert(tables->posted, &((Request *)Py_NewRef((PyObject *)request))->link, at_front);
}

Request *first_posted(Tables *tables, Key key) {
    Request *first = NULL;
    for (int pattern = 0; pattern < PATTERNS; pattern++) {
        Link *link = find(tables->posted, pattern_of(key, pattern));
        if (link && (!first || CONTAINER(Request, link, link)->order < first->order))
            first = CONTAINER(Request, link, link);
    }
    return first;
}

void unpost(Request *request) { detach(&request->link); }

bool add_unexpected(Tables *tables, Envelope envelope, bool at_front) {
    Unexpected *kept = PyMem_New(Unexpected, 1);
    if (!kept) return Py_DecRef(envelope.buffers), PyErr_NoMemory();
    kept->envelope = envelope;
    for (int pattern = 0; pattern < PATTERNS; pattern++) {
        kept->links[pattern].key = pattern_of(envelope.key, pattern);
        insert(tables->unexpected, &kept->links[pattern], at_front);
    }
    return true;
}

static const Envelope *envelope_of(Link *link) {
    return &CONTAINER(Unexpected, links, link - (link->key.source == ANY) - 2 * (link->key.tag == ANY))->envelope;
}

const Envelope *find_unexpected(Tables *tables, Key key) {
    Link *link = find(tables->unexpected, key);
    return link ? envelope_of(link) : NULL;
}

Envelope take_unexpected(const Envelope *found) {
    Unexpected *kept = (Unexpected *)found;
    const Envelope envelope = *found;
    for (int pattern = 0; pattern < PATTERNS; pattern++) detach(&kept->links[pattern]);
    PyMem_Free(kept);
    return envelope;
}

void clear_tables(Tables *tables) {
    for (Link *head = tables->unexpected; head < tables->unexpected + BUCKETS; head++)
        while (head->next && head->next != head) Py_DecRef(take_unexpected(envelope_of(head->next)).buffers);
    for (Link *head = tables->posted, *link; head < tables->posted + BUCKETS; head++)
        while ((link = head->next) && link != head) detach(link), Py_DecRef((PyObject *)CONTAINER(Request, link, link));
}

/* ---- The class `Request` ---- */

bool parse_key(PyObject *mailbox, PyObject *source, PyObject *tag, Key *key) {
    *key = (Key){PyLong_AsUnsignedLongLongMask(mailbox), source == Py_None ? ANY : PyLong_AsLongLong(source),
                 tag == Py_None ? ANY : PyLong_AsLongLong(tag)};
    return !PyErr_Occurred();
}

Request *new_request(Key key) {
    Request *request = (Request *)PyType_GenericAlloc(request_class.type, 0);
    if (request) request->link.key = request->envelope.key = key;
    return request;
}

static PyObject *py_new_request(PyTypeObject *Py_UNUSED(type), PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *mailbox, *source, *tag, *target = Py_None;
    Key key;
    Span span = {0};
    if (!PyArg_UnpackTuple(args, "Request", 3, 4, &mailbox, &source, &tag, &target) ||
        !parse_key(mailbox, source, tag, &key) || (target != Py_None && !parse_span(target, &span)))
        return NULL;
    Request *request = new_request(key);
    if (request && target != Py_None) request->target = Py_NewRef(target), request->span = span;
    return (PyObject *)request;
}

static void free_request(Request *request) {
    Py_XDECREF(request->target), Py_XDECREF(request->owner), Py_XDECREF(request->envelope.buffers);
    free_instance(request);
}

static PyMemberDef members[] = {
    MEMBER(Request, is_done, T_BOOL),
    MEMBER(Request, is_cancelled, T_BOOL),
    MEMBER(Request, owner, T_OBJECT),
    MEMBER(Request, target, T_OBJECT),
    {"mailbox_id", T_ULONGLONG, offsetof(Request, envelope.key.mailbox), READONLY, NULL},
    {"source", T_LONGLONG, offsetof(Request, envelope.key.source), READONLY, NULL},
    {"tag", T_LONGLONG, offsetof(Request, envelope.key.tag), READONLY, NULL},
    {"capacity", T_PYSSIZET, offsetof(Request, span.size), READONLY, NULL},
    {"length", T_ULONGLONG, offsetof(Request, envelope.length), READONLY, NULL},
    {"buffers", T_OBJECT, offsetof(Request, envelope.buffers), READONLY, NULL},
    {0},
};

Class request_class = CLASS("Request", sizeof(Request), {Py_tp_new, py_new_request}, {Py_tp_dealloc, free_request},
                            {Py_tp_members, members});
