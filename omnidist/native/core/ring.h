/* A stream of bytes from each rank of a host to each other, in one shared file. Plain C.
 * docs/internals.md explains the protocol. One thread at a time may write, and one read. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define PIECES 128 /* in a rank's warm part */

/* Which of a lane's two regions is in use, and the place in the stream that its first byte stands for. */
typedef struct {
    bool side;
    uint64_t origin;
} Overflow;

/* One rank's private view. The first block of fields is the caller's to fill; the rest is zero. */
typedef struct {
    char *front; /* the file's first lanes_front_bytes(size) */
    int fd, rank, size;
    bool spin; /* whether every rank has a core to spin on */

    uint64_t lent[PIECES / 64]; /* a bit for each piece that may be unread */
    unsigned overflows;
    struct { int reader; uint32_t number; } loans[PIECES];
    Overflow writing[MAX_RANKS];
    struct { uint64_t at, cold_end, punched; Overflow overflow; } reading[MAX_RANKS];
    Copier copiers[MAX_RANKS];
} Lanes;

size_t lanes_front_bytes(int size);
uint64_t lanes_file_bytes(int size);

/* Waits only while readers are busy reading. Writes all and returns 0. Or else it returns an errno,
 * and has written either nothing, or a void: as many bytes, of which the first span's are right. */
int lanes_write(Lanes *lanes, int reader, const Span *spans, size_t bytes);

/* Reads what has come, up to the span's size, and moves the span on. Returns 0 or an errno. */
int lanes_read(Lanes *lanes, int writer, Span *span);

/* Whether what has just been read was the end of a void. Ask once after each whole write. */
bool lanes_ends_void(const Lanes *lanes, int writer);

/* The first rank from `from` on that has ever written to this one, or else -1. */
int lanes_next_writer(const Lanes *lanes, int from);

/* Frees what is unread. Whatever is written to this rank from now on is dropped. */
void lanes_close(Lanes *lanes);

/* A reader adds to a number that its writer can see. If the writer finds it short of the goal, the
 * next addition rings the writer's bell. */
void lanes_credit(const Lanes *lanes, int writer, int64_t amount);
bool lanes_has_credit(const Lanes *lanes, int reader, int64_t goal);

/* Each rank has a bell, which counts its rings. A sleep ends at a ring after `rung`, or at a signal. */
uint32_t lanes_rung(const Lanes *lanes);
void lanes_ring(const Lanes *lanes, int rank);
void lanes_sleep(const Lanes *lanes, uint32_t rung, long nanoseconds, bool linger_first);

/* A count of all ranks' announcements. Each rings every bell. */
void lanes_announce(const Lanes *lanes);
uint32_t lanes_news(const Lanes *lanes);
