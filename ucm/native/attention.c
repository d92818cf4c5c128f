/* One token's attention over chosen pages, read where they lie. torch would need them copied into one tensor first. */
#include <math.h>
#include <string.h>

#include "native.h"

#if defined(__x86_64__)
#include "vectors.h"

#define TILE 8 /* tokens at a time */
#define MAX_DIM 256
#define MAX_GROUP 32

/* A softmax that is still running: `sums` and `values` are relative to exp(top). */
typedef struct {
    __m256 top, sums, values[MAX_DIM / 8];
} Running;

/* For x <= 0, to the precision of a float. */
INLINE __m256 exact_exp(__m256 x) {
    x = _mm256_max_ps(_mm256_set1_ps(-87), x); /* in this order, a NaN goes through */
    __m256 whole = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m256 r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
    __m256 tail = 1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040))));
    __m256 power = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtps_epi32(whole + 127), 23));
    return power * (1 + r * (1 + r * (0.5f + r * tail)));
}

/* To float32, with zeros for the rows from `count` on. */
INLINE void widen(const uint8_t *rows, size_t count, size_t width, Number number, float *tile) {
    if (number == FLOAT32) memcpy(tile, rows, count * width * sizeof(float));
    for (size_t n = 0; number != FLOAT32 && n < count * width; n += 8) {
        __m128i halves = _mm_loadu_si128((const __m128i *)(rows + 2 * n));
        __m256 brain = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
        _mm256_storeu_ps(tile + n, number == BFLOAT16 ? brain : _mm256_cvtph_ps(halves));
    }
    memset(tile + count * width, 0, (TILE - count) * width * sizeof(float));
}

INLINE __m256 dot_keys(const float *query, const float *tile, size_t dim) {
    __m256 sums[TILE] = {0};
    for (size_t c = 0; c < dim; c += 8)
        for (size_t t = 0; t < TILE; t++)
            sums[t] += _mm256_loadu_ps(query + c) * _mm256_loadu_ps(tile + 2 * dim * t + c);
    __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(sums[4], sums[5]), _mm256_hadd_ps(sums[6], sums[7]));
    return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

INLINE void add_tile(Running *running, const float *query, const float *tile, size_t count, size_t dim) {
    __m256 is_real = _mm256_cmp_ps(_mm256_setr_ps(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_ps(count), _CMP_LT_OQ);
    __m256 logits = _mm256_blendv_ps(running->top, dot_keys(query, tile, dim), is_real);
    if (_mm256_movemask_ps(_mm256_cmp_ps(logits, running->top, _CMP_GT_OQ))) {
        __m256 top = logits;
        OVER_LANES(_mm256_max_ps, top);
        __m256 fade = exact_exp(running->top - top);
        running->top = top, running->sums *= fade;
        for (size_t c = 0; c < dim / 8; c++) running->values[c] *= fade;
    }
    __m256 weights = _mm256_and_ps(exact_exp(logits - running->top), is_real);
    running->sums += weights;
    for (size_t c = 0; c < dim / 8; c++) {
        __m256 sum = running->values[c];
        for (size_t t = 0; t < TILE; t++) sum += weights[t] * _mm256_loadu_ps(tile + 2 * dim * t + dim + 8 * c);
        running->values[c] = sum;
    }
}

AVX2 static void attend_head(const Pages *all, const int64_t *ids, const float *queries, float *outputs) {
    size_t dim = all->dim, row_bytes = 2 * dim * number_bytes(all->number), page_bytes = all->tokens * row_bytes;
    float widened[TILE * 2 * MAX_DIM];
    Running running[MAX_GROUP];
    for (size_t n = 0; n < all->group; n++) running[n] = (Running){.top = _mm256_set1_ps(-INFINITY)};
    for (size_t page = 0; page < all->count; page++) {
        bool is_last = page + 1 == all->count;
        size_t tokens = is_last ? all->last_tokens : all->tokens;
        const uint8_t *own = all->bytes + ids[page] * page_bytes;
        const uint8_t *next = all->bytes + ids[page + !is_last] * page_bytes;
        for (size_t first = 0; first < tokens; first += TILE) {
            size_t count = tokens - first < TILE ? tokens - first : TILE, at = first * row_bytes;
            const float *tile = (const float *)(own + at);
            if (count < TILE || all->number != FLOAT32) {
                widen(own + at, count, 2 * dim, all->number, widened);
                tile = widened;
            }
            for (size_t n = 0, line = 0; n < all->group; n++) {
                /* Pages are scattered, so the processor cannot guess the next. */
                for (; line * all->group < (n + 1) * count * row_bytes; line += 64)
                    __builtin_prefetch(next + at + line);
                add_tile(running + n, queries + n * dim, tile, count, dim);
            }
        }
    }
    for (size_t n = 0; n < all->group; n++) {
        OVER_LANES(_mm256_add_ps, running[n].sums);
        for (size_t c = 0; c < dim; c += 8)
            _mm256_storeu_ps(outputs + n * dim + c, running[n].values[c / 8] / running[n].sums);
    }
}

bool attend_pages(const Pages *all, const float *queries, float *outputs) {
    if (all->dim % 8 || all->dim > MAX_DIM || all->group > MAX_GROUP || !has_avx2()) return false;
    for (size_t head = 0, size = all->group * all->dim; head < all->heads; head++)
        attend_head(all, all->ids + head * all->count, queries + head * size, outputs + head * size);
    return true;
}
#else
bool attend_pages(const Pages *all, const float *queries, float *outputs) {
    (void)all, (void)queries, (void)outputs;
    return false;
}
#endif
