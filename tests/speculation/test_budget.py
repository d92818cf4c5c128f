"""The budget, on machines whose step times are known."""

import random

import pytest

from ucm.speculation.budget import Budget

MACHINES = {
    "idle": lambda tokens: 1 + tokens / 5000,
    "full": lambda tokens: tokens,
    "with a cliff": lambda tokens: 1 + tokens / 500 if tokens <= 9 else 5,
}


def draft(each_probability, count=32):
    return [(node, node - 1, each_probability ** (node + 1)) for node in range(count)]


def settle(budget, machine, requests, steps=400):
    """Tokens a second, over those of plain decoding. The machine is noisy, and slows as the contexts grow."""
    rng, earlier, tokens, seconds = random.Random(0), None, 0.0, 0.0
    for step in range(steps):
        shared = budget.share([draft(rng.uniform(0.3, 0.95)) for _ in range(requests)], requests)
        count = sum(map(len, shared))
        took = machine(requests + count) * (1 + step / 100) * rng.lognormvariate(0, 0.05) * (9 if step % 37 == 5 else 1)
        if earlier:
            budget.observe(requests, count, earlier[0], took / earlier[1])
        earlier = count, took
        tokens += requests + sum(node[2] for own in shared for node in own)
        seconds += machine(requests + count)
    return tokens / seconds / (requests / machine(requests))


@pytest.mark.parametrize("requests", [1, 8, 64])
def test_a_full_machine_gets_next_to_no_drafts(requests):
    assert settle(budget := Budget(), MACHINES["full"], requests) > 0.97
    assert budget.share([draft(0.7)] * requests, requests) == [[]] * requests


@pytest.mark.parametrize("requests", [1, 8, 64])
def test_an_idle_machine_is_found_out_and_used(requests):
    assert settle(Budget(), MACHINES["idle"], requests) > 3


def test_drafts_come_back_when_the_machine_is_free_again():
    settle(budget := Budget(), MACHINES["full"], 8)
    settle(budget, MACHINES["idle"], 8, steps=1000)
    assert settle(budget, MACHINES["idle"], 8) > 2


def test_a_batch_that_none_joins_drafts_for_the_request_that_ends_last():
    budget = Budget()
    behind, ahead = budget.share([draft(0.6)] * 2, 2, budget.worth_in_batch([100, 40]))
    assert len(behind) > len(budget.share([draft(0.6)] * 2, 2)[0]) > len(ahead)


def test_a_draft_stays_below_a_cliff_in_the_cost():
    settle(budget := Budget(), MACHINES["with a cliff"], 1)
    assert 5 <= len(budget.share([draft(0.9)], 1)[0]) <= 8


def test_tokens_go_to_the_requests_that_gain_most():
    sure, likely, unlikely, none = Budget().share([draft(0.99), draft(0.85), draft(0.1), []], 4)
    assert len(sure) > len(likely) > len(unlikely) == len(none) == 0
    assert likely == draft(0.85)[: len(likely)]
