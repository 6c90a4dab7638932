/* Declares the versioned slots: shared buffers through which one writer publishes versions of some data, and readers
 * copy the newest. docs/internals.md explains the protocol. Each rank may make one call at a time. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define MAX_SLOTS (MAX_RANKS + 1) /* one for each reader, one for the newest version, and one for the next */

/* One rank's private view of the file. The caller fills in the fields down to `bytes`, and zeroes the rest. */
typedef struct {
    char *mapping; /* the file's first slots_mapped_bytes() bytes */
    int fd, rank, size;
    size_t bytes; /* the length of every version, not counting the `extra` bytes that may come with it */

    int pinned;
    Copier copier;
    char *memory[MAX_SLOTS]; /* each slot's address; a slot is mapped when first needed */
    size_t filled[MAX_SLOTS]; /* how many bytes the writer has put in each slot */
} Slots;

size_t slots_mapped_bytes(void);
uint64_t slots_file_bytes(int size);
void slots_unmap(Slots *slots);

/* Returns the number that the writer gave the newest version; 0 before the first. */
uint64_t slots_newest_version(const Slots *slots);

/* Publishes a version without waiting, and returns 0. On failure it publishes nothing, and returns an errno. */
int slots_write(Slots *slots, const Span *spans, uint64_t version, Span extra);

/* Keeps the newest version from being overwritten until `slots_unpin`, and returns its number. */
uint64_t slots_pin(Slots *slots, size_t *extra_bytes);
int slots_read(Slots *slots, const Span *spans, Span extra);
void slots_unpin(const Slots *slots);

/* A reader asks to be woken when the next version is published. `slots_take_request` returns and clears that flag. */
void slots_request_wakeup(const Slots *slots);
bool slots_take_request(const Slots *slots, int reader);
