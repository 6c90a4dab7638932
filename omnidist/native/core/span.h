/* Reads and writes a list of spans of memory as if it were one stream of bytes. */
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

typedef struct {
    Cursor cursor;
    size_t left; /* the number of bytes from the cursor to the end */
} Stream;

static inline Stream stream_of(const Span *span) { return (Stream){{span, 0}, span->size}; }

static inline size_t min_size(size_t a, size_t b) { return a < b ? a : b; }

/* Copies like memcpy. On AMD's Zen, glibc's long copy takes four times as long if the target lies a
 * few bytes further into its page than the source, as malloc's blocks often do. That case is split
 * into short copies, which use other instructions. */
static inline void copy_bytes(char *to, const char *from, size_t bytes) {
    const size_t limit = ((size_t)to - (size_t)from - 1) % 4096 < 31 ? 2048 : bytes;
    for (size_t at = 0; at < bytes; at += limit) {
        size_t length = min_size(limit, bytes - at);
        __asm__("" : "+r"(length)); /* Hides the length, or the compiler inlines a slow copy. */
        memcpy(to + at, from + at, length);
    }
}

/* Returns the next contiguous piece, of at most `limit` bytes. There must be bytes left. */
static inline Span cursor_next(Cursor *cursor, size_t limit) {
    while (cursor->offset == cursor->span->size) *cursor = (Cursor){cursor->span + 1, 0};
    Span piece = {cursor->span->data + cursor->offset, min_size(limit, cursor->span->size - cursor->offset)};
    cursor->offset += piece.size;
    return piece;
}

static inline void cursor_skip(Cursor *cursor, size_t bytes) {
    while (bytes) bytes -= cursor_next(cursor, bytes).size;
}

static inline void cursor_pack(Cursor *cursor, char *to, size_t bytes) {
    for (Span piece; bytes; to += piece.size, bytes -= piece.size) {
        piece = cursor_next(cursor, bytes);
        copy_bytes(to, piece.data, piece.size);
    }
}

static inline void cursor_unpack(Cursor *cursor, const char *from, size_t bytes) {
    for (Span piece; bytes; from += piece.size, bytes -= piece.size) {
        piece = cursor_next(cursor, bytes);
        if (piece.data != from) copy_bytes(piece.data, from, piece.size);
    }
}
