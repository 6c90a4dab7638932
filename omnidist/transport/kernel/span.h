/* Reading and writing a list of pieces of memory as one stream. */
#pragma once

#include <stddef.h>
#include <string.h>

typedef struct {
    char *data;
    size_t size;
} Span;

typedef struct {
    const Span *span;
    size_t offset;
} Cursor;

static inline size_t least(size_t a, size_t b) { return a < b ? a : b; }

/* The next contiguous piece, of at most `most` bytes. There must be bytes left. */
static inline Span take(Cursor *cursor, size_t most) {
    while (cursor->offset == cursor->span->size) *cursor = (Cursor){cursor->span + 1, 0};
    Span piece = {cursor->span->data + cursor->offset, least(most, cursor->span->size - cursor->offset)};
    cursor->offset += piece.size;
    return piece;
}

static inline void skip(Cursor *cursor, size_t bytes) {
    while (bytes) bytes -= take(cursor, bytes).size;
}

static inline void pack(Cursor *cursor, char *to, size_t bytes) {
    for (Span piece; bytes; to += piece.size, bytes -= piece.size) {
        piece = take(cursor, bytes);
        memcpy(to, piece.data, piece.size);
    }
}

static inline void unpack(Cursor *cursor, const char *from, size_t bytes) {
    for (Span piece; bytes; from += piece.size, bytes -= piece.size) {
        piece = take(cursor, bytes);
        memcpy(piece.data, from, piece.size);
    }
}
