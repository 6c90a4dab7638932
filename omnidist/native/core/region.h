/* Reads, writes and frees regions of a sparse file in memory. A region is far longer than any machine's memory, and
 * offsets in it wrap around. A page takes memory only from its first write until it is punched out. Needs
 * _GNU_SOURCE. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

#include "span.h"

#define REGION_BYTES ((uint64_t)1 << 40)

typedef enum { READ, WRITE, PUNCH } Access;

static inline uint64_t page_floor(uint64_t at) { return at - at % (uint64_t)getpagesize(); }

/* Reads, writes or frees the bytes from `at`. Returns 0 or an errno. PUNCH ignores `span.data`. */
static inline int access_region(int fd, uint64_t region, uint64_t at, Span span, Access access) {
    for (size_t done = 0; done < span.size;) {
        uint64_t within = (at + done) % REGION_BYTES;
        off_t offset = (off_t)(region * REGION_BYTES + within);
        ssize_t count = (ssize_t)min_size(span.size - done, REGION_BYTES - within);
        if (access == READ) count = pread(fd, span.data + done, (size_t)count, offset);
        else if (access == WRITE) count = pwrite(fd, span.data + done, (size_t)count, offset);
        else if (fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, count)) count = -1;
        if (count > 0) done += (size_t)count;
        else if (!count || errno != EINTR) return count ? errno : EIO;
    }
    return 0;
}

static inline void punch_hole(int fd, uint64_t region, uint64_t from, uint64_t to) {
    access_region(fd, region, from, (Span){NULL, to - from}, PUNCH); /* Failing only wastes memory. */
}
