/* Runs reduce, broadcast, gather, scatter, all-to-all-v and all-gather over shared memory.
 * In each step of a collective, a rank fills one of its two slots (buffers), waits for all ranks, and reads theirs. */
#define _GNU_SOURCE
#include "collective.h"

#define POLL_NANOSECONDS 100000000
#define FEW_RANKS 4

_Atomic bool channels_poll_early;

typedef struct {
    uint64_t signature;
    uint64_t bytes;
    double weight;
    uint64_t checksum;
    _Alignas(CACHE_LINE) char data[SLOT_BYTES];
} Slot;

typedef struct {
    Futex futex; /* the number of steps entered, summed over all ranks */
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

/* Publishes this rank's slot, and waits until every rank has published its own. */
static Status run_step(Channel *channel) {
    Futex *futex = &segment(channel)->futex;
    uint32_t goal = ++channel->step * (uint32_t)channel->size;
    /* Prefetch the slots, so that the last rank to arrive has them in its cache as soon as it may go on. */
    for (int rank = 0; channel->size <= FEW_RANKS && rank < channel->size; rank++) {
        __builtin_prefetch(recv_slot(channel, rank));
        __builtin_prefetch(recv_slot(channel, rank)->data);
    }
    if (atomic_fetch_add(&futex->count, 1) + 1 == goal) return futex_wake(futex), DONE;
    int64_t start = now_ns(), waited = 0;
    for (; !futex_reached(futex, goal); waited = now_ns() - start) {
        if (spin_or_yield(channel->spin, waited)) continue;
        futex_wait(futex, goal, channels_poll_early && waited / 4 < POLL_NANOSECONDS ? waited / 4 : POLL_NANOSECONDS);
        if (!futex_reached(futex, goal) && !channel->keep_waiting(channel->context)) return ABORTED;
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

/* ---- Broadcast, gather and scatter, all-to-all-v and all-gather ---- */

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

/* In both directions the data passes through the slots of the non-root ranks. The root may write to those slots only
 * once it knows that their owners are in the same call, so the first step carries no data. */
Status channel_gather_scatter(Channel *channel, uint64_t signature, const Span *spans, const size_t *lengths,
                              int root, bool to_root) {
    const bool is_root = channel->rank == root, sends = is_root != to_root;
    const int first = is_root ? 0 : channel->rank, end = is_root ? channel->size : first + 1;
    Cursor cursors[MAX_RANKS], next = {spans, 0};
    for (int rank = first; rank < end; rank++) {
        cursors[rank] = next;
        cursor_skip(&next, lengths[rank]);
    }
    size_t longest = 0;
    for (int rank = 0; rank < channel->size; rank++)
        if (lengths[rank] > longest) longest = lengths[rank];

    Status status = first_step(channel, signature, longest, true);
    for (size_t at = 0; status == DONE && at < longest; at += channel->chunk_bytes) {
        for (int rank = first; sends && rank < end; rank++)
            cursor_pack(&cursors[rank], slot(channel, rank, channel->step + 1)->data,
                        slice_length(lengths[rank], at, channel->chunk_bytes));
        status = run_step(channel);
        for (int rank = first; !sends && status == DONE && rank < end; rank++)
            cursor_unpack(&cursors[rank], recv_slot(channel, rank)->data,
                          slice_length(lengths[rank], at, channel->chunk_bytes));
    }
    return status;
}

/* Hashes one transfer. The sender adds the hash to its checksum and the receiver subtracts it, so
 * the checksums add up to 0 if all ranks agree on the lengths. */
static uint64_t checksum_term(int sender, int receiver, size_t bytes) {
    uint64_t mixed =
        (bytes * MAX_RANKS * MAX_RANKS + (uint64_t)sender * MAX_RANKS + (uint64_t)receiver) * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9;
    return mixed ^ mixed >> 29;
}

/* Returns the part of a slot that is meant for `receiver`. With `same_for_all`, all receivers share one block. */
static char *peer_block(Slot *slot, const Alltoallv *streams, int receiver) {
    return slot->data + (streams->same_for_all ? 0 : (size_t)receiver * streams->block_bytes);
}

static Status first_alltoallv_step(Channel *channel, Alltoallv *streams) {
    send_slot(channel)->checksum = streams->checksum;
    Status status = first_step(channel, streams->signature, streams->longest, false);
    uint64_t total = 0;
    for (int rank = 0; status == DONE && rank < channel->size; rank++) {
        total += recv_slot(channel, rank)->checksum;
        if (recv_slot(channel, rank)->bytes > streams->longest) streams->longest = recv_slot(channel, rank)->bytes;
    }
    return total ? MISMATCH : status;
}

Status channel_alltoallv_step(Channel *channel, Alltoallv *streams) {
    const size_t at = streams->moved, size = (size_t)channel->size;
    if (!at) {
        streams->block_bytes = channel->chunk_bytes / (streams->same_for_all ? 1 : size) / CACHE_LINE * CACHE_LINE;
        streams->lengths[channel->rank] = streams->longest = 0;
        for (size_t rank = 0; rank < size; rank++)
            if (streams->lengths[rank] > streams->longest) streams->longest = streams->lengths[rank];
    }
    for (int rank = 0; rank < channel->size; rank++) {
        size_t length = slice_length(streams->lengths[rank], at, streams->block_bytes);
        copy_to_slot(channel, &streams->cursors[rank], peer_block(send_slot(channel), streams, rank), length);
        if (length && streams->same_for_all) break;
    }
    streams->moved += streams->block_bytes;
    return at ? run_step(channel) : first_alltoallv_step(channel, streams);
}

const char *channel_received_block(const Channel *channel, const Alltoallv *streams, int sender) {
    return peer_block(recv_slot(channel, sender), streams, channel->rank);
}

Status channel_alltoallv(Channel *channel, uint64_t signature, const Span *out, const Span *in, bool same_for_all) {
    const int me = channel->rank;
    Alltoallv streams; /* no initialiser: that would clear the streams of all possible ranks */
    streams.signature = signature, streams.same_for_all = same_for_all, streams.checksum = streams.moved = 0;
    for (int rank = 0; rank < channel->size; rank++) {
        streams.checksum += checksum_term(me, rank, out[rank].size) - checksum_term(rank, me, in[rank].size);
        streams.cursors[rank] = (Cursor){&out[rank], 0}, streams.lengths[rank] = out[rank].size;
    }
    do {
        const size_t at = streams.moved;
        Status status = channel_alltoallv_step(channel, &streams);
        if (status != DONE) return status;
        for (int rank = 0; rank < channel->size; rank++) {
            /* What this rank sends to itself is copied one block per step too, and all the rest in the last step. */
            size_t length = slice_length(
                in[rank].size, at, rank == me && streams.moved >= streams.longest ? SIZE_MAX : streams.block_bytes);
            if (!length || (rank == me && in[me].data == out[me].data)) continue;
            copy_bytes(in[rank].data + at,
                       rank == me ? out[me].data + at : channel_received_block(channel, &streams, rank), length);
        }
    } while (streams.moved < streams.longest);
    return DONE;
}

static void stage_chunk(Channel *channel, Span own, size_t at) {
    size_t length = slice_length(own.size, at, channel->chunk_bytes);
    if (length) memcpy(send_slot(channel)->data, own.data + at, length);
}

Status channel_all_gather_sizes(Channel *channel, uint64_t signature, Span own, Span *payloads) {
    stage_chunk(channel, own, 0);
    Status status = first_step(channel, signature, own.size, false);
    for (int rank = 0; status == DONE && rank < channel->size; rank++)
        payloads[rank].size = recv_slot(channel, rank)->bytes;
    return status;
}

Status channel_all_gather_data(Channel *channel, Span own, const Span *payloads) {
    for (size_t at = 0;;) {
        bool more = false;
        for (int rank = 0; rank < channel->size; rank++) {
            size_t length = slice_length(payloads[rank].size, at, channel->chunk_bytes);
            if (length) memcpy(payloads[rank].data + at, recv_slot(channel, rank)->data, length);
            more |= at + length < payloads[rank].size;
        }
        if (!more) return DONE;
        at += channel->chunk_bytes;
        stage_chunk(channel, own, at);
        if (run_step(channel) == ABORTED) return ABORTED;
    }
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
