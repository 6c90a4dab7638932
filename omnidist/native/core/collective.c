#define _GNU_SOURCE
#include "collective.h"

#define POLL_NANOSECONDS 100000000
#define FEW_RANKS 4

_Atomic bool channels_ask_early;

typedef struct {
    uint64_t signature;
    uint64_t bytes;
    double weight;
    uint64_t balance;
    _Alignas(LINE) char data[SLOT_BYTES];
} Slot;

typedef struct {
    Gate gate; /* counts the arrivals of all ranks, at all steps so far */
    _Atomic uint32_t marks[MAX_RANKS];
    Slot slots[][2];
} Segment;

static size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

size_t segment_bytes(int size) { return sizeof(Segment) + 2 * (size_t)size * sizeof(Slot); }

static Segment *segment(const Channel *channel) { return (Segment *)channel->segment; }

static Slot *slot(const Channel *channel, int rank, uint32_t step) {
    return &segment(channel)->slots[rank][step % 2];
}

/* What this rank fills for the coming step, and what a rank filled for the step just passed. */
static Slot *outbox(const Channel *channel) { return slot(channel, channel->rank, channel->step + 1); }
static Slot *inbox(const Channel *channel, int rank) { return slot(channel, rank, channel->step); }

/* Copies into a slot that the other ranks are only going to read. */
static void publish(Channel *channel, Cursor *cursor, char *to, size_t bytes) {
    copier_begin(&channel->copier, bytes);
    copier_pack(&channel->copier, cursor, to, bytes);
    copier_end(&channel->copier, bytes);
}

/* ---- Waiting ---- */

/* Publishes the outbox and waits until every rank has published its own. */
static Status step(Channel *channel) {
    Gate *gate = &segment(channel)->gate;
    uint32_t goal = ++channel->step * (uint32_t)channel->size;
    /* The last to arrive then has their slots by the time it knows that it is the last. */
    for (int rank = 0; channel->size <= FEW_RANKS && rank < channel->size; rank++) {
        __builtin_prefetch(inbox(channel, rank));
        __builtin_prefetch(inbox(channel, rank)->data);
    }
    if (atomic_fetch_add(&gate->count, 1) + 1 == goal) return wake(gate), DONE;
    int64_t start = now(), waited = 0;
    for (; !is_open(gate, goal); waited = now() - start) {
        if (linger(channel->spin, waited)) continue;
        sleep_at(gate, goal, channels_ask_early && waited / 4 < POLL_NANOSECONDS ? waited / 4 : POLL_NANOSECONDS);
        if (!is_open(gate, goal) && !channel->keep_waiting(channel->context)) return ABORTED;
    }
    channel->waited_nanoseconds += waited;
    return DONE;
}

/* The first step of a collective. Lengths are compared too, so that even a collision of
 * signatures cannot make ranks disagree on the number of steps. */
static Status first_step(Channel *channel, uint64_t signature, size_t bytes, bool same_length) {
    outbox(channel)->signature = signature;
    outbox(channel)->bytes = bytes;
    if (step(channel) == ABORTED) return ABORTED;
    for (int rank = 0; rank < channel->size; rank++) {
        const Slot *theirs = inbox(channel, rank);
        if (theirs->signature != signature || (same_length && theirs->bytes != bytes)) return MISMATCH;
    }
    return DONE;
}

/* ---- Reduce ---- */

typedef struct {
    uint64_t signature;
    const Span *spans, *results;
    size_t bytes;
    bool wanted; /* by this rank */
    double total_weight;
    int ranks[MAX_RANKS]; /* of the fold's sources */
} Reduction;

/* A step of a reduction. The first also learns who contributes, and with what weight. */
static Status reduction_step(Channel *channel, Reduction *reduction, bool first) {
    if (!first) return step(channel);
    Status status = first_step(channel, reduction->signature, reduction->bytes, true);
    if (status != DONE) return status;
    Fold *fold = &channel->fold;
    fold->count = 0;
    for (int rank = 0; rank < channel->size; rank++) {
        double weight = inbox(channel, rank)->weight;
        if (!(weight > 0)) continue;
        reduction->total_weight += weight;
        reduction->ranks[fold->count] = rank;
        fold->weights[fold->count++] = weight;
    }
    if (fold->count) fold_scale_weights(fold);
    return DONE;
}

/* Folds the peers' inboxes, from offset `at`, with the caller's memory at the cursor. The result goes
 * to that place in the results if it is wanted, and to the same offset in `shared` if that is given. */
static void fold_inboxes(Channel *channel, const Reduction *reduction, Cursor *cursor, size_t at,
                         size_t bytes, char *shared) {
    Fold *fold = &channel->fold;
    for (Span piece; bytes; at += piece.size, bytes -= piece.size) {
        piece = take(cursor, bytes);
        for (int source = 0; source < fold->count; source++) {
            int rank = reduction->ranks[source];
            fold->sources[source] = rank == channel->rank ? piece.data : inbox(channel, rank)->data + at;
        }
        char *result = reduction->results[cursor->span - reduction->spans].data + cursor->offset - piece.size;
        if (reduction->wanted) fold_into(fold, result, shared ? shared + at : NULL, piece.size);
        else if (shared) fold_into(fold, shared + at, NULL, piece.size);
    }
}

/* Every rank folds everything: one step for a small message. */
static Status reduce_whole(Channel *channel, Reduction *reduction) {
    Cursor in = {reduction->spans, 0}, mine = in;
    size_t done = 0;
    do {
        size_t chunk = least(channel->chunk_bytes, reduction->bytes - done);
        pack(&in, outbox(channel)->data, chunk);
        Status status = reduction_step(channel, reduction, done == 0);
        if (status != DONE || channel->fold.count == 0) return status;
        fold_inboxes(channel, reduction, &mine, 0, chunk, NULL);
        done += chunk;
    } while (done < reduction->bytes);
    return DONE;
}

/* The length of the slice that starts at `at`: shorter, or 0, at the end of the message. */
static size_t slice_length(size_t bytes, size_t at, size_t slice) {
    return at < bytes ? least(slice, bytes - at) : 0;
}

/* Where a rank leaves the result of the slice that it folds after this step: in its own next slot.
 * But one of a pair writes over the input, whose cache lines it has just fetched. */
static char *results_of(const Channel *channel, int rank, uint32_t step) {
    return (channel->size == 2 ? slot(channel, 1 - rank, step) : slot(channel, rank, step + 1))->data;
}

/* One of a pair finds the results in its own slot, which it is about to fill again. */
static void collect(const Channel *channel, Cursor *cursor, const char *from, size_t bytes) {
    for (; channel->size == 2 && bytes > STRIDE; from += STRIDE, bytes -= STRIDE) {
        claim_ahead(from, least(STRIDE, bytes - STRIDE));
        unpack(cursor, from, STRIDE);
    }
    unpack(cursor, from, bytes);
}

/* Every rank folds one slice of each chunk. A step publishes both the input of one chunk and the
 * results of the one before. */
static Status reduce_sliced(Channel *channel, Reduction *reduction) {
    const size_t bytes = reduction->bytes, size = (size_t)channel->size, me = (size_t)channel->rank;
    const size_t chunks = divide_up(bytes, channel->chunk_bytes / size / LINE * LINE * size);
    const size_t slice = divide_up(bytes, chunks * size * LINE) * LINE, chunk = slice * size;
    Cursor in = {reduction->spans, 0}, mine = in, out = {reduction->results, 0};
    for (size_t start = 0; start < bytes + chunk; start += chunk) {
        for (size_t rank = 0; rank < size; rank++) {
            size_t length = slice_length(bytes, start + rank * slice, slice);
            if (rank == me) {
                mine = in;
                skip(&in, length);
            } else {
                pack(&in, outbox(channel)->data + rank * slice, length);
            }
        }
        Status status = reduction_step(channel, reduction, start == 0);
        if (status != DONE || channel->fold.count == 0) return status;
        for (size_t rank = 0; reduction->wanted && start > 0 && rank < size; rank++) {
            size_t length = slice_length(bytes, start - chunk + rank * slice, slice);
            if (rank == me) skip(&out, length);
            else collect(channel, &out, results_of(channel, (int)rank, channel->step - 1) + rank * slice, length);
        }
        fold_inboxes(channel, reduction, &mine, me * slice, slice_length(bytes, start + me * slice, slice),
                     results_of(channel, channel->rank, channel->step));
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
    reduction.wanted = root == EVERYONE || root == channel->rank;
    reduction.total_weight = 0;
    channel->fold.type = type;
    channel->fold.op = op;
    outbox(channel)->weight = weight;
    Status status = bytes > 0 && bytes >= channel->sliced_from
                        ? reduce_sliced(channel, &reduction)
                        : reduce_whole(channel, &reduction);
    *total_weight = reduction.total_weight;
    return status;
}

/* ---- Broadcast, route, deal and all-gather ---- */

Status channel_broadcast(Channel *channel, uint64_t signature, const Span *spans, size_t bytes,
                         int source) {
    Cursor cursor = {spans, 0};
    size_t done = 0;
    do {
        size_t chunk = least(channel->chunk_bytes, bytes - done);
        if (channel->rank == source) pack(&cursor, outbox(channel)->data, chunk);
        Status status = done == 0 ? first_step(channel, signature, bytes, true) : step(channel);
        if (status != DONE) return status;
        if (channel->rank != source) unpack(&cursor, inbox(channel, source)->data, chunk);
        done += chunk;
    } while (done < bytes);
    return DONE;
}

/* Each rank's message passes through that rank's own slots, whichever way it goes. So the first
 * step carries no data: the root may write there only once it knows that their owners will not. */
Status channel_route(Channel *channel, uint64_t signature, const Span *spans, const size_t *lengths,
                     int root, bool inward) {
    const bool is_root = channel->rank == root, sends = is_root != inward;
    const int first = is_root ? 0 : channel->rank, end = is_root ? channel->size : first + 1;
    Cursor cursors[MAX_RANKS], next = {spans, 0};
    for (int rank = first; rank < end; rank++) {
        cursors[rank] = next;
        skip(&next, lengths[rank]);
    }
    size_t longest = 0;
    for (int rank = 0; rank < channel->size; rank++)
        if (lengths[rank] > longest) longest = lengths[rank];

    Status status = first_step(channel, signature, longest, true);
    for (size_t at = 0; status == DONE && at < longest; at += channel->chunk_bytes) {
        for (int rank = first; sends && rank < end; rank++)
            pack(&cursors[rank], slot(channel, rank, channel->step + 1)->data,
                 slice_length(lengths[rank], at, channel->chunk_bytes));
        status = step(channel);
        for (int rank = first; !sends && status == DONE && rank < end; rank++)
            unpack(&cursors[rank], inbox(channel, rank)->data,
                   slice_length(lengths[rank], at, channel->chunk_bytes));
    }
    return status;
}

/* A sender adds this to its balance and the receiver takes it off, so the sum is 0 if all agree. */
static uint64_t entry(int sender, int receiver, size_t bytes) {
    uint64_t mixed = (bytes * MAX_RANKS * MAX_RANKS + (uint64_t)sender * MAX_RANKS + (uint64_t)receiver) * 0x9E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 31) * 0xBF58476D1CE4E5B9;
    return mixed ^ mixed >> 29;
}

/* A rank's slot holds one compartment for each receiver, or else one for all. */
static char *compartment(Slot *slot, const Deal *deal, int receiver) {
    return slot->data + (deal->is_one_for_all ? 0 : (size_t)receiver * deal->room);
}

static Status open_deal(Channel *channel, Deal *deal) {
    outbox(channel)->balance = deal->balance;
    Status status = first_step(channel, deal->signature, deal->longest, false);
    uint64_t total = 0;
    for (int rank = 0; status == DONE && rank < channel->size; rank++) {
        total += inbox(channel, rank)->balance;
        if (inbox(channel, rank)->bytes > deal->longest) deal->longest = inbox(channel, rank)->bytes;
    }
    return total ? MISMATCH : status;
}

Status channel_deal_step(Channel *channel, Deal *deal) {
    const size_t at = deal->dealt, size = (size_t)channel->size;
    if (!at) {
        deal->room = channel->chunk_bytes / (deal->is_one_for_all ? 1 : size) / LINE * LINE;
        deal->lengths[channel->rank] = deal->longest = 0;
        for (size_t rank = 0; rank < size; rank++)
            if (deal->lengths[rank] > deal->longest) deal->longest = deal->lengths[rank];
    }
    for (int rank = 0; rank < channel->size; rank++) {
        size_t length = slice_length(deal->lengths[rank], at, deal->room);
        publish(channel, &deal->cursors[rank], compartment(outbox(channel), deal, rank), length);
        if (length && deal->is_one_for_all) break;
    }
    deal->dealt += deal->room;
    return at ? step(channel) : open_deal(channel, deal);
}

const char *channel_dealt(const Channel *channel, const Deal *deal, int sender) {
    return compartment(inbox(channel, sender), deal, channel->rank);
}

Status channel_deal(Channel *channel, uint64_t signature, const Span *out, const Span *in, bool is_one_for_all) {
    const int me = channel->rank;
    Deal deal; /* no initialiser: that would clear the streams of all possible ranks */
    deal.signature = signature, deal.is_one_for_all = is_one_for_all, deal.balance = deal.dealt = 0;
    for (int rank = 0; rank < channel->size; rank++) {
        deal.balance += entry(me, rank, out[rank].size) - entry(rank, me, in[rank].size);
        deal.cursors[rank] = (Cursor){&out[rank], 0}, deal.lengths[rank] = out[rank].size;
    }
    do {
        const size_t at = deal.dealt;
        Status status = channel_deal_step(channel, &deal);
        if (status != DONE) return status;
        for (int rank = 0; rank < channel->size; rank++) {
            /* This rank's own block keeps pace with the others, and is finished in the last step. */
            size_t length = slice_length(in[rank].size, at, rank == me && deal.dealt >= deal.longest ? SIZE_MAX : deal.room);
            if (!length || (rank == me && in[me].data == out[me].data)) continue;
            copy_bytes(in[rank].data + at, rank == me ? out[me].data + at : channel_dealt(channel, &deal, rank), length);
        }
    } while (deal.dealt < deal.longest);
    return DONE;
}

static void offer(Channel *channel, Span own, size_t at) {
    size_t length = slice_length(own.size, at, channel->chunk_bytes);
    if (length) memcpy(outbox(channel)->data, own.data + at, length);
}

Status channel_all_gather_sizes(Channel *channel, uint64_t signature, Span own, Span *parts) {
    offer(channel, own, 0);
    Status status = first_step(channel, signature, own.size, false);
    for (int rank = 0; status == DONE && rank < channel->size; rank++)
        parts[rank].size = inbox(channel, rank)->bytes;
    return status;
}

Status channel_all_gather_data(Channel *channel, Span own, const Span *parts) {
    for (size_t at = 0;;) {
        bool more = false;
        for (int rank = 0; rank < channel->size; rank++) {
            size_t length = slice_length(parts[rank].size, at, channel->chunk_bytes);
            if (length) memcpy(parts[rank].data + at, inbox(channel, rank)->data, length);
            more |= at + length < parts[rank].size;
        }
        if (!more) return DONE;
        at += channel->chunk_bytes;
        offer(channel, own, at);
        if (step(channel) == ABORTED) return ABORTED;
    }
}

/* ---- The tally. It guards no other memory, so relaxed order will do. ---- */

void channel_mark(const Channel *channel, uint32_t round) {
    atomic_store_explicit(&segment(channel)->marks[channel->rank], round, memory_order_relaxed);
}

int channel_count(const Channel *channel, uint32_t round) {
    int count = 0;
    for (int rank = 0; rank < channel->size; rank++)
        count += atomic_load_explicit(&segment(channel)->marks[rank], memory_order_relaxed) == round;
    return count;
}
