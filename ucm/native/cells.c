/* A cell is one page as it lies on a disk:  page | zeros | tag (8) | zeros (4) | CRC-32C of all before (4). */
#include <string.h>

#include "native.h"

#define TAG_FROM_END 16
#define CRC_FROM_END 4

void seal_cells(uint8_t *cells, const int64_t *sources, const uint64_t *tags, size_t count, size_t page_bytes,
                size_t cell_bytes) {
    for (size_t i = 0; i < count; i++) {
        uint8_t *cell = cells + i * cell_bytes;
        memcpy(cell, (const uint8_t *)sources[i], page_bytes);
        memset(cell + page_bytes, 0, cell_bytes - page_bytes);
        memcpy(cell + cell_bytes - TAG_FROM_END, &tags[i], sizeof tags[i]);
        uint32_t crc = crc32c(cell, cell_bytes - CRC_FROM_END);
        memcpy(cell + cell_bytes - CRC_FROM_END, &crc, sizeof crc);
    }
}

void check_cells(const int64_t *cells, const uint64_t *tags, size_t count, size_t cell_bytes, bool *intact) {
    for (size_t i = 0; i < count; i++) {
        const uint8_t *cell = (const uint8_t *)cells[i];
        uint32_t crc = crc32c(cell, cell_bytes - CRC_FROM_END);
        intact[i] = memcmp(cell + cell_bytes - CRC_FROM_END, &crc, sizeof crc) == 0 &&
                    memcmp(cell + cell_bytes - TAG_FROM_END, &tags[i], sizeof tags[i]) == 0;
    }
}
