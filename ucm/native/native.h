/* The loops that would be too slow in Python. Only the files named bind_*.c know the interpreter. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "keys and the disk format are little-endian"
#endif

#define LINE_BYTES 64

/* Hardware prefetch starts afresh on each scattered run, so the start of the next one is asked for early. */
static inline void prefetch_start(const uint8_t *run) {
    for (size_t at = 0; at < 8 * LINE_BYTES; at += LINE_BYTES) __builtin_prefetch(run + at);
}

/* crc32c.c */
void crc32c_init(void);
bool crc32c_has_instruction(void);
uint32_t crc32c(const uint8_t *data, size_t bytes);
uint32_t crc32c_extend(uint32_t crc, const uint8_t *data, size_t bytes);

static inline uint32_t crc32c_times_x(uint32_t state) { return (state >> 1) ^ (state & 1 ? 0x82F63B78u : 0); }

/* crc32c_fold.c: adds as many leading bytes to the state as this processor can fold, and returns how many. */
void crc32c_fold_init(void);
size_t crc32c_fold(uint32_t *state, const uint8_t *data, size_t bytes);

/* One number for each layer and block, as the sum of three parts. */
typedef struct {
    const uint64_t *by_layer, *by_block;
    size_t layers, blocks;
    uint64_t base;
} Grid;

static inline uint64_t grid_at(const Grid *grid, size_t layer, size_t block) {
    return grid->base + grid->by_layer[layer] + grid->by_block[block];
}

/* A rectangle of a grid: what one thread does at a time. */
typedef struct {
    size_t layer, layers, block, blocks;
} Tile;

static inline Tile whole(const Grid *grid) { return (Tile){0, grid->layers, 0, grid->blocks}; }

/* cells.c: a cell is a page, padded to a whole number of trailers, and its trailer. The two may lie apart. */
#define TRAILER_BYTES 16

static inline size_t padded_bytes(size_t page_bytes) { return (page_bytes + TRAILER_BYTES - 1) & -TRAILER_BYTES; }

/* A cell that fails clears its block's `intact`, and such a block's cells are not looked at again. */
typedef struct {
    Grid pages, trailers, tags;
    size_t page_bytes;
    bool *intact;
    bool are_checked; /* by their decryption, so `intact` says all */
} Cells;

void seal_trailer(uint8_t *trailer, size_t trailer_bytes, const uint8_t *page, size_t page_bytes, uint64_t tag);
void seal_cell(uint8_t *cell, const uint8_t *page, size_t page_bytes, uint64_t tag);
void seal_cells(uint8_t *cells, const Grid *pages, const Grid *tags, size_t page_bytes);
bool check_cell(const Cells *cells, size_t layer, size_t block);
void check_cells(const Cells *cells, Tile tile);

/* copy.c: one side of a copy is packed, the other is runs at the same offsets in every page. */
typedef struct {
    Grid pages, packed;
    const int64_t *run_offsets;
    size_t runs, run_bytes;
    bool to_pages;
} CopyTable;

typedef struct {
    uint64_t to, from, bytes;
} Piece;

void copy_init(void);
void finish_stores(void);
/* With cells, those are the packed side, and each is copied only after it has passed. */
void copy_tile(const CopyTable *table, Tile tile, const Cells *cells);
/* Fills three columns of `capacity` numbers. No piece crosses a multiple of `seam_bytes` on the packed side. */
size_t list_pieces(const CopyTable *table, uint64_t seam_bytes, uint64_t *columns, size_t capacity);

/* rows.c: loops over the index's columns. */
typedef struct {
    const uint8_t *tiers;
    const int32_t *family_ids;
    size_t rows;
} Holdings;

size_t stored_prefix(const Holdings *all, const int32_t *rows, size_t count, int32_t family_id, uint8_t reachable,
                     uint8_t *fastest);
bool are_page_ids(const int64_t *ids, size_t count, int64_t page_count, bool distinct);

/* sockets.c: goes on after the first `sent` bytes. Returns how many more were sent, or minus the error's number. */
int64_t send_cells(int descriptor, const Grid *pages, const Grid *tags, size_t page_bytes, size_t sent);

/* key_table.c: `slots` holds row numbers, 0 for none; `keys[row]` is that row's key. */
typedef struct {
    uint64_t words[4];
} Key;

typedef struct {
    int32_t *slots;
    size_t mask;
    Key *keys;
    uint64_t seed;
} KeyTable;

void key_table_find(const KeyTable *table, const Key *wanted, size_t count, int32_t *rows);
size_t key_table_intern(KeyTable *table, const Key *wanted, size_t count, const int32_t *spare, int32_t *rows);
void key_table_remove(KeyTable *table, const int32_t *rows, size_t count);

/* summaries.c: `bytes` is [blocks, heads, summary_bytes], queries [heads, group, dim],
 * logits [blocks, heads, group]. */
typedef struct {
    const uint8_t *bytes;
    size_t blocks, heads, group, dim, tokens, summary_bytes;
} Summaries;

/* False, with nothing done, on other processors and at unusual sizes. */
bool score_summaries(const Summaries *all, const float *queries, float *logits);

/* attention.c: a page is [tokens, 2 * dim], `ids` is [heads, count], and each head's last page is filled in part. */
typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Number;

static inline size_t number_bytes(Number number) { return number == FLOAT32 ? 4 : 2; }

typedef struct {
    const uint8_t *bytes;
    const int64_t *ids;
    size_t heads, count, group, dim, tokens, last_tokens;
    Number number;
} Pages;

/* The queries are scaled. They and the outputs are [heads, group, dim]. False as for `score_summaries`. */
bool attend_pages(const Pages *all, const float *queries, float *outputs);
