/* Runs the channel's collectives with threads as ranks, so that the sanitizers see every access.
 * Usage: PROGRAM RANKS ROUNDS. Exits with status 1 on a wrong result. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "collective.h"

#define LONGEST 3000 /* elements: several of the small chunks used here */
#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d, round %d\n", __LINE__, round), exit(1)

static int size, rounds;
static char *segment;

static bool always(void *context) { return context == NULL; }
static double input(int rank, int round, size_t i) { return (double)((rank * 31 + round + i) % 97); }

/* Unless `wrong_rank` is -1, that rank expects an element too many, and nothing may be written. */
static void check_alltoallv(Channel *channel, int round, size_t count, bool same_for_all, int wrong_rank) {
    const int rank = channel->rank;
    Span out[MAX_RANKS], in[MAX_RANKS];
    for (int peer = 0; peer < size; peer++) {
        size_t sent = count * (size_t)((rank + round + !same_for_all * peer) % 3);
        size_t expected = count * (size_t)((peer + round + !same_for_all * rank) % 3) + (rank == wrong_rank && !peer);
        out[peer] = (Span){malloc(sent * 8), sent * 8}, in[peer] = (Span){calloc(expected, 8), expected * 8};
        for (size_t i = 0; i < sent; i++) ((double *)out[peer].data)[i] = input(rank, round + !same_for_all * peer, i);
    }
    Alltoallv exchange;
    Stream streams[MAX_RANKS];
    alltoallv_begin(&exchange, 7, same_for_all);
    for (int peer = 0; peer < size; peer++) exchange.out[peer] = stream_of(&out[peer]), streams[peer] = stream_of(&in[peer]);
    CHECK(channel_alltoallv(channel, &exchange, streams) == (wrong_rank < 0 ? DONE : MISMATCH));
    for (int peer = 0; peer < size; peer++) {
        for (size_t i = 0; i < in[peer].size / 8; i++)
            CHECK(((double *)in[peer].data)[i] == (wrong_rank < 0 ? input(peer, round + !same_for_all * rank, i) : 0));
        free(out[peer].data);
        free(in[peer].data);
    }
}

typedef struct { int round; size_t bytes[MAX_RANKS]; } Arrived;

static bool check_piece(void *context, int sender, Span piece) {
    Arrived *arrived = context;
    for (size_t at = 0; at < piece.size; at++, arrived->bytes[sender]++) {
        const double right = input(sender, arrived->round, arrived->bytes[sender] / 8);
        if (piece.data[at] != ((const char *)&right)[arrived->bytes[sender] % 8]) return false;
    }
    return true;
}

/* Gathers at the root, which does not know the lengths in advance. Each rank has `count` * rank / size elements. */
static void check_unknown_lengths(Channel *channel, int round, const Span *spans, size_t count, int root) {
    Alltoallv exchange;
    Arrived arrived = {round, {0}};
    alltoallv_begin(&exchange, 7, true);
    for (int peer = 0; peer < size; peer++)
        exchange.out[peer] = (Stream){{spans, 0}, root == EVERYONE || root == peer ? count * channel->rank / size * 8 : 0};
    do {
        CHECK(channel_alltoallv_step(channel, &exchange) == DONE);
        CHECK(channel_alltoallv_deliver(channel, &exchange, check_piece, &arrived));
    } while (exchange.has_more);
    for (int peer = 0; peer < size; peer++)
        CHECK(arrived.bytes[peer] == (root == EVERYONE || root == channel->rank ? count * peer / size * 8 : 0));
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    Channel *channel = malloc(sizeof *channel);
    *channel = (Channel){.segment = segment, .rank = rank, .size = size, .spin = rank % 2,
                         .chunk_bytes = 8192, .sliced_from = 1000, .keep_waiting = always};
    unsigned seed = 1, own_seed = (unsigned)rank + 2;
    for (int round = 1; round <= rounds; round++) {
        size_t count = (size_t)rand_r(&seed) % (round % 3 ? 200 : LONGEST);
        int kind = rand_r(&seed) % 7, chosen = rand_r(&seed) % size;
        int root = rand_r(&seed) % 3 ? EVERYONE : rand_r(&seed) % size;
        /* Exactly as long as the data, so that AddressSanitizer sees any overrun. */
        double *data = malloc(count * 8), total;
        for (size_t i = 0; i < count; i++) data[i] = input(rank, round, i);
        size_t cut = (size_t)rand_r(&own_seed) % (count + 1);
        Span spans[] = {{(char *)data, cut * 8}, {NULL, 0}, {(char *)(data + cut), (count - cut) * 8}};
        if (rand_r(&own_seed) % 50 == 0) usleep((useconds_t)rand_r(&own_seed) % 2000);
        channel_mark_arrival(channel, (uint32_t)round);
        CHECK(channel_count_arrivals(channel, (uint32_t)round) >= 1);

        if (kind <= 1) { /* a sum, or a mean without the chosen rank */
            double weight = kind == 1 && rank == chosen ? 0 : 1;
            double *result = rand_r(&own_seed) % 2 ? data : malloc(count * 8);
            Span results[] = {{(char *)result, cut * 8}, {NULL, 0}, {(char *)(result + cut), (count - cut) * 8}};
            CHECK(channel_reduce(channel, 7, spans, results, count * 8, FLOAT64, kind ? MEAN : SUM, weight, root, &total) == DONE);
            CHECK(total == size - kind);
            for (size_t i = 0; i < count; i++) {
                double sum = 0;
                for (int peer = 0; peer < size; peer++) sum += kind && peer == chosen ? 0 : input(peer, round, i);
                bool wanted = root == EVERYONE || root == rank;
                if (wanted) CHECK(result[i] == (kind ? sum / total : sum));
                if (!wanted || result != data) CHECK(data[i] == input(rank, round, i));
            }
            if (result != data) free(result);
        } else if (kind == 2) {
            CHECK(channel_broadcast(channel, 7, spans, count * 8, chosen) == DONE);
            for (size_t i = 0; i < count; i++) CHECK(data[i] == input(chosen, round, i));
        } else if (kind <= 4) {
            check_unknown_lengths(channel, round, spans, count, root);
        } else if (kind == 5) {
            check_alltoallv(channel, round, count, root == EVERYONE, round % 5 ? -1 : chosen);
        } else { /* a mismatch, which must write nothing */
            CHECK((rank == chosen ? channel_broadcast(channel, 8, spans, count * 8, (rank + 1) % size)
                                  : channel_reduce(channel, 7, spans, spans, count * 8, FLOAT64, SUM, 1, root, &total)) == MISMATCH);
            for (size_t i = 0; i < count; i++) CHECK(data[i] == input(rank, round, i));
        }
        free(data);
    }
    free(channel);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    size = atoi(argv[1]);
    rounds = atoi(argv[2]);
    size_t bytes = (segment_bytes(size) + 4095) / 4096 * 4096;
    segment = memset(aligned_alloc(4096, bytes), 0, bytes);
    pthread_t threads[MAX_RANKS];
    for (int rank = 0; rank < size; rank++)
        pthread_create(&threads[rank], NULL, run_rank, (void *)(intptr_t)rank);
    for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
    free(segment);
    return 0;
}
