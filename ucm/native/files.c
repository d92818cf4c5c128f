/* Opens, reads or writes, and closes in one call, so that a worker takes the GIL once and not three times. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "native.h"

#define SECTOR_BYTES 4096

#if defined(__x86_64__)
#include <immintrin.h>

/* A write into a buffer that a core has read must first take each line from that core's cache. Between the dies of
 * an AMD processor that is slow: a virtual drive's reads lost a third of their speed. */
__attribute__((target("clflushopt"))) static void drop_from_cache(uint8_t *buffer, size_t bytes) {
    if (__builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f")) /* those from Zen 4 on, as measured */
        for (size_t at = 0; at < bytes; at += LINE_BYTES) _mm_clflushopt(buffer + at);
}
#else
#define drop_from_cache(buffer, bytes) ((void)0)
#endif

int64_t transfer_file(const char *path, int flags, uint8_t *buffer, size_t bytes, int64_t offset) {
    int descriptor = open(path, flags | O_CLOEXEC);
    if (descriptor < 0) return -errno;
    bool writing = (flags & O_ACCMODE) == O_WRONLY;
    if (flags & O_DIRECT && !writing) drop_from_cache(buffer, bytes);
    int64_t done = 0;
    while ((size_t)done < bytes) {
        ssize_t moved = writing ? pwrite(descriptor, buffer + done, bytes - done, offset + done)
                                : pread(descriptor, buffer + done, bytes - done, offset + done);
        if (moved < 0 && errno == EINTR) continue;
        done = moved < 0 ? -errno : done + moved;
        /* A read that ends inside a sector has met the end of the file, and direct I/O refuses to go on there. */
        if (moved <= 0 || (!writing && moved % SECTOR_BYTES)) break;
    }
    close(descriptor);
    return done;
}
