/* Declares the rings: a stream of bytes from each rank of a host to each other rank, with flow control and wake-ups.
 * All are in one shared file; see docs/internals.md. In each rank, one thread at a time may write, and one may read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define POOL_SIZE 128 /* buffers in each rank's pool */

/* Bytes that do not fit in the writer's pool go to one of the ring's two overflow regions in the file. `side` says
 * which region is in use, and `origin` is the stream position of its first byte. */
typedef struct {
    bool side;
    uint64_t origin;
} Overflow;

/* One rank's private view of the file. The caller fills in the fields down to `spin`, and zeroes the rest. */
typedef struct {
    char *mapping; /* the file's first rings_mapped_bytes(size) bytes */
    int fd, rank, size;
    bool spin; /* whether every rank has a core to spin on */

    uint64_t in_use[POOL_SIZE / 64]; /* a bit for each pool buffer that may still be unread */
    unsigned shortages;
    struct { int reader; uint32_t number; } uses[POOL_SIZE];
    Overflow writing[MAX_RANKS];
    struct { uint64_t at, overflow_end, punched; Overflow overflow; } reading[MAX_RANKS];
    Copier copiers[MAX_RANKS];
} Rings;

size_t rings_mapped_bytes(int size);
uint64_t rings_file_bytes(int size);

/* Writes all the bytes and returns 0. It waits only briefly, or while readers keep freeing buffers. On failure it
 * returns an errno, and has either written nothing or left an aborted write. The reader still gets the full number of
 * bytes of an aborted write, but only those of the first span are valid. */
int rings_write(Rings *rings, int reader, const Span *spans, size_t bytes);

/* Reads what has arrived, up to the span's size, and advances the span. Returns 0 or an errno. */
int rings_read(Rings *rings, int writer, Span *span);

/* Returns whether the write that was just read to its end was aborted. Call it once after reading each write. */
bool rings_write_was_aborted(const Rings *rings, int writer);

/* Returns the lowest rank, `from` or above, that has ever written to this rank, or -1 if there is none. */
int rings_next_writer(const Rings *rings, int from);

/* Frees what is unread. Whatever is written to this rank from now on is dropped. */
void rings_close(Rings *rings);

/* Flow control: a reader adds credit for what it has consumed, and its writer checks whether the total has reached
 * `goal`. After a check that fails, the next addition rings the writer's doorbell. */
void rings_add_credit(const Rings *rings, int writer, int64_t amount);
bool rings_has_credit(const Rings *rings, int reader, int64_t goal);

/* Each rank has a doorbell: a counter that others increment to wake it. `doorbell_sequence` reads this rank's counter.
 * `doorbell_wait` returns once the counter has passed `sequence`, at a signal, or after `nanoseconds`. */
uint32_t doorbell_sequence(const Rings *rings);
void doorbell_ring(const Rings *rings, int rank);
void doorbell_wait(const Rings *rings, uint32_t sequence, long nanoseconds, bool spin_first);

/* The change counter, shared by all ranks, says that a rank's status changed. Announcing adds 1 and wakes all ranks. */
void rings_announce_change(const Rings *rings);
uint32_t rings_change_count(const Rings *rings);
