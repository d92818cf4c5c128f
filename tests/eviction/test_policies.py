"""What every policy must do, and the order of each of the simple ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ucm.eviction import POLICIES
from ucm.eviction.admission import WriteBudget
from ucm.eviction.policy import Request, Tuning, marks_of

ROWS = 24
MARKS = marks_of(np.arange(4 * 1000, dtype=np.uint64).reshape(-1, 4))
OPERATIONS = st.lists(st.tuples(st.sampled_from("aaatqre"), st.integers(1, ROWS - 1), st.integers(0, 99)), min_size=30)


def rows(*numbers):
    return np.array(numbers, np.int32)


def run(name, operations):
    """Yields each victim, or None where none was found, with the leaves that were free then, oldest first."""
    policy, parents = POLICIES[name](Tuning(ROWS)), {}
    policy.grow(ROWS)
    for operation, row, other in operations:
        if operation == "a" and row not in parents:
            parents[row] = other % row
            policy.add(rows(row), rows(parents[row]), MARKS[[row]])
        elif operation == "t" and row in parents:
            parents[row] = parents.pop(row)
            policy.touch(rows(row, row))
        elif operation == "q":
            asked = rows(row, other % ROWS, row)
            policy.request(Request(MARKS[asked], asked * np.isin(asked, list(parents)), 1, 16))
        elif operation == "r" and row in parents:
            del parents[row]
            policy.remove(rows(row))
        elif operation == "e":
            victims = policy.evict(other % 4, lambda each, pinned=row: int(each != pinned)).tolist()
            for victim in victims + [None] * (len(victims) < other % 4):
                yield victim, [each for each in parents if each != row and each not in parents.values()]
                parents.pop(victim, None)


@pytest.mark.parametrize("name", POLICIES)
@given(OPERATIONS)
def test_it_takes_free_leaves_for_as_long_as_there_are_any(name, operations):
    for victim, free_leaves in run(name, operations):
        assert victim in (free_leaves or [None])


@given(OPERATIONS)
def test_lru_takes_the_oldest(operations):
    for victim, free_leaves in run("lru", operations):
        assert victim == next(iter(free_leaves), None)


def test_lru_keeps_its_order_among_more_leaves_than_one_scan_takes():
    policy, order = POLICIES["lru"](Tuning(1)), np.random.default_rng(0).permutation(999).astype(np.int32) + 1
    policy.grow(1000)
    policy.add(order, 0 * order, MARKS[order])
    assert policy.evict(10, lambda _: 1).tolist() == order[:10].tolist()
    policy.touch(order[10:20])
    assert policy.evict(999, lambda _: 1).tolist() == [*order[20:], *order[10:20]]


def test_a_tight_budget_is_kept_for_blocks_that_come_back():
    budget, chains = WriteBudget(24 * 100), MARKS[:400].reshape(10, 40)  # 100 bytes an hour
    for chain in chains:
        budget.request(chain, 1)
    assert [budget.admit(chain, 1, now_s=0) for chain in chains[:3]] == [40, 10, 0]
    budget.request(chains[2], 1)
    budget.request(chains[3], 1)
    assert [budget.admit(chain, 1, now_s=0) for chain in chains[2:5]] == [40, 10, 0]
    assert budget.admit(chains[5], 1, now_s=0.75 * 3600) == 25


def test_the_ranks_of_a_prompt_get_equal_parts_of_a_tight_budget():
    budget, ranks = WriteBudget(24 * 100), list(enumerate(MARKS[:80].reshape(2, 40)))
    for rank, chain in ranks:
        budget.request(chain, 1, rank)
    assert [budget.admit(chain, 1, 0, rank) for rank, chain in ranks] == [25, 25]
