/* Collectives over one shared segment. Plain C: it knows neither Python nor torch.
 * docs/internals.md explains the protocol and why it is correct. */
#pragma once

#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define SLOT_BYTES ((size_t)1 << 20)
#define EVERYONE (-1) /* in place of a root */

typedef enum { DONE, MISMATCH, ABORTED } Status;

/* One rank's private view of the segment. The first block of fields is the caller's to fill. */
typedef struct {
    char *segment;      /* segment_bytes(size) bytes, zero at first */
    int rank, size;
    bool spin;          /* whether every rank has a core to spin on */
    size_t chunk_bytes; /* moved per step: a multiple of 64, at least 64 * size, at most a slot */
    size_t sliced_from; /* reductions of this many bytes are shared out among the ranks */
    bool (*keep_waiting)(void *context); /* asked while asleep; false aborts the collective */
    void *context;

    uint32_t step;
    int64_t waited_nanoseconds; /* for other ranks, in all steps so far */
    Reducer reducer;
    Copier copier;
} Channel;

size_t segment_bytes(int size);

/* Whether `keep_waiting` has work to do that another rank may wait for, and is to be asked early. */
extern _Atomic bool channels_poll_early;

/* Every collective starts by comparing signatures. On MISMATCH, which all ranks see alike,
 * nothing has been written and the channel stays usable. After ABORTED it is not. */

/* Writes on the root alone, to `results`: the `spans` themselves, or others of the same lengths.
 * Ranks of weight 0 are left out; if all are, nothing is written. */
Status channel_reduce(Channel *channel, uint64_t signature, const Span *spans, const Span *results, size_t bytes,
                      Type type, Op op, double weight, int root, double *total_weight);

Status channel_broadcast(Channel *channel, uint64_t signature, const Span *spans, size_t bytes,
                         int source);

/* Moves lengths[rank] bytes from each rank to the root, or else back. The root's message is all of
 * those in rank order, and its own length is 0. */
Status channel_gather_scatter(Channel *channel, uint64_t signature, const Span *spans, const size_t *lengths,
                              int root, bool to_root);

/* A stream of bytes from each rank to each other. The first block of fields is the caller's to fill. */
typedef struct {
    uint64_t signature;
    uint64_t checksum;    /* Unless those of all ranks add up to 0, the deal is a MISMATCH. */
    bool same_for_all; /* on all ranks or none: a rank's streams are all the same, or empty */
    Cursor cursors[MAX_RANKS];
    size_t lengths[MAX_RANKS]; /* by receiver; this rank's own is ignored */

    size_t moved, longest, block_bytes; /* `dealt` starts at 0. The deal is over when it reaches `longest`. */
} Alltoallv;

/* Moves the next `room` bytes of every stream. Until the next step, `channel_dealt` finds them. */
Status channel_alltoallv_step(Channel *channel, Alltoallv *streams);
const char *channel_received_block(const Channel *channel, const Alltoallv *streams, int sender);

/* Copies each rank's out[receiver] to that receiver's in[sender]. Lengths that differ are a MISMATCH. */
Status channel_alltoallv(Channel *channel, uint64_t signature, const Span *out, const Span *in, bool same_for_all);

/* An all-gather has two halves, so that the caller can allocate in between: the first sets each
 * rank's parts[rank].size, the second fills parts[rank].data. */
Status channel_all_gather_sizes(Channel *channel, uint64_t signature, Span own, Span *payloads);
Status channel_all_gather_data(Channel *channel, Span own, const Span *payloads);

/* A tally outside the collectives: a rank marks a round, and anyone counts the ranks that have. */
void channel_mark_arrival(const Channel *channel, uint32_t round);
int channel_count_arrivals(const Channel *channel, uint32_t round);
