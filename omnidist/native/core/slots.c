#define _GNU_SOURCE
#include "slots.h"

#include <stdatomic.h>
#include <sys/mman.h>

#include "region.h"

#define WARM_SLOTS 3 /* The others are freed as soon as nobody reads them. */

/* Slot i is region 1 + i of the file: a version's bytes, and then its extra. */
typedef struct {
    _Atomic uint64_t newest; /* count * MAX_SLOTS + slot */
    _Alignas(128) _Atomic uint16_t pins[MAX_RANKS]; /* 1 + the slot that the rank reads, or 0 */
    _Atomic bool requests[MAX_RANKS];
    uint64_t extra_bytes[MAX_SLOTS];
} Front;

size_t shelf_front_bytes(void) { return sizeof(Front); }
uint64_t shelf_file_bytes(int size) { return (2 + (uint64_t)size) * REGION_BYTES; }

static Front *front(const Shelf *shelf) { return (Front *)shelf->front; }

static int map_slot(Shelf *shelf, int slot) {
    if (shelf->slots[slot] || !shelf->bytes) return 0;
    off_t offset = (off_t)((1 + (uint64_t)slot) * REGION_BYTES);
    char *memory = mmap(NULL, shelf->bytes, PROT_READ | PROT_WRITE, MAP_SHARED, shelf->fd, offset);
    if (memory == MAP_FAILED) return errno;
    shelf->slots[slot] = memory;
    return 0;
}

void shelf_unmap_slots(Shelf *shelf) {
    for (int slot = 0; slot < MAX_SLOTS; slot++)
        if (shelf->slots[slot]) munmap(shelf->slots[slot], shelf->bytes), shelf->slots[slot] = NULL;
}

uint64_t shelf_count(const Shelf *shelf) { return atomic_load(&front(shelf)->newest) / MAX_SLOTS; }

/* Frees what lies behind the first `bytes` of a slot. */
static void trim(Shelf *shelf, int slot, size_t bytes) {
    if (page_floor(shelf->filled[slot]) > bytes || (shelf->filled[slot] && !bytes))
        punch(shelf->fd, 1 + (uint64_t)slot, bytes, REGION_BYTES);
    shelf->filled[slot] = bytes;
}

int shelf_write(Shelf *shelf, const Span *spans, uint64_t count, Span extra) {
    const uint64_t newest = atomic_load(&front(shelf)->newest);
    bool is_taken[MAX_SLOTS + 1];
    memset(is_taken, 0, (size_t)shelf->size + 2);
    bool *taken = is_taken + 1; /* A rank with no pin marks the one before the first. */
    taken[newest % MAX_SLOTS] = true;
    for (int rank = 0; rank < shelf->size; rank++) taken[atomic_load(&front(shelf)->pins[rank]) - 1] = true;
    int slot = 0;
    while (taken[slot]) slot++;
    for (int spare = WARM_SLOTS; spare <= shelf->size; spare++)
        if (!taken[spare] && spare != slot) trim(shelf, spare, 0);

    trim(shelf, slot, shelf->bytes + extra.size);
    int error = map_slot(shelf, slot);
    if (error || (error = access_region(shelf->fd, 1 + (uint64_t)slot, shelf->bytes, extra, WRITE))) return error;
    copier_begin(&shelf->copier, shelf->bytes);
    copier_pack(&shelf->copier, &(Cursor){spans, 0}, shelf->slots[slot], shelf->bytes);
    copier_end(&shelf->copier, shelf->bytes);
    front(shelf)->extra_bytes[slot] = extra.size;
    atomic_store(&front(shelf)->newest, count * MAX_SLOTS + (uint64_t)slot);
    return 0;
}

/* All sequentially consistent: a slot that is still the newest after the pin is there, the writer
 * can choose only after another version, and then it sees the pin. */
uint64_t shelf_pin(Shelf *shelf, size_t *extra_bytes) {
    uint64_t newest = atomic_load(&front(shelf)->newest);
    do {
        shelf->pinned = (int)(newest % MAX_SLOTS);
        atomic_store(&front(shelf)->pins[shelf->rank], (uint16_t)(1 + shelf->pinned));
        newest = atomic_load(&front(shelf)->newest);
    } while ((int)(newest % MAX_SLOTS) != shelf->pinned);
    *extra_bytes = front(shelf)->extra_bytes[shelf->pinned];
    return newest / MAX_SLOTS;
}

int shelf_read(Shelf *shelf, const Span *spans, Span extra) {
    int slot = shelf->pinned, error = map_slot(shelf, slot);
    if (error || (error = access_region(shelf->fd, 1 + (uint64_t)slot, shelf->bytes, extra, READ))) return error;
    unpack(&(Cursor){spans, 0}, shelf->slots[slot], shelf->bytes);
    return 0;
}

void shelf_unpin(const Shelf *shelf) { atomic_store(&front(shelf)->pins[shelf->rank], 0); }

void shelf_ask(const Shelf *shelf) { atomic_store(&front(shelf)->requests[shelf->rank], true); }

bool shelf_take_request(const Shelf *shelf, int reader) {
    _Atomic bool *request = &front(shelf)->requests[reader];
    return atomic_load(request) && atomic_exchange(request, false);
}
