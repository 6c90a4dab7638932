/* Declares the rings: a stream of bytes from each rank of a host to each other rank, with wake-ups.
 * All are in one shared file; see docs/internals.md. In each rank, one thread at a time may write, and one may read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define POOL_SIZE 256 /* buffers in each rank's pool */

/* Bytes that find no room go to one of the ring's two overflow regions in the file. `side` says which region is in
 * use, and `origin` is the stream position of its first byte. */
typedef struct {
    bool side;
    uint64_t origin;
} Overflow;

/* One rank's private view of the file. The caller fills in the fields down to `spin`, and zeroes the rest. */
typedef struct {
    char *mapping; /* the file's first rings_mapped_bytes(size) bytes */
    int fd, rank, size;
    bool spin; /* whether every rank has a core to spin on */

    int touched, free_count; /* The pool's buffers from `touched` on have never been used. */
    uint8_t free[POOL_SIZE]; /* a stack of the others that are free, so that light traffic touches little memory */
    struct { uint64_t at; uint32_t written, reclaimed; int held; Overflow overflow; Copier copier; } writing[MAX_RANKS];
    struct { _Atomic uint64_t at; uint64_t punched; Overflow overflow; } reading[MAX_RANKS];
} Rings;

size_t rings_mapped_bytes(int size);
uint64_t rings_file_bytes(int size);

/* A write is any number of calls of `rings_write_some`, and then one of `rings_write_rest` if bytes are left.
 * `has_begun` says whether earlier calls have written any of its bytes.
 *
 * The first writes what it has room for, without waiting, and returns whether it wrote anything. The second returns 0
 * or an errno. After an error the write is aborted: its reader gets ECANCELED in place of the missing bytes. */
bool rings_write_some(Rings *rings, int reader, Stream *stream, bool has_begun);
int rings_write_rest(Rings *rings, int reader, Stream *stream, bool has_begun);

bool rings_has_data(const Rings *rings, int writer);

/* Reads what has arrived, up to the span's size, and advances the span. Returns 0 or an errno. */
int rings_read(Rings *rings, int writer, Span *span);

/* Returns the lowest rank, `from` or above, that has ever written to this rank, or -1 if there is none. */
int rings_next_writer(const Rings *rings, int from);

/* Frees what is unread. Whatever is written to this rank from now on is dropped. */
void rings_close(Rings *rings);

/* Each rank has a doorbell: a counter that others increment to wake it. `doorbell_sequence` reads this rank's counter.
 * `doorbell_wait` returns once that has passed `sequence` or data has arrived, at a signal, or after `nanoseconds`. */
uint32_t doorbell_sequence(const Rings *rings);
void doorbell_ring(const Rings *rings, int rank);
void doorbell_wait(const Rings *rings, uint32_t sequence, long nanoseconds, bool spin_first);

/* The change counter, shared by all ranks, says that a rank's status changed. Announcing adds 1 and wakes all ranks. */
void rings_announce_change(const Rings *rings);
uint32_t rings_change_count(const Rings *rings);
