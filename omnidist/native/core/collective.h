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

/* If set, a waiting rank calls `keep_waiting` sooner. That callback then receives messages, which a peer may await. */
extern _Atomic bool channels_poll_early;

/* Every collective starts by comparing the ranks' signatures, which are hashes of their calls. If they differ, all
 * ranks get MISMATCH, nothing has been written, and the channel stays usable. After ABORTED it is unusable. */

/* Reduces `spans` into `results` (the same spans, or others of the same lengths) on the root, which
 * may be EVERYONE. Ranks of weight 0 are left out; if all are, nothing is written. */
Status channel_reduce(Channel *channel, uint64_t signature, const Span *spans, const Span *results, size_t bytes,
                      Type type, Op op, double weight, int root, double *total_weight);

Status channel_broadcast(Channel *channel, uint64_t signature, const Span *spans, size_t bytes,
                         int source);

/* Gatherv or scatterv: moves lengths[rank] bytes from each rank to the root, or the other way. The
 * root's spans hold all those bytes in rank order, and lengths[root] is 0. */
Status channel_gather_scatter(Channel *channel, uint64_t signature, const Span *spans, const size_t *lengths,
                              int root, bool to_root);

/* The state of an all-to-all-v, in which each rank sends a stream of bytes to each other rank. The caller fills in the
 * fields down to `lengths`, and sets `moved` to 0. `checksum` is the hashes of the lengths that this rank sends, minus
 * the hashes of those that it expects, so the ranks' checksums cancel out if all agree on the lengths. */
typedef struct {
    uint64_t signature;
    uint64_t checksum; /* The result is MISMATCH unless the sum over all ranks is 0. */
    bool same_for_all; /* A rank sends the same bytes to all its receivers. Every rank must pass the same value. */
    Cursor cursors[MAX_RANKS];
    size_t lengths[MAX_RANKS]; /* by receiver; this rank's own is ignored */

    size_t moved, longest, block_bytes; /* The exchange is over when `moved` reaches `longest`. */
} Alltoallv;

/* Moves the next block of every stream. A received block stays valid until the next step. */
Status channel_alltoallv_step(Channel *channel, Alltoallv *streams);
const char *channel_received_block(const Channel *channel, const Alltoallv *streams, int sender);

/* Copies each rank's out[receiver] to that receiver's in[sender]. Returns MISMATCH if the two lengths differ. */
Status channel_alltoallv(Channel *channel, uint64_t signature, const Span *out, const Span *in, bool same_for_all);

/* An all-gather has two halves, so that the caller can allocate in between. The first sets
 * payloads[rank].size for every rank, and the second fills payloads[rank].data. */
Status channel_all_gather_sizes(Channel *channel, uint64_t signature, Span own, Span *payloads);
Status channel_all_gather_data(Channel *channel, Span own, const Span *payloads);

/* The arrival counter: a rank records the round that it has reached, and any rank can count the ranks in a round. */
void channel_mark_arrival(const Channel *channel, uint32_t round);
int channel_count_arrivals(const Channel *channel, uint32_t round);
