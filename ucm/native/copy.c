/* Runs a copy table on the calling thread. */
#include <string.h>

#include "native.h"

#define LINE_BYTES 64

/* A table this large would only push the model's data out of the cache, so its stores go around the cache.
 * That also saves reading each destination line before it is overwritten. */
#define STREAM_TABLE_BYTES (256 * 1024)
#define STREAM_RUN_BYTES 256

/* Hardware prefetch starts afresh on each scattered run, so the copy loop fetches this far ahead itself. */
#define PREFETCH_BYTES 2048

#if defined(__x86_64__)
#include <immintrin.h>

#define CAN_STREAM() __builtin_cpu_supports("avx2")
#define FINISH_STREAMING() _mm_sfence()

__attribute__((target("avx2"))) static void stream_run(uint8_t *to, const uint8_t *from, size_t bytes,
                                                       const uint8_t *next) {
    size_t ahead = bytes < PREFETCH_BYTES ? bytes : PREFETCH_BYTES;
    size_t at = -(uintptr_t)to % LINE_BYTES;
    if (at) memcpy(to, from, at);
    for (; at + LINE_BYTES <= bytes; at += LINE_BYTES) {
        __builtin_prefetch(at + ahead < bytes ? from + at + ahead : next + (at + ahead - bytes));
        __m256i low = _mm256_loadu_si256((const __m256i *)(from + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(from + at + 32));
        _mm256_stream_si256((__m256i *)(to + at), low);
        _mm256_stream_si256((__m256i *)(to + at + 32), high);
    }
    if (at < bytes) memcpy(to + at, from + at, bytes - at);
}
#else
#define CAN_STREAM() false
#define FINISH_STREAMING()
#define stream_run(to, from, bytes, next) ((void)(next), memcpy(to, from, bytes))
#endif

static inline uint8_t *run_address(const CopyTable *table, bool in_page, size_t page, size_t run) {
    return in_page ? (uint8_t *)table->pages[page] + table->run_offsets[run]
                   : (uint8_t *)table->packed[page] + run * table->run_bytes;
}

void copy_table(const CopyTable *table) {
    size_t bytes = table->run_bytes;
    bool stream = bytes >= STREAM_RUN_BYTES && table->count * table->runs * bytes >= STREAM_TABLE_BYTES &&
                  CAN_STREAM();
    for (size_t page = 0; page < table->count; page++) {
        for (size_t run = 0; run < table->runs; run++) {
            uint8_t *to = run_address(table, table->to_pages, page, run);
            const uint8_t *from = run_address(table, !table->to_pages, page, run), *next = from;
            if (!stream) {
                memcpy(to, from, bytes);
                continue;
            }
            if (run + 1 < table->runs) next = run_address(table, !table->to_pages, page, run + 1);
            else if (page + 1 < table->count) next = run_address(table, !table->to_pages, page + 1, 0);
            stream_run(to, from, bytes, next);
        }
    }
    FINISH_STREAMING();
}
