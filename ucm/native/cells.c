/* A cell is one page as it lies on a disk:  page | zeros | tag (8) | zeros (4) | CRC-32C of all before (4). */
#include <string.h>

#include "native.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#define TAG_FROM_END 16
#define CRC_FROM_END 4
#define WORD_BYTES 16 /* a cell is a whole number of these */

void seal_trailer(uint8_t *trailer, size_t trailer_bytes, const uint8_t *page, size_t page_bytes, uint64_t tag) {
    memset(trailer, 0, trailer_bytes);
    memcpy(trailer + trailer_bytes - TAG_FROM_END, &tag, sizeof tag);
    uint32_t crc = crc32c_extend(crc32c(page, page_bytes), trailer, trailer_bytes - CRC_FROM_END);
    memcpy(trailer + trailer_bytes - CRC_FROM_END, &crc, sizeof crc);
}

/* Only a drive reads these bytes, so they go around the cache. */
static inline void stream_words(uint8_t *to, const uint8_t *from, size_t bytes) {
#if defined(__x86_64__)
    if ((uintptr_t)to % WORD_BYTES == 0) {
        for (size_t at = 0; at < bytes; at += WORD_BYTES)
            _mm_stream_si128((__m128i *)(to + at), _mm_loadu_si128((const __m128i *)(from + at)));
        return;
    }
#endif
    memcpy(to, from, bytes);
}

void seal_cells(uint8_t *cells, const int64_t *sources, const uint64_t *tags, size_t count, size_t page_bytes,
                size_t cell_bytes) {
    size_t odd_bytes = page_bytes % WORD_BYTES, whole_bytes = page_bytes - odd_bytes;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *page = (const uint8_t *)sources[i];
        uint8_t *cell = cells + i * cell_bytes, end[2 * WORD_BYTES];
        if (i + 1 < count) prefetch_start((const uint8_t *)sources[i + 1]);
        memcpy(end, page + whole_bytes, odd_bytes);
        seal_trailer(end + odd_bytes, cell_bytes - page_bytes, page, page_bytes, tags[i]);
        stream_words(cell, page, whole_bytes);
        stream_words(cell + whole_bytes, end, cell_bytes - whole_bytes);
    }
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

bool check_cell(const Grid *cells, const Check *check, size_t layer, size_t block) {
    if (!check->intact[block]) return false;
    const uint8_t *cell = (const uint8_t *)grid_at(cells, layer, block), *end = cell + check->cell_bytes;
    uint64_t tag = grid_at(&check->tags, layer, block);
    uint32_t crc = crc32c(cell, check->cell_bytes - CRC_FROM_END);
    return check->intact[block] =
               memcmp(end - CRC_FROM_END, &crc, sizeof crc) == 0 && memcmp(end - TAG_FROM_END, &tag, sizeof tag) == 0;
}

void check_cells(const Grid *cells, const Check *check) {
    for (size_t layer = 0; layer < cells->layers; layer++)
        for (size_t block = 0; block < cells->blocks; block++) check_cell(cells, check, layer, block);
}
