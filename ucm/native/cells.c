/* A cell is one page as a disk or a socket has it:  page | zeros | tag (8) | zeros (4) | CRC-32C of all before (4). */
#include <string.h>

#include "jobs.h"

#define CRC_BYTES 4

void seal_trailer(uint8_t *trailer, size_t trailer_bytes, const uint8_t *page, size_t page_bytes, uint64_t tag) {
    memset(trailer, 0, trailer_bytes);
    memcpy(trailer + trailer_bytes - TRAILER_BYTES, &tag, sizeof tag);
    uint32_t crc = crc32c_extend(crc32c(page, page_bytes), trailer, trailer_bytes - CRC_BYTES);
    memcpy(trailer + trailer_bytes - CRC_BYTES, &crc, sizeof crc);
}

void seal_cell(uint8_t *cell, const uint8_t *page, size_t page_bytes, uint64_t tag) {
    seal_trailer(cell + page_bytes, padded_bytes(page_bytes) - page_bytes + TRAILER_BYTES, page, page_bytes, tag);
    memcpy(cell, page, page_bytes); /* the checksum has brought it into the cache */
}

void seal_cells(uint8_t *cells, const Grid *pages, const Grid *tags, size_t page_bytes) {
    for (size_t layer = 0; layer < pages->layers; layer++)
        for (size_t block = 0; block < pages->blocks; block++) {
            seal_cell(cells, (const uint8_t *)grid_at(pages, layer, block), page_bytes, grid_at(tags, layer, block));
            cells += padded_bytes(page_bytes) + TRAILER_BYTES;
        }
}

bool is_sound(const uint8_t *page, size_t bytes, const uint8_t *trailer, uint64_t tag) {
    uint32_t crc = crc32c_extend(crc32c(page, bytes), trailer, TRAILER_BYTES - CRC_BYTES);
    return !memcmp(trailer + TRAILER_BYTES - CRC_BYTES, &crc, sizeof crc) && !memcmp(trailer, &tag, sizeof tag);
}

bool check_cell(const Cells *cells, size_t layer, size_t block) {
    if (!cells->intact[block]) return false;
    if (cells->are_checked) return true;
    const uint8_t *page = (const uint8_t *)grid_at(&cells->pages, layer, block);
    const uint8_t *trailer = (const uint8_t *)grid_at(&cells->trailers, layer, block);
    if (ucm_seams.is_sound(page, padded_bytes(cells->page_bytes), trailer, grid_at(&cells->tags, layer, block)))
        return true;
    /* Other threads check other layers of the block, so only a failure is ever written. */
    cells->intact[block] = false;
    return false;
}

void check_cells(const Cells *cells, Tile tile) {
    for (size_t layer = tile.layer; layer < tile.layer + tile.layers; layer++)
        for (size_t block = tile.block; block < tile.block + tile.blocks; block++) check_cell(cells, layer, block);
}
