/* Each of these replaces several numpy calls, whose fixed cost would be most of a small load's time. */
#include <stdlib.h>

#include "native.h"

/* How many leading rows a reachable tier has. `fastest` gets each one's fastest such tier. */
size_t stored_prefix(const Holdings *all, const int32_t *rows, size_t count, int32_t family_id, uint8_t reachable,
                     uint8_t *fastest) {
    for (size_t i = 0; i < count; i++) {
        if ((size_t)rows[i] >= all->rows) return i;
        uint8_t tiers = all->tiers[rows[i]] & reachable;
        if (!tiers || all->family_ids[rows[i]] != family_id) return i;
        fastest[i] = tiers & -tiers;
    }
    return count;
}

/* False also if it lacks the memory to tell. */
bool are_page_ids(const int64_t *ids, size_t count, int64_t page_count, bool distinct) {
    uint8_t *seen = distinct ? calloc(page_count / 8 + 1, 1) : NULL;
    bool are_fine = seen || !distinct;
    for (size_t i = 0; are_fine && i < count; i++) {
        are_fine = 0 <= ids[i] && ids[i] < page_count;
        if (are_fine && distinct) {
            uint8_t bit = 1 << ids[i] % 8;
            are_fine = !(seen[ids[i] / 8] & bit);
            seen[ids[i] / 8] |= bit;
        }
    }
    free(seen);
    return are_fine;
}
