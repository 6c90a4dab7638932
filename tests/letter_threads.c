/* The lanes and the shelf with threads as ranks, so that the sanitizers can see all of them.
 * Usage: letter_threads RANKS ROUNDS. Exits with status 1 on a wrong result. */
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

static int size, rounds, lanes_fd, shelf_fd;
static char *lanes_front, *shelf_front, *slots[MAX_SLOTS];

static char *map(int fd, size_t bytes, uint64_t offset) {
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    CHECK(memory != MAP_FAILED);
    return memory;
}

/* Mostly a word or two, so that the warm pieces run out; now and then several pieces; and once,
 * while the others read, more than all pieces hold. */
static size_t words_of(int round) { return round == 300 && size == 2 ? 600000 : 1 + (size_t)(round % 97 ? round % 3 : round * 17 % 9000); }
static uint64_t word_at(int writer, int reader, uint64_t index) { return index * 4099 + (uint64_t)(writer * 64 + reader); }

static void write_words(Lanes *lanes, int reader, uint64_t first, size_t count) {
    uint64_t *words = malloc(count * 8);
    for (size_t at = 0; at < count; at++) words[at] = word_at(lanes->rank, reader, first + at);
    Span spans[] = {{(char *)words, 3}, {NULL, 0}, {(char *)words + 3, count * 8 - 3}};
    CHECK(!lanes_write(lanes, reader, spans, count * 8));
    free(words);
}

/* Returns whether anything had come. Words straddle pieces, so it reads and checks bytes. */
static bool read_bytes(Lanes *lanes, int writer, uint64_t *done, size_t most) {
    char *bytes = malloc(most);
    Span gap = {bytes, most};
    CHECK(!lanes_read(lanes, writer, &gap));
    for (char *byte = bytes; byte < gap.data; byte++, ++*done) {
        uint64_t word = word_at(writer, lanes->rank, *done / 8);
        CHECK(*byte == ((char *)&word)[*done % 8]);
    }
    free(bytes);
    return gap.size < most;
}

static void use_shelf(Shelf *shelf, int round) {
    uint64_t words[VERSION_WORDS], count = (uint64_t)round, extra = count;
    Span span = {(char *)words, sizeof words}, extra_span = {(char *)&extra, sizeof extra};
    if (!shelf->rank) {
        for (int at = 0; at < VERSION_WORDS; at++) words[at] = count;
        CHECK(!shelf_write(shelf, &span, count, extra_span));
    } else if (shelf_count(shelf)) {
        count = shelf_pin(shelf, &extra_span.size);
        if (round % 20 == 0) usleep(300);
        CHECK(extra_span.size == sizeof extra && !shelf_read(shelf, &span, extra_span) && extra == count);
        shelf_unpin(shelf);
        for (int at = 0; at < VERSION_WORDS; at++) CHECK(words[at] == count);
    }
}

static void *run_rank(void *argument) {
    const int rank = (int)(intptr_t)argument;
    Lanes *lanes = calloc(1, sizeof *lanes);
    Shelf *shelf = calloc(1, sizeof *shelf);
    lanes->front = lanes_front, lanes->fd = lanes_fd, lanes->rank = rank, lanes->size = size;
    shelf->front = shelf_front, shelf->fd = shelf_fd, shelf->rank = rank, shelf->size = size;
    shelf->bytes = VERSION_WORDS * 8;
    memcpy(shelf->slots, slots, sizeof slots); /* The sanitizer knows memory by its address. */
    uint64_t written = 0, done[MAX_RANKS] = {0};
    unsigned dice = (unsigned)rank;
    for (int round = 1; round <= rounds; written += words_of(round++)) {
        for (int reader = 0; reader < size; reader++)
            if (reader != rank) write_words(lanes, reader, written, words_of(round));
        use_shelf(shelf, round);
        for (int writer = -1; round / 200 % 2 && (writer = lanes_next_writer(lanes, writer + 1)) >= 0;)
            read_bytes(lanes, writer, &done[writer], 1 + (size_t)rand_r(&dice) % 9000);
    }
    for (int writer = 0; writer < size; writer++) {
        while (writer != rank && done[writer] < written * 8) {
            uint32_t rung = lanes_rung(lanes);
            if (!read_bytes(lanes, writer, &done[writer], 100000)) lanes_sleep(lanes, rung, 900000000, rank % 2);
        }
        CHECK(!read_bytes(lanes, writer, &done[writer], 1));
    }
    free(lanes);
    free(shelf);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    size = atoi(argv[1]);
    rounds = atoi(argv[2]);
    CHECK(!ftruncate(lanes_fd = memfd_create("lanes", 0), (off_t)lanes_file_bytes(size)));
    CHECK(!ftruncate(shelf_fd = memfd_create("shelf", 0), (off_t)shelf_file_bytes(size)));
    lanes_front = map(lanes_fd, lanes_front_bytes(size), 0);
    shelf_front = map(shelf_fd, shelf_front_bytes(), 0);
    for (int slot = 0; slot <= size; slot++) slots[slot] = map(shelf_fd, VERSION_WORDS * 8, (uint64_t)(1 + slot) << 40);
    pthread_t threads[MAX_RANKS];
    for (int rank = 0; rank < size; rank++) pthread_create(&threads[rank], NULL, run_rank, (void *)(intptr_t)rank);
    for (int rank = 0; rank < size; rank++) pthread_join(threads[rank], NULL);
    return 0;
}
