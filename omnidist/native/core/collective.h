/* Declares the channel, which runs collectives over one shared-memory segment. It is plain C,
 * without Python or torch. docs/internals.md explains the protocol and why it is correct. */
#pragma once

#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define SLOT_BYTES ((size_t)1 << 20)
#define EVERYONE (-1) /* as a root: every rank gets the result */

typedef enum { DONE, MISMATCH, ABORTED } Status;

/* One rank's private view of the segment, in which each rank has two slots: buffers of SLOT_BYTES that it fills in
 * turn, one per step. The caller fills in the fields down to `context`. */
typedef struct {
    char *segment;      /* segment_bytes(size) bytes, zero at first */
    int rank, size;
    bool spin;          /* whether every rank has a core to spin on */
    size_t chunk_bytes; /* bytes moved per step: a multiple of 64, at least 64 * size, at most SLOT_BYTES */
    size_t sliced_from; /* From this many bytes on, each rank reduces one slice of the data instead of all of it. */
    bool (*keep_waiting)(void *context); /* called between sleeps; false aborts the collective */
    void *context;

    uint32_t step;
    int64_t waited_nanoseconds; /* spent waiting for other ranks, in all steps so far */
    Reducer reducer;
    Copier copier;
} Channel;

size_t segment_bytes(int size);

/* If set, a waiting rank calls `keep_waiting` sooner, to take in a message whose sender cannot go on until then. */
extern _Atomic bool channels_poll_early;

/* Every collective starts by comparing the ranks' signatures, which are hashes of their calls. If they differ, all
 * ranks get MISMATCH, nothing has been written, and the channel stays usable. After ABORTED it is unusable. */

/* Reduces `spans` into `results` (the same spans, or others of the same lengths) on the root, which
 * may be EVERYONE. Ranks of weight 0 are left out; if all are, nothing is written. */
Status channel_reduce(Channel *channel, uint64_t signature, const Span *spans, const Span *results, size_t bytes,
                      Type type, Op op, double weight, int root, double *total_weight);

Status channel_broadcast(Channel *channel, uint64_t signature, const Span *spans, size_t bytes,
                         int source);

/* The state of an all-to-all-v, in which each rank sends a stream of bytes to each rank. The caller sets it up with
 * `alltoallv_begin`, and then fills in `out`. */
typedef struct {
    uint64_t signature;
    uint64_t checksum; /* The result is MISMATCH unless the sum over all ranks is 0. */
    bool same_for_all; /* The streams in `out` that are not empty are all the same. */
    bool has_begun, has_more;
    Stream out[MAX_RANKS]; /* by receiver */
} Alltoallv;

/* Unlike an initialiser, this does not clear the streams of all possible ranks. */
static inline void alltoallv_begin(Alltoallv *exchange, uint64_t signature, bool same_for_all) {
    exchange->signature = signature, exchange->checksum = 0, exchange->same_for_all = same_for_all;
    exchange->has_begun = false;
}

/* Moves all streams into `in`, by sender. Returns MISMATCH if any sender and its receiver disagree on a length. */
Status channel_alltoallv(Channel *channel, Alltoallv *exchange, Stream *in);

/* For receivers that do not know the lengths: `step` moves the next block of every stream, and `deliver` passes what
 * has arrived to `sink`, until that returns false. Call both in turn while `has_more` is set. */
typedef bool Sink(void *context, int sender, Span piece);
Status channel_alltoallv_step(Channel *channel, Alltoallv *exchange);
bool channel_alltoallv_deliver(const Channel *channel, Alltoallv *exchange, Sink *sink, void *context);

/* The arrival counter: a rank records the round that it has reached, and any rank can count the ranks in a round. */
void channel_mark_arrival(const Channel *channel, uint32_t round);
int channel_count_arrivals(const Channel *channel, uint32_t round);
