/* Finds cursors: a coarse filter by the length of the match, then a fine ranking by all that is known. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "drafts.h"

enum {
    POOL = 128,
    COARSE_RATIO = 6,   /* a match this many times shorter than the best is not ranked */
    SETTLED_RUN = 8,    /* a match this long is followed, and memory is searched again only this often */
    LONGEST_RUN = 256,
    LONGEST_GAP = 48,   /* new tokens after which a broken match is given up */
    LONGEST_SKIP = 48,  /* tokens of its source that it may leave out */
    BLIND_GAP = 4,      /* up to here, it is also resumed on no evidence */
    HALF_LIFE_REQUESTS = 1000,
};

typedef struct {
    Cursor cursors[POOL];
    uint32_t count, best_run;
} Pool;

static uint32_t run_before(const Text *text, uint32_t at, const Place *place) {
    uint32_t run = 0;
    for (; run < TAIL_TOKENS && run < at; run++) {
        uint32_t token = text->entries[at - 1 - run].token;
        if (token != place->tail[TAIL_TOKENS - 1 - run] || token == NO_TOKEN) break;
    }
    return run;
}

static Cursor *pooled(Pool *pool, bool in_memory, uint32_t at) {
    for (Cursor *cursor = pool->cursors; cursor < pool->cursors + pool->count; cursor++)
        if (cursor->at == at && (cursor->source >= RESPONSE) == in_memory) return cursor;
    return NULL;
}

static void put(const Request *request, Pool *pool, Cursor cursor) {
    if (pool->count == POOL || token_at(request, cursor.source, cursor.at) == NO_TOKEN) return;
    pool->cursors[pool->count++] = cursor;
    if (cursor.run > pool->best_run) pool->best_run = cursor.run;
}

static Cursor own_cursor(const Request *request, uint32_t at, uint32_t run) {
    float nearness = -logf(1 + (request->own.length - at) / 64.f);
    return (Cursor){at, run, at < request->prompt_tokens ? PROMPT : ANSWER,
                    .prior = request->weights->nearness * nearness};
}

static Cursor remembered_cursor(const Request *request, uint32_t at, uint32_t run) {
    size_t low = 0, high = request->passage_count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(request->passages[middle].start <= at ? &low : &high) = middle;
    }
    const Passage *passage = &request->passages[low];
    int product = 0;
    for (int n = 0; n < SKETCH_BYTES; n++) product += passage->sketch[n] * request->sketch[n];
    float similarity = fminf(1, fmaxf(-1, product / (127.f * 127)));
    float recency = exp2f(-(float)(request->clock - passage->used_at) / HALF_LIFE_REQUESTS);
    float prior = request->weights->similarity * similarity + request->weights->recency * (recency - 1);
    return (Cursor){at, run, passage->source == DOCUMENT ? DOCUMENT : RESPONSE, low, .prior = prior};
}

static void search(const Request *request, const Place *place, bool in_memory, int depth, Pool *pool) {
    const Text *text = in_memory ? &request->memory : &request->own;
    for (int order = ORDERS - 1; order >= 0; order--) {
        uint32_t at = first_place(text, order, place->tail + TAIL_TOKENS);
        for (int step = 0; step < depth && at && at <= text->length && pool->count < POOL; step++) {
            uint32_t run = at < text->length ? run_before(text, at, place) : 0;
            bool passes = run >= text->orders[order] && (run == TAIL_TOKENS || run * COARSE_RATIO >= pool->best_run);
            if (passes && !pooled(pool, in_memory, at))
                put(request, pool, (in_memory ? remembered_cursor : own_cursor)(request, at, run));
            at = text->entries[at - 1].earlier[order];
        }
        if (text->orders[order] * COARSE_RATIO <= pool->best_run) return; /* the shorter orders add none that pass */
    }
}

/* Offers the place `ahead` tokens behind the break, of which the last `run` match. */
static void resume_at(const Request *request, const Break *broken, uint32_t ahead, uint32_t run, float bonus,
                      Pool *pool) {
    const Weights *weights = request->weights;
    int inserted = broken->gap > run ? broken->gap - run : 0, skipped = ahead > run ? ahead - run : 0;
    Cursor cursor = broken->cursor;
    cursor.at += ahead, cursor.run = run;
    cursor.credit = broken->strength + bonus - weights->gap * logf(1 + inserted);
    cursor.credit -= weights->skip * logf(1 + abs(skipped - inserted));
    Cursor *known = pooled(pool, cursor.source >= RESPONSE, cursor.at);
    if (known)
        known->credit = fmaxf(known->credit, cursor.credit);
    else if (cursor.credit > 0)
        put(request, pool, cursor);
}

/* Partial matches: the source of a broken match goes on after a replacement, an insertion or an omission. */
static void resume(const Request *request, const Place *place, Pool *pool) {
    const Break *broken = &place->broken;
    const Weights *weights = request->weights;
    uint32_t source = broken->cursor.source, last = place->tail[TAIL_TOKENS - 1];
    const Swap *swap = swap_of(request->state, broken);
    if (swap && swap->written == broken->gap) /* the new name counts as a match */
        resume_at(request, broken, swap->skipped, swap->written, weights->swapped, pool);
    for (uint32_t ahead = 1; ahead <= LONGEST_SKIP; ahead++) {
        uint32_t at = broken->cursor.at + ahead, before = token_at(request, source, at - 1);
        if (before == NO_TOKEN) break;
        if (before == last)
            resume_at(request, broken, ahead, run_before(text_of(request, source), at, place), 0, pool);
        else if (broken->gap <= BLIND_GAP && ahead <= broken->gap + 2)
            resume_at(request, broken, ahead, 0, (ahead != broken->gap) * weights->blind_uneven, pool);
    }
    if (broken->gap <= BLIND_GAP) resume_at(request, broken, 0, 0, weights->blind_insertion, pool);
}

static float weigh(const Request *request, const Cursor *cursor) {
    const Weights *weights = request->weights;
    float log_odds = weights->by_source[cursor->source] + request->state->trust[cursor->source][is_long(cursor)];
    log_odds += cursor->prior + weights->credit * cursor->credit / (1 + fabsf(weights->credit_fade) * cursor->run);
    log_odds += cursor->run ? weights->length * logf(cursor->run) : weights->blind;
    return expf(fminf(log_odds + (cursor->run > 1) * weights->second_token, 30));
}

static void rank(const Request *request, Pool *pool, Place *place) {
    uint32_t count = 0;
    for (Cursor *cursor = pool->cursors; cursor < pool->cursors + pool->count; cursor++) {
        cursor->weight = weigh(request, cursor);
        if (count == CURSORS && cursor->weight <= place->cursors[count - 1].weight) continue;
        uint32_t n = count < CURSORS ? count++ : count - 1;
        for (; n && place->cursors[n - 1].weight < cursor->weight; n--) place->cursors[n] = place->cursors[n - 1];
        place->cursors[n] = *cursor;
    }
    place->cursor_count = count;
}

static void gather(const Request *request, Place *place, int depth, Pool *pool) {
    bool is_settled = pool->best_run >= SETTLED_RUN && depth < DEEP && pool->best_run % SETTLED_RUN;
    if (place->broken.gap) resume(request, place, pool);
    search(request, place, false, depth, pool);
    if (request->passage_count && !is_settled) search(request, place, true, depth, pool);
    rank(request, pool, place);
    count_votes(request, place);
}

void find_cursors(const Request *request, Place *place) {
    const Text *own = &request->own;
    Pool pool;
    pool.count = pool.best_run = place->broken.gap = 0;
    for (size_t back = 1; back <= TAIL_TOKENS; back++)
        place->tail[TAIL_TOKENS - back] = back <= own->length ? own->entries[own->length - back].token : NO_TOKEN;
    gather(request, place, DEEP, &pool);
}

static void note_break(const Request *request, Place *place, uint32_t token) {
    Break *broken = &place->broken;
    broken->gap = broken->gap && broken->gap < LONGEST_GAP ? broken->gap + 1 : 0;
    const Cursor *best = &place->cursors[0];
    if (!place->cursor_count || !best->run || !request->weights->credit) return;
    if (token_at(request, best->source, best->at) == token) {
        if (best->credit > 0 && best->run >= SETTLED_RUN) broken->gap = 0; /* it has been picked up */
        return;
    }
    float strength = logf(best->run + expf(best->credit));
    float left = broken->gap ? broken->strength - request->weights->gap * logf(1 + broken->gap) : 0;
    if (strength < fmaxf(1, left)) return;
    *broken = (Break){*best, 1, strength, token_at(request, best->source, best->at), token};
}

void advance(const Request *request, Place *place, uint32_t token, int depth) {
    Pool pool;
    pool.count = pool.best_run = 0;
    note_break(request, place, token);
    for (uint32_t n = 0; n < place->cursor_count; n++) {
        Cursor cursor = place->cursors[n];
        if (token_at(request, cursor.source, cursor.at) != token) continue;
        cursor.at++;
        cursor.run = cursor.run < LONGEST_RUN ? cursor.run + 1 : LONGEST_RUN - SETTLED_RUN + 1;
        put(request, &pool, cursor);
    }
    memmove(place->tail, place->tail + 1, sizeof place->tail - sizeof token);
    place->tail[TAIL_TOKENS - 1] = token;
    gather(request, place, depth, &pool);
}
