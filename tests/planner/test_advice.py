"""Whatever the traffic, the fleet and the target, a plan's advice agrees with its own figures."""

import json
import random
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.planner.trace_files import SMALL_MODEL
from ucm.cli.plan import plan as plan_command

ALWAYS = {
    "--workload": ["chat", "agent", "rag"],
    "--requests": [5, 30, 200],
    "--requests-per-s": [0.01, 0.1, 1, 5, 30],
    "--prefill-tokens-per-s": [2000, 20_000],
}
SOMETIMES = {
    "--hit-rate-target": [0.1, 0.5, 0.99],
    "--ttft-target-s": [0.05, 0.5, 3],
    "--replicas": [1, 2, 5],
    "--max-gpu-size": [0, "128MiB", "1GiB"],
    "--max-remote-size": ["10TB"],
    "--routing": ["round-robin"],
    "--gpu-price-per-hour": [1e-6, 10],
}
NOTHING_TO_BUY = {"--max-host-size": 0, "--max-disk-size": 0, "--max-remote-size": 0}


def random_flags(seed):
    dice = random.Random(seed)
    chosen = ALWAYS | {flag: values for flag, values in SOMETIMES.items() if dice.random() < 0.4}
    return {flag: dice.choice(values) for flag, values in chosen.items()}


def planned(flags):
    Path("small.json").write_text(json.dumps(SMALL_MODEL | {"num_hidden_layers": 8}))
    arguments = ["--model=small.json", "--policy=lru", "--json", *(f"{flag}={value}" for flag, value in flags.items())]
    return json.loads(CliRunner().invoke(plan_command, arguments, catch_exceptions=False).stdout)


@pytest.mark.parametrize("seed", range(200))
def test_the_advice_follows_from_the_figures(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = planned(flags := random_flags(seed))
    after, before = plan["simulation"], plan["baseline"]
    p90_s, p90_before_s = after["ttft_s"]["p90"], before["ttft_s"]["p90"]
    has_target = "--hit-rate-target" in flags or "--ttft-target-s" in flags

    assert after["fleet"]["replicas"] <= flags.get("--replicas", 1024)
    if plan["gpus_saved"]:
        assert p90_s <= 1.05 * max(p90_before_s, plan["target"]["ttft_p90_s"] or 0)
    elif plan["advice"] == "buy":
        assert p90_before_s > 1.05 * p90_s
    if not has_target and plan["target_met"]:
        assert plan["advice"] == "buy nothing" or plan["monthly_net_saving"] > 0
    elif not has_target:
        today = planned(flags | NOTHING_TO_BUY)["simulation"]
        is_queueing = today["ttft_s"]["p90"] > 2 * today["ttft_without_queues_s"]["p90"]
        assert "--replicas" in flags and (is_queueing or today["busy_shares"]["gpu"] > 1)
    if not plan["target_met"] and after["busy_shares"]["gpu"] <= 1:
        target, best = plan["target"], plan["best_reachable"]
        is_too_slow = best["ttft_p90_s"] > (target["ttft_p90_s"] or best["ttft_p90_s"])
        assert is_too_slow or best["block_hit_ratio"] < (target["block_hit_ratio"] or 0)
