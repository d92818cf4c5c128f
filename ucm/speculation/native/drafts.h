/* Drafts tokens from remembered text. All memory is the caller's, and only module.c knows the interpreter.
 *
 * A cursor is a place in some text whose earlier tokens resemble the request's last ones. Each cursor votes for the
 * token at its place, and the votes become probabilities. A draft applies this again after each guessed token.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    ORDERS = 3,        /* lengths of suffix that are indexed */
    CURSORS = 24,      /* that pass the fine ranking */
    TAIL_TOKENS = 32,  /* compared when a cursor is found; one that is followed counts on */
    OPTIONS = 6,       /* next tokens that are kept */
    SWAPS = 16,
    SKETCH_BYTES = 256,
    MAX_NODES = 128,
};

#define NO_TOKEN UINT32_MAX

/* index.c: for each order, a hash chain through the places that the same suffix precedes, newest first. */
typedef struct {
    uint32_t token;
    uint32_t earlier[ORDERS]; /* the next place in the chain of the place after this token; 0 ends it */
} Entry;

typedef struct {
    Entry *entries;
    uint32_t *heads; /* [ORDERS, slots] */
    uint32_t orders[ORDERS];
    size_t length, slots;
} Text;

void link_text(const Text *text, size_t start);
/* `end` points behind the suffix. */
uint32_t first_place(const Text *text, int order, const uint32_t *end);

static inline uint32_t mix(uint32_t hash, uint32_t token) {
    hash = (hash ^ token) * 0x9E3779B1u;
    return hash ^ hash >> 15;
}

static inline size_t slot_of(uint32_t hash, size_t slots) { return (uint64_t)(hash * 0x85EBCA6Bu) * slots >> 32; }

typedef enum { PROMPT, ANSWER, RESPONSE, DOCUMENT, SOURCES } Source; /* the first two are the request's own */

typedef struct {
    uint32_t start, source, used_at;
    int8_t sketch[SKETCH_BYTES];
} Passage;

/* How much likelier than predicted a token has been after the one before it. */
typedef struct {
    uint32_t pair;
    float log_odds;
} Verdict;

/* ucm/speculation/weights.py has the same fields, and explains them. */
typedef struct {
    float by_source[SOURCES], length, second_token, frequency, nearness, recency, similarity;
    float credit, credit_fade, gap, skip, blind, blind_insertion, blind_uneven, swap, swap_rate, resumed, swapped;
    float rejection_rate, trust_rate;
} Weights;

typedef struct {
    uint32_t at, run; /* the place of the token it votes for, and how many before that match exactly */
    uint32_t source, passage;
    float prior, credit; /* of its source, and of the match that it picks up again */
    float weight;
} Cursor;

/* Where the last good match broke off. */
typedef struct {
    Cursor cursor;
    uint32_t gap; /* tokens since; 0 if there is none */
    float strength;
    uint32_t from, to; /* the token that was expected, and the one that came */
} Break;

typedef struct {
    uint32_t token, cursor; /* the heaviest that votes for it */
    int32_t swap;           /* the one that it follows from, or -1 */
    float probability;
} Option;

/* All that is known after some tokens. */
typedef struct {
    uint32_t tail[TAIL_TOKENS];
    Cursor cursors[CURSORS]; /* heaviest first */
    Option options[OPTIONS]; /* likeliest first */
    uint32_t cursor_count, option_count;
    Break broken;
} Place;

/* The request wrote `to` where its source had `from`, as in a renaming. */
typedef struct {
    uint32_t from, to;
    float log_odds;
    uint32_t written, skipped; /* tokens of the request and of the source until they agreed again; 0 if never */
} Swap;

/* Of one request. It starts as zeros. */
typedef struct {
    Place place;
    Swap swaps[SWAPS];
    uint32_t swap_count;
    float trust[SOURCES][2]; /* log-odds that this request has taught, for short and for long matches */
} State;

typedef struct {
    Text own, memory;
    Passage *passages;
    Verdict *verdicts;
    size_t passage_count, verdict_count, prompt_tokens;
    const int8_t *sketch;
    const Weights *weights;
    State *state;
    uint32_t vocabulary, clock;
} Request;

static inline const Text *text_of(const Request *request, uint32_t source) {
    return source < RESPONSE ? &request->own : &request->memory;
}

/* NO_TOKEN past the end of a source, and for an id that the model does not have. */
static inline uint32_t token_at(const Request *request, uint32_t source, size_t at) {
    const Text *text = text_of(request, source);
    return at < text->length && text->entries[at].token < request->vocabulary ? text->entries[at].token : NO_TOKEN;
}

/* -1 if there is none. */
static inline int32_t swap_from(const State *state, uint32_t token) {
    for (uint32_t n = 0; n < state->swap_count && n < SWAPS; n++)
        if (state->swaps[n].from == token) return n;
    return -1;
}

static inline Swap *swap_of(State *state, const Break *broken) {
    int32_t n = broken->gap ? swap_from(state, broken->from) : -1;
    return n >= 0 && state->swaps[n].to == broken->to ? &state->swaps[n] : NULL;
}

static inline bool is_long(const Cursor *cursor) { return cursor->run >= 4; }

/* cursors.c: `depth` is how far each chain is searched. */
enum { SHALLOW = 6, DEEP = 32 };
void find_cursors(const Request *request, Place *place);
void advance(const Request *request, Place *place, uint32_t token, int depth);

/* votes.c */
void count_votes(const Request *request, Place *place);
/* Returns the probability that was given to `token`. */
float learn(const Request *request, uint32_t token);

/* tree.c: nodes come likeliest first, so each follows its parent. The root is -1. */
typedef struct {
    uint32_t token;
    int32_t parent;
    float probability; /* that it is accepted, with all its ancestors */
} Node;

typedef struct {
    size_t nodes, depth;
    float least_probability;
    bool branches;
} Limits;

size_t grow_tree(const Request *request, const Limits *limits, Node *nodes);
