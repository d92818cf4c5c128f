/* Scores blocks by their `gsa` summaries, in AVX2.
 * ucm/attention/blocks/gsa.py has the layout, and the reference in torch. */
#include <math.h>
#include <string.h>

#include "native.h"

#if defined(__x86_64__)
#include "vectors.h"

#define LOAD(address) _mm256_loadu_si256((const __m256i *)(address))

#define DIRECTIONS 4
#define SCALE_BYTES ((1 + DIRECTIONS) * sizeof(float))
#define MAX_DIM 256 /* the sums of 16 bits would overflow beyond it */
#define MAX_TOKENS 64
#define MAX_QUERIES 128

/* A query in whole numbers: fine ones for the mean, and coarse ones for the directions, which have only 4 bits. */
typedef struct {
    int16_t fine[MAX_DIM];
    int8_t coarse[MAX_DIM];
    float fine_scale, coarse_scale;
    int32_t coarse_sum;
} Query;

INLINE void round_query(const float *given, size_t dim, Query *query) {
    float top = 1e-20f;
    for (size_t c = 0; c < dim; c++) top = fabsf(given[c]) > top ? fabsf(given[c]) : top;
    query->fine_scale = top / INT16_MAX, query->coarse_scale = top / INT8_MAX, query->coarse_sum = 0;
    for (size_t c = 0; c < dim; c++) {
        query->fine[c] = _mm_cvtss_si32(_mm_set_ss(given[c] / query->fine_scale));
        query->coarse_sum += query->coarse[c] = _mm_cvtss_si32(_mm_set_ss(given[c] / query->coarse_scale));
    }
}

/* For x <= 0, within 0.4%. */
INLINE __m256 rough_exp(__m256 x) {
    __m256 exponent = _mm256_max_ps(x, _mm256_set1_ps(-80)) * 1.442695f + 127;
    __m256i whole = _mm256_cvttps_epi32(exponent);
    __m256 fraction = exponent - _mm256_cvtepi32_ps(whole), power = _mm256_castsi256_ps(_mm256_slli_epi32(whole, 23));
    return power * (1.0017f + fraction * (0.6576f + fraction * 0.3372f));
}

INLINE __m128i sum_each(__m256i a, __m256i b, __m256i c, __m256i d) {
    __m256i halves = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
    return _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
}

INLINE float dot_mean(const int8_t *center, const Query *query, size_t dim) {
    __m256i sum = _mm256_setzero_si256();
    for (size_t c = 0; c < dim; c += 16) {
        __m256i wide = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(center + c)));
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(wide, LOAD(query->fine + c)));
    }
    __m256 total = _mm256_cvtepi32_ps(sum);
    OVER_LANES(_mm256_add_ps, total);
    return total[0] * query->fine_scale;
}

/* `nibbles` are the directions plus 8. */
INLINE __m128 dot_directions(__m256i nibbles[][DIRECTIONS], const Query *query, size_t dim) {
    __m256i sums[DIRECTIONS] = {0};
    for (size_t c = 0; c < dim; c += 32)
        for (size_t d = 0; d < DIRECTIONS; d++)
            sums[d] = _mm256_add_epi16(sums[d], _mm256_maddubs_epi16(nibbles[c / 32][d], LOAD(query->coarse + c)));
    for (size_t d = 0; d < DIRECTIONS; d++) sums[d] = _mm256_madd_epi16(sums[d], _mm256_set1_epi16(1));
    __m128i dots = _mm_sub_epi32(sum_each(sums[0], sums[1], sums[2], sums[3]), _mm_set1_epi32(8 * query->coarse_sum));
    return _mm_cvtepi32_ps(dots) * query->coarse_scale;
}

INLINE float log_sum_exp(__m256 coordinates[][DIRECTIONS], __m128 along, size_t tokens) {
    __m256 each[MAX_TOKENS / 8], top = _mm256_set1_ps(-INFINITY), sum = _mm256_setzero_ps();
    for (size_t t = 0; t < tokens / 8; t++) {
        const __m256 *own = coordinates[t];
        each[t] = (own[0] * along[0] + own[1] * along[1]) + (own[2] * along[2] + own[3] * along[3]);
        top = _mm256_max_ps(top, each[t]);
    }
    OVER_LANES(_mm256_max_ps, top);
    for (size_t t = 0; t < tokens / 8; t++) sum += rough_exp(each[t] - top);
    OVER_LANES(_mm256_add_ps, sum);
    /* The bits of a float are nearly its logarithm, and a parabola makes up the rest, to within 0.006. */
    int32_t bits = _mm256_cvtsi256_si32(_mm256_castps_si256(sum));
    float fraction = (bits & 0x7fffff) * 0x1p-23f;
    return top[0] + 0.693147f * (bits * 0x1p-23f - 127 + 0.346f * fraction * (1 - fraction));
}

INLINE void score_block(const Summaries *all, size_t dim, size_t tokens, const uint8_t *summary, const Query *queries,
                        float *logits) {
    float scales[1 + DIRECTIONS];
    memcpy(scales, summary, SCALE_BYTES);
    const int8_t *center = (const int8_t *)summary + SCALE_BYTES, *pairs = center + dim, *codes = pairs + 2 * dim;
    __m256i nibbles[MAX_DIM / 32][DIRECTIONS], low = _mm256_set1_epi8(15);
    __m256 coordinates[MAX_TOKENS / 8][DIRECTIONS];
    for (size_t c = 0; c < dim; c += 32)
        for (size_t d = 0; d < DIRECTIONS; d += 2) {
            __m256i both = LOAD(pairs + d / 2 * dim + c) ^ _mm256_set1_epi8(INT8_MIN);
            nibbles[c / 32][d] = _mm256_srli_epi16(both, 4) & low, nibbles[c / 32][d + 1] = both & low;
        }
    for (size_t t = 0; t < tokens; t += 8)
        for (size_t d = 0; d < DIRECTIONS; d++) {
            __m256i whole = _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(codes + d * tokens + t)));
            coordinates[t / 8][d] = _mm256_cvtepi32_ps(whole) * scales[1 + d];
        }
    /* Two loops, so that one query's chain of sums does not hold up the next one's. */
    __m128 along[MAX_QUERIES];
    for (size_t n = 0; n < all->group; n++) along[n] = dot_directions(nibbles, queries + n, dim);
    for (size_t n = 0; n < all->group; n++)
        logits[n] = dot_mean(center, queries + n, dim) * scales[0] + log_sum_exp(coordinates, along[n], tokens);
}

AVX2 static void score_all(const Summaries *all, const float *given, float *logits) {
    Query queries[MAX_QUERIES];
    for (size_t n = 0; n < all->heads * all->group; n++) round_query(given + n * all->dim, all->dim, queries + n);
    const uint8_t *summary = all->bytes;
    for (size_t block = 0; block < all->blocks; block++)
        for (size_t head = 0; head < all->heads; head++, summary += all->summary_bytes) {
            const Query *own = queries + head * all->group;
            float *out = logits + (block * all->heads + head) * all->group;
            /* With the usual sizes as constants, the loops unroll. */
            if (all->tokens == 16 && all->dim == 64) score_block(all, 64, 16, summary, own, out);
            else if (all->tokens == 16 && all->dim == 128) score_block(all, 128, 16, summary, own, out);
            else score_block(all, all->dim, all->tokens, summary, own, out);
        }
}

bool score_summaries(const Summaries *all, const float *queries, float *logits) {
    bool suits = all->dim % 32 == 0 && all->dim <= MAX_DIM && all->tokens % 8 == 0 && all->tokens <= MAX_TOKENS &&
                 all->heads * all->group <= MAX_QUERIES &&
                 all->summary_bytes >= SCALE_BYTES + 3 * all->dim + DIRECTIONS * all->tokens;
    if (!suits || !has_avx2()) return false;
    score_all(all, queries, logits);
    return true;
}
#else
bool score_summaries(const Summaries *all, const float *queries, float *logits) {
    (void)all, (void)queries, (void)logits;
    return false;
}
#endif
