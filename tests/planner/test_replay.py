"""The policies on whole traces, in the simulator and in the real store."""

import functools
import itertools
import random

import numpy as np
import pytest

from tests.support.faults import ROOT
from tests.support.traffic import SMALL, hits_in_store, trace_of
from ucm.eviction import POLICIES
from ucm.planner.replay import Cache, Owners, replay, replay_chains
from ucm.planner.traces import generate, read_trace
from ucm.planner.traffic import Traffic

CONVERSATIONS = ROOT.parent / "shared/data/traces/mooncake-conversation.jsonl"


def hit_ratio(trace, capacity_blocks, policy, **options):
    return replay(trace, capacity_blocks, policy, **options).hit_blocks.sum() / len(trace.ids)


def loop(prompts, rounds, first=0):
    """LRU hits nothing of it, unless all fits."""
    return [[(first + prompt, block) for block in range(4)] for _ in range(rounds) for prompt in range(prompts)]


@pytest.fixture(scope="module")
def conversations():
    if not CONVERSATIONS.exists():
        pytest.skip("needs Mooncake's conversation trace")
    return read_trace([str(CONVERSATIONS)])


@pytest.mark.parametrize("policy", POLICIES)
def test_the_simulator_and_the_store_hit_alike(open_store, policy):
    trace = generate("chat", 500)
    store = open_store(host_size=150 * SMALL.block_bytes, policy=policy)
    in_store, simulated = hits_in_store(store, trace), replay(trace, 150, policy).hit_blocks
    assert simulated.sum() > 0 and abs(in_store.sum() - simulated.sum()) <= 0.005 * len(trace.ids)
    assert store.stats().unreachable_bytes == 0


@pytest.mark.parametrize(("workload", "answers_return"), [("chat", True), ("chat", False), ("rag", False)])
@pytest.mark.parametrize("capacity_blocks", [1, 17, 150])
def test_the_short_way_for_lru_equals_the_policys_code(workload, answers_return, capacity_blocks):
    chains = Traffic(generate(workload, 300, block_tokens=128), answers_return=answers_return).in_store
    owners = Owners(np.arange(300) % 2)
    # A budget that refuses nothing makes it take the long way.
    short, long = (replay_chains(chains, Cache(capacity_blocks, "lru", 0, each, owners=owners)) for each in (0, 1e15))
    assert short.hit_blocks.any() and (short.hit_blocks == long.hit_blocks).all()
    assert (short.written_blocks == long.written_blocks).all()


def test_with_recurrent_states_the_third_prompt_with_an_opening_is_the_first_to_hit():
    prompts = [["a", "b", 1], ["a", "b", 2], ["a", "b", 3], ["a", "b", 1, 4]]
    traffic = Traffic(trace_of(prompts), has_states=True)
    assert traffic.usable(traffic.prompts.reusable_blocks).tolist() == [0, 0, 2, 3]
    assert traffic.usable(np.array([0, 0, 1, 2])).tolist() == [0, 0, 0, 2] and traffic.states == 5


@pytest.mark.parametrize("seed", range(5))
def test_no_choice_of_victims_beats_the_optimum(seed):
    dice = random.Random(seed)
    paths = [[dice.randrange(2) for _ in range(dice.randint(1, 3))] for _ in range(10)]
    prompts = [[tuple(path[: end + 1]) for end in range(len(path))] for path in paths]

    @functools.cache
    def most_hits(number, held):
        if number == len(prompts):
            return 0
        choices = held | set(prompts[number])
        kept = map(frozenset, itertools.combinations(choices, min(3, len(choices))))
        hits = len(list(itertools.takewhile(held.__contains__, prompts[number])))
        return hits + max(most_hits(number + 1, each) for each in kept)

    assert replay(trace_of(prompts), 3, "optimum").hit_blocks.sum() == most_hits(0, frozenset())


@pytest.mark.parametrize("policy", ["lfu", "arc", "s3fifo", "hit-density", "auto"])
def test_one_off_prompts_do_not_flush_those_that_return(policy):
    rounds = [loop(5, 3 if not n else 1) + loop(20, 1, first=100 * (n + 1)) for n in range(40)]
    trace = trace_of([prompt for prompts in rounds for prompt in prompts])
    assert hit_ratio(trace, 60, policy) > 0.15 > 0.02 > hit_ratio(trace, 60, "lru")


def test_auto_leaves_the_learned_policy_when_what_it_learned_stops_holding():
    def traffic(returning_blocks, delay, numbers):
        """Prompts of one length come back once, and those of the other length never."""
        for number in numbers:
            yield from ([(number, blocks, block) for block in range(blocks)] for blocks in (3, 9))
            yield [(number - delay, returning_blocks, block) for block in range(returning_blocks)]

    trace = trace_of([*traffic(3, 20, range(600)), *traffic(9, 4, range(1000, 1600))])
    auto, learned, lru = (replay(trace, 100, policy) for policy in ("auto", "hit-density", "lru"))
    assert [policy for _, policy in auto.switches[:2]] == ["hit-density", "lru"]
    assert auto.switches[0][0] < 1800 < auto.switches[1][0] < 2000
    assert auto.hit_blocks.sum() > max(learned.hit_blocks.sum(), lru.hit_blocks.sum())


def test_t_lru_keeps_enough_of_each_conversation_to_meet_the_target():
    trace = trace_of([[(chat, block) for block in range(10 + turn)] for turn in range(12) for chat in range(10)])
    uncached = {
        policy: trace.full_blocks - replay(trace, 150, policy, target_tokens=9 * 16).hit_blocks
        for policy in ("lru", "t-lru")
    }
    assert uncached["t-lru"][20:].max() <= 10 < 15 < np.percentile(uncached["lru"], 90)
    assert (replay(trace, 150, "t-lru", target_tokens=1).hit_blocks == replay(trace, 150, "lru").hit_blocks).all()


def test_lru_and_the_optimum_give_libcachesims_figures(conversations):
    capacity_blocks = conversations.distinct_blocks // 100
    ratios = [hit_ratio(conversations, capacity_blocks, policy) for policy in ("lru", "optimum")]
    assert ratios == pytest.approx([0.0528, 0.2462], abs=0.0002)
