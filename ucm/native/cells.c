/* A cell is one page as it lies on a disk:  page | zeros | tag (8) | zeros (4) | CRC-32C of all before (4). */
#include <string.h>

#include "native.h"

#define TAG_FROM_END 16
#define CRC_FROM_END 4

void seal_trailer(uint8_t *trailer, size_t trailer_bytes, const uint8_t *page, size_t page_bytes, uint64_t tag) {
    memset(trailer, 0, trailer_bytes);
    memcpy(trailer + trailer_bytes - TAG_FROM_END, &tag, sizeof tag);
    uint32_t crc = crc32c_extend(crc32c(page, page_bytes), trailer, trailer_bytes - CRC_FROM_END);
    memcpy(trailer + trailer_bytes - CRC_FROM_END, &crc, sizeof crc);
}

void seal_cells(uint8_t *cells, const int64_t *sources, const uint64_t *tags, size_t count, size_t page_bytes,
                size_t cell_bytes) {
    for (size_t i = 0; i < count; i++) {
        uint8_t *cell = cells + i * cell_bytes;
        memcpy(cell, (const uint8_t *)sources[i], page_bytes);
        seal_trailer(cell + page_bytes, cell_bytes - page_bytes, cell, page_bytes, tags[i]);
    }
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
