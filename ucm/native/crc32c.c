/* CRC-32C, with the processor's instruction where there is one. */
#include <string.h>

#include "native.h"

/* The instruction takes three cycles and a new one can start in each, so three lanes run side by side.
 * Three lanes of this size cover all but 28 bytes of a cell with a 4 KiB page. */
#define LANE_BYTES 1360

static uint32_t byte_table[256];
static uint32_t lane_table[4][256]; /* advances a state over one lane of zeros, a byte of it at a time */
static bool has_instruction;

static uint32_t add_byte(uint32_t state, uint8_t byte) { return byte_table[(state ^ byte) & 0xFF] ^ (state >> 8); }

#if defined(__x86_64__)
#include <nmmintrin.h>
#define WITH_INSTRUCTION __attribute__((target("sse4.2")))
#define ADD_WORD(state, word) _mm_crc32_u64(state, word)
#define DETECT() __builtin_cpu_supports("sse4.2")
#elif defined(__aarch64__) && defined(__linux__) && !defined(__clang__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define WITH_INSTRUCTION __attribute__((target("+crc")))
#define ADD_WORD(state, word) __crc32cd((uint32_t)(state), word)
#define DETECT() (getauxval(AT_HWCAP) & HWCAP_CRC32)
#else
#define WITH_INSTRUCTION
#define ADD_WORD(state, word) ((void)(word), state)
#define DETECT() false
#endif

static inline uint64_t word_at(const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, sizeof word);
    return word;
}

static inline uint32_t skip_lane(uint32_t state) {
    return lane_table[0][state & 0xFF] ^ lane_table[1][(state >> 8) & 0xFF] ^ lane_table[2][(state >> 16) & 0xFF] ^
           lane_table[3][state >> 24];
}

WITH_INSTRUCTION static uint32_t add_words(uint64_t state, const uint8_t *data, size_t bytes) {
    for (; bytes >= 3 * LANE_BYTES; data += 3 * LANE_BYTES, bytes -= 3 * LANE_BYTES) {
        uint64_t second = 0, third = 0;
        for (size_t at = 0; at < LANE_BYTES; at += 8) {
            /* Data that a drive has just written is in no cache. */
            __builtin_prefetch(data + 3 * LANE_BYTES + 3 * at);
            state = ADD_WORD(state, word_at(data + at));
            second = ADD_WORD(second, word_at(data + LANE_BYTES + at));
            third = ADD_WORD(third, word_at(data + 2 * LANE_BYTES + at));
        }
        state = skip_lane(skip_lane(state) ^ second) ^ third;
    }
    for (size_t at = 0; at < bytes; at += 8) state = ADD_WORD(state, word_at(data + at));
    return state;
}

uint32_t crc32c(const uint8_t *data, size_t bytes) { return crc32c_extend(0, data, bytes); }

uint32_t crc32c_extend(uint32_t crc, const uint8_t *data, size_t bytes) {
    uint32_t state = ~crc;
    size_t at = crc32c_fold(&state, data, bytes), word_bytes = has_instruction ? (bytes - at) & ~(size_t)7 : 0;
    if (word_bytes) state = add_words(state, data + at, word_bytes);
    for (at += word_bytes; at < bytes; at++) state = add_byte(state, data[at]);
    return ~state;
}

bool crc32c_has_instruction(void) { return has_instruction; }

void crc32c_init(void) {
    has_instruction = DETECT();
    crc32c_fold_init();
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++) state = crc32c_times_x(state);
        byte_table[byte] = state;
    }
    /* A CRC is linear, so each entry is the XOR of the entries for its bits. */
    for (int bit = 0; bit < 32; bit++) {
        uint32_t state = 1u << bit, *table = lane_table[bit / 8], high = 1u << (bit % 8);
        for (int at = 0; at < LANE_BYTES; at++) state = add_byte(state, 0);
        for (uint32_t low = 0; low < high; low++) table[high | low] = state ^ table[low];
    }
}
