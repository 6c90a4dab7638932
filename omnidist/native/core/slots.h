/* The newest of the versions that one rank publishes, for any number of readers. Plain C.
 * docs/internals.md explains the protocol. Each rank may make one call at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define MAX_SLOTS (MAX_RANKS + 1) /* one for each reader, the newest, and the next */

/* One rank's private view. The first block of fields is the caller's to fill; the rest is zero. */
typedef struct {
    char *front; /* the file's first shelf_front_bytes() */
    int fd, rank, size;
    size_t bytes; /* of a version, without its extra */

    int pinned;
    Copier copier;
    char *slots[MAX_SLOTS]; /* mapped when first needed */
    size_t filled[MAX_SLOTS]; /* by the writer, in bytes */
} Shelf;

size_t shelf_front_bytes(void);
uint64_t shelf_file_bytes(int size);
void shelf_unmap_slots(Shelf *shelf);

/* That which the writer gave the newest version; 0 before the first. */
uint64_t shelf_count(const Shelf *shelf);

/* Never waits. Returns 0, or else an errno, and then has published nothing. */
int shelf_write(Shelf *shelf, const Span *spans, uint64_t count, Span extra);

/* Keeps the newest version from being overwritten until `shelf_unpin`, and returns its count. */
uint64_t shelf_pin(Shelf *shelf, size_t *extra_bytes);
int shelf_read(Shelf *shelf, const Span *spans, Span extra);
void shelf_unpin(const Shelf *shelf);

/* A reader asks to be woken by the next version. The writer takes each request once. */
void shelf_ask(const Shelf *shelf);
bool shelf_take_request(const Shelf *shelf, int reader);
