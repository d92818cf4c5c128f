import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.planner.trace_files import SMALL_MODEL, invoke, invoke_json, request, write_lines
from ucm import InvalidArgumentError
from ucm.planner.replay import Cache, replay
from ucm.planner.replays import Replays
from ucm.planner.traces import generate
from ucm.planner.traffic import Traffic

PUBLIC_TRACES = Path(__file__).parents[3] / "shared/data/traces"
BLOCK_BYTES = 512 * 1024
SPEED = "--prefill-tokens-per-s", 5000


@pytest.fixture
def model(tmp_path):
    (tmp_path / "small.json").write_text(json.dumps(SMALL_MODEL))
    return tmp_path / "small.json"


@pytest.fixture
def trace(tmp_path):
    """A prompt, a second one, the first again, and its first block with a partly filled one after it."""
    records = [request(0, [1, 2]), request(1000, [3, 4]), request(2000, [1, 2]), request(4000, [1, 5], 600)]
    return write_lines(tmp_path / "trace.jsonl", records)


@pytest.mark.parametrize(("capacity", "hits"), [(0, 0), (2, 1), (3, 2), (4, 3), ("128k", 3)])
def test_every_id_is_a_hit_or_a_miss_with_its_reason(trace, capacity, hits):
    report = invoke_json("simulate", trace, "--policy", "LRU", "--capacity-blocks", capacity)
    assert report["block_hit_ratio"] == hits / 8 and report["unlimited_block_hit_ratio"] == 3 / 8
    assert report["missed_blocks"] == {"first_seen": 4, "not_kept": 3 - hits, "partly_filled": 1}
    assert "assumed" in report["model"]["name"]


def test_a_block_comes_from_the_fastest_tier_that_has_it(trace, model):
    sizes = "--gpu-size", "1MiB", "--host-size", "1.5 mib", "--disk-size", 20 * BLOCK_BYTES
    report = invoke_json("simulate", trace, "--model", model, "--policy", "lru", *sizes)
    tiers = report["tiers"].values()
    assert [(tier["capacity_blocks"], tier["hit_blocks"]) for tier in tiers] == [(2, 1), (3, 1), (14, 1)]
    assert [tier["written_bytes"] // BLOCK_BYTES for tier in tiers] == [6, 5, 4]
    assert report["tiers"]["disk"]["written_bytes_per_day"] == 4 * BLOCK_BYTES * 86_400 // 4
    assert list(report["requests_by_hit_share"].values()) == [2, 0, 0, 1, 1]


@pytest.mark.parametrize(
    ("rate", "ttft_s", "hits"),
    [
        ("1024000 B/s", 0.1 + 0.512 / 2 + 5.12, 8),  # the second of two layers loads under the first one's prefill
        ("10kB/s", 0.1 + 10.24, 0),
    ],
)
def test_a_hit_counts_only_if_it_loads_faster_than_it_is_computed(tmp_path, model, rate, ttft_s, hits):
    trace = write_lines(tmp_path / "t", [request(60_000 * number, [0, number]) for number in range(1, 10)])
    speeds = "--prefill-tokens-per-s", 100, "--host-read-bytes-per-s", rate, "--host-latency-s", 0
    report = invoke_json("simulate", trace, "--model", model, "--overhead-s", "100ms", *speeds)
    assert report["ttft_s"]["p50"] == pytest.approx(ttft_s) == report["ttft_without_queues_s"]["p50"]
    assert report["ttft_without_cache_s"]["p99"] == pytest.approx(10.34)
    assert report["gpu_hours_saved"] == pytest.approx(hits * 5.12 / 3600)
    assert report["block_hit_ratio"] == report["useful_block_hit_ratio"] == hits / 18
    assert report["missed_blocks"].get("slower_than_computing", 0) == 8 - hits


def test_a_hit_that_loses_a_little_is_loaded_as_the_connector_does_but_is_of_no_use(trace, model):
    report = invoke_json("simulate", trace, "--model", model, "--host-latency-s", "10ms")
    assert (report["block_hit_ratio"], report["useful_block_hit_ratio"]) == (3 / 8, 0)


def test_answers_are_written_and_hit_only_if_they_return(tmp_path, model):
    turns = [request(0, [1], output_length=1025), request(9000, [1, 2, 3, 4], output_length=1)]
    flags = "simulate", write_lines(tmp_path / "t", turns), "--model", model
    dropped, returned = invoke_json(*flags), invoke_json(*flags, "--answers-return")
    assert [each["hit_blocks"] for each in (dropped, returned)] == [1, 3]
    assert [each["tiers"]["host"]["written_bytes"] / BLOCK_BYTES for each in (dropped, returned)] == [6, 4]
    assert any("up to 40.0% more" in note for note in dropped["notes"])


def test_a_prompt_with_no_room_for_the_answer_does_not_repeat_it(tmp_path, model):
    turns = [request(0, [1], output_length=2000), request(9000, [1, 2, 3])]
    assert invoke_json("simulate", write_lines(tmp_path / "t", turns), "--answers-return")["hit_blocks"] == 1


def test_answers_take_room_in_the_engines_cache_but_not_from_the_stores_prompts(tmp_path, model):
    turns = [request(0, [1]), request(9000, [2], output_length=1025), request(18_000, [1])]
    flags = "simulate", write_lines(tmp_path / "t", turns), "--model", model, "--policy", "lru"
    assert [invoke_json(*flags, size, 3 * BLOCK_BYTES)["hit_blocks"] for size in ("--gpu-size", "--host-size")] == [
        0,
        1,
    ]


def test_ranks_that_hold_the_same_kv_store_it_once_and_a_codec_shrinks_it(trace, model):
    latent = {"model_type": "deepseek_v3", "kv_lora_rank": 448, "qk_rope_head_dim": 64, "qk_nope_head_dim": 64}
    model.write_text(json.dumps(SMALL_MODEL | latent | {"v_head_dim": 64}))
    flags = "simulate", trace, "--model", model, "--host-size", "1GiB", "--gpu-size", "1GiB", *SPEED
    one, four, coded = (invoke_json(*flags, *more)["tiers"] for more in (["--tp", 1], ["--tp", 4], ["--codec", "fp8"]))
    assert [each["host"]["capacity_blocks"] for each in (one, four)] == [1024, 1024]
    assert [each["gpu"]["capacity_blocks"] for each in (one, four, coded)] == [1024, 256, 1024]
    assert 1.9 * 1024 < coded["host"]["capacity_blocks"] < 2 * 1024


def test_a_write_budget_refuses_blocks(model):
    flags = (
        "simulate",
        "--workload",
        "chat",
        "--requests",
        300,
        "--model",
        model,
        "--disk-size",
        "1TB",
        "--policy",
        "lru",
    )
    free, limited = (invoke_json(*flags, *budget)["tiers"]["disk"] for budget in ([], ["--disk-write-budget", "100MB"]))
    assert limited["written_bytes"] < free["written_bytes"] and limited["refused_bytes"] > free["refused_bytes"] == 0


def test_the_text_names_the_assumed_model_and_the_traces_limits(trace):
    text = invoke("simulate", trace).stdout
    assert all(part in text for part in ("37.5% of blocks hit", "(assumed)", "cold start", "buys nothing", "P99"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--capacity-blocks", "4", "--host-size", "1GB"], "either --capacity-blocks or"),
        (["--workload", "chat"], "either a trace"),
        (["--seed", "3"], "are for --workload"),
        (["--host-size", "64"], "holds no block"),
        (["--disk-write-budget", "1TB"], "needs --disk-size"),
    ],
)
def test_flags_that_contradict_each_other(trace, flags, message):
    assert message in invoke("simulate", trace, *flags, status=2).stderr


def test_an_unknown_policy_is_named(trace):
    with pytest.raises(InvalidArgumentError, match="lruu"):
        invoke("simulate", trace, "--policy", "lruu")


def test_replays_in_other_processes_equal_those_in_this_one(monkeypatch):
    monkeypatch.setattr("ucm.planner.replays._LEAST_IDS_FOR_WORKERS", 0)
    trace = generate("chat", 200)
    caches = [Cache(40, "lfu"), Cache(80, "arc"), Cache(10**6, "s3fifo")]
    with Replays(traffic := Traffic(trace)) as replays:
        replays.run(caches)
    for cache in caches:
        assert (replays[cache].hit_blocks == replay(trace, cache.capacity_blocks, cache.policy).hit_blocks).all()
    assert (replays[caches[-1]].hit_blocks == traffic.prompts.reusable_blocks).all()


def test_the_planner_does_not_import_torch(trace):
    script = "import sys; from ucm.cli.main import ucm; ucm(standalone_mode=False); print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, "simulate", trace], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False\n")


@pytest.mark.skipif(not PUBLIC_TRACES.is_dir(), reason="the public traces are not beside the repository")
@pytest.mark.parametrize(("name", "ratio"), [("mooncake-conversation.jsonl", 0.366), ("weka", 0.914)])
def test_the_reuse_in_public_traces(name, ratio):
    report = invoke_json("simulate", PUBLIC_TRACES / name, "--capacity-blocks", 0)
    assert report["unlimited_block_hit_ratio"] == pytest.approx(ratio, abs=0.001)
