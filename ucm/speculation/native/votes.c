/* Turns the cursors' votes into probabilities, and learns from the token that really came. */
#include <math.h>

#include "drafts.h"

#define LEAST_REJECTED 0.1f /* a token that was less likely than this is not worth a verdict */
#define MOST_LOG_ODDS 6.f
#define BLIND_GUESS 1e-3f /* the chance to hit a token with no vote; at 1, fitting would reward offering nothing */

enum {
    USING_RUN = 8,    /* a source counts as used when this many tokens follow it */
    RESUMED_RUN = 3,
    LONGEST_NAME = 6, /* tokens */
};

static uint32_t pair_of(const Place *place, uint32_t token) { return mix(mix(1, place->tail[TAIL_TOKENS - 1]), token); }

static Verdict *verdict_for(const Request *request, uint32_t pair) {
    return &request->verdicts[slot_of(pair, request->verdict_count)];
}

typedef struct {
    Option options[CURSORS + 1];
    float heaviest[CURSORS + 1], all[CURSORS + 1];
    uint32_t count;
} Tally;

static void vote(Tally *tally, Option option, float weight) {
    uint32_t n = 0;
    while (n < tally->count && tally->options[n].token != option.token) n++;
    if (n == tally->count) tally->heaviest[n] = tally->all[n] = 0, tally->options[tally->count++] = option;
    if (option.swap >= 0) tally->options[n].swap = option.swap;
    tally->heaviest[n] = fmaxf(tally->heaviest[n], weight);
    tally->all[n] += weight;
}

void count_votes(const Request *request, Place *place) {
    Tally tally;
    tally.count = 0;
    for (uint32_t n = 0; n < place->cursor_count; n++) {
        const Cursor *cursor = &place->cursors[n];
        vote(&tally, (Option){token_at(request, cursor->source, cursor->at), n, -1, 0}, cursor->weight);
    }
    int32_t swap = tally.count ? swap_from(request->state, tally.options[0].token) : -1;
    if (swap >= 0) {
        const Swap *known = &request->state->swaps[swap];
        vote(&tally, (Option){known->to, 0, swap, 0}, place->cursors[0].weight * expf(known->log_odds));
    }
    float total = 1; /* the odds of a token that nothing votes for */
    for (uint32_t n = 0; n < tally.count; n++) {
        /* Sources copy each other, so a second vote is worth less than the first. */
        float heaviest = tally.heaviest[n], pair_odds = 1;
        float odds = heaviest;
        if (tally.all[n] > heaviest) odds *= powf(tally.all[n] / heaviest, request->weights->frequency);
        uint32_t pair = pair_of(place, tally.options[n].token);
        if (verdict_for(request, pair)->pair == pair) pair_odds = expf(verdict_for(request, pair)->log_odds);
        total += tally.options[n].probability = odds * pair_odds;
    }
    for (place->option_count = 0; place->option_count < OPTIONS && tally.count; place->option_count++) {
        Option *best = tally.options;
        for (Option *option = best; option < tally.options + tally.count; option++)
            if (option->probability > best->probability) best = option;
        best->probability /= total;
        place->options[place->option_count] = *best;
        *best = tally.options[--tally.count];
    }
}

static void nudge(float *log_odds, float change) {
    *log_odds = fminf(MOST_LOG_ODDS, fmaxf(-MOST_LOG_ODDS, *log_odds + change));
}

static void judge_pair(const Request *request, const Option *option, float surprise) {
    uint32_t pair = pair_of(&request->state->place, option->token);
    Verdict *verdict = verdict_for(request, pair);
    if (verdict->pair != pair && surprise < -LEAST_REJECTED) *verdict = (Verdict){pair, 0};
    if (verdict->pair == pair) nudge(&verdict->log_odds, request->weights->rejection_rate * surprise);
}

static void note_swap(const Request *request, uint32_t token) {
    State *state = request->state;
    const Cursor *best = &state->place.cursors[0];
    uint32_t expected = token_at(request, best->source, best->at);
    if (expected == token || token >= request->vocabulary || !(is_long(best) || (best->run && best->credit > 1)))
        return;
    int32_t known = swap_from(state, expected);
    if (known < 0 || state->swaps[known].to != token)
        state->swaps[known < 0 ? state->swap_count++ % SWAPS : (uint32_t)known] =
            (Swap){expected, token, request->weights->swap, 0, 0};
}

/* A swap that is followed by the rest of its source was a renaming, and shows how long the two names are. */
static void measure_swap(const Request *request, uint32_t token) {
    const Place *place = &request->state->place;
    const Break *broken = &place->broken;
    Swap *swap = swap_of(request->state, broken);
    if (!swap || swap->written) return;
    for (const Cursor *cursor = place->cursors; cursor < place->cursors + place->cursor_count; cursor++) {
        bool is_resumed = cursor->credit > 0 && cursor->source == broken->cursor.source && cursor->run >= RESUMED_RUN;
        uint32_t agreed = cursor->run < broken->gap ? cursor->run : broken->gap - 1;
        uint32_t written = broken->gap - agreed, skipped = cursor->at - agreed - broken->cursor.at;
        if (is_resumed && written <= LONGEST_NAME && skipped <= LONGEST_NAME &&
            token_at(request, cursor->source, cursor->at) == token) {
            swap->written = written, swap->skipped = skipped;
            nudge(&swap->log_odds, request->weights->resumed);
            return;
        }
    }
}

float learn(const Request *request, uint32_t token) {
    State *state = request->state;
    const Place *place = &state->place;
    const Weights *weights = request->weights;
    float given = 0, left = 1;
    for (const Option *option = place->options; option < place->options + place->option_count; option++) {
        const Cursor *cursor = &place->cursors[option->cursor];
        bool came = option->token == token;
        float surprise = came - option->probability;
        left -= option->probability;
        if (came) given = option->probability;
        if (weights->rejection_rate) judge_pair(request, option, surprise);
        if (option->swap >= 0)
            nudge(&state->swaps[option->swap].log_odds, weights->swap_rate * surprise);
        else
            nudge(&state->trust[cursor->source][is_long(cursor)], weights->trust_rate * surprise);
        if (came && cursor->source >= RESPONSE && cursor->run >= USING_RUN && cursor->passage < request->passage_count)
            request->passages[cursor->passage].used_at = request->clock;
    }
    measure_swap(request, token);
    if (place->cursor_count && weights->swap_rate) note_swap(request, token);
    return given + left * BLIND_GUESS;
}
