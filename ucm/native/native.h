/* The loops that would be too slow in Python. Only module.c knows the interpreter. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "keys and the disk format are little-endian"
#endif

/* crc32c.c */
void crc32c_init(void);
bool crc32c_has_instruction(void);
uint32_t crc32c(const uint8_t *data, size_t bytes);

/* copy.c: one side of a copy is packed, the other is runs at the same offsets in every page. */
typedef struct {
    const int64_t *pages, *packed, *run_offsets;
    size_t count, runs, run_bytes;
    bool to_pages;
} CopyTable;

void copy_table(const CopyTable *table);

/* cells.c */
void seal_cells(uint8_t *cells, const int64_t *sources, const uint64_t *tags, size_t count, size_t page_bytes,
                size_t cell_bytes);
void check_cells(const int64_t *cells, const uint64_t *tags, size_t count, size_t cell_bytes, bool *intact);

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
