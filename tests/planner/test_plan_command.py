import json
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import pytest

from tests.planner.trace_files import SMALL_MODEL, invoke, invoke_json, request, write_lines
from ucm import InvalidArgumentError
from ucm.base.sizes import GIB, MIB, parse_size
from ucm.planner.hardware import PRESETS, read_hardware
from ucm.report.plot import Axis, Line, line_plot

SPEED = "--prefill-tokens-per-s", "5000"
CHAT = "--workload", "chat", "--requests", 400, "--model", "small.json", "--policy", "lru", *SPEED
NO_GPU = "--max-gpu-size", 0
HOST_ONLY = *NO_GPU, "--max-disk-size", 0


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.json").write_text(json.dumps(SMALL_MODEL | {"num_hidden_layers": 8}))


def hit_ratio(host_size):
    return invoke_json("simulate", *CHAT, "--host-size", host_size)["block_hit_ratio"]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("blocks", range(1, 13))
def test_with_no_target_a_fleet_that_never_queues_is_good_enough(blocks):
    trace = write_lines(Path("quiet.jsonl"), [request(30_000 * at, list(range(blocks))) for at in range(8)])
    plan = invoke_json("plan", trace, "--model", "small.json", *SPEED)
    assert (plan["target_met"], plan["advice"], plan["simulation"]["fleet"]["replicas"]) == (True, "buy nothing", 1)


def test_the_size_meets_the_target_and_a_tenth_less_does_not():
    plan = invoke_json("plan", *CHAT, *HOST_ONLY, "--hit-rate-target", "60%")
    assert plan["target_met"] and plan["gpu_size"] == plan["disk_size"] == 0
    assert hit_ratio(plan["host_size"] * 9 // 10) < 0.6 <= hit_ratio(plan["host_size"])
    assert plan["monthly_cost"] == pytest.approx(plan["host_size"] / GIB * 8 / 60)


@pytest.mark.parametrize(
    ("tier", "flags"),
    [
        ("disk", ["--drive-writes-per-day", 10_000]),
        ("host", ["--drive-writes-per-day", 0.1]),  # worn drives cost more than memory
        ("host", ["--drive-writes-per-day", 10_000, "--disk-read-bytes-per-s", "1MB/s"]),  # slower than prefill
        ("host", ["--drive-writes-per-day", 10_000, "--disk-write-bytes-per-s", "1MB/s"]),
        ("remote", ["--max-remote-size", "1TB", "--remote-price-per-gib", 0]),
    ],
)
def test_prices_and_speeds_choose_the_tier(tier, flags):
    assert list(invoke_json("plan", *CHAT, *NO_GPU, "--hit-rate-target", 0.6, *flags)["simulation"]["tiers"]) == [tier]


def test_the_plan_leads_with_gpus_and_dollars_saved_at_the_same_latency():
    flags = "plan", *CHAT, *HOST_ONLY, "--requests-per-s", 30
    plan = invoke_json(*flags)
    after, before = plan["simulation"], plan["baseline"]
    assert plan["advice"] == "buy" and plan["gpus_saved"] == before["fleet"]["gpus"] - after["fleet"]["gpus"] > 0
    assert after["ttft_s"]["p90"] <= before["ttft_s"]["p90"]
    assert plan["purchase_price"] == pytest.approx(after["fleet"]["hosts"] * plan["host_size"] / GIB * 8)
    assert plan["monthly_net_saving"] == pytest.approx(plan["gpus_saved"] * 2.5 * 730 - plan["purchase_price"] / 60)
    assert plan["payback_months"] == pytest.approx(plan["purchase_price"] / plan["monthly_gpu_saving"])
    assert invoke(*flags).stdout.startswith(f"Save {plan['gpus_saved']} GPU")
    assert '"verdict"' in Path("ucm-plan.html").read_text()
    fewer = invoke_json("simulate", *CHAT, "--capacity-blocks", 0, "--replicas", before["fleet"]["replicas"] - 1)
    assert fewer["ttft_s"]["p90"] > after["ttft_s"]["p90"]


@pytest.mark.parametrize(
    "flags",
    [
        ["--requests-per-s", 30],  # the GPUs' own cache holds it all
        [*NO_GPU, "--requests-per-s", 0.05],  # one GPU is idle anyway
        [*NO_GPU, "--requests-per-s", 30, "--gpu-price-per-hour", 1e-6],
        [*NO_GPU, "--requests-per-s", 30, "--host-read-bytes-per-s", "1MB/s"],
    ],
)
def test_a_cache_that_does_not_pay_is_not_bought(flags):
    plan = invoke_json("plan", *CHAT, *flags)
    assert plan["advice"] == "buy nothing" and plan["target_met"] and plan["payback_months"] is None
    assert plan["host_size"] == plan["disk_size"] == plan["purchase_price"] == plan["gpus_saved"] == 0
    assert "Buy nothing" in Path("ucm-plan.toml").read_text()


def test_tiers_that_only_meet_a_hit_rate_target_are_priced_but_not_advised():
    plan = invoke_json("plan", *CHAT, *NO_GPU, "--requests-per-s", 0.05, "--hit-rate-target", 0.6)
    assert plan["target_met"] and plan["advice"] == "buy nothing" and plan["monthly_net_saving"] < 0
    assert '"verdict dear">Buy nothing: the cache does not pay' in Path("ucm-plan.html").read_text()


@pytest.mark.parametrize(("share", "advice"), [(0.98, "buy nothing"), (0.5, "buy")])
def test_latency_is_bought_only_where_it_is_clearly_better(share, advice):
    flags = "plan", *CHAT, *HOST_ONLY, "--requests-per-s", 0.01
    plan = invoke_json(*flags, "--ttft-target-s", share * invoke_json(*flags)["simulation"]["ttft_s"]["p90"])
    assert plan["target_met"] and plan["host_size"] and (plan["advice"], plan["gpus_saved"]) == (advice, 0)


@pytest.mark.parametrize(
    ("flags", "tier"),
    [
        (["--disk-write-bytes-per-s", "1MB/s"], "disk"),
        (["--disk-read-bytes-per-s", "25MB/s", "--requests-per-s", 30], "disk"),  # faster than one replica's prefill
        (["--max-disk-size", 0, "--max-remote-size", "1TB", "--remote-write-bytes-per-s", "1MB/s"], "remote"),
    ],
)
def test_a_tier_that_cannot_carry_its_bytes_does_not_meet_a_target(flags, tier):
    plan = invoke_json("plan", *CHAT, *NO_GPU, "--max-host-size", 0, "--hit-rate-target", 0.6, *flags, status=1)
    assert not plan["target_met"] and plan["advice"] == "buy nothing" and plan["overloaded"][tier] > 1
    assert plan["simulation"]["tiers"] == {} and any("is left out" in note for note in plan["notes"])


def test_a_fleet_that_cannot_keep_up_saves_nothing():
    plan = invoke_json(
        "plan", *CHAT, *HOST_ONLY, "--requests-per-s", 1000, "--replicas", 1, "--requests", 900, status=1
    )
    assert plan["simulation"]["busy_shares"]["gpu"] > 1 and (plan["advice"], plan["gpus_saved"]) == ("buy nothing", 0)
    assert "too much for 1 GPU" in Path("ucm-plan.html").read_text()


def test_a_plan_has_no_more_replicas_than_are_given_even_where_more_would_be_cheaper():
    flags = "plan", *CHAT, *HOST_ONLY, "--requests-per-s", 30
    saving = invoke_json(*flags)
    replicas = saving["simulation"]["fleet"]["replicas"]
    flags += "--replicas", replicas, "--replicas-per-host", 8, "--gpu-price-per-hour", 1e-6
    plan = invoke_json(*flags)
    assert saving["gpus_saved"] and plan["simulation"]["fleet"]["replicas"] == replicas
    assert plan["host_size"] and plan["target_met"] and plan["advice"] == "buy nothing"


def test_hits_that_are_slower_than_computing_do_not_meet_a_target():
    slow = "--host-latency-s", 1, "--requests-per-s", 0.1  # only prefixes of over 5,000 tokens gain
    plan = invoke_json("plan", *CHAT, *HOST_ONLY, *slow, "--hit-rate-target", 0.6, status=1)
    assert 0 < plan["best_reachable"]["block_hit_ratio"] < 0.6 < plan["simulation"]["unlimited_block_hit_ratio"]


def test_a_learned_policy_gets_the_size_that_it_needs():
    flags = *CHAT, "--policy", "hit-density"
    plan = invoke_json("plan", *flags, *HOST_ONLY, "--hit-rate-target", "60%")
    ratios = [invoke_json("simulate", *flags, "--host-size", int(plan["host_size"] * part)) for part in (0.85, 1)]
    assert ratios[0]["useful_block_hit_ratio"] < 0.6 <= ratios[1]["useful_block_hit_ratio"]


def test_a_ttft_target_is_met_and_the_settings_replay_to_the_same_figures():
    plan = invoke_json("plan", *CHAT, *NO_GPU, "--ttft-target-s", "400ms", "--policy", "t-lru")
    assert plan["simulation"]["ttft_s"]["p90"] <= 0.4 < plan["simulation"]["ttft_without_cache_s"]["p90"]
    fleet = "--replicas", plan["simulation"]["fleet"]["replicas"], "--replicas-per-host", 8
    again = invoke_json("simulate", *CHAT[:6], "--config", "ucm-plan.toml", *fleet)
    assert {name: again[name] for name in plan["simulation"]} == plan["simulation"]


def test_a_target_out_of_reach_gets_the_best_figure():
    flags = "plan", *CHAT, *HOST_ONLY, "--max-host-size", "200MiB", "--hit-rate-target", 0.99
    plan = invoke_json(*flags, status=1)
    assert not plan["target_met"] and plan["host_size"] <= 200 * MIB
    best = plan["best_reachable"]["block_hit_ratio"]
    assert best == hit_ratio("200MiB") == pytest.approx(plan["simulation"]["block_hit_ratio"], rel=0.005)
    assert f"The best reachable is {best:.1%}" in invoke(*flags, status=1).stdout


def test_drive_life_and_break_even():
    rated = "--drive-writes-per-day", 2, "--write-amplification", 1
    plan = invoke_json("plan", *CHAT, *NO_GPU, "--max-host-size", 0, "--hit-rate-target", 0.6, *rated)
    written = plan["simulation"]["tiers"]["disk"]["written_bytes_per_day"]
    assert plan["drive_life_years"] == pytest.approx(5 * 2 * plan["disk_size"] / written)
    assert plan["monthly_cost"] == pytest.approx(plan["disk_size"] / GIB * 0.2 / 12 / plan["drive_life_years"])
    # 2 ms of latency is the prefill of 10 tokens, and a hit is whole blocks of 16.
    assert plan["break_even"]["disk"] == {
        "read_bytes_per_s": 12e9,
        "needed_bytes_per_s": 4096 * 5000,
        "from_tokens": 16,
    }


def test_a_gpu_tier_is_only_a_comment_in_the_settings():
    plan = invoke_json("plan", *CHAT, "--max-gpu-size", "300MiB")
    text = Path("ucm-plan.toml").read_text()
    assert (
        plan["gpu_size"] == 300 * MIB
        and "counts on 300MiB of GPU memory" in text
        and "gpu_size" not in tomllib.loads(text)
    )


def test_the_daemon_starts_on_the_written_settings(tmp_path, start_daemon, connect):
    limits = "--max-gpu-size", "64MiB", "--max-host-size", "128MiB", "--disk-read-bytes-per-s", "60MB/s"
    settings = "--disk-path", 'a "quoted" földer', "--disk-write-budget", "100TB", "--disk-policy", "arc"
    free = "--gpu-price-per-hour", 0, "--host-price-per-gib", 0
    plan = invoke_json("plan", *CHAT, *limits, *settings, *free, "--ttft-target-s", "1ms", status=1)
    written = tomllib.loads(Path("ucm-plan.toml").read_text())
    assert [parse_size(name, written[name]) for name in ("host_size", "disk_size")] == [
        plan["host_size"],
        plan["disk_size"],
    ]
    tiers = connect(start_daemon(config=tmp_path / "ucm-plan.toml")).stats().tiers
    assert set(tiers) == {"host", "disk"} and (tmp_path / 'a "quoted" földer').is_dir()


def test_the_report_is_self_contained_and_names_stay_text():
    name = "<script>alert(1)<img src=x onerror=y>&amp;"
    Path("small.json").rename(f"{name}.json")
    Path(f"{name}.toml").write_text("overhead_s = 0.1")
    trace = write_lines(Path(f"{name}.jsonl"), [request(9000 * number, [0, number % 3]) for number in range(9)])
    flags = "--model", f"{name}.json", "--hardware", f"{name}.toml", "--disk-path", name, "--max-host-size", 0
    invoke("plan", trace, *flags, *NO_GPU, *SPEED, "--hit-rate-target", 0.5)
    page = Page(Path("ucm-plan.html").read_text())
    assert page.tags.count("svg") == 5 and page.text.count(name) == 4
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href", "onerror"} & page.attributes


@pytest.mark.parametrize("record", [request(0, [1]), request(0, [1], 1)], ids=["one block", "one token"])
def test_a_trace_with_no_reuse_needs_no_cache(record):
    plan = invoke_json("plan", write_lines(Path("t"), [record]), "--model", "small.json")
    assert plan["monthly_cost"] == 0 and plan["simulation"]["tiers"] == {}
    assert "nan" not in Path("ucm-plan.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--policy", "optimum"], "knows the future"),
        (["--report-file", "small.json"], "would be overwritten"),
        (["--settings-file", "no/such.toml"], "not a folder"),
    ],
)
def test_a_slip_is_refused_before_any_replay(flags, message):
    assert message in invoke("plan", *CHAT, *flags, status=2).stderr


def test_hardware_comes_from_presets_files_benchmarks_and_flags_in_order():
    Path("site.toml").write_text('gpu_price_per_hour = "$1,200.50"\r\nmax_disk_size = "1.5 TB"\r\ntp = "2"', "utf-16")
    figures = [{"name": f"Load from disk, {size} blocks", "value": size} for size in (2, 3, 9)]
    figures.append({"name": "Load one block from disk, 2 MiB blocks", "value": 0.5})
    Path("bench.json").write_text(json.dumps({"figures": figures}))
    hardware, origins = read_hardware(["a100-server", "site.toml", "bench.json"], {"tp": "4"})
    assert (hardware.accelerator, hardware.gpu_price_per_hour, hardware.max_disk_size) == ("a100", 1200.5, 1.5e12)
    assert (hardware.disk_read_bytes_per_s, hardware.disk_latency_s, hardware.tp) == (3e9, 0.0005, 4)
    assert (origins["tp"], origins["disk_latency_s"]) == ("flag", "bench.json")
    assert all(name.startswith(read_hardware([name], {})[0].accelerator) for name in PRESETS if name != "workstation")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("gpu_price_per_hr = 1", "did you mean 'gpu_price_per_hour'"),
        ('host_price_per_gib = "2,5"', "host_price_per_gib must be a number"),
        ("disk_read_bytes_per_s = 7", "with its unit"),
        ("compute_efficiency = 50", "0.3 or 30%"),
        ('routing = "random"', "unknown routing"),
        ("replicas = 2000", "from 1 to 1,024"),
        ('prefill_times = "512, 1024"', "pair prompts' lengths"),
        ('prefill_times = "1=0.1, 512=2, 1024=1"', "the longer takes longer"),
        ("service_years = nan", "service_years must be"),
        ('{"figures": 3}', "not the output of `ucm bench --json`"),
        ('{"figures": []}', "no figure for a tier"),
    ],
)
def test_a_wrong_assumption_is_named_with_its_file(content, message):
    Path("site.toml").write_text(content)
    with pytest.raises(InvalidArgumentError, match=f"site.toml.*{message}"):
        read_hardware(["site.toml"], {})


def test_a_plot_places_points_and_drops_those_that_it_cannot_show():
    line = Line("<b>", [(0, 1), (1, 0), (10, 5), (100, 10), (50, float("nan"))])
    svg = line_plot('"><i>', Axis("<x>", log_base=10), Axis("<y>"), [line, Line("empty", [])])
    assert 'points="66.0,226.0 256.0,118.0 446.0,10.0"' in svg and "empty" not in svg
    assert set(Page(svg).tags) == {"svg", "path", "g", "text", "polyline"}
