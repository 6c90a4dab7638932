/* Runs the rings and the slots with threads as ranks, so that the sanitizers see every access.
 * Usage: PROGRAM RANKS ROUNDS. Exits with status 1 on a wrong result. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ring.h"
#include "slots.h"

#define VERSION_WORDS 2000
#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d\n", __LINE__), exit(1)

static int size, rounds, rings_fd, slots_fd;
static char *rings_mapping, *slots_mapping, *slot_memory[MAX_SLOTS];

static char *map(int fd, size_t bytes, uint64_t offset) {
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Returns the length of a round's write. Most are a word or two, so that the cells run out. Some
 * fill several buffers, and one, made while the peer reads, is longer than a reader's share of the pool. */
static size_t words_of(int round) { return round == 300 && size == 2 ? 600000 : 1 + (size_t)(round % 97 ? round % 3 : round * 17 % 9000); }
static uint64_t word_at(int writer, int reader, uint64_t index) { return index * 4099 + (uint64_t)(writer * 64 + reader); }

static void write_words(Rings *rings, int reader, uint64_t first, size_t count) {
    uint64_t *words = malloc(count * 8);
    for (size_t at = 0; at < count; at++) words[at] = word_at(rings->rank, reader, first + at);
    Span spans[] = {{(char *)words, 3}, {NULL, 0}, {(char *)words + 3, count * 8 - 3}};
    Stream stream = {{spans, 0}, count * 8};
    bool has_begun = false;
    while (stream.left && rings_write_some(rings, reader, &stream, has_begun)) has_begun = true;
    CHECK(!stream.left || !rings_write_rest(rings, reader, &stream, has_begun));
    free(words);
}

/* Returns whether anything had arrived. Words straddle buffers, so it reads and checks bytes. */
static bool read_bytes(Rings *rings, int writer, uint64_t *done, size_t most) {
    char *bytes = malloc(most);
    Span unfilled = {bytes, most};
    CHECK(!rings_read(rings, writer, &unfilled));
    for (char *byte = bytes; byte < unfilled.data; byte++, ++*done) {
        uint64_t word = word_at(writer, rings->rank, *done / 8);
        CHECK(*byte == ((char *)&word)[*done % 8]);
    }
    free(bytes);
    return unfilled.size < most;
}

static void use_slots(Slots *slots, int round) {
    uint64_t words[VERSION_WORDS], version = (uint64_t)round, extra = version;
    Span span = {(char *)words, sizeof words}, extra_span = {(char *)&extra, sizeof extra};
    if (!slots->rank) {
        for (int at = 0; at < VERSION_WORDS; at++) words[at] = version;
        CHECK(!slots_write(slots, &span, version, extra_span));
    } else if (slots_newest_version(slots)) {
        version = slots_pin(slots, &extra_span.size);
        if (round % 20 == 0) usleep(300);
        CHECK(extra_span.size == sizeof extra && !slots_read(slots, &span, extra_span) && extra == version);
        slots_unpin(slots);
        for (int at = 0; at < VERSION_WORDS; at++) CHECK(words[at] == version);
    }
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    Rings *rings = calloc(1, sizeof *rings);
    Slots *slots = calloc(1, sizeof *slots);
    rings->mapping = rings_mapping, rings->fd = rings_fd, rings->rank = rank, rings->size = size;
    slots->mapping = slots_mapping, slots->fd = slots_fd, slots->rank = rank, slots->size = size;
    slots->bytes = VERSION_WORDS * 8;
    memcpy(slots->memory, slot_memory, sizeof slot_memory); /* The sanitizer goes by address. */
    uint64_t written = 0, done[MAX_RANKS] = {0};
    unsigned seed = (unsigned)rank;
    for (int round = 1; round <= rounds; written += words_of(round++)) {
        for (int reader = 0; reader < size; reader++)
            if (reader != rank) write_words(rings, reader, written, words_of(round));
        use_slots(slots, round);
        for (int writer = -1; round / 200 % 2 && (writer = rings_next_writer(rings, writer + 1)) >= 0;)
            read_bytes(rings, writer, &done[writer], 1 + (size_t)rand_r(&seed) % 9000);
    }
    for (int writer = 0; writer < size; writer++) {
        while (writer != rank && done[writer] < written * 8) {
            uint32_t sequence = doorbell_sequence(rings);
            if (!read_bytes(rings, writer, &done[writer], 100000)) doorbell_wait(rings, sequence, 900000000, rank % 2);
        }
        CHECK(!read_bytes(rings, writer, &done[writer], 1));
    }
    free(rings);
    free(slots);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    size = atoi(argv[1]);
    rounds = atoi(argv[2]);
    CHECK(!ftruncate(rings_fd = memfd_create("rings", 0), (off_t)rings_file_bytes(size)));
    CHECK(!ftruncate(slots_fd = memfd_create("slots", 0), (off_t)slots_file_bytes(size)));
    rings_mapping = map(rings_fd, rings_mapped_bytes(size), 0);
    slots_mapping = map(slots_fd, slots_mapped_bytes(), 0);
    for (int slot = 0; slot <= size; slot++) slot_memory[slot] = map(slots_fd, VERSION_WORDS * 8, (uint64_t)(1 + slot) << 40);
    pthread_t threads[MAX_RANKS];
    for (int rank = 0; rank < size; rank++) pthread_create(&threads[rank], NULL, run_rank, (void *)(intptr_t)rank);
    for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
    return 0;
}
