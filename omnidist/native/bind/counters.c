/* Posts and awaits the requests and replies of a vector's workers: the fast path of vector/channel.py. */
#include "common.h"

#include "../core/futex.h"

/* These are nanoseconds. */
#define YIELD_FOR 3000000 /* longer than a small policy takes to act */
#define SLEEP_FOR 50000000
#define LATE 200000 /* A yielding waiter normally returns within a tenth of this. */
#define SHORTEST_PAUSE 2000000 /* of yielding; see pause_yielding */
#define LONGEST_PAUSE 1000000000
#define SOON 10000000

/* vector/channel.py has the same layout. */
typedef struct {
    Futex futex;
    int64_t value;
    int64_t for_python;
    _Atomic int64_t posted_at;
    _Atomic int waiters_cpu; /* where the waiter last went to sleep */
    int64_t pause, yields_from; /* The poster does not yield in its own waits until then. */
} Counter;

_Static_assert(sizeof(Counter) == 384 && offsetof(Counter, value) == 256, "see vector/channel.py");

static PyObject *py_post(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return value_error("see _native.pyi");
    Counter *own = PyLong_AsVoidPtr(args[0]);
    const long length = PyLong_AsLong(args[1]);
    const int64_t value = PyLong_AsLongLong(args[2]), now = now_ns();
    if (PyErr_Occurred()) return NULL;
    for (long at = 0; at < length; at++) {
        own[at].value = value;
        atomic_store_explicit(&own[at].posted_at, now, memory_order_relaxed);
        atomic_fetch_add(&own[at].futex.count, 1);
    }
    /* A waiter that sleeps on this CPU takes it as soon as it wakes, so wake all the others first. */
    const int here = sched_getcpu();
    for (int is_here = 0; is_here < 2; is_here++)
        for (long at = 0; at < length; at++)
            if ((own[at].waiters_cpu == here) == is_here) futex_wake(&own[at].futex);
    Py_RETURN_NONE;
}

static bool await(Counter *counter, uint32_t goal, int64_t yield_until) {
    while (!futex_reached(&counter->futex, goal) && now_ns() < yield_until) sched_yield();
    if (futex_reached(&counter->futex, goal)) return true;
    counter->waiters_cpu = sched_getcpu();
    futex_wait(&counter->futex, goal, SLEEP_FOR);
    return futex_reached(&counter->futex, goal);
}

/* A yield to a busy process costs a whole time slice, whereas a sleeper that is woken runs at once. So after a late
 * return, sleep without yielding for a while, and for ever longer if that happens again as soon as yielding resumes. */
static void pause_yielding(Counter *own, int64_t ready_at, int64_t now) {
    own->pause = ready_at - own->yields_from < SOON ? 4 * own->pause : SHORTEST_PAUSE;
    if (own->pause > LONGEST_PAUSE) own->pause = LONGEST_PAUSE;
    own->yields_from = now + own->pause;
}

static PyObject *py_wait(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return value_error("see _native.pyi");
    Counter *other = PyLong_AsVoidPtr(args[0]), *own = PyLong_AsVoidPtr(args[1]);
    long left = PyLong_AsLong(args[2]);
    const uint32_t lead = (uint32_t)PyLong_AsLong(args[3]);
    if (PyErr_Occurred()) return NULL;
    const int64_t start = now_ns();
    const int64_t yield_until = args[4] == Py_True && start > own->yields_from ? start + YIELD_FOR : 0;
    int64_t values = 0, ready_at = start;
    Py_BEGIN_ALLOW_THREADS
    /* Workers are mostly woken in order, so waiting for the last one first usually needs only one sleep. */
    for (; left && await(&other[left - 1], own[left - 1].futex.count + lead, yield_until); left--) {
        values |= other[left - 1].value;
        if (other[left - 1].posted_at > ready_at) ready_at = other[left - 1].posted_at;
    }
    const int64_t now = now_ns();
    if (!left && ready_at < yield_until && now - ready_at > LATE) pause_yielding(own, ready_at, now);
    Py_END_ALLOW_THREADS
    return left ? Py_NewRef(Py_None) : PyLong_FromLongLong(values);
}

PyMethodDef counter_functions[] = {
    {"post_counters", FASTCALL(py_post)},
    {"wait_for_counters", FASTCALL(py_wait)},
    {NULL, NULL, 0, NULL},
};
