/* Runs a copy table, or lists its pieces for a DMA engine. Neighbours on both sides become one piece. */
#include <string.h>

#include "jobs.h"

#define LARGE_TABLE_BYTES (256 * 1024) /* a smaller one is likely to be in the cache, or wanted there */
#define LEAST_LONG_PIECE_BYTES 256
#define AHEAD_BYTES 2048

/* Hardware prefetch starts afresh on each scattered piece, so these loops run ahead into the next one. */
typedef void CopyPiece(Piece piece, Piece next);

static void copy_plainly(Piece piece, Piece next) {
    (void)next;
    memcpy((void *)piece.to, (const void *)piece.from, piece.bytes);
}

static CopyPiece *copy_long = copy_plainly;

#if defined(__x86_64__)
#include <immintrin.h>

static inline const void *ahead_of(uint64_t start, size_t at, size_t bytes, uint64_t next) {
    size_t wanted = at + (bytes < AHEAD_BYTES ? bytes : AHEAD_BYTES);
    return (const void *)(wanted < bytes ? start + wanted : next + wanted - bytes);
}

__attribute__((target("avx2,prfchw"), always_inline)) static inline void copy_lines(Piece piece, Piece next,
                                                                                  bool around_cache) {
    size_t at = -piece.to % LINE_BYTES;
    if (at) memcpy((void *)piece.to, (const void *)piece.from, at);
    for (; at + LINE_BYTES <= piece.bytes; at += LINE_BYTES) {
        __m256i *to = (__m256i *)(piece.to + at);
        const __m256i *from = (const __m256i *)(piece.from + at);
        __builtin_prefetch(ahead_of(piece.from, at, piece.bytes, next.from));
        __m256i low = _mm256_loadu_si256(from), high = _mm256_loadu_si256(from + 1);
        if (around_cache) {
            _mm256_stream_si256(to, low);
            _mm256_stream_si256(to + 1, high);
        } else {
            __builtin_prefetch(ahead_of(piece.to, at, piece.bytes, next.to), 1);
            _mm256_store_si256(to, low);
            _mm256_store_si256(to + 1, high);
        }
    }
    if (at < piece.bytes) memcpy((void *)(piece.to + at), (const void *)(piece.from + at), piece.bytes - at);
}

/* This leaves the model's data in the cache, and saves reading each line before it is overwritten. */
__attribute__((target("avx2,prfchw"))) static void copy_around_cache(Piece piece, Piece next) {
    copy_lines(piece, next, true);
}

__attribute__((target("avx2,prfchw"))) static void copy_through_cache(Piece piece, Piece next) {
    copy_lines(piece, next, false);
}

void copy_init(void) {
    if (__builtin_cpu_supports("avx2")) copy_long = copy_around_cache;
    /* A Skylake server's core has few streaming stores in flight. Ordinary ones were 15% faster. */
    if (__builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake")) copy_long = copy_through_cache;
}

void finish_stores(void) { _mm_sfence(); }
#else
void copy_init(void) {}
void finish_stores(void) {}
#endif

static inline Piece piece_at(const CopyTable *table, const Grid *packed, size_t layer, size_t block, size_t run) {
    uint64_t in_page = grid_at(&table->pages, layer, block) + table->run_offsets[run];
    uint64_t in_packed = grid_at(packed, layer, block) + run * table->run_bytes;
    if (table->to_pages) return (Piece){in_page, in_packed, table->run_bytes};
    return (Piece){in_packed, in_page, table->run_bytes};
}

static inline bool merge(Piece *piece, Piece next) {
    if (next.to != piece->to + piece->bytes || next.from != piece->from + piece->bytes) return false;
    piece->bytes += next.bytes;
    return true;
}

/* A piece is copied once the next is known. */
static inline void add_page(const CopyTable *table, const Grid *packed, size_t layer, size_t block, CopyPiece *copy,
                            Piece *pending) {
    for (size_t run = 0; run < table->runs; run++) {
        Piece next = piece_at(table, packed, layer, block, run);
        if (merge(pending, next)) continue;
        if (pending->bytes) copy(*pending, next);
        *pending = next;
    }
}

void copy_tile(const CopyTable *table, Tile tile, const Cells *cells) {
    if (ucm_seams.before_copy) ucm_seams.before_copy(table->to_pages);
    size_t table_bytes = table->pages.layers * table->pages.blocks * table->runs * table->run_bytes;
    bool is_long = table->run_bytes >= LEAST_LONG_PIECE_BYTES && table_bytes >= LARGE_TABLE_BYTES;
    CopyPiece *copy = is_long ? copy_long : copy_plainly;
    size_t last_layer = tile.layer + tile.layers, last_block = tile.block + tile.blocks;
    Piece pending = {0};
    /* Follow the packed side: a disk keeps a layer's pages together, and memory keeps a block's. */
    if (cells) {
        for (size_t layer = tile.layer; layer < last_layer; layer++)
            for (size_t block = tile.block; block < last_block; block++)
                if (check_cell(cells, layer, block)) add_page(table, &cells->pages, layer, block, copy, &pending);
    } else {
        for (size_t block = tile.block; block < last_block; block++)
            for (size_t layer = tile.layer; layer < last_layer; layer++)
                add_page(table, &table->packed, layer, block, copy, &pending);
    }
    if (pending.bytes) copy(pending, pending);
    finish_stores();
}

size_t list_pieces(const CopyTable *table, uint64_t seam_bytes, uint64_t *columns, size_t capacity) {
    size_t count = 0;
    Piece last = {0};
    for (size_t block = 0; block < table->pages.blocks; block++)
        for (size_t layer = 0; layer < table->pages.layers; layer++)
            for (size_t run = 0; run < table->runs; run++)
                for (Piece rest = piece_at(table, &table->packed, layer, block, run); rest.bytes;) {
                    uint64_t past_seam = (table->to_pages ? rest.from : rest.to) % seam_bytes;
                    Piece next = rest;
                    if (next.bytes > seam_bytes - past_seam) next.bytes = seam_bytes - past_seam;
                    rest = (Piece){rest.to + next.bytes, rest.from + next.bytes, rest.bytes - next.bytes};
                    if (!past_seam || !merge(&last, next)) {
                        if (count++ == capacity) return count;
                        last = next;
                    }
                    columns[count - 1] = last.to;
                    columns[capacity + count - 1] = last.from;
                    columns[2 * capacity + count - 1] = last.bytes;
                }
    return count;
}
