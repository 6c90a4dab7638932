/* Declares the rings: a stream of bytes from each rank of a host to each other, in one shared file.
 * docs/internals.md explains the protocol. One thread at a time may write, and one read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define POOL_SIZE 128 /* buffers in each rank's pool */

/* Which of a ring's two overflow regions is in use, and the stream position of its first byte. */
typedef struct {
    bool side;
    uint64_t origin;
} Overflow;

/* One rank's private view. The caller fills in the first block of fields, and zeroes the rest. */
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

/* Writes all the bytes and returns 0. It waits only while readers are busy reading. On failure it
 * returns an errno, and has either written nothing or left an aborted write: the full number of
 * bytes, of which only those of the first span are valid. */
int rings_write(Rings *rings, int reader, const Span *spans, size_t bytes);

/* Reads what has arrived, up to the span's size, and advances the span. Returns 0 or an errno. */
int rings_read(Rings *rings, int writer, Span *span);

/* Returns whether the write that was just read to its end was aborted. Ask once after each. */
bool rings_write_was_aborted(const Rings *rings, int writer);

/* Returns the first rank, from `from` on, that has ever written to this rank; or else -1. */
int rings_next_writer(const Rings *rings, int from);

/* Frees what is unread. Whatever is written to this rank from now on is dropped. */
void rings_close(Rings *rings);

/* Flow control: a reader adds credit, which its writer can see. If the writer has found the credit
 * short of its goal, the next addition rings the writer's doorbell. */
void rings_add_credit(const Rings *rings, int writer, int64_t amount);
bool rings_has_credit(const Rings *rings, int reader, int64_t goal);

/* Each rank has a doorbell, whose sequence number grows each time it is rung. A wait ends when the
 * number has passed `sequence`, at a signal, or after `nanoseconds`. */
uint32_t doorbell_sequence(const Rings *rings);
void doorbell_ring(const Rings *rings, int rank);
void doorbell_wait(const Rings *rings, uint32_t sequence, long nanoseconds, bool spin_first);

/* The change counter, which all ranks share. Announcing adds 1, and rings every doorbell. */
void rings_announce_change(const Rings *rings);
uint32_t rings_change_count(const Rings *rings);
