/* Reads and writes the cells of a segment. docs/disk-format.md draws both of its layouts. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "jobs.h"

#define HUGE_PAGE_BYTES (2 << 20)
#define WRITE_BYTES (2 << 20)

static inline uint64_t sector_below(uint64_t offset) { return offset & -SECTOR_BYTES; }
static inline uint64_t sector_above(uint64_t offset) { return sector_below(offset + SECTOR_BYTES - 1); }
static inline uint64_t smaller(uint64_t one, uint64_t other) { return one < other ? one : other; }
static inline uint64_t larger(uint64_t one, uint64_t other) { return one > other ? one : other; }

/* In huge pages, so that one direct read is one DMA segment. */
static bool fit(Buffer *buffer, size_t bytes) {
    if (bytes <= buffer->size) return true;
    free(buffer->bytes);
    *buffer = (Buffer){0};
    size_t size = larger(bytes, HUGE_PAGE_BYTES + HUGE_PAGE_BYTES / 8);
    if (posix_memalign((void **)&buffer->bytes, HUGE_PAGE_BYTES, size)) return false;
    madvise(buffer->bytes, size, MADV_HUGEPAGE);
    buffer->size = size;
    return true;
}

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

typedef struct {
    uint64_t start, end;
} Range;

static Range sectors_of(const Grid *offsets, Tile tile, size_t bytes) {
    uint64_t last = grid_at(offsets, tile.layer + tile.layers - 1, offsets->blocks - 1);
    return (Range){sector_below(grid_at(offsets, tile.layer, 0)), sector_above(last + bytes)};
}

static bool is_in_place(const Stored *stored) { return stored->has_trailers_apart && stored->memory.blocks; }

/* Pages go to their own places, and what lies between them to `base` plus its offset. */
static void add_pages_in_place(Transfer *transfer, const Stored *stored, Tile tile, uint64_t at, uint64_t base) {
    for (size_t layer = tile.layer; layer < tile.layer + tile.layers; layer++)
        for (size_t block = 0; block < tile.blocks; block++) {
            uint64_t offset = grid_at(&stored->cells.pages, layer, block);
            if (at < offset) transfer_add(transfer, at, base + at, offset - at);
            transfer_add(transfer, offset, grid_at(&stored->memory, layer, block), stored->cells.page_bytes);
            at = offset + stored->cells.page_bytes;
        }
}

/* The buffer mirrors the file, except that a long way from the trailers to the pages is left out. */
int read_tile(const Stored *stored, Tile tile, Buffer *buffer, Cells *arrived) {
    const Cells *cells = &stored->cells;
    size_t page_bytes = padded_bytes(cells->page_bytes), trailer_bytes = 0;
    Range trailers = sectors_of(&cells->trailers, tile, TRAILER_BYTES);
    Range main = sectors_of(&cells->pages, tile, page_bytes);
    if (trailers.end + stored->most_gap_bytes < main.start) trailer_bytes = trailers.end - trailers.start;
    else main = (Range){smaller(main.start, trailers.start), larger(main.end, trailers.end)};
    if (!fit(buffer, trailer_bytes + main.end - main.start)) return ENOMEM;
    *arrived = *cells;
    arrived->pages.base = arrived->trailers.base = (uint64_t)buffer->bytes + trailer_bytes - main.start;

    Transfer transfer;
    transfer_begin(&transfer, stored->file, false);
    if (trailer_bytes) {
        arrived->trailers.base = (uint64_t)buffer->bytes - trailers.start;
        transfer_add(&transfer, trailers.start, (uint64_t)buffer->bytes, trailer_bytes);
    }
    if (is_in_place(stored)) {
        add_pages_in_place(&transfer, stored, tile, main.start, arrived->pages.base);
        arrived->pages = stored->memory;
    } else {
        drop_from_cache(buffer->bytes + trailer_bytes, main.end - main.start);
        transfer_add(&transfer, main.start, arrived->pages.base + main.start, main.end - main.start);
    }
    int error = transfer_end(&transfer);
    if (error == EMFILE || error == ENFILE || error == ENOMEM) return error; /* which says nothing about the file */

    /* Beyond a cut, the memory still holds what an earlier read left. */
    size_t last = tile.layer + tile.layers - 1;
    for (size_t block = 0; block < tile.blocks; block++) {
        uint64_t end = larger(grid_at(&cells->pages, last, block) + page_bytes,
                              grid_at(&cells->trailers, last, block) + TRAILER_BYTES);
        if (error || end > transfer.cut_at) cells->intact[block] = false;
    }
    return !stored->key || decrypt_tile(stored, tile, arrived) ? 0 : ENOMEM;
}

/* Small pages lie between their trailers, where direct I/O cannot scatter them. So they are copied to their places. */
void keep_tile(const Stored *stored, Tile tile, const Cells *arrived) {
    static const int64_t start = 0;
    if (!stored->memory.blocks || is_in_place(stored)) return;
    CopyTable table = {arrived->pages, stored->memory, &start, 1, arrived->page_bytes, false};
    copy_tile(&table, tile, NULL);
}

static size_t layers_per_write(const Stored *stored) {
    return larger(1, WRITE_BYTES / (stored->memory.blocks * stored->cells.page_bytes));
}

/* The segment's cells, counted from the first one. */
static uint64_t cells_bytes(const Stored *stored) {
    return stored->memory.layers * stored->memory.blocks * (padded_bytes(stored->cells.page_bytes) + TRAILER_BYTES);
}

static uint64_t bytes_per_write(const Stored *stored) {
    return larger(WRITE_BYTES, 4 * sector_above(stored->cells.page_bytes));
}

size_t count_writes(const Stored *stored) {
    if (stored->has_trailers_apart) return (stored->memory.layers - 1) / layers_per_write(stored) + 1;
    return (cells_bytes(stored) - 1) / bytes_per_write(stored) + 1;
}

/* Only the trailers go through the buffer. */
static bool add_layers(Transfer *transfer, const Stored *stored, size_t number, Buffer *buffer) {
    const Cells *cells = &stored->cells;
    size_t first = number * layers_per_write(stored), blocks = stored->memory.blocks;
    size_t layers = smaller(layers_per_write(stored), stored->memory.layers - first);
    size_t table_bytes = sector_above(blocks * TRAILER_BYTES);
    if (!fit(buffer, layers * table_bytes)) return false;
    memset(buffer->bytes, 0, layers * table_bytes);
    for (size_t layer = first; layer < first + layers; layer++) {
        uint8_t *table = buffer->bytes + (layer - first) * table_bytes;
        for (size_t block = 0; block < blocks; block++) {
            const uint8_t *page = (const uint8_t *)grid_at(&stored->memory, layer, block);
            uint64_t tag = grid_at(&cells->tags, layer, block);
            seal_trailer(table + block * TRAILER_BYTES, TRAILER_BYTES, page, cells->page_bytes, tag);
        }
        transfer_add(transfer, grid_at(&cells->trailers, layer, 0), (uint64_t)table, table_bytes);
        for (size_t block = 0; block < blocks; block++)
            transfer_add(transfer, grid_at(&cells->pages, layer, block), grid_at(&stored->memory, layer, block),
                         cells->page_bytes);
    }
    return true;
}

/* The pages go through the buffer too, a few at a time, since one layer may be a whole segment. */
static bool add_encrypted_layers(Transfer *transfer, const Stored *stored, size_t number, Buffer *buffer,
                                 Cipher *cipher) {
    const Cells *cells = &stored->cells;
    size_t first = number * layers_per_write(stored), blocks = stored->memory.blocks, page_bytes = cells->page_bytes;
    size_t layers = smaller(layers_per_write(stored), stored->memory.layers - first);
    size_t table_bytes = sector_above(blocks * TRAILER_BYTES), most_pages = larger(1, WRITE_BYTES / page_bytes);
    if (!fit(buffer, layers * table_bytes + most_pages * page_bytes)) return false;
    memset(buffer->bytes, 0, layers * table_bytes);
    uint8_t *pages = buffer->bytes + layers * table_bytes;
    for (size_t layer = first; layer < first + layers; layer++) {
        uint8_t *table = buffer->bytes + (layer - first) * table_bytes;
        for (size_t start = 0; start < blocks; start += most_pages) {
            size_t count = smaller(most_pages, blocks - start);
            uint8_t *page = pages + (layer - first) * count * page_bytes; /* several layers come only if they all fit */
            for (size_t block = start; block < start + count; block++)
                if (!encrypt_cell(cipher, stored, layer, block, page + (block - start) * page_bytes,
                                  table + block * TRAILER_BYTES))
                    return false;
            bool is_table_full = start + count == blocks;
            if (is_table_full) transfer_add(transfer, grid_at(&cells->trailers, layer, 0), (uint64_t)table, table_bytes);
            transfer_add(transfer, grid_at(&cells->pages, layer, start), (uint64_t)page, count * page_bytes);
            if (!is_table_full) transfer_flush(transfer);
        }
    }
    return true;
}

/* A cell that lies across the border of two writes is sealed by both. */
static bool add_cells(Transfer *transfer, const Stored *stored, size_t number, Buffer *buffer, Cipher *cipher) {
    const Cells *cells = &stored->cells;
    size_t cell_bytes = padded_bytes(cells->page_bytes) + TRAILER_BYTES, blocks = stored->memory.blocks;
    uint64_t start = number * bytes_per_write(stored);
    uint64_t end = smaller(start + bytes_per_write(stored), cells_bytes(stored));
    size_t lead_bytes = sector_above(start % cell_bytes), bytes = sector_above(end) - start;
    if (!fit(buffer, lead_bytes + bytes + cell_bytes)) return false;
    uint8_t *written = buffer->bytes + lead_bytes;
    for (size_t cell = start / cell_bytes; cell * cell_bytes < end; cell++) {
        size_t layer = cell / blocks, block = cell % blocks;
        if (block + 1 < blocks) prefetch_start((uint8_t *)grid_at(&stored->memory, layer, block + 1));
        uint8_t *place = written + (int64_t)(cell * cell_bytes - start);
        if (!cipher)
            seal_cell(place, (uint8_t *)grid_at(&stored->memory, layer, block), cells->page_bytes,
                      grid_at(&cells->tags, layer, block));
        else if (!encrypt_cell(cipher, stored, layer, block, place, place + cell_bytes - TRAILER_BYTES))
            return false;
    }
    memset(written + (end - start), 0, bytes - (end - start));
    transfer_add(transfer, grid_at(&cells->pages, 0, 0) + start, (uint64_t)written, bytes);
    return true;
}

int write_piece(const Stored *stored, size_t number, Buffer *buffer) {
    Cipher *cipher = NULL;
    if (stored->key && !(cipher = cipher_new(stored->key, true))) return ENOMEM;
    Transfer transfer;
    transfer_begin(&transfer, stored->file, true);
    bool has_memory;
    if (!stored->has_trailers_apart) has_memory = add_cells(&transfer, stored, number, buffer, cipher);
    else if (cipher) has_memory = add_encrypted_layers(&transfer, stored, number, buffer, cipher);
    else has_memory = add_layers(&transfer, stored, number, buffer);
    int error = transfer_end(&transfer);
    cipher_free(cipher);
    return has_memory ? error : ENOMEM;
}
