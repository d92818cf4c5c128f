/* Runs a copy table on the calling thread. */
#include <string.h>

#include "native.h"

/* A table this large would only push the model's data out of the cache, so its stores go around the cache.
 * That also saves reading each destination line before it is overwritten. */
#define STREAM_TABLE_BYTES (256 * 1024)
#define STREAM_RUN_BYTES 256

#if defined(__x86_64__)
#include <immintrin.h>

#define CAN_STREAM() __builtin_cpu_supports("avx2")
#define FINISH_STREAMING() _mm_sfence()

__attribute__((target("avx2"))) static inline void stream_line(uint8_t *to, const uint8_t *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from), high = _mm256_loadu_si256((const __m256i *)from + 1);
    _mm256_stream_si256((__m256i *)to, low);
    _mm256_stream_si256((__m256i *)to + 1, high);
}

__attribute__((target("avx2"))) static void stream_run(uint8_t *to, const uint8_t *from, size_t bytes,
                                                       const uint8_t *next) {
    if (next != from + bytes) prefetch_start(next);
    size_t at = -(uintptr_t)to % LINE_BYTES;
    if (at) memcpy(to, from, at);
    for (; at + LINE_BYTES <= bytes; at += LINE_BYTES) stream_line(to + at, from + at);
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}
#else
#define CAN_STREAM() false
#define FINISH_STREAMING()
#define stream_run(to, from, bytes, next) ((void)(next), memcpy(to, from, bytes))
#endif

typedef struct {
    size_t layer, block;
} Place;

static inline uint8_t *run_address(const CopyTable *table, bool in_page, Place page, size_t run) {
    return in_page ? (uint8_t *)grid_at(&table->pages, page.layer, page.block) + table->run_offsets[run]
                   : (uint8_t *)grid_at(&table->packed, page.layer, page.block) + run * table->run_bytes;
}

static inline void copy_page(const CopyTable *table, Place page, Place after, bool stream) {
    bool to_pages = table->to_pages;
    for (size_t run = 0; run < table->runs; run++) {
        uint8_t *to = run_address(table, to_pages, page, run);
        const uint8_t *from = run_address(table, !to_pages, page, run);
        bool last = run + 1 == table->runs;
        const uint8_t *next = run_address(table, !to_pages, last ? after : page, last ? 0 : run + 1);
        if (stream) stream_run(to, from, table->run_bytes, next);
        else memcpy(to, from, table->run_bytes);
    }
}

void copy_table(const CopyTable *table, const Check *check) {
    size_t layers = table->pages.layers, blocks = table->pages.blocks, bytes = table->run_bytes;
    size_t count = layers * blocks;
    bool stream = bytes >= STREAM_RUN_BYTES && count * table->runs * bytes >= STREAM_TABLE_BYTES && CAN_STREAM();
    /* Follow the packed side: a disk keeps a layer's pages together, and memory keeps a block's. */
    Place page = {0, 0};
    for (size_t done = 1; done <= count; done++) {
        Place after = page;
        if (done < count) after = check ? (Place){done / blocks, done % blocks} : (Place){done % layers, done / layers};
        if (!check || check_cell(&table->packed, check, page.layer, page.block)) copy_page(table, page, after, stream);
        page = after;
    }
    FINISH_STREAMING();
}
