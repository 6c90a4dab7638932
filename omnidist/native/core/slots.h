/* Declares the versioned slots, where any number of readers find one writer's newest version.
 * docs/internals.md explains the protocol. Each rank may make one call at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define MAX_SLOTS (MAX_RANKS + 1) /* one for each reader, the newest, and the next */

/* One rank's private view. The caller fills in the first block of fields, and zeroes the rest. */
typedef struct {
    char *mapping; /* the file's first slots_mapped_bytes() bytes */
    int fd, rank, size;
    size_t bytes; /* of a version, without its extra bytes */

    int pinned;
    Copier copier;
    char *memory[MAX_SLOTS]; /* of each slot, mapped when first needed */
    size_t filled[MAX_SLOTS]; /* how many bytes the writer has put in each slot */
} Slots;

size_t slots_mapped_bytes(void);
uint64_t slots_file_bytes(int size);
void slots_unmap(Slots *slots);

/* Returns the number that the writer gave the newest version; 0 before the first. */
uint64_t slots_newest_version(const Slots *slots);

/* Publishes a version without waiting. Returns 0; or an errno, with nothing published. */
int slots_write(Slots *slots, const Span *spans, uint64_t version, Span extra);

/* Keeps the newest version from being overwritten until `slots_unpin`, and returns its number. */
uint64_t slots_pin(Slots *slots, size_t *extra_bytes);
int slots_read(Slots *slots, const Span *spans, Span extra);
void slots_unpin(const Slots *slots);

/* A reader asks to be woken by the next version. The writer takes each request once. */
void slots_request_wakeup(const Slots *slots);
bool slots_take_request(const Slots *slots, int reader);
