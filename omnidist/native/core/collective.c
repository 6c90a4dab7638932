/* Runs reduce, broadcast and all-to-all-v over shared memory.
 * In each step of a collective, a rank fills one of its two slots (buffers), waits for all ranks, and reads theirs. */
#define _GNU_SOURCE
#include "collective.h"

#define POLL_NANOSECONDS 100000000

_Atomic bool channels_poll_early;

typedef struct {
    _Alignas(2 * CACHE_LINE) uint64_t signature;
    uint64_t bytes;
    union { double weight; uint64_t checksum; };
    _Atomic uint32_t step;       /* for which the slot has been filled */
    uint32_t stride;             /* between the receivers' blocks in an all-to-all-v; 0 if they share one */
    uint32_t lengths[MAX_RANKS]; /* of those blocks */
    _Alignas(CACHE_LINE) char data[SLOT_BYTES];
} Slot;

typedef struct {
    Futex futex; /* only for waking ranks that sleep */
    _Atomic uint32_t rounds[MAX_RANKS];
    Slot slots[][2];
} Segment;

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

size_t segment_bytes(int size) { return sizeof(Segment) + 2 * (size_t)size * sizeof(Slot); }

static Segment *segment(const Channel *channel) { return (Segment *)channel->segment; }

static Slot *slot(const Channel *channel, int rank, uint32_t step) {
    return &segment(channel)->slots[rank][step % 2];
}

/* `send_slot` is what this rank fills for the next step; `recv_slot` is what `rank` filled for the latest step. */
static Slot *send_slot(const Channel *channel) { return slot(channel, channel->rank, channel->step + 1); }
static Slot *recv_slot(const Channel *channel, int rank) { return slot(channel, rank, channel->step); }

/* Copies into a slot that the other ranks are only going to read. */
static void copy_to_slot(Channel *channel, Cursor *cursor, char *to, size_t bytes) {
    copier_begin(&channel->copier, bytes);
    copier_pack(&channel->copier, cursor, to, bytes);
    copier_end(&channel->copier, bytes);
}

/* ---- Waiting ---- */

/* Returns the first rank, `from` or above, that has not entered the current step; or else the number of ranks. */
static int first_missing(const Channel *channel, int from) {
    for (; from < channel->size; from++) {
        __builtin_prefetch(recv_slot(channel, from)->data); /* so that it crosses between cores along with the header */
        if (atomic_load(&recv_slot(channel, from)->step) != channel->step) break;
    }
    return from;
}

/* Publishes this rank's slot, and waits until every rank has published its own. */
static Status run_step(Channel *channel) {
    Futex *futex = &segment(channel)->futex;
    channel->step++;
    atomic_store(&recv_slot(channel, channel->rank)->step, channel->step);
    int missing = first_missing(channel, 0);
    if (missing == channel->size && atomic_load(&futex->sleepers))
        atomic_fetch_add(&futex->count, 1), futex_wake(futex);
    if (missing == channel->size) return DONE;
    SPIN_BRIEFLY(channel->spin, (missing = first_missing(channel, missing)) == channel->size);
    int64_t start = missing < channel->size ? now_ns() : 0, waited = 0;
    for (; (missing = first_missing(channel, missing)) < channel->size; waited = now_ns() - start) {
        if (spin_or_yield(channel->spin, waited)) continue;
        const uint32_t goal = atomic_load(&futex->count) + 1;
        atomic_fetch_add(&futex->sleepers, 1); /* Only a sleeper is woken, so register before the last look. */
        const int64_t timeout = channels_poll_early && waited / 4 < POLL_NANOSECONDS ? waited / 4 : POLL_NANOSECONDS;
        if (first_missing(channel, missing) < channel->size) futex_wait(futex, goal, timeout);
        atomic_fetch_sub(&futex->sleepers, 1);
        if (first_missing(channel, missing) < channel->size && !channel->keep_waiting(channel->context)) return ABORTED;
    }
    channel->waited_nanoseconds += waited;
    return DONE;
}

/* Runs the first step of a collective, and compares the signatures. Lengths are compared too, so
 * that even a collision of signatures cannot make ranks disagree on the number of steps. */
static Status first_step(Channel *channel, uint64_t signature, size_t bytes, bool same_length) {
    send_slot(channel)->signature = signature;
    send_slot(channel)->bytes = bytes;
    if (run_step(channel) == ABORTED) return ABORTED;
    for (int rank = 0; rank < channel->size; rank++) {
        const Slot *theirs = recv_slot(channel, rank);
        if (theirs->signature != signature || (same_length && theirs->bytes != bytes)) return MISMATCH;
    }
    return DONE;
}

/* ---- Reduce ---- */

typedef struct {
    uint64_t signature;
    const Span *spans, *results;
    size_t bytes;
    bool wants_result; /* whether this rank is a root */
    double total_weight;
    int ranks[MAX_RANKS]; /* the rank of each of the reducer's sources */
} Reduction;

/* Runs a step of a reduction. The first also learns which ranks contribute, and their weights. */
static Status reduction_step(Channel *channel, Reduction *reduction, bool first) {
    if (!first) return run_step(channel);
    Status status = first_step(channel, reduction->signature, reduction->bytes, true);
    if (status != DONE) return status;
    Reducer *reducer = &channel->reducer;
    reducer->count = 0;
    for (int rank = 0; rank < channel->size; rank++) {
        double weight = recv_slot(channel, rank)->weight;
        if (!(weight > 0)) continue;
        reduction->total_weight += weight;
        reduction->ranks[reducer->count] = rank;
        reducer->weights[reducer->count++] = weight;
    }
    if (reducer->count) scale_weights(reducer);
    return DONE;
}

/* Reduces the peers' slots, from offset `at`, with this rank's own input at the cursor. A root writes the result to the
 * matching place in `results`. Unless `shared` is NULL, the result also goes to `shared + at` for the peers. */
static void reduce_from_slots(Channel *channel, const Reduction *reduction, Cursor *cursor, size_t at,
                              size_t bytes, char *shared) {
    Reducer *reducer = &channel->reducer;
    for (Span piece; bytes; at += piece.size, bytes -= piece.size) {
        piece = cursor_next(cursor, bytes);
        for (int source = 0; source < reducer->count; source++) {
            int rank = reduction->ranks[source];
            reducer->sources[source] = rank == channel->rank ? piece.data : recv_slot(channel, rank)->data + at;
        }
        char *result = reduction->results[cursor->span - reduction->spans].data + cursor->offset - piece.size;
        if (reduction->wants_result) reduce_into(reducer, result, shared ? shared + at : NULL, piece.size);
        else if (shared) reduce_into(reducer, shared + at, NULL, piece.size);
    }
}

/* Reduces with every rank computing the whole result, which takes one step for a short input. */
static Status reduce_whole(Channel *channel, Reduction *reduction) {
    Cursor in = {reduction->spans, 0}, mine = in;
    size_t done = 0;
    do {
        size_t chunk = min_size(channel->chunk_bytes, reduction->bytes - done);
        cursor_pack(&in, send_slot(channel)->data, chunk);
        Status status = reduction_step(channel, reduction, done == 0);
        if (status != DONE || channel->reducer.count == 0) return status;
        reduce_from_slots(channel, reduction, &mine, 0, chunk, NULL);
        done += chunk;
    } while (done < reduction->bytes);
    return DONE;
}

/* Returns the length of the slice that starts at `at`: shorter, or 0, at the end of the data. */
static size_t slice_length(size_t bytes, size_t at, size_t slice) {
    return at < bytes ? min_size(slice, bytes - at) : 0;
}

/* Returns where `rank` writes the slice that it reduces after `step`: in the slot that it fills next. With only two
 * ranks it overwrites its peer's input instead, since it has just fetched those cache lines. */
static char *result_area(const Channel *channel, int rank, uint32_t step) {
    return (channel->size == 2 ? slot(channel, 1 - rank, step) : slot(channel, rank, step + 1))->data;
}

/* Copies a peer's results to the cursor. With two ranks the results lie in this rank's own slot, which is about to be
 * filled again, so they are prefetched for writing. */
static void unpack_results(const Channel *channel, Cursor *cursor, const char *from, size_t bytes) {
    for (; channel->size == 2 && bytes > PREFETCH_BYTES; from += PREFETCH_BYTES, bytes -= PREFETCH_BYTES) {
        prefetch_to_write(from, min_size(PREFETCH_BYTES, bytes - PREFETCH_BYTES));
        cursor_unpack(cursor, from, PREFETCH_BYTES);
    }
    cursor_unpack(cursor, from, bytes);
}

/* Reduces with each rank computing one slice of each chunk. A step publishes both the input of one
 * chunk and the results of the chunk before. */
static Status reduce_sliced(Channel *channel, Reduction *reduction) {
    const size_t bytes = reduction->bytes, size = (size_t)channel->size, me = (size_t)channel->rank;
    const size_t chunks = divide_up(bytes, channel->chunk_bytes / size / CACHE_LINE * CACHE_LINE * size);
    const size_t slice = divide_up(bytes, chunks * size * CACHE_LINE) * CACHE_LINE, chunk = slice * size;
    Cursor in = {reduction->spans, 0}, mine = in, out = {reduction->results, 0};
    for (size_t start = 0; start < bytes + chunk; start += chunk) {
        for (size_t rank = 0; rank < size; rank++) {
            size_t length = slice_length(bytes, start + rank * slice, slice);
            if (rank == me) {
                mine = in;
                cursor_skip(&in, length);
            } else {
                cursor_pack(&in, send_slot(channel)->data + rank * slice, length);
            }
        }
        Status status = reduction_step(channel, reduction, start == 0);
        if (status != DONE || channel->reducer.count == 0) return status;
        for (size_t rank = 0; reduction->wants_result && start > 0 && rank < size; rank++) {
            size_t length = slice_length(bytes, start - chunk + rank * slice, slice);
            if (rank == me) cursor_skip(&out, length);
            else unpack_results(channel, &out,
                                result_area(channel, (int)rank, channel->step - 1) + rank * slice, length);
        }
        reduce_from_slots(channel, reduction, &mine, me * slice, slice_length(bytes, start + me * slice, slice),
                          result_area(channel, channel->rank, channel->step));
    }
    return DONE;
}

Status channel_reduce(Channel *channel, uint64_t signature, const Span *spans, const Span *results, size_t bytes,
                      Type type, Op op, double weight, int root, double *total_weight) {
    Reduction reduction; /* no initialiser: that would clear the whole table of ranks */
    reduction.signature = signature;
    reduction.spans = spans;
    reduction.results = results;
    reduction.bytes = bytes;
    reduction.wants_result = root == EVERYONE || root == channel->rank;
    reduction.total_weight = 0;
    channel->reducer.type = type;
    channel->reducer.op = op;
    send_slot(channel)->weight = weight;
    Status status = bytes > 0 && bytes >= channel->sliced_from
                        ? reduce_sliced(channel, &reduction)
                        : reduce_whole(channel, &reduction);
    *total_weight = reduction.total_weight;
    return status;
}

/* ---- Broadcast and all-to-all-v ---- */

Status channel_broadcast(Channel *channel, uint64_t signature, const Span *spans, size_t bytes,
                         int source) {
    Cursor cursor = {spans, 0};
    size_t done = 0;
    do {
        size_t chunk = min_size(channel->chunk_bytes, bytes - done);
        if (channel->rank == source) cursor_pack(&cursor, send_slot(channel)->data, chunk);
        Status status = done == 0 ? first_step(channel, signature, bytes, true) : run_step(channel);
        if (status != DONE) return status;
        if (channel->rank != source) cursor_unpack(&cursor, recv_slot(channel, source)->data, chunk);
        done += chunk;
    } while (done < bytes);
    return DONE;
}

/* Hashes one transfer. The sender adds the hash to its checksum and the receiver subtracts it, so
 * the checksums add up to 0 if all ranks agree on the lengths. */
static uint64_t checksum_term(int sender, int receiver, size_t bytes) {
    uint64_t mixed =
        (bytes * MAX_RANKS * MAX_RANKS + (uint64_t)sender * MAX_RANKS + (uint64_t)receiver) * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9;
    return mixed ^ mixed >> 29;
}

/* Copies the next block of each stream to this rank's slot. Returns whether any stream goes on after that. */
static bool fill_blocks(Channel *channel, Alltoallv *exchange) {
    Slot *slot = send_slot(channel);
    int receivers = 0;
    for (int rank = 0; rank < channel->size; rank++) receivers += rank != channel->rank && exchange->out[rank].left;
    const bool shares = exchange->same_for_all || receivers <= 1;
    const size_t block = shares ? channel->chunk_bytes : channel->chunk_bytes / channel->size / CACHE_LINE * CACHE_LINE;
    bool has_more = false, is_filled = false;
    slot->stride = shares ? 0 : (uint32_t)block;
    for (int rank = 0; rank < channel->size; rank++) {
        Stream *stream = &exchange->out[rank];
        const size_t length = slot->lengths[rank] = rank == channel->rank ? 0 : (uint32_t)min_size(stream->left, block);
        if (!length) continue;
        if (!is_filled) copy_to_slot(channel, &stream->cursor, slot->data + rank * slot->stride, length);
        is_filled = shares;
        has_more |= (stream->left -= length) > 0;
    }
    return has_more;
}

Status channel_alltoallv_step(Channel *channel, Alltoallv *exchange) {
    send_slot(channel)->checksum = exchange->checksum;
    const bool has_more = fill_blocks(channel, exchange);
    send_slot(channel)->bytes = has_more;
    Status status = exchange->has_begun ? run_step(channel) : first_step(channel, exchange->signature, has_more, false);
    uint64_t total = 0;
    exchange->has_begun = true, exchange->has_more = false;
    for (int rank = 0; status == DONE && rank < channel->size; rank++) {
        total += recv_slot(channel, rank)->checksum;
        exchange->has_more |= recv_slot(channel, rank)->bytes;
    }
    return total ? MISMATCH : status;
}

bool channel_alltoallv_deliver(const Channel *channel, Alltoallv *exchange, Sink *sink, void *context) {
    const int me = channel->rank;
    /* What this rank sends to itself bypasses the slots. It moves a chunk in each step, and the rest in the last. */
    Stream *own = &exchange->out[me];
    const size_t end = exchange->has_more ? own->left - min_size(own->left, channel->chunk_bytes) : 0;
    while (own->left > end) {
        const Span piece = cursor_next(&own->cursor, own->left - end);
        own->left -= piece.size;
        if (!sink(context, me, piece)) return false;
    }
    for (int rank = 0; rank < channel->size; rank++) {
        Slot *slot = recv_slot(channel, rank);
        const Span block = {slot->data + me * slot->stride, slot->lengths[me]};
        if (block.size && !sink(context, rank, block)) return false;
    }
    return true;
}

static bool fill_stream(void *streams, int sender, Span piece) {
    cursor_unpack(&((Stream *)streams)[sender].cursor, piece.data, piece.size);
    return true;
}

Status channel_alltoallv(Channel *channel, Alltoallv *exchange, Stream *in) {
    for (int rank = 0; rank < channel->size; rank++)
        exchange->checksum += checksum_term(channel->rank, rank, exchange->out[rank].left) -
                              checksum_term(rank, channel->rank, in[rank].left);
    do {
        Status status = channel_alltoallv_step(channel, exchange);
        if (status != DONE) return status;
        channel_alltoallv_deliver(channel, exchange, fill_stream, in);
    } while (exchange->has_more);
    return DONE;
}

/* ---- The arrival counter. It guards no other memory, so relaxed order is enough. ---- */

void channel_mark_arrival(const Channel *channel, uint32_t round) {
    atomic_store_explicit(&segment(channel)->rounds[channel->rank], round, memory_order_relaxed);
}

int channel_count_arrivals(const Channel *channel, uint32_t round) {
    int count = 0;
    for (int rank = 0; rank < channel->size; rank++)
        count += atomic_load_explicit(&segment(channel)->rounds[rank], memory_order_relaxed) == round;
    return count;
}
