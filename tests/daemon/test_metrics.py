"""The daemon's metrics and an engine's copy of them, as a real Prometheus gives them to the dashboard and the rules."""

import contextlib
import functools
import re
import resource
from types import SimpleNamespace

import prometheus_client
import pytest

import ucm
from tests.support.daemon import Daemon
from tests.support.engine import SPEC, Engine
from tests.support.faults import ROOT, damage_page, eventually
from tests.support.prometheus import DASHBOARD, RULES, Prometheus
from tests.support.servers import free_ports
from ucm.connectors import mirror
from ucm.connectors.options import Options
from ucm.daemon.client import contact


@contextlib.contextmanager
def page_of(registry):
    server, _ = prometheus_client.start_http_server(0, "127.0.0.1", registry)
    try:
        yield server.server_port
    finally:
        server.shutdown()
        server.server_close()


@contextlib.contextmanager
def engines_page(**options):
    registry = prometheus_client.CollectorRegistry()
    read = functools.partial(mirror.daemons_figures, Options.read(options, []))
    copier = mirror.Mirror(read, functools.partial(prometheus_client.Gauge, registry=registry), "sglang", "m")
    try:
        with page_of(registry) as port:
            yield SimpleNamespace(port=port, value=registry.get_sample_value)
    finally:
        copier.stop()


@pytest.fixture(scope="module", autouse=True)
def quick_copies():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "_EVERY_S", 0.2)
        patch.setattr(mirror, "_MAX_REST_S", 0.2)
        yield


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    home, (port,) = tmp_path_factory.mktemp("m"), free_ports(1)
    settings = {"host_size": 8 * SPEC.block_bytes, "disk_size": "16MiB", "remote": f"file://{home}/mount/shared"}
    settings |= {"metrics_listen": f"127.0.0.1:{port}", "prefill_tokens_per_s": 64, "save_timeout_s": 0.1}
    settings["network_timeout_s"] = 30  # or a busy machine would fire alerts
    (home / "mount").mkdir()
    with (
        Daemon(home / "d", **settings) as daemon,
        ucm.connect(daemon.address) as store,
        engines_page(address=daemon.address) as page,
        Prometheus(home, [port, page.port]) as prometheus,
    ):
        yield SimpleNamespace(
            home=home, daemon=daemon, store=store, prometheus=prometheus, ports={port, page.port}, page=page
        )


def test_the_dashboard_opens_with_the_hit_rate_and_the_time_saved(site):
    engine, prometheus = Engine(site.store), site.prometheus
    eventually(lambda: len(prometheus.query('{__name__=~".*ucm_release_mismatch"}')) == 2)
    assert [panel["title"] for panel in DASHBOARD["panels"][:2]] == ["Hit rate by tier", "Prefill time saved"]
    for salt, blocks in (("old", 2), ("new", 8)):
        assert engine.save(engine.keys(blocks, salt)) == blocks
        site.store.flush()
    assert engine.kv.lookup(engine.keys(18, "new")) == engine.load(engine.keys(8, "new")) == 8
    assert engine.load(engine.keys(2, "old")) == 2
    expected = pytest.approx({"host": 8 / 20, "disk": 2 / 20, "remote": 0}, abs=0.01)
    eventually(lambda: prometheus.panel("Hit rate by tier") == expected)
    eventually(lambda: site.page.value("sglang:ucm_hit_ratio", {"model_name": "m", "tier": "host"}) == 8 / 20)
    assert site.daemon.metrics()["ucm_prefill_saved_seconds_total"] == 10 * SPEC.block_tokens / 64
    eventually(lambda: prometheus.panel("Prefill time saved")["daemons, at prefill_tokens_per_s"] > 0)
    eventually(lambda: prometheus.panel("Tiers in use")["host"] > 0.5)
    eventually(lambda: site.daemon.metrics()['ucm_missed_tokens_total{cause="never_seen"}'] == 10 * SPEC.block_tokens)
    assert prometheus.panel("Tokens hit by tier").keys() == {"gpu", "host", "disk", "remote"}  # the copy does not count
    empty = [panel["title"] for panel in DASHBOARD["panels"] if not prometheus.panel(panel["title"])]
    assert empty == ["Prompt tokens from the store"]  # it is made of the engines' own metrics
    eventually(lambda: prometheus.firing() == {})


@pytest.mark.parametrize(("requests", "passes", "summed_s"), [(8, 8, 2), (8, 2, 8), (2, 8, 2)])
def test_sglangs_prefill_counts_once_whether_batched_or_chunked(tmp_path, requests, passes, summed_s):
    """Each case computes 1,000 tokens in 2 s."""
    registry = prometheus_client.CollectorRegistry()
    gauge = functools.partial(prometheus_client.Gauge, documentation="", registry=registry)
    gauge("sglang:ucm_tier_blocks").set(1)
    gauge("sglang:cuda_graph_passes_total", labelnames=["mode"]).labels("prefill_none").set(passes)
    gauge("sglang:per_stage_req_latency_seconds_sum", labelnames=["stage"]).labels("prefill_forward").set(summed_s)
    gauge("sglang:per_stage_req_latency_seconds_count", labelnames=["stage"]).labels("prefill_forward").set(requests)
    tokens = gauge("sglang:prefill_effective_tokens_total", labelnames=["mode"])
    tokens.labels("input").set(1000)
    loaded = tokens.labels("storage_hit")

    with page_of(registry) as port, Prometheus(tmp_path, [port]) as prometheus:
        loaded.inc(500)

        def is_right():
            rates = prometheus.query('rate(sglang:prefill_effective_tokens_total{mode="storage_hit"}[10m]) > 0')
            saved = prometheus.panel("Prefill time saved")
            return rates and saved == pytest.approx({"SGLang": rates[0][1] * 2 / 1000}, rel=0.05)

        eventually(is_right)


def test_each_fault_fires_its_alert(site, monkeypatch):
    engine, daemon, fired, salts = Engine(site.store), site.daemon, {}, iter(range(10**6))

    def expect(alert, while_doing=lambda: None, ports=site.ports):
        def fires():
            while_doing()
            fired[alert] = site.prometheus.firing().get(alert)
            return fired[alert] == ports

        eventually(fires)

    def counts_lookups():
        engine.kv.lookup(keys)  # it need not hit: the saves above may have filled the disk
        return len(site.prometheus.query('{__name__=~".*ucm_lookup_blocks_total"} > 0')) == 2

    def save_more():
        engine.save(engine.keys(8, next(salts)))

    engine.save(keys := engine.keys(8, "kept")), site.store.flush()
    assert engine.load(keys) == 8
    expect("UcmHitRateFell", lambda: engine.kv.lookup(engine.keys(8, next(salts))))
    damage_page(daemon.folder, engine.right_page(keys[7], layer=2))
    site.store.check()
    expect("UcmDamagedBlocks")
    with monkeypatch.context() as patch:
        for module in (contact, mirror):
            patch.setattr(module, "VERSION", "9.0.0")
        with ucm.connect(daemon.address):
            expect("UcmReleasesDiffer")
    (site.home / "mount").rename(site.home / "away")
    expect("UcmRemoteFails", save_more)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (SPEC.block_bytes // 2,) * 2)  # no file takes a block
    expect("UcmDiskWritesFail", save_more)
    expect("UcmSavesDropped", lambda: engine.save(engine.keys(64, next(salts))))
    for _ in range(2):
        daemon.kill()
        expect("UcmDaemonAway", ports={site.page.port})
        expect("UcmDaemonDown", ports=site.ports - {site.page.port})
        daemon.start()
        eventually(lambda: len(site.prometheus.query('{__name__=~".*ucm_lookup_blocks_total"} == 0')) == 2)
        eventually(counts_lookups)
    expect("UcmDaemonRestarts")
    assert fired.keys() == set(re.findall(r"alert: (\w+)", RULES.read_text()))


def test_the_reference_names_each_of_the_daemons_metrics(site):
    names = {re.sub(r"_(bucket|count|sum)$", "", name.partition("{")[0]) for name in site.daemon.metrics()}
    listed = set(re.findall(r"`(ucm_\w+)", (ROOT / "docs/metrics.md").read_text()))
    assert {name for name in names if name.startswith("ucm_") and not name.endswith("_created")} - listed == set()


def test_a_tenants_engine_shows_only_its_quota(start_daemon, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(f"[guest]\ntoken = '{'x' * 16}'\nquota = '1MiB'")
    with engines_page(address=start_daemon(host_size="8MiB", tenants_file=tenants).address, token="x" * 16) as page:
        eventually(lambda: page.value("sglang:ucm_daemon_up", {"model_name": "m"}) == 1)
        assert page.value("sglang:ucm_tier_capacity_bytes", {"model_name": "m", "tier": "quota"}) == 1 << 20
        assert page.value("sglang:ucm_tier_capacity_bytes", {"model_name": "m", "tier": "host"}) is None
