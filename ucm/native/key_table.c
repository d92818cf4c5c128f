/* A hash table with linear probing, in arrays that numpy owns. A dict would cost 150 bytes more a key.
 * The caller keeps it at most half full, so every probe ends. */
#include <string.h>

#include "native.h"

#define AHEAD_KEYS 8

/* Keys are mostly digests, but nothing forces a caller's to be. So every word counts, under a secret seed. */
static inline size_t home_slot(const KeyTable *table, const Key *key) {
    uint64_t hash = table->seed;
    for (int i = 0; i < 4; i++) {
        __uint128_t product = (__uint128_t)(hash ^ key->words[i]) * 0x9E3779B97F4A7C15u;
        hash = (uint64_t)product ^ (uint64_t)(product >> 64);
    }
    return hash & table->mask;
}

/* The slot that holds the key, or the empty one where it belongs. */
static inline size_t slot_of(const KeyTable *table, const Key *key) {
    size_t slot = home_slot(table, key);
    while (table->slots[slot] && memcmp(&table->keys[table->slots[slot]], key, sizeof *key) != 0)
        slot = (slot + 1) & table->mask;
    return slot;
}

/* A large table is in no cache. So a later key's slot is asked for early, and the key that it names after that. */
static inline void look_ahead(const KeyTable *table, const Key *wanted, size_t left) {
    if (left > 2 * AHEAD_KEYS) __builtin_prefetch(&table->slots[home_slot(table, wanted + 2 * AHEAD_KEYS)]);
    if (left > AHEAD_KEYS) __builtin_prefetch(&table->keys[table->slots[home_slot(table, wanted + AHEAD_KEYS)]]);
}

void key_table_find(const KeyTable *table, const Key *wanted, size_t count, int32_t *rows) {
    for (size_t i = 0; i < count; i++) {
        look_ahead(table, wanted + i, count - i);
        rows[i] = table->slots[slot_of(table, &wanted[i])];
    }
}

/* Gives each new key the next spare row, and returns how many of those it used. */
size_t key_table_intern(KeyTable *table, const Key *wanted, size_t count, const int32_t *spare, int32_t *rows) {
    size_t used = 0;
    for (size_t i = 0; i < count; i++) {
        look_ahead(table, wanted + i, count - i);
        size_t slot = slot_of(table, &wanted[i]);
        if (!table->slots[slot]) {
            table->slots[slot] = spare[used++];
            table->keys[table->slots[slot]] = wanted[i];
        }
        rows[i] = table->slots[slot];
    }
    return used;
}

void key_table_remove(KeyTable *table, const int32_t *rows, size_t count) {
    for (size_t i = 0; i < count; i++) {
        size_t hole = slot_of(table, &table->keys[rows[i]]);
        /* Close the hole with any later entry whose probe passes through it, so no tombstones pile up. */
        for (size_t slot = (hole + 1) & table->mask; table->slots[slot]; slot = (slot + 1) & table->mask) {
            size_t home = home_slot(table, &table->keys[table->slots[slot]]);
            if (((slot - home) & table->mask) >= ((slot - hole) & table->mask)) {
                table->slots[hole] = table->slots[slot];
                hole = slot;
            }
        }
        table->slots[hole] = 0;
    }
}
