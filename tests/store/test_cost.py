import numpy as np
import pytest

from ucm.store.books.index import DISK, HOST
from ucm.store.cost import CostModel, SharedClock
from ucm.store.match import Match


def match(*runs, window_blocks=0):
    return Match.of(np.concatenate([np.full(count, tier, np.uint8) for tier, count in runs]), window_blocks)


class Clock:
    now_s = 0.0

    def __call__(self):
        return self.now_s


@pytest.fixture
def clock():
    return Clock()


def model_with(clock, disk_block_s, load_when="faster"):
    """Computing a block takes 10 ms."""
    cost = CostModel(10, load_when, clock)
    cost.observe_prefill(0, 100, 0.1)
    for _ in range(2):
        cost.observe_load(match((DISK, 100)).tiers, 0.02 + 100 * disk_block_s)
    return cost


def test_what_has_not_been_measured_is_loaded():
    assert CostModel(10, "faster").blocks_to_load(match((DISK, 9), (0, 1), (DISK, 3))) == 9


@pytest.mark.parametrize(("disk_block_s", "blocks"), [(0.005, 120), (0.02, 20)])
def test_a_hit_is_cut_where_loading_becomes_slower(clock, disk_block_s, blocks):
    assert model_with(clock, disk_block_s).blocks_to_load(match((HOST, 20), (DISK, 100))) == blocks


def test_a_slow_block_is_worth_the_fast_ones_behind_it(clock):
    assert model_with(clock, 0.02).blocks_to_load(match((DISK, 10), (HOST, 30), (DISK, 50))) == 40


def test_always_means_always(clock):
    assert model_with(clock, 1, "always").blocks_to_load(match((DISK, 100))) == 100


def test_later_tokens_are_dearer_to_compute(clock):
    cost = model_with(clock, 0.02)
    cost.observe_prefill(5000, 100, 0.5)
    assert [cost.blocks_to_load(match((DISK, 100)), start) for start in (0, 5000)] == [0, 100]


def test_a_hit_ends_only_behind_a_whole_window(clock):
    found = match((HOST, 10), (0, 5), (HOST, 2), (DISK, 100), window_blocks=4)
    assert model_with(clock, 0.02).blocks_to_load(found) == 19


def test_one_hiccup_does_not_mark_a_tier_as_slow(clock):
    cost = CostModel(10, "faster", clock)
    cost.observe_prefill(0, 100, 0.1)
    cost.observe_load(match((DISK, 2)).tiers, 0.5)
    assert cost.blocks_to_load(match((DISK, 100))) == 100


def test_an_avoided_tier_gets_a_small_try_and_can_recover(clock):
    cost, found = model_with(clock, 0.02), match((DISK, 1000))
    clock.now_s = 31
    assert 20 <= (tried := cost.blocks_to_load(found)) <= 25
    cost.observe_load(found.tiers[:tried], 0.03)
    assert cost.blocks_to_load(found) == 1000


def test_loads_that_overlap_share_the_time(clock):
    shared = SharedClock(clock)
    first, second = shared.join(), shared.join()
    clock.now_s = 4
    assert shared.leave() - first == 2
    clock.now_s = 5
    assert shared.leave() - second == 3


def test_ranks_with_other_block_sizes_have_one_hit():
    fine, coarse = match((HOST, 3), (DISK, 4), (0, 1)), match((HOST, 4))
    common = Match.common([fine.coarsened(2), coarse])
    assert (common.blocks, common.tiers[:3].tolist()) == (3, [HOST, DISK, DISK])
