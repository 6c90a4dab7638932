/* Moves bytes between two processes by two copies through shared memory, and does nothing else: no matching, checks,
 * acknowledgements or sleeping. Its time is a floor for any transport that copies twice. */
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

#define CAPACITY (256 << 10)

/* A circular buffer from one rank to the other. */
typedef struct {
    _Alignas(128) _Atomic size_t written;
    _Alignas(128) _Atomic size_t read;
    _Alignas(4096) char data[CAPACITY];
} Pipe;

size_t shared_bytes(void) { return 2 * sizeof(Pipe); }

/* Sends and receives at the same time, in pieces. `piece` must divide both lengths and the capacity. */
static void move(Pipe *out, const char *from, size_t to_send, Pipe *in, char *to, size_t to_receive, size_t piece) {
    size_t written = out->written, limit = out->read + CAPACITY, read = in->read, arrived = read;
    while (to_send || to_receive) {
        if (to_send && written == limit) limit = out->read + CAPACITY;
        if (to_send && written < limit) {
            memcpy(out->data + written % CAPACITY, from, piece);
            atomic_store_explicit(&out->written, written += piece, memory_order_release);
            from += piece, to_send -= piece;
        }
        if (to_receive && read == arrived) arrived = in->written;
        if (to_receive && read < arrived) {
            memcpy(to, in->data + read % CAPACITY, piece);
            atomic_store_explicit(&in->read, read += piece, memory_order_release);
            to += piece, to_receive -= piece;
        }
    }
}

void round_trip(Pipe *pipes, int rank, const char *from, char *to, size_t bytes, size_t piece) {
    move(&pipes[rank], from, rank ? 0 : bytes, &pipes[!rank], to, rank ? bytes : 0, piece);
    move(&pipes[rank], from, rank ? bytes : 0, &pipes[!rank], to, rank ? 0 : bytes, piece);
}

void exchange(Pipe *pipes, int rank, const char *from, char *to, size_t bytes, size_t piece) {
    move(&pipes[rank], from, bytes, &pipes[!rank], to, bytes, piece);
}
