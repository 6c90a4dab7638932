/* Carries streams of bytes between the ranks of one host. A ring's cells hold a few bytes each, or else name a buffer
 * in the writer's pool. What finds no room there goes to the ring's overflow area, two regions of the file. */
#define _GNU_SOURCE
#include "ring.h"

#include "region.h"

#define BUFFER_BYTES (32 << 10)
#define CELLS 128
#define INLINE_BYTES (2 * CACHE_LINE - 20)
/* A short write is published in steps, so that both ends copy at the same time. */
#define SHORT_WRITE_BYTES (128 << 10)
#define PUBLISH_STEP (4 << 10)
#define PUNCH_STEP (256 << 10) /* Free the overflow area each time this much has been read. */

/* Holds `length` bytes of a stream from `start`, which have been written up to `end`. It is new to a reader that has
 * not reached `end`. */
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t end;
    uint64_t start;
    uint16_t length;
    int16_t buffer; /* an index into the writer's pool, or -1 if the bytes are in `data` */
    char data[INLINE_BYTES];
} Cell;

/* The shared state of the stream from one writer to one reader. */
typedef struct {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t overflow_end; /* of the latest bytes that went to the overflow area */
    _Atomic uint64_t aborted_at; /* where a failed write was cut off; reset to 0 once the reader is there */
    _Atomic uint64_t switch_at;  /* where the stream changes overflow region; likewise */
    _Alignas(2 * CACHE_LINE) _Atomic uint32_t cells_read;
    Cell cells[CELLS];
} Ring;

typedef struct {
    Futex doorbell;
    _Atomic uint64_t writers[MAX_RANKS / 64]; /* a bit for each rank that has written here, to skip unused rings */
    _Atomic bool is_closed;
    _Alignas(4096) char pool[POOL_SIZE][BUFFER_BYTES];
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

/* Takes back the cells and buffers that the reader has finished with. */
static void reclaim(Rings *rings, int reader) {
    const Ring *ring = ring_between(rings, rings->rank, reader);
    __auto_type state = &rings->writing[reader];
    const bool is_closed = atomic_load(&rank_header(rings, reader)->is_closed);
    for (uint32_t read = is_closed ? state->written : atomic_load(&ring->cells_read); state->reclaimed != read;) {
        const int buffer = ring->cells[state->reclaimed++ % CELLS].buffer;
        if (buffer >= 0) rings->free[rings->free_count++] = (uint8_t)buffer, state->held--;
    }
}

/* A reader may hold only as many buffers as stay free, which is a dynamic threshold, as in a network switch. So one
 * that never reads keeps half of the pool, the next a quarter, and some are always left for the others. */
static bool has_share(const Rings *rings, int reader) {
    return rings->writing[reader].held < rings->free_count + POOL_SIZE - rings->touched;
}

/* Returns the index of a buffer for this reader, or -1 if it may have none. */
static int take_buffer(Rings *rings, int reader) {
    if (!rings->free_count || !has_share(rings, reader))
        for (int rank = 0; rank < rings->size; rank++)
            if (rings->writing[rank].held) reclaim(rings, rank);
    if (!has_share(rings, reader)) return -1;
    rings->writing[reader].held++;
    return rings->free_count ? rings->free[--rings->free_count] : rings->touched++;
}

/* Stores the position that makes new bytes visible, and wakes the reader if it sleeps. */
static void publish(Rings *rings, int reader, _Atomic uint64_t *position, size_t length) {
    RankHeader *header = rank_header(rings, reader);
    if (!rings->writing[reader].at)
        atomic_fetch_or(&header->writers[rings->rank / 64], (uint64_t)1 << rings->rank % 64);
    atomic_store(position, rings->writing[reader].at += length);
    if (atomic_load(&header->doorbell.sleepers)) doorbell_ring(rings, reader);
}

bool rings_write_some(Rings *rings, int reader, Stream *stream, bool has_begun) {
    Ring *ring = ring_between(rings, rings->rank, reader);
    __auto_type state = &rings->writing[reader];
    const size_t bytes = stream->left;
    if (atomic_load(&rank_header(rings, reader)->is_closed)) {
        stream->left = 0;
        return true;
    }
    /* A ring records only one aborted write. Until the reader is past it, every write must be all or nothing. */
    if (!has_begun && bytes > BUFFER_BYTES && atomic_load(&ring->aborted_at)) return false;
    copier_begin(&state->copier, bytes);
    /* Stores that bypass the caches would need a slow fence at each step. */
    const bool has_steps = bytes < SHORT_WRITE_BYTES && !state->copier.bypass_cache;
    while (stream->left) {
        if (state->written - state->reclaimed == CELLS) reclaim(rings, reader);
        const bool is_inline = stream->left <= INLINE_BYTES, has_cell = state->written - state->reclaimed < CELLS;
        const int buffer = has_cell && !is_inline ? take_buffer(rings, reader) : -1;
        if (!has_cell || (!is_inline && buffer < 0)) break;
        Cell *cell = &ring->cells[state->written++ % CELLS];
        const size_t length = min_size(stream->left, BUFFER_BYTES);
        char *to = is_inline ? cell->data : rank_header(rings, rings->rank)->pool[buffer];
        cell->start = state->at, cell->length = (uint16_t)length, cell->buffer = (int16_t)buffer;
        size_t copied = 0;
        for (; has_steps && length - copied > PUBLISH_STEP; copied += PUBLISH_STEP) {
            cursor_pack(&stream->cursor, to + copied, PUBLISH_STEP);
            atomic_store_explicit(&cell->end, state->at + copied + PUBLISH_STEP, memory_order_release);
        }
        copier_pack(&state->copier, &stream->cursor, to + copied, length - copied);
        stream->left -= length;
        publish(rings, reader, &cell->end, length);
    }
    copier_end(&state->copier, bytes - stream->left);
    if (state->held > 1) reclaim(rings, reader); /* now, so that the next write need not wait for that cache line */
    return stream->left < bytes;
}

/* The stream switches to the start of the other region whenever the reader has left that region. So memory is reused,
 * and stays bounded even where punching holes fails (gVisor). */
int rings_write_rest(Rings *rings, int reader, Stream *stream, bool has_begun) {
    Ring *ring = ring_between(rings, rings->rank, reader);
    const uint64_t from = rings->writing[reader].at, to = from + stream->left;
    const bool switches = from && !atomic_load(&ring->switch_at);
    const Overflow old = rings->writing[reader].overflow;
    const Overflow new = switches ? (Overflow){!old.side, page_floor(from)} : old;
    const uint64_t region = overflow_region(rings, rings->rank, reader, new.side);
    for (uint64_t at = from; at < to;) {
        Span span = cursor_next(&stream->cursor, to - at);
        int error = access_region(rings->fd, region, at - new.origin, span, WRITE);
        if (error && has_begun) atomic_store(&ring->aborted_at, from);
        if (error) {
            punch_hole(rings->fd, region, from - new.origin, to - new.origin);
            return error;
        }
        at += span.size;
    }
    rings->writing[reader].overflow = new;
    if (switches) atomic_store(&ring->switch_at, from);
    publish(rings, reader, &ring->overflow_end, to - from);
    return 0;
}

/* ---- Reading ---- */

static Cell *next_cell(Ring *ring) {
    return &ring->cells[atomic_load_explicit(&ring->cells_read, memory_order_relaxed) % CELLS];
}

bool rings_has_data(const Rings *rings, int writer) {
    Ring *ring = ring_between(rings, writer, rings->rank);
    const uint64_t at = atomic_load(&rings->reading[writer].at);
    __builtin_prefetch((char *)next_cell(ring) + CACHE_LINE); /* so that both its lines cross between cores at once */
    return atomic_load(&next_cell(ring)->end) > at || atomic_load(&ring->overflow_end) > at ||
           (at && atomic_load(&ring->aborted_at) == at);
}

/* Reads from `at` in the overflow area, whose bytes go on to `end`. Cuts `span` to what it has read. */
static int read_overflow(Rings *rings, int writer, uint64_t at, uint64_t end, Span *span) {
    Ring *ring = ring_between(rings, writer, rings->rank);
    __auto_type state = &rings->reading[writer];
    const uint64_t switch_at = atomic_load(&ring->switch_at);
    if (switch_at && switch_at == at) {
        punch_hole(rings->fd, overflow_region(rings, writer, rings->rank, state->overflow.side), 0, REGION_BYTES);
        state->overflow = (Overflow){!state->overflow.side, state->punched = page_floor(at)};
        atomic_store(&ring->switch_at, 0);
    }
    const uint64_t region = overflow_region(rings, writer, rings->rank, state->overflow.side);
    span->size = min_size(min_size(span->size, PUNCH_STEP), (switch_at > at ? min_size(switch_at, end) : end) - at);
    const int error = access_region(rings->fd, region, at - state->overflow.origin, *span, READ);
    const uint64_t done = page_floor(at + span->size);
    if (!error && done > state->punched && (at + span->size == end || done - state->punched >= PUNCH_STEP)) {
        punch_hole(rings->fd, region, state->punched - state->overflow.origin, done - state->overflow.origin);
        state->punched = done;
    }
    return error;
}

int rings_read(Rings *rings, int writer, Span *span) {
    Ring *ring = ring_between(rings, writer, rings->rank);
    _Atomic uint64_t *position = &rings->reading[writer].at;
    while (span->size) {
        /* The writer stores these three in the opposite order, so none is missed that comes earlier in the stream. */
        const uint64_t at = atomic_load(position), overflow_end = atomic_load(&ring->overflow_end);
        const Cell *cell = next_cell(ring);
        const uint64_t end = atomic_load(&cell->end);
        if (at && atomic_load(&ring->aborted_at) == at) {
            atomic_store(&ring->aborted_at, 0);
            return ECANCELED;
        }
        Span read = *span;
        if (end > at && cell->start <= at) {
            const char *data = cell->buffer < 0 ? cell->data : rank_header(rings, writer)->pool[cell->buffer];
            copy_bytes(read.data, data + (at - cell->start), read.size = min_size(read.size, end - at));
            if (at + read.size == cell->start + cell->length)
                atomic_store_explicit(&ring->cells_read, atomic_load(&ring->cells_read) + 1, memory_order_release);
        } else {
            if (end <= at && overflow_end <= at) return 0;
            const int error = read_overflow(rings, writer, at, end > at ? cell->start : overflow_end, &read);
            if (error) return error;
        }
        atomic_store_explicit(position, at + read.size, memory_order_relaxed);
        *span = (Span){span->data + read.size, span->size - read.size};
    }
    return 0;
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

/* ---- Doorbells and the change counter ---- */

uint32_t doorbell_sequence(const Rings *rings) { return atomic_load(&rank_header(rings, rings->rank)->doorbell.count); }

void doorbell_ring(const Rings *rings, int rank) {
    atomic_fetch_add(&rank_header(rings, rank)->doorbell.count, 1);
    futex_wake(&rank_header(rings, rank)->doorbell);
}

static bool has_any_data(const Rings *rings) {
    for (int writer = -1; (writer = rings_next_writer(rings, writer + 1)) >= 0;)
        if (rings_has_data(rings, writer)) return true;
    return false;
}

void doorbell_wait(const Rings *rings, uint32_t sequence, long nanoseconds, bool spin_first) {
    Futex *doorbell = &rank_header(rings, rings->rank)->doorbell;
    SPIN_BRIEFLY(spin_first && rings->spin, has_any_data(rings));
    for (int64_t start = has_any_data(rings) ? 0 : now_ns(), waited = 0;
         !has_any_data(rings) && !futex_reached(doorbell, sequence + 1) && waited < nanoseconds;
         waited = now_ns() - start) {
        if (spin_first && spin_or_yield(rings->spin, waited)) continue;
        atomic_fetch_add(&doorbell->sleepers, 1); /* Only a sleeper is woken, so register before the last look. */
        if (!has_any_data(rings)) futex_wait(doorbell, sequence + 1, nanoseconds - waited);
        atomic_fetch_sub(&doorbell->sleepers, 1);
        return;
    }
}

void rings_announce_change(const Rings *rings) {
    atomic_fetch_add(&file_header(rings)->changes, 1);
    for (int rank = 0; rank < rings->size; rank++) doorbell_ring(rings, rank);
}

uint32_t rings_change_count(const Rings *rings) { return atomic_load(&file_header(rings)->changes); }
