#define _GNU_SOURCE
#include "ring.h"

#include "region.h"

#define PIECE_BYTES ((32 << 10) - LINE)
#define BYTES_PER_NANOSECOND 6 /* a slow copy */
#define RETRY_PERIOD 4
#define WARM_BYTES (PIECES * PIECE_BYTES)
#define PATIENCE_NANOSECONDS 300000 /* for a reader to free one more piece */
#define COLD_STEP (256 << 10) /* read so much of a region between punches */

/* Stands in for a stretch of one of its writer's streams. */
typedef struct {
    uint64_t start, length;
    _Alignas(LINE) char data[PIECE_BYTES];
} Piece;

typedef struct {
    _Alignas(2 * LINE) _Atomic uint64_t written; /* bytes */
    _Atomic uint32_t pieces_written;
    uint8_t pieces[PIECES]; /* which of the writer's, by their number in this lane */
    _Alignas(2 * LINE) _Atomic int64_t credit;
    _Atomic uint32_t pieces_read;
    _Atomic bool wants_credit;
    _Atomic uint64_t void_end; /* of a write that failed halfway, until the reader has passed it */
    _Atomic uint64_t switch_at; /* where the stream goes over to its other region, until the reader has */
} Lane;

typedef struct {
    Gate bell;
    _Atomic uint64_t writers[MAX_RANKS / 64]; /* so that lanes which nobody uses are never touched */
    _Atomic bool is_closed;
    _Alignas(4096) Piece warm[PIECES];
} Desk;

/* Behind the desks come the lanes, by reader and writer. */
typedef struct {
    _Atomic uint32_t news;
    Desk desks[];
} Front;

size_t lanes_front_bytes(int size) {
    return sizeof(Front) + (size_t)size * (sizeof(Desk) + (size_t)size * sizeof(Lane));
}

uint64_t lanes_file_bytes(int size) { return (1 + 2 * (uint64_t)size * (uint64_t)size) * REGION_BYTES; }

static Front *front(const Lanes *lanes) { return (Front *)lanes->front; }
static Desk *desk(const Lanes *lanes, int rank) { return &front(lanes)->desks[rank]; }

static Lane *lane(const Lanes *lanes, int writer, int reader) {
    return (Lane *)desk(lanes, lanes->size) + reader * lanes->size + writer;
}

static uint64_t region(const Lanes *lanes, int writer, int reader, bool side) {
    return (uint64_t)(1 + 2 * (reader * lanes->size + writer) + side);
}

/* ---- Writing ---- */

/* Takes back the pieces that have been read, and returns how many are free. */
static size_t reclaim(Lanes *lanes) {
    size_t free = PIECES;
    for (int word = 0; word < PIECES / 64; word++) {
        for (uint64_t bits = lanes->lent[word]; bits; bits &= bits - 1) {
            int bit = __builtin_ctzll(bits), index = 64 * word + bit, reader = lanes->loans[index].reader;
            uint32_t read = atomic_load(&lane(lanes, lanes->rank, reader)->pieces_read);
            if (reached(read, lanes->loans[index].number + 1) || atomic_load(&desk(lanes, reader)->is_closed))
                lanes->lent[word] &= ~((uint64_t)1 << bit);
            else
                free--;
        }
    }
    return free;
}

/* How many of the bytes fit. Fresh pages cost many times the copy, so it gives a reader that keeps up
 * a moment to free some pieces. If that is in vain, it does not try again for a while. */
static size_t find_warm_room(Lanes *lanes, size_t bytes) {
    size_t room = reclaim(lanes) * PIECE_BYTES;
    if (room < bytes && bytes <= WARM_BYTES && lanes->overflows++ % RETRY_PERIOD == 0) {
        int64_t start = now(), waited = 0;
        for (; room < bytes && waited < (int64_t)bytes / BYTES_PER_NANOSECOND; waited = now() - start) {
            linger(lanes->spin, waited);
            room = reclaim(lanes) * PIECE_BYTES;
        }
        if (room >= bytes) lanes->overflows = 0;
    }
    return least(room, bytes);
}

/* The lowest, so that light traffic touches little memory. */
static int lend(Lanes *lanes, int reader, uint32_t number) {
    int word = 0;
    while (!~lanes->lent[word]) word++;
    int bit = __builtin_ctzll(~lanes->lent[word]), index = 64 * word + bit;
    lanes->lent[word] |= (uint64_t)1 << bit;
    lanes->loans[index].reader = reader;
    lanes->loans[index].number = number;
    return index;
}

/* Starts at the front of the other region whenever the reader has left that. So memory is used again,
 * and stays bounded even where holes cannot be punched, as under gVisor. */
static int write_cold(Lanes *lanes, int reader, Cursor cursor, uint64_t from, uint64_t to) {
    _Atomic uint64_t *switch_at = &lane(lanes, lanes->rank, reader)->switch_at;
    const bool switches = from && from < to && !atomic_load(switch_at);
    const Overflow old = lanes->writing[reader], new = switches ? (Overflow){!old.side, page_floor(from)} : old;
    const uint64_t own = region(lanes, lanes->rank, reader, new.side);
    for (uint64_t at = from; at < to;) {
        Span piece = take(&cursor, to - at);
        int error = access_region(lanes->fd, own, at - new.origin, piece, WRITE);
        if (error) return punch(lanes->fd, own, from - new.origin, to - new.origin), error;
        at += piece.size;
    }
    lanes->writing[reader] = new;
    if (switches) atomic_store(switch_at, from);
    return 0;
}

static void publish(const Lanes *lanes, int reader, uint64_t written) {
    atomic_store_explicit(&lane(lanes, lanes->rank, reader)->written, written, memory_order_release);
    lanes_ring(lanes, reader);
}

/* Piece by piece, so that a reader that waits copies one while the next is written. */
static void write_warm(Lanes *lanes, int reader, Cursor *cursor, uint64_t at, uint64_t end) {
    Lane *own = lane(lanes, lanes->rank, reader);
    Copier *copier = &lanes->copiers[reader];
    const size_t bytes = end - at;
    copier_begin(copier, bytes);
    for (uint32_t number = atomic_load_explicit(&own->pieces_written, memory_order_relaxed); at < end;) {
        int index = lend(lanes, reader, number);
        Piece *piece = &desk(lanes, lanes->rank)->warm[index];
        size_t length = least(PIECE_BYTES, end - at);
        piece->start = at;
        piece->length = length;
        copier_pack(copier, cursor, piece->data, length);
        own->pieces[number % PIECES] = (uint8_t)index;
        atomic_store_explicit(&own->pieces_written, ++number, memory_order_release);
        publish(lanes, reader, at += length);
    }
    copier_end(copier, bytes);
}

/* The bytes that are free, after waiting for a good many as long as readers keep freeing more. */
static size_t await_warm_room(Lanes *lanes) {
    size_t free = reclaim(lanes);
    for (int64_t since = now(), waited = 0; free < PIECES / 4 && waited < PATIENCE_NANOSECONDS; waited = now() - since) {
        linger(lanes->spin, waited);
        const size_t before = free;
        if ((free = reclaim(lanes)) > before) since = now();
    }
    return free * PIECE_BYTES;
}

/* For more than all pieces hold. They are used again and again, for as long as the reader keeps up. */
static int stream(Lanes *lanes, int reader, Cursor cursor, uint64_t at, uint64_t end) {
    for (size_t room; at < end && (room = least(await_warm_room(lanes), end - at)); at += room)
        write_warm(lanes, reader, &cursor, at, at + room);
    int error = write_cold(lanes, reader, cursor, at, end);
    if (error) atomic_store(&lane(lanes, lanes->rank, reader)->void_end, end);
    publish(lanes, reader, end);
    return error;
}

int lanes_write(Lanes *lanes, int reader, const Span *spans, size_t bytes) {
    if (atomic_load(&desk(lanes, reader)->is_closed)) return 0;
    Lane *own = lane(lanes, lanes->rank, reader);
    const uint64_t at = atomic_load_explicit(&own->written, memory_order_relaxed);
    const uint64_t end = at + bytes, warm_end = at + find_warm_room(lanes, bytes);
    if (!at) atomic_fetch_or(&desk(lanes, reader)->writers[lanes->rank / 64], (uint64_t)1 << lanes->rank % 64);
    Cursor cursor = {spans, 0}, rest = cursor;
    if (bytes > WARM_BYTES && warm_end - at >= spans[0].size && !atomic_load(&own->void_end))
        return stream(lanes, reader, cursor, at, end);

    /* Only this can fail, so it comes before anything is published. */
    if (warm_end < end) {
        skip(&rest, warm_end - at);
        int error = write_cold(lanes, reader, rest, warm_end, end);
        if (error) return error;
    }
    write_warm(lanes, reader, &cursor, at, warm_end);
    if (warm_end < end) publish(lanes, reader, end);
    return 0;
}

/* ---- Reading ---- */

int lanes_read(Lanes *lanes, int writer, Span *span) {
    Lane *own = lane(lanes, writer, lanes->rank);
    __auto_type state = &lanes->reading[writer];
    for (uint64_t written; span->size && state->at < (written = atomic_load(&own->written));) {
        const uint64_t cold = region(lanes, writer, lanes->rank, state->overflow.side), origin = state->overflow.origin;
        uint32_t number = atomic_load_explicit(&own->pieces_read, memory_order_relaxed);
        const Piece *piece = NULL;
        if (number != atomic_load(&own->pieces_written)) piece = &desk(lanes, writer)->warm[own->pieces[number % PIECES]];
        size_t length;
        if (piece && piece->start <= state->at) {
            size_t offset = state->at - piece->start, left = piece->length - offset;
            copy_bytes(span->data, piece->data + offset, length = least(span->size, left));
            if (length == left) atomic_store_explicit(&own->pieces_read, number + 1, memory_order_release);
        } else {
            const uint64_t switch_at = atomic_load(&own->switch_at);
            if (switch_at && switch_at == state->at) {
                punch(lanes->fd, cold, 0, REGION_BYTES);
                state->overflow = (Overflow){!state->overflow.side, page_floor(switch_at)};
                state->cold_end = state->punched = 0;
                atomic_store(&own->switch_at, 0);
                continue;
            }
            length = least(least(span->size, COLD_STEP), (piece ? least(piece->start, written) : written) - state->at);
            if (switch_at) length = least(length, switch_at - state->at);
            int error = access_region(lanes->fd, cold, state->at - origin, (Span){span->data, length}, READ);
            if (error) return error;
            if (state->cold_end <= state->punched) state->punched = page_floor(state->at);
            state->cold_end = state->at + length;
        }
        state->at += length;
        *span = (Span){span->data + length, span->size - length};
        if (state->cold_end > state->punched && (state->at == written || state->at - state->punched >= COLD_STEP)) {
            punch(lanes->fd, cold, state->punched - origin, page_floor(state->at) - origin);
            state->punched = page_floor(state->at);
        }
    }
    return 0;
}

bool lanes_ends_void(const Lanes *lanes, int writer) {
    Lane *own = lane(lanes, writer, lanes->rank);
    if (atomic_load(&own->void_end) != lanes->reading[writer].at) return false;
    return atomic_exchange(&own->void_end, 0);
}

int lanes_next_writer(const Lanes *lanes, int from) {
    for (; from < lanes->size; from = from / 64 * 64 + 64) {
        uint64_t bits = atomic_load(&desk(lanes, lanes->rank)->writers[from / 64]) >> from % 64;
        if (bits) return from + __builtin_ctzll(bits);
    }
    return -1;
}

void lanes_close(Lanes *lanes) {
    atomic_store(&desk(lanes, lanes->rank)->is_closed, true);
    for (int writer = -1; (writer = lanes_next_writer(lanes, writer + 1)) >= 0;)
        for (int side = 0; side < 2; side++) punch(lanes->fd, region(lanes, writer, lanes->rank, side), 0, REGION_BYTES);
}

/* ---- Credit, bells and news ---- */

void lanes_credit(const Lanes *lanes, int writer, int64_t amount) {
    Lane *own = lane(lanes, writer, lanes->rank);
    atomic_fetch_add(&own->credit, amount);
    if (atomic_load(&own->wants_credit) && atomic_exchange(&own->wants_credit, false)) lanes_ring(lanes, writer);
}

bool lanes_has_credit(const Lanes *lanes, int reader, int64_t goal) {
    Lane *own = lane(lanes, lanes->rank, reader);
    if (atomic_load(&own->credit) >= goal) return true;
    atomic_store(&own->wants_credit, true);
    return atomic_load(&own->credit) >= goal;
}

uint32_t lanes_rung(const Lanes *lanes) { return atomic_load(&desk(lanes, lanes->rank)->bell.count); }

void lanes_ring(const Lanes *lanes, int rank) {
    atomic_fetch_add(&desk(lanes, rank)->bell.count, 1);
    wake(&desk(lanes, rank)->bell);
}

void lanes_sleep(const Lanes *lanes, uint32_t rung, long nanoseconds, bool linger_first) {
    Gate *bell = &desk(lanes, lanes->rank)->bell;
    for (int64_t start = now(), waited = 0; !is_open(bell, rung + 1) && waited < nanoseconds; waited = now() - start) {
        if (linger_first && linger(lanes->spin, waited)) continue;
        sleep_at(bell, rung + 1, nanoseconds - waited);
        return;
    }
}

void lanes_announce(const Lanes *lanes) {
    atomic_fetch_add(&front(lanes)->news, 1);
    for (int rank = 0; rank < lanes->size; rank++) lanes_ring(lanes, rank);
}

uint32_t lanes_news(const Lanes *lanes) { return atomic_load(&front(lanes)->news); }
