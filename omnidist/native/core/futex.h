/* Waits until a counter in shared memory reaches a goal. Needs _GNU_SOURCE. */
#pragma once

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CACHE_LINE 64
#define SPIN_NANOSECONDS 100000
#define YIELD_NANOSECONDS 500000

typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t count; /* may wrap around */
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t sleepers;
} Futex;

static inline int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline bool reached(uint32_t count, uint32_t goal) { return (int32_t)(count - goal) >= 0; }

static inline bool futex_reached(Futex *futex, uint32_t goal) {
    return reached(atomic_load_explicit(&futex->count, memory_order_acquire), goal);
}

/* Spins or yields once. Returns false if the wait has lasted so long that it is time to sleep. */
static inline bool spin_or_yield(bool spin, int64_t waited) {
    if (spin && waited < SPIN_NANOSECONDS) {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    } else if (waited < YIELD_NANOSECONDS) {
        sched_yield();
    }
    return waited < YIELD_NANOSECONDS;
}

/* Spins until the condition holds, for a microsecond at most. It reads no clock, which would slow the reply. */
#define SPIN_BRIEFLY(spin, condition) \
    for (int tries = 0; (spin) && tries < 32 && !(condition); tries++) spin_or_yield(true, 0)

/* Sleeps until woken, for at most `nanoseconds` (under a second). No wake-up is lost: the accesses here and those of
 * the waker are sequentially consistent, so either the waker sees the sleeper, or the sleeper sees the new count. */
static inline void futex_wait(Futex *futex, uint32_t goal, long nanoseconds) {
    struct timespec limit = {0, nanoseconds};
    atomic_fetch_add(&futex->sleepers, 1);
    uint32_t seen = atomic_load(&futex->count);
    if (!reached(seen, goal)) syscall(SYS_futex, &futex->count, FUTEX_WAIT, seen, &limit, NULL, 0);
    atomic_fetch_sub(&futex->sleepers, 1);
}

static inline void futex_wake(Futex *futex) {
    if (atomic_load(&futex->sleepers)) syscall(SYS_futex, &futex->count, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
