/* Carries streams of bytes between the ranks of one host. A writer puts bytes into its own pool of reused buffers. What
 * does not fit goes to the stream's overflow area, which is two regions of the sparse file. */
#define _GNU_SOURCE
#include "ring.h"

#include "region.h"

#define BUFFER_BYTES ((32 << 10) - CACHE_LINE)
#define BYTES_PER_NANOSECOND 6 /* the speed of a slow copy */
/* A shortage is a write that finds too little room in the pool. After a wait fails, only every fourth one waits. */
#define RETRY_PERIOD 4
#define POOL_BYTES (POOL_SIZE * BUFFER_BYTES)
#define POOL_WAIT_NANOSECONDS 300000 /* the longest wait for a reader to free one more buffer */
#define PUNCH_STEP (256 << 10) /* Free the overflow area each time this much has been read. */

/* Holds the bytes [start, start + length) of one of its writer's streams. */
typedef struct {
    uint64_t start, length;
    _Alignas(CACHE_LINE) char data[BUFFER_BYTES];
} PoolBuffer;

/* The shared state of the stream from one writer to one reader. */
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t written; /* the number of bytes written so far */
    _Atomic uint32_t buffers_written;
    uint8_t buffers[POOL_SIZE]; /* indices into the writer's pool, in the order of writing */
    _Alignas(2 * CACHE_LINE) _Atomic int64_t credit;
    _Atomic uint32_t buffers_read;
    _Atomic bool wants_credit;
    _Atomic uint64_t aborted_end; /* where a failed write ends; reset to 0 once the reader is past it */
    _Atomic uint64_t switch_at; /* where the stream changes overflow region; 0 once the reader is there */
} Ring;

typedef struct {
    Futex doorbell;
    _Atomic uint64_t writers[MAX_RANKS / 64]; /* a bit for each rank that has written here, to skip unused rings */
    _Atomic bool is_closed;
    _Alignas(4096) PoolBuffer pool[POOL_SIZE];
} RankHeader;

/* The start of the file. The rings follow the ranks' headers, ordered by reader and writer. */
typedef struct {
    _Atomic uint32_t changes;
    RankHeader ranks[];
} FileHeader;

size_t rings_mapped_bytes(int size) {
    return sizeof(FileHeader) + (size_t)size * (sizeof(RankHeader) + (size_t)size * sizeof(Ring));
}

uint64_t rings_file_bytes(int size) { return (1 + 2 * (uint64_t)size * (uint64_t)size) * REGION_BYTES; }

static FileHeader *file_header(const Rings *rings) { return (FileHeader *)rings->mapping; }
static RankHeader *rank_header(const Rings *rings, int rank) { return &file_header(rings)->ranks[rank]; }

static Ring *ring_between(const Rings *rings, int writer, int reader) {
    return (Ring *)rank_header(rings, rings->size) + reader * rings->size + writer;
}

static uint64_t overflow_region(const Rings *rings, int writer, int reader, bool side) {
    return (uint64_t)(1 + 2 * (reader * rings->size + writer) + side);
}

/* ---- Writing ---- */

/* Takes back the buffers that have been read, and returns how many are free. */
static size_t reclaim_buffers(Rings *rings) {
    size_t free = POOL_SIZE;
    for (int word = 0; word < POOL_SIZE / 64; word++) {
        for (uint64_t bits = rings->in_use[word]; bits; bits &= bits - 1) {
            int bit = __builtin_ctzll(bits), index = 64 * word + bit, reader = rings->uses[index].reader;
            uint32_t read = atomic_load(&ring_between(rings, rings->rank, reader)->buffers_read);
            if (reached(read, rings->uses[index].number + 1) || atomic_load(&rank_header(rings, reader)->is_closed))
                rings->in_use[word] &= ~((uint64_t)1 << bit);
            else
                free--;
        }
    }
    return free;
}

/* Returns how many of the bytes fit in the pool. If not all do, it may give the readers a moment to free buffers, since
 * fresh pages in the overflow area cost many times as much as the copy. */
static size_t find_pool_room(Rings *rings, size_t bytes) {
    size_t room = reclaim_buffers(rings) * BUFFER_BYTES;
    if (room < bytes && bytes <= POOL_BYTES && rings->shortages++ % RETRY_PERIOD == 0) {
        int64_t start = now_ns(), waited = 0;
        for (; room < bytes && waited < (int64_t)bytes / BYTES_PER_NANOSECOND; waited = now_ns() - start) {
            spin_or_yield(rings->spin, waited);
            room = reclaim_buffers(rings) * BUFFER_BYTES;
        }
        if (room >= bytes) rings->shortages = 0;
    }
    return min_size(room, bytes);
}

/* Takes the first free buffer, so that light traffic touches little memory. Returns its index. */
static int take_buffer(Rings *rings, int reader, uint32_t number) {
    int word = 0;
    while (!~rings->in_use[word]) word++;
    int bit = __builtin_ctzll(~rings->in_use[word]), index = 64 * word + bit;
    rings->in_use[word] |= (uint64_t)1 << bit;
    rings->uses[index].reader = reader;
    rings->uses[index].number = number;
    return index;
}

/* Writes the stream's bytes [from, to) to the overflow area. It switches to the start of the other region whenever the
 * reader has left that region, so memory is reused and stays bounded even where punching holes fails (gVisor). */
static int write_overflow(Rings *rings, int reader, Cursor cursor, uint64_t from, uint64_t to) {
    _Atomic uint64_t *switch_at = &ring_between(rings, rings->rank, reader)->switch_at;
    const bool switches = from && from < to && !atomic_load(switch_at);
    const Overflow old = rings->writing[reader], new = switches ? (Overflow){!old.side, page_floor(from)} : old;
    const uint64_t region = overflow_region(rings, rings->rank, reader, new.side);
    for (uint64_t at = from; at < to;) {
        Span span = cursor_next(&cursor, to - at);
        int error = access_region(rings->fd, region, at - new.origin, span, WRITE);
        if (error) return punch_hole(rings->fd, region, from - new.origin, to - new.origin), error;
        at += span.size;
    }
    rings->writing[reader] = new;
    if (switches) atomic_store(switch_at, from);
    return 0;
}

static void publish(const Rings *rings, int reader, uint64_t written) {
    atomic_store_explicit(&ring_between(rings, rings->rank, reader)->written, written, memory_order_release);
    doorbell_ring(rings, reader);
}

/* Publishes buffer by buffer, so that the reader can copy one while the next is written. */
static void write_pooled(Rings *rings, int reader, Cursor *cursor, uint64_t at, uint64_t end) {
    Ring *ring = ring_between(rings, rings->rank, reader);
    Copier *copier = &rings->copiers[reader];
    const size_t bytes = end - at;
    copier_begin(copier, bytes);
    for (uint32_t number = atomic_load_explicit(&ring->buffers_written, memory_order_relaxed); at < end;) {
        int index = take_buffer(rings, reader, number);
        PoolBuffer *buffer = &rank_header(rings, rings->rank)->pool[index];
        size_t length = min_size(BUFFER_BYTES, end - at);
        buffer->start = at;
        buffer->length = length;
        copier_pack(copier, cursor, buffer->data, length);
        ring->buffers[number % POOL_SIZE] = (uint8_t)index;
        atomic_store_explicit(&ring->buffers_written, ++number, memory_order_release);
        publish(rings, reader, at += length);
    }
    copier_end(copier, bytes);
}

/* Waits until a quarter of the pool is free, or the readers stop freeing buffers. Returns the number of free bytes. */
static size_t wait_for_pool_room(Rings *rings) {
    size_t free = reclaim_buffers(rings);
    for (int64_t since = now_ns(), waited = 0; free < POOL_SIZE / 4 && waited < POOL_WAIT_NANOSECONDS;
         waited = now_ns() - since) {
        spin_or_yield(rings->spin, waited);
        const size_t before = free;
        if ((free = reclaim_buffers(rings)) > before) since = now_ns();
    }
    return free * BUFFER_BYTES;
}

/* Writes more than the pool holds, by reusing its buffers for as long as the reader keeps up. */
static int write_long(Rings *rings, int reader, Cursor cursor, uint64_t at, uint64_t end) {
    for (size_t room; at < end && (room = min_size(wait_for_pool_room(rings), end - at)); at += room)
        write_pooled(rings, reader, &cursor, at, at + room);
    int error = write_overflow(rings, reader, cursor, at, end);
    if (error) atomic_store(&ring_between(rings, rings->rank, reader)->aborted_end, end);
    publish(rings, reader, end);
    return error;
}

int rings_write(Rings *rings, int reader, const Span *spans, size_t bytes) {
    if (atomic_load(&rank_header(rings, reader)->is_closed)) return 0;
    Ring *ring = ring_between(rings, rings->rank, reader);
    const uint64_t at = atomic_load_explicit(&ring->written, memory_order_relaxed);
    const uint64_t end = at + bytes, pooled_end = at + find_pool_room(rings, bytes);
    if (!at) atomic_fetch_or(&rank_header(rings, reader)->writers[rings->rank / 64], (uint64_t)1 << rings->rank % 64);
    Cursor cursor = {spans, 0}, rest = cursor;
    if (bytes > POOL_BYTES && pooled_end - at >= spans[0].size && !atomic_load(&ring->aborted_end))
        return write_long(rings, reader, cursor, at, end);

    /* Only the overflow write can fail, so it comes before anything is published. */
    if (pooled_end < end) {
        cursor_skip(&rest, pooled_end - at);
        int error = write_overflow(rings, reader, rest, pooled_end, end);
        if (error) return error;
    }
    write_pooled(rings, reader, &cursor, at, pooled_end);
    if (pooled_end < end) publish(rings, reader, end);
    return 0;
}

/* ---- Reading ---- */

int rings_read(Rings *rings, int writer, Span *span) {
    Ring *ring = ring_between(rings, writer, rings->rank);
    __auto_type state = &rings->reading[writer];
    for (uint64_t written; span->size && state->at < (written = atomic_load(&ring->written));) {
        const uint64_t region = overflow_region(rings, writer, rings->rank, state->overflow.side);
        const uint64_t origin = state->overflow.origin;
        uint32_t number = atomic_load_explicit(&ring->buffers_read, memory_order_relaxed);
        const PoolBuffer *buffer = NULL;
        if (number != atomic_load(&ring->buffers_written))
            buffer = &rank_header(rings, writer)->pool[ring->buffers[number % POOL_SIZE]];
        size_t length;
        if (buffer && buffer->start <= state->at) {
            size_t offset = state->at - buffer->start, left = buffer->length - offset;
            copy_bytes(span->data, buffer->data + offset, length = min_size(span->size, left));
            if (length == left) atomic_store_explicit(&ring->buffers_read, number + 1, memory_order_release);
        } else {
            const uint64_t switch_at = atomic_load(&ring->switch_at);
            if (switch_at && switch_at == state->at) {
                punch_hole(rings->fd, region, 0, REGION_BYTES);
                state->overflow = (Overflow){!state->overflow.side, page_floor(switch_at)};
                state->overflow_end = state->punched = 0;
                atomic_store(&ring->switch_at, 0);
                continue;
            }
            length = min_size(min_size(span->size, PUNCH_STEP),
                              (buffer ? min_size(buffer->start, written) : written) - state->at);
            if (switch_at) length = min_size(length, switch_at - state->at);
            int error = access_region(rings->fd, region, state->at - origin, (Span){span->data, length}, READ);
            if (error) return error;
            if (state->overflow_end <= state->punched) state->punched = page_floor(state->at);
            state->overflow_end = state->at + length;
        }
        state->at += length;
        *span = (Span){span->data + length, span->size - length};
        if (state->overflow_end > state->punched &&
            (state->at == written || state->at - state->punched >= PUNCH_STEP)) {
            punch_hole(rings->fd, region, state->punched - origin, page_floor(state->at) - origin);
            state->punched = page_floor(state->at);
        }
    }
    return 0;
}

bool rings_write_was_aborted(const Rings *rings, int writer) {
    Ring *ring = ring_between(rings, writer, rings->rank);
    if (atomic_load(&ring->aborted_end) != rings->reading[writer].at) return false;
    return atomic_exchange(&ring->aborted_end, 0);
}

int rings_next_writer(const Rings *rings, int from) {
    for (; from < rings->size; from = from / 64 * 64 + 64) {
        uint64_t bits = atomic_load(&rank_header(rings, rings->rank)->writers[from / 64]) >> from % 64;
        if (bits) return from + __builtin_ctzll(bits);
    }
    return -1;
}

void rings_close(Rings *rings) {
    atomic_store(&rank_header(rings, rings->rank)->is_closed, true);
    for (int writer = -1; (writer = rings_next_writer(rings, writer + 1)) >= 0;)
        for (int side = 0; side < 2; side++)
            punch_hole(rings->fd, overflow_region(rings, writer, rings->rank, side), 0, REGION_BYTES);
}

/* ---- Credit, doorbells and the change counter ---- */

void rings_add_credit(const Rings *rings, int writer, int64_t amount) {
    Ring *ring = ring_between(rings, writer, rings->rank);
    atomic_fetch_add(&ring->credit, amount);
    if (atomic_load(&ring->wants_credit) && atomic_exchange(&ring->wants_credit, false)) doorbell_ring(rings, writer);
}

bool rings_has_credit(const Rings *rings, int reader, int64_t goal) {
    Ring *ring = ring_between(rings, rings->rank, reader);
    if (atomic_load(&ring->credit) >= goal) return true;
    atomic_store(&ring->wants_credit, true);
    return atomic_load(&ring->credit) >= goal;
}

uint32_t doorbell_sequence(const Rings *rings) { return atomic_load(&rank_header(rings, rings->rank)->doorbell.count); }

void doorbell_ring(const Rings *rings, int rank) {
    atomic_fetch_add(&rank_header(rings, rank)->doorbell.count, 1);
    futex_wake(&rank_header(rings, rank)->doorbell);
}

void doorbell_wait(const Rings *rings, uint32_t sequence, long nanoseconds, bool spin_first) {
    Futex *doorbell = &rank_header(rings, rings->rank)->doorbell;
    for (int64_t start = now_ns(), waited = 0;
         !futex_reached(doorbell, sequence + 1) && waited < nanoseconds; waited = now_ns() - start) {
        if (spin_first && spin_or_yield(rings->spin, waited)) continue;
        futex_wait(doorbell, sequence + 1, nanoseconds - waited);
        return;
    }
}

void rings_announce_change(const Rings *rings) {
    atomic_fetch_add(&file_header(rings)->changes, 1);
    for (int rank = 0; rank < rings->size; rank++) doorbell_ring(rings, rank);
}

uint32_t rings_change_count(const Rings *rings) { return atomic_load(&file_header(rings)->changes); }
