"""Queues, replicas and routing."""

import json
import random
from pathlib import Path

import pytest

from tests.planner.trace_files import SMALL_MODEL, invoke_json, request, write_lines
from ucm.planner.trial import fewest

BLOCK_BYTES = 512 * 1024
# A block takes 0.1 s to compute.
ENGINE = "--model", "small.json", "--prefill-tokens-per-s", 5120, "--overhead-s", 0, "--policy", "lru"
ONE = "--replicas", 1


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.json").write_text(json.dumps(SMALL_MODEL))


def simulate(records, *flags):
    return invoke_json("simulate", write_lines(Path("t"), records), *ENGINE, *flags)


def prompt(time_s, ids, answer_tokens=1):
    return request(round(1000 * time_s), ids, output_length=answer_tokens)


def slowest_s(report):
    """Of up to a hundred requests, near enough."""
    return pytest.approx(report["ttft_s"]["p99"], rel=0.03)


def test_random_arrivals_wait_as_queueing_theory_says():
    """By Erlang's formula for M/D/1 at 80% load, the median wait is 1.276 times a service, and the P90 5.012 times."""
    dice, time_s = random.Random(0), 0
    records = [prompt(time_s := time_s + dice.expovariate(8), [number]) for number in range(20_000)]
    report = simulate(records, *ONE, "--step-tokens", 512, "--capacity-blocks", 0)
    assert report["busy_shares"]["gpu"] == pytest.approx(0.8, rel=0.02)
    assert [report["ttft_s"][rank] for rank in ("p50", "p90")] == pytest.approx([0.2276, 0.6012], rel=0.08)


@pytest.mark.parametrize(("step_tokens", "median_s"), [(512, 0.3), (1024, 0.4), (8192, 0.5)])
def test_prompts_in_one_step_all_wait_for_its_end(step_tokens, median_s):
    records = [prompt(time_s, [time_s + number]) for time_s in (0, 9) for number in range(5)]
    assert simulate(records, *ONE, "--step-tokens", step_tokens)["ttft_s"]["p50"] == pytest.approx(median_s, rel=0.01)


@pytest.mark.parametrize("limit", [["--gpu-size", 3 * BLOCK_BYTES], ["--max-running-requests", 1]])
def test_a_request_waits_for_room_until_an_answer_ends(limit):
    records = [prompt(0, [1], answer_tokens=513), prompt(0.01, [2], answer_tokens=513)]
    assert slowest_s(simulate(records, *ONE)) == 0.19
    assert slowest_s(simulate(records, *ONE, *limit)) == 0.29


def test_running_requests_hold_a_shared_opening_once():
    records = [prompt(0, [*range(8), 8]), *(prompt(9, [*range(8), number], 100) for number in (10, 11, 12))]
    report = simulate(records, *ONE, "--gpu-size", 12 * BLOCK_BYTES)
    assert report["ttft_s"]["p50"] == pytest.approx(0.3, rel=0.01)


@pytest.mark.parametrize(
    ("tier", "fleet", "loads_in_a_row"),
    [
        ("host", ONE, 4),
        ("host", ["--replicas", 4, "--replicas-per-host", 4], 1),  # each has links of its own
        ("disk", ["--replicas", 4, "--replicas-per-host", 4], 4),
        ("disk", ["--replicas", 4], 1),
        ("remote", ["--replicas", 4], 4),
    ],
)
def test_loads_queue_for_what_they_share(tier, fleet, loads_in_a_row):
    records = [prompt(at_s, [*range(100 * each, 100 * each + 20)]) for at_s in range(0, 9000, 60) for each in range(4)]
    speed = f"--{tier}-read-bytes-per-s", 20 * BLOCK_BYTES, f"--{tier}-latency-s", 0  # a second for each load
    report = simulate(records, f"--{tier}-size", "1GiB", *speed, *fleet, "--routing", "round-robin")
    assert report["ttft_s"]["p90"] == pytest.approx(loads_in_a_row, rel=0.01)


@pytest.mark.parametrize(
    ("tier", "flags", "ttft_s"), [("host", [], 0.6), ("host", ["--codec", "fp8"], 0.6), ("disk", [], 0.7)]
)
def test_only_a_plain_hit_in_host_memory_loads_under_its_prefill(tier, flags, ttft_s):
    records = [prompt(10 * number, [*range(10), *range(100 * number, 100 * number + 5)]) for number in range(1, 9)]
    speed = f"--{tier}-read-bytes-per-s", 50 * BLOCK_BYTES, f"--{tier}-latency-s", 0  # 0.2 s, or half with the codec
    report = simulate(records, f"--{tier}-size", "1GiB", *speed, *flags, *ONE)
    assert report["ttft_s"]["p50"] == pytest.approx(ttft_s, rel=0.01)


def test_prefix_aware_routing_or_a_remote_wins_back_what_round_robin_loses():
    def chats(*flags):
        workload = "--workload", "chat", "--requests", 600, "--requests-per-s", 4
        return invoke_json("simulate", *workload, *ENGINE, "--host-size", "4GiB", *flags)

    pooled, by_prefix = chats(*ONE), chats("--replicas", 4)
    in_turn, shared = (
        chats("--replicas", 4, "--routing", "round-robin", *more) for more in ([], ["--remote-size", "4GiB"])
    )
    assert in_turn["block_hit_ratio"] + 0.1 < by_prefix["block_hit_ratio"] <= pooled["block_hit_ratio"]
    assert shared["block_hit_ratio"] == pooled["block_hit_ratio"] and shared["tiers"]["remote"]["hit_blocks"]
    assert (shared["tiers"]["host"]["copies"], shared["tiers"]["remote"]["copies"]) == (4, 1)


def test_one_popular_prefix_does_not_draw_all_requests_to_one_replica():
    records = [prompt(0.06 * number, [0, 1, 2, 10 + number]) for number in range(500)]  # too much for one
    assert simulate(records, "--replicas", 3)["ttft_s"]["p90"] < 0.15


def test_too_few_replicas_are_named_and_by_default_there_are_enough():
    records = [prompt(0.04 * number, [number]) for number in range(500)]
    assert any("too much for 1 replica" in note for note in simulate(records, *ONE)["notes"])
    assert simulate(records)["fleet"] == {"replicas": 3, "hosts": 1, "gpus": 3, "routing": "prefix-aware"}


def test_measured_prefill_times_give_the_time_of_other_lengths_and_of_a_step():
    times = ", ".join(f"{tokens}={0.03 + tokens * 1e-4 + tokens**2 * 1e-7}" for tokens in (100, 1000, 2000))
    records = [prompt(9 * number, [number, 1, 2], answer_tokens=5) for number in range(3)]
    report = simulate(records, "--prefill-times", f"1=20ms, {times}")
    assert report["ttft_s"]["p50"] == pytest.approx(0.03 + 0.1536 + 0.1536**2 * 10, rel=0.001)
    assert report["token_gap_s"]["p50"] == pytest.approx(0.02, rel=0.03)


def test_measured_times_behind_a_cached_prefix_are_given_back():
    times = "1=20ms, 256=0.1, 1024=0.4, 2048=0.9, 1024+1=30ms, 1024+512=0.3"
    records = [prompt(9 * number, [0, 1, 2 + number]) for number in range(5)]
    report = simulate(records, "--prefill-times", times, "--gpu-size", "1GiB")
    assert report["ttft_s"]["p50"] == pytest.approx(0.3, rel=0.001)
    assert report["assumptions"]["memory_bytes_per_s"] == pytest.approx(1024 * 1024 / 0.01)


@pytest.mark.parametrize("guess", [1, 5, 40, 99])
def test_the_fewest_that_are_enough_are_found_from_any_guess(guess):
    found = [fewest(needed.__le__, guess, 40) for needed in range(1, 43)]
    assert found == [*range(1, 41), None, None]
