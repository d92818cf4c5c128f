import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from ucm.eviction.lru import LeafFirstLRU

ROWS = 24


def rows(*numbers):
    return np.array(numbers, np.int32)


def test_a_tail_goes_before_its_older_head():
    policy = LeafFirstLRU()
    policy.grow(ROWS)
    policy.add(rows(1, 2, 3), rows(0, 1, 2))
    policy.add(rows(4), rows(0))
    assert policy.evict(4, lambda _: 1).tolist() == [3, 2, 1, 4]


@given(st.lists(st.tuples(st.sampled_from("aaatre"), st.integers(1, ROWS - 1), st.integers(0, 99)), min_size=30))
def test_it_always_evicts_the_oldest_free_leaf(operations):
    policy, parents = LeafFirstLRU(), {}  # the dictionary is kept in the order of use
    policy.grow(ROWS)
    for operation, row, other in operations:
        if operation == "a" and row not in parents:
            parents[row] = other % row
            policy.add(rows(row), rows(parents[row]))
        elif operation == "t" and row in parents:
            parents[row] = parents.pop(row)
            policy.touch(rows(row))
        elif operation == "r" and row in parents:
            del parents[row]
            policy.remove(rows(row))
        elif operation == "e":
            expected = []
            for _ in range(other % 4):
                if leaves := [each for each in parents if each != row and each not in parents.values()]:
                    del parents[leaves[0]]
                    expected.append(leaves[0])
            assert policy.evict(other % 4, lambda each, pinned=row: int(each != pinned)).tolist() == expected
