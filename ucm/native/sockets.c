/* Sends pages as cells without copying them first. The checksum brings each into the cache for the kernel's copy. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "native.h"

#define MAX_TRAILER_BYTES 32
#define GROUP_CELLS 128
#define GROUP_BYTES (512 * 1024)

int64_t send_cells(int descriptor, const Grid *pages, const Grid *tags, size_t page_bytes, size_t sent) {
    size_t cell_bytes = padded_bytes(page_bytes) + TRAILER_BYTES;
    size_t count = pages->layers * pages->blocks, trailer_bytes = cell_bytes - page_bytes, before = sent;
    while (sent < count * cell_bytes) {
        uint8_t trailers[GROUP_CELLS][MAX_TRAILER_BYTES];
        struct iovec parts[2 * GROUP_CELLS], *first = parts;
        size_t start = sent / cell_bytes, cells = 0;
        for (; start + cells < count && cells < GROUP_CELLS && cells * cell_bytes < GROUP_BYTES; cells++) {
            size_t layer = (start + cells) / pages->blocks, block = (start + cells) % pages->blocks;
            uint8_t *page = (uint8_t *)grid_at(pages, layer, block);
            seal_trailer(trailers[cells], trailer_bytes, page, page_bytes, grid_at(tags, layer, block));
            parts[2 * cells] = (struct iovec){page, page_bytes};
            parts[2 * cells + 1] = (struct iovec){trailers[cells], trailer_bytes};
        }
        size_t skip = sent % cell_bytes;
        if (skip >= page_bytes) skip -= first++->iov_len;
        first->iov_base = (uint8_t *)first->iov_base + skip;
        first->iov_len -= skip;
        struct msghdr message = {.msg_iov = first, .msg_iovlen = parts + 2 * cells - first};
        ssize_t moved = sendmsg(descriptor, &message, MSG_NOSIGNAL);
        if (moved < 0 && errno == EINTR) continue;
        if (moved < 0) return sent > before ? (int64_t)(sent - before) : -errno;
        sent += moved;
    }
    return sent - before;
}
