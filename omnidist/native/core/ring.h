/* A stream of bytes from each rank of a host to each other, in one shared file. Plain C.
 * docs/internals.md explains the protocol. One thread at a time may write, and one read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define POOL_SIZE 128 /* in a rank's warm part */

/* Which of a lane's two regions is in use, and the place in the stream that its first byte stands for. */
typedef struct {
    bool side;
    uint64_t origin;
} Overflow;

/* One rank's private view. The first block of fields is the caller's to fill; the rest is zero. */
typedef struct {
    char *mapping; /* the file's first lanes_front_bytes(size) */
    int fd, rank, size;
    bool spin; /* whether every rank has a core to spin on */

    uint64_t in_use[POOL_SIZE / 64]; /* a bit for each piece that may be unread */
    unsigned shortages;
    struct { int reader; uint32_t number; } uses[POOL_SIZE];
    Overflow writing[MAX_RANKS];
    struct { uint64_t at, overflow_end, punched; Overflow overflow; } reading[MAX_RANKS];
    Copier copiers[MAX_RANKS];
} Rings;

size_t rings_mapped_bytes(int size);
uint64_t rings_file_bytes(int size);

/* Waits only while readers are busy reading. Writes all and returns 0. Or else it returns an errno,
 * and has written either nothing, or a void: as many bytes, of which the first span's are right. */
int rings_write(Rings *rings, int reader, const Span *spans, size_t bytes);

/* Reads what has come, up to the span's size, and moves the span on. Returns 0 or an errno. */
int rings_read(Rings *rings, int writer, Span *span);

/* Whether what has just been read was the end of a void. Ask once after each whole write. */
bool rings_write_was_aborted(const Rings *rings, int writer);

/* The first rank from `from` on that has ever written to this one, or else -1. */
int rings_next_writer(const Rings *rings, int from);

/* Frees what is unread. Whatever is written to this rank from now on is dropped. */
void rings_close(Rings *rings);

/* A reader adds to a number that its writer can see. If the writer finds it short of the goal, the
 * next addition rings the writer's bell. */
void rings_add_credit(const Rings *rings, int writer, int64_t amount);
bool rings_has_credit(const Rings *rings, int reader, int64_t goal);

/* Each rank has a bell, which counts its rings. A sleep ends at a ring after `rung`, or at a signal. */
uint32_t doorbell_sequence(const Rings *rings);
void doorbell_ring(const Rings *rings, int rank);
void doorbell_wait(const Rings *rings, uint32_t sequence, long nanoseconds, bool spin_first);

/* A count of all ranks' announcements. Each rings every bell. */
void rings_announce_change(const Rings *rings);
uint32_t rings_change_count(const Rings *rings);
