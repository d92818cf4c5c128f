/* Grows a draft by always adding the node that is likeliest to be accepted. */
#include "drafts.h"

typedef struct {
    Place place;
    uint32_t children, depth;
    float probability;
} Branch;

static float next_probability(const Branch *branch, const Limits *limits) {
    uint32_t most = limits->branches || !branch->place.option_count ? branch->place.option_count : 1;
    bool is_open = branch->children < most && branch->depth < limits->depth;
    return is_open ? branch->probability * branch->place.options[branch->children].probability : 0;
}

size_t grow_tree(const Request *request, const Limits *limits, Node *nodes) {
    Branch branches[MAX_NODES + 1]; /* the root, and then the nodes */
    float offers[MAX_NODES + 1];
    branches[0] = (Branch){request->state->place, 0, 0, 1};
    offers[0] = next_probability(branches, limits);
    size_t count = 0;
    while (count < limits->nodes) {
        size_t best = 0;
        for (size_t n = 1; n <= count; n++)
            if (offers[n] > offers[best]) best = n;
        if (!(offers[best] > limits->least_probability)) break;
        Branch *parent = &branches[best];
        Node node = {parent->place.options[parent->children++].token, (int32_t)best - 1, offers[best]};
        offers[best] = next_probability(parent, limits);
        nodes[count++] = node;
        if (count == limits->nodes) break;
        branches[count] = (Branch){parent->place, 0, parent->depth + 1, node.probability};
        advance(request, &branches[count].place, node.token, SHALLOW);
        offers[count] = next_probability(&branches[count], limits);
    }
    return count;
}
