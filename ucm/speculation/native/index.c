#include "drafts.h"

void link_text(const Text *text, size_t start) {
    for (size_t at = start; at < text->length; at++) {
        uint32_t hash = 0, hashed = 0;
        for (int order = 0; order < ORDERS; order++) {
            for (; hashed < text->orders[order]; hashed++)
                hash = mix(hash, hashed <= at ? text->entries[at - hashed].token : NO_TOKEN);
            uint32_t *head = &text->heads[order * text->slots + slot_of(hash, text->slots)];
            text->entries[at].earlier[order] = *head;
            *head = at + 1;
        }
    }
}

uint32_t first_place(const Text *text, int order, const uint32_t *end) {
    uint32_t hash = 0;
    for (uint32_t hashed = 0; hashed < text->orders[order]; hashed++) hash = mix(hash, *--end);
    return text->heads[order * text->slots + slot_of(hash, text->slots)];
}
