/* Declares the channel, which runs collectives over one shared-memory segment. It is plain C,
 * without Python or torch. docs/internals.md explains the protocol and why it is correct. */
#pragma once

#include <stdint.h>

#include "copy.h"
#include "reduce.h"

#define SLOT_BYTES ((size_t)1 << 20)
#define EVERYONE (-1) /* in place of a root */

typedef enum { DONE, MISMATCH, ABORTED } Status;

/* One rank's private view of the segment. The caller fills in the first block of fields. */
typedef struct {
    char *segment;      /* segment_bytes(size) bytes, zero at first */
    int rank, size;
    bool spin;          /* whether every rank has a core to spin on */
    size_t chunk_bytes; /* moved per step: a multiple of 64, at least 64 * size, at most a slot */
    size_t sliced_from; /* From this many bytes on, each rank reduces only its own slice. */
    bool (*keep_waiting)(void *context); /* called between sleeps; false aborts the collective */
    void *context;

    uint32_t step;
    int64_t waited_nanoseconds; /* spent waiting for other ranks, in all steps so far */
    Reducer reducer;
    Copier copier;
} Channel;

size_t segment_bytes(int size);

/* If set, waits call `keep_waiting` sooner, since it has work that another rank may wait for. */
extern _Atomic bool channels_poll_early;

/* Every collective starts by comparing signatures. On MISMATCH, which all ranks get alike, nothing
 * has been written and the channel stays usable. After ABORTED the channel is unusable. */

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

/* An all-to-all-v: a stream of bytes from each rank to each other. The caller fills in the fields
 * down to `lengths`, and sets `moved` to 0. */
typedef struct {
    uint64_t signature;
    uint64_t checksum; /* of the lengths; a MISMATCH unless all ranks' checksums add up to 0 */
    bool same_for_all; /* Each rank's streams are identical or empty. All ranks must agree. */
    Cursor cursors[MAX_RANKS];
    size_t lengths[MAX_RANKS]; /* by receiver; this rank's own is ignored */

    size_t moved, longest, block_bytes; /* It is over when `moved` reaches `longest`. */
} Alltoallv;

/* Moves the next block of every stream. A received block stays valid until the next step. */
Status channel_alltoallv_step(Channel *channel, Alltoallv *streams);
const char *channel_received_block(const Channel *channel, const Alltoallv *streams, int sender);

/* Copies each rank's out[receiver] to that receiver's in[sender]. If the two disagree on a length,
 * the result is a MISMATCH. */
Status channel_alltoallv(Channel *channel, uint64_t signature, const Span *out, const Span *in, bool same_for_all);

/* An all-gather has two halves, so that the caller can allocate in between. The first sets
 * payloads[rank].size for every rank, and the second fills payloads[rank].data. */
Status channel_all_gather_sizes(Channel *channel, uint64_t signature, Span own, Span *payloads);
Status channel_all_gather_data(Channel *channel, Span own, const Span *payloads);

/* The arrival counter: a rank marks a round, and any rank can count the ranks in that round. */
void channel_mark_arrival(const Channel *channel, uint32_t round);
int channel_count_arrivals(const Channel *channel, uint32_t round);
