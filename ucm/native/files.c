/* Opens, reads or writes, and closes in one call, so that a worker takes the GIL once and not three times. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "native.h"

#define SECTOR_BYTES 4096

int64_t transfer_file(const char *path, int flags, uint8_t *buffer, size_t bytes, int64_t offset) {
    int descriptor = open(path, flags | O_CLOEXEC);
    if (descriptor < 0) return -errno;
    bool writing = (flags & O_ACCMODE) == O_WRONLY;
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
