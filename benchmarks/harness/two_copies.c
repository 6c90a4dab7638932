/* Moves bytes between two processes by two copies through shared memory, and does nothing else: no matching, checks,
 * acknowledgements or sleeping. Its time is a floor for any transport that copies twice. */
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "../../omnidist/native/core/span.h" /* for `copy_bytes`, which avoids a slow case of memcpy */

#ifdef __x86_64__
#include <emmintrin.h>
#endif

#define CAPACITY (256 << 10)

/* A circular buffer from one rank to the other. */
typedef struct {
    _Alignas(128) _Atomic size_t written;
    _Alignas(128) _Atomic size_t read;
    _Alignas(4096) char data[CAPACITY];
} Pipe;

size_t shared_bytes(void) { return 2 * sizeof(Pipe); }

/* Between cores that share no cache, stores that bypass the caches are the quicker ones. */
static void copy_to_pipe(char *to, const char *from, size_t bytes, bool bypasses) {
#ifdef __x86_64__
    for (size_t at = 0; bypasses && at < bytes; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
    if (bypasses) return _mm_sfence();
#endif
    copy_bytes(to, from, bytes);
}

/* Sends and receives at the same time, in pieces. `piece` must divide both lengths and the capacity. */
static void move(Pipe *out, const char *from, size_t to_send, Pipe *in, char *to, size_t to_receive, size_t piece,
                 bool bypasses) {
    size_t written = out->written, limit = out->read + CAPACITY, read = in->read, arrived = read;
    while (to_send || to_receive) {
        if (to_send && written == limit) limit = out->read + CAPACITY;
        if (to_send && written < limit) {
            copy_to_pipe(out->data + written % CAPACITY, from, piece, bypasses);
            atomic_store_explicit(&out->written, written += piece, memory_order_release);
            from += piece, to_send -= piece;
        }
        if (to_receive && read == arrived) arrived = in->written;
        if (to_receive && read < arrived) {
            copy_bytes(to, in->data + read % CAPACITY, piece);
            atomic_store_explicit(&in->read, read += piece, memory_order_release);
            to += piece, to_receive -= piece;
        }
    }
}

void round_trip(Pipe *pipes, int rank, const char *from, char *to, size_t bytes, size_t piece, bool bypasses) {
    move(&pipes[rank], from, rank ? 0 : bytes, &pipes[!rank], to, rank ? bytes : 0, piece, bypasses);
    move(&pipes[rank], from, rank ? bytes : 0, &pipes[!rank], to, rank ? 0 : bytes, piece, bypasses);
}

void exchange(Pipe *pipes, int rank, const char *from, char *to, size_t bytes, size_t piece, bool bypasses) {
    move(&pipes[rank], from, bytes, &pipes[!rank], to, bytes, piece, bypasses);
}
