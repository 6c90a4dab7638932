/* Publishes fixed-length versions in shared memory. The writer never waits for a reader. */
#define _GNU_SOURCE
#include "slots.h"

#include <stdatomic.h>
#include <sys/mman.h>

#include "region.h"

#define KEPT_SLOTS 3 /* The first three slots keep their memory. The others are freed once nobody reads them. */

/* The start of the file. Slot i is region 1 + i: a version's bytes, and then its extra bytes. */
typedef struct {
    _Atomic uint64_t newest; /* version * MAX_SLOTS + slot */
    _Alignas(128) _Atomic uint16_t pins[MAX_RANKS]; /* by rank: 1 + the slot that it is reading, or 0 for none */
    _Atomic bool requests[MAX_RANKS];
    uint64_t extra_bytes[MAX_SLOTS];
} FileHeader;

size_t slots_mapped_bytes(void) { return sizeof(FileHeader); }
uint64_t slots_file_bytes(int size) { return (2 + (uint64_t)size) * REGION_BYTES; }

static FileHeader *file_header(const Slots *slots) { return (FileHeader *)slots->mapping; }

static int map_slot(Slots *slots, int slot) {
    if (slots->memory[slot] || !slots->bytes) return 0;
    off_t offset = (off_t)((1 + (uint64_t)slot) * REGION_BYTES);
    char *memory = mmap(NULL, slots->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, slots->fd, offset);
    if (memory == MAP_FAILED) return errno;
    slots->memory[slot] = memory;
    return 0;
}

void slots_unmap(Slots *slots) {
    for (int slot = 0; slot < MAX_SLOTS; slot++)
        if (slots->memory[slot]) munmap(slots->memory[slot], slots->bytes), slots->memory[slot] = NULL;
}

uint64_t slots_newest_version(const Slots *slots) { return atomic_load(&file_header(slots)->newest) / MAX_SLOTS; }

/* Frees the memory of a slot beyond its first `bytes`. */
static void trim(Slots *slots, int slot, size_t bytes) {
    if (page_floor(slots->filled[slot]) > bytes || (slots->filled[slot] && !bytes))
        punch_hole(slots->fd, 1 + (uint64_t)slot, bytes, REGION_BYTES);
    slots->filled[slot] = bytes;
}

int slots_write(Slots *slots, const Span *spans, uint64_t version, Span extra) {
    const uint64_t newest = atomic_load(&file_header(slots)->newest);
    bool is_taken[MAX_SLOTS + 1];
    memset(is_taken, 0, (size_t)slots->size + 2);
    bool *taken = is_taken + 1; /* A rank that has pinned nothing sets taken[-1]. */
    taken[newest % MAX_SLOTS] = true;
    for (int rank = 0; rank < slots->size; rank++) taken[atomic_load(&file_header(slots)->pins[rank]) - 1] = true;
    int slot = 0;
    while (taken[slot]) slot++;
    for (int spare = KEPT_SLOTS; spare <= slots->size; spare++)
        if (!taken[spare] && spare != slot) trim(slots, spare, 0);

    trim(slots, slot, slots->bytes + extra.size);
    int error = map_slot(slots, slot);
    if (error || (error = access_region(slots->fd, 1 + (uint64_t)slot, slots->bytes, extra, WRITE))) return error;
    copier_begin(&slots->copier, slots->bytes);
    copier_pack(&slots->copier, &(Cursor){spans, 0}, slots->memory[slot], slots->bytes);
    copier_end(&slots->copier, slots->bytes);
    file_header(slots)->extra_bytes[slot] = extra.size;
    atomic_store(&file_header(slots)->newest, version * MAX_SLOTS + (uint64_t)slot);
    return 0;
}

/* All accesses are sequentially consistent. If the slot is still the newest after the pin has been stored, the writer
 * cannot reuse it: the writer must first publish another version, and by then it sees the pin. */
uint64_t slots_pin(Slots *slots, size_t *extra_bytes) {
    uint64_t newest = atomic_load(&file_header(slots)->newest);
    do {
        slots->pinned = (int)(newest % MAX_SLOTS);
        atomic_store(&file_header(slots)->pins[slots->rank], (uint16_t)(1 + slots->pinned));
        newest = atomic_load(&file_header(slots)->newest);
    } while ((int)(newest % MAX_SLOTS) != slots->pinned);
    *extra_bytes = file_header(slots)->extra_bytes[slots->pinned];
    return newest / MAX_SLOTS;
}

int slots_read(Slots *slots, const Span *spans, Span extra) {
    int slot = slots->pinned, error = map_slot(slots, slot);
    if (error || (error = access_region(slots->fd, 1 + (uint64_t)slot, slots->bytes, extra, READ))) return error;
    cursor_unpack(&(Cursor){spans, 0}, slots->memory[slot], slots->bytes);
    return 0;
}

void slots_unpin(const Slots *slots) { atomic_store(&file_header(slots)->pins[slots->rank], 0); }

void slots_request_wakeup(const Slots *slots) { atomic_store(&file_header(slots)->requests[slots->rank], true); }

bool slots_take_request(const Slots *slots, int reader) {
    _Atomic bool *request = &file_header(slots)->requests[reader];
    return atomic_load(request) && atomic_exchange(request, false);
}
