/* What the AVX2 kernels share. */
#pragma once

#include <immintrin.h>
#include <stdbool.h>

#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define INLINE AVX2 static inline __attribute__((always_inline))

/* Every lane gets the result of `combine` over all lanes. */
#define OVER_LANES(combine, x)                           \
    do {                                                 \
        x = combine(x, _mm256_permute2f128_ps(x, x, 1)); \
        x = combine(x, _mm256_permute_ps(x, 0x4e));      \
        x = combine(x, _mm256_permute_ps(x, 0xb1));      \
    } while (0)

/* Every processor with these two has F16C. */
static inline bool has_avx2(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }
