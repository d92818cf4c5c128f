"""Hints, the write budget, policies for a share of the blocks, and changes to an open store."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import ucm
from tests.support.cli import run_ucm, ucm_json
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import disk_usage_bytes, eventually
from tests.support.gpu import SimulatedGpu
from ucm.eviction import POLICIES
from ucm.planner.traces import read_trace

MIB = 1 << 20


def ask(engine, keys):
    """As an engine would. Returns the hit."""
    hit = engine.load(keys[: engine.kv.lookup(keys)])
    engine.save(keys)
    return hit


def branch(engine, shared_blocks, own_blocks, name):
    return engine.spec.keys([0] * 16 * shared_blocks + [name] * 16 * own_blocks)


@pytest.mark.parametrize("policy", POLICIES)
def test_an_ended_conversation_goes_first_but_not_what_others_share(open_store, policy):
    engine = Engine(open_store(host_size=14 * SPEC.block_bytes, policy=policy))
    older, ended, revived, newer = (branch(engine, 2, 4, name) for name in range(1, 5))
    for keys in (older, revived, ended, ended):
        ask(engine, keys)
    for keys in (revived, ended):
        engine.kv.hint(keys, ended=True)
    engine.load(revived)
    engine.save(newer)
    assert [engine.load(keys) for keys in (older, ended, revived, newer)] == [6, 2, 6, 6]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_chain_that_was_ended_block_by_block_goes_whole_before_older_blocks(open_store, policy):
    engine = Engine(open_store(host_size=12 * SPEC.block_bytes, policy=policy))
    engine.save(older := engine.keys(6, "older")), engine.save(ended := engine.keys(6, "ended"))
    for key in ended:
        engine.kv.hint([key], ended=True)
    for salt in range(6):
        engine.save(engine.keys(1, salt))
    assert (engine.kv.lookup(older), engine.kv.lookup(ended)) == (6, 0)


def test_an_ended_hint_outlasts_a_pin_and_reaches_blocks_on_their_way_to_disk(open_store, drive):
    engine = Engine(store := open_store(host_size="8MiB", disk_size="4MiB", policy="lru"))
    engine.save(older := engine.keys(8, "older"))
    store.flush()
    drive.before_write = drive.stall
    engine.save(ended := engine.keys(64, "ended"))
    engine.kv.hint(ended, ended=True)
    drive.heal()
    store.flush()
    disk = store.runtime.tiers.disk.tier
    with engine.kv.pin(ended), engine.kv.pin(older), store.runtime.tiers.lock:
        assert not disk.evict(1)
    with store.runtime.tiers.lock:
        disk.evict(64 * SPEC.block_bytes)
    store.close()
    engine = Engine(open_store(disk_size="4MiB"))
    assert engine.load(older) == 8 and engine.load(ended) < 4


def test_what_the_budget_keeps_off_the_disk_reaches_a_remote_right_or_not_at_all(open_store, tmp_path):
    remote = f"file://{tmp_path}/shared"
    (tmp_path / "shared").mkdir()
    with open_store(disk_size="32MiB", disk_write_budget=2 * MIB, remote=remote) as store:
        (engine := Engine(store)).save(keys := engine.keys(16))
    assert Engine(open_store(host_size="8MiB", remote=remote)).load(keys) >= 2


def test_blocks_expire_unless_others_follow_them_or_they_are_pinned(store):
    engine = Engine(store)
    lasting, brief, pinned, later = (branch(engine, 2, 3, name) for name in range(1, 5))
    for keys in (lasting, brief, pinned):
        engine.save(keys)
    store.flush()
    with engine.kv.pin(pinned):
        for keys in (pinned, brief):
            engine.kv.hint(keys, ttl_s=0.01)
        eventually(lambda: engine.kv.lookup(brief) == 2)
        assert engine.kv.lookup(pinned) == 5
    engine.save(later)  # into the rows that have come free
    eventually(lambda: engine.kv.lookup(pinned) == 2)
    assert [engine.load(keys) for keys in (lasting, later)] == [5, 5]


def test_each_use_starts_the_time_to_live_anew(open_store, monkeypatch):
    engine, now, skipped = Engine(open_store(host_size="1MiB")), time.monotonic, [0]
    monkeypatch.setattr("ucm.store.books.expiry.time", type("Clock", (), {"monotonic": lambda: now() + sum(skipped)}))
    engine.save(keys := engine.keys(3))
    engine.kv.hint(keys, ttl_s=1000)
    for seconds, hit in ((900, 3), (900, 3), (1100, 0)):
        skipped.append(seconds)
        assert engine.load(keys) == hit


@pytest.mark.parametrize("hint", [{}, {"ttl_s": 0}, {"ttl_s": "soon"}, {"ended": "yes"}])
def test_a_hint_that_says_nothing_clear_is_refused(open_store, hint):
    with pytest.raises(ucm.InvalidArgumentError, match="ttl_s"):
        open_store(host_size="1MiB").attach(SPEC).hint([], **hint)


@pytest.mark.parametrize("host_size", [0, "8MiB"])
def test_one_off_prompts_stay_off_the_disk_once_the_budget_is_tight(open_store, host_size):
    with open_store(host_size=host_size, disk_size="32MiB", disk_write_budget=24 * MIB) as store:
        engine = Engine(store)
        prompts = [engine.keys(8, salt) for salt in range(12)]
        for keys in [*prompts, prompts[-1]]:
            ask(engine, keys)
        store.flush()
        counters = store.stats().counters
    assert counters["disk_bytes_written"] <= MIB and counters["disk_blocks_over_budget"] >= 60
    engine = Engine(store := open_store(disk_size="32MiB"))
    assert [engine.load(prompts[n]) for n in (0, 10, 11)] == [8, 0, 8] and store.stats().unreachable_bytes == 0


def test_a_model_has_its_own_policy_and_no_more_than_its_share(open_store):
    store = open_store(host_size=40 * SPEC.block_bytes, policy="lru", model_policy={"tried": "lfu"})
    engines = [Engine(store, spec_with(model=name)) for name in ("usual", "tried")]
    hits = [[ask(engine, engine.keys(2, "hot")) for _ in range(2)] for engine in engines]
    for number in range(60):
        for engine, own_hits in zip(engines, hits, strict=True):
            ask(engine, engine.keys(2, number))
            own_hits += [ask(engine, engine.keys(2, "hot"))] if number % 20 == 19 else []
    assert hits == [[0, 2, 0, 0, 0], [0, 2, 2, 2, 2]]
    stats = store.stats()
    assert all(16 <= size / SPEC.block_bytes <= 24 for size in stats.bytes_by_model.values())
    assert {name: each.hit_blocks for name, each in stats.policies.items()} == {"host": 2, "host/lfu": 8}


def test_a_change_of_policy_keeps_the_blocks_and_their_order(open_store):
    store = open_store(host_size=12 * SPEC.block_bytes, disk_size="8MiB", disk_policy="lfu")
    engine = Engine(store)
    prompts = [engine.keys(4, salt) for salt in range(4)]
    for keys in [*prompts[:3], prompts[0]]:
        engine.save(keys)
    store.flush()
    for changes in [*({"policy": name} for name in POLICIES), {"model_policy": "test=arc"}, {"model_policy": []}]:
        store.configure(**changes)
    engine.save(prompts[3])
    assert [bool(engine.kv.match(keys).tiers.max() == 2) for keys in prompts] == [True, False, True, True]
    assert {name: each.policy for name, each in store.stats().policies.items()} == {
        "host": "hit-density",
        "disk": "lfu",
    }


def test_the_shadows_say_what_half_and_twice_the_size_would_hit(open_store):
    engine = Engine(store := open_store(host_size=30 * SPEC.block_bytes))
    for _ in range(2):
        for salt in range(10):
            ask(engine, engine.keys(4, salt))
    assert store.stats().policies["host"].shadow_hit_ratios == {"lru": 0, "hit-density": 0, "half": 0, "twice": 0.5}


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"disk_path": "/x"}, "cannot change"),
        ({"disk_size": "1GiB"}, "turned on or off"),
        ({"policy": "arc", "host_size": "2MiB"}, "only a daemon's"),
        ({"policy": "optimum"}, "the choices are auto"),
        ({"model_policy": "arc"}, "NAME=POLICY"),
        ({"ttft_target_s": 1}, "needs prefill_tokens_per_s"),
    ],
)
def test_a_refused_change_changes_nothing(open_store, changes, hint):
    store = open_store(host_size="1MiB")
    with pytest.raises(ucm.InvalidArgumentError, match=hint):
        store.configure(**changes)
    assert store.stats().policies["host"].policy == "auto"


def shared_memory_bytes(daemon):
    with open(f"/proc/{daemon.process.pid}/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("RssShmem"))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_daemons_host_tier_grows_and_shrinks_under_its_clients(start_daemon, connect, monkeypatch, on_gpu):
    if on_gpu:  # which fails on memory that was not pinned
        SimulatedGpu(0).install(monkeypatch)
    daemon = start_daemon(host_size="2MiB")
    saver, loader = Engine(store := connect(daemon)), Engine(connect(daemon))
    prompts = [saver.keys(32, salt) for salt in range(16)]
    saver.save(prompts[0])
    store.configure(host_size="8MiB")
    assert [saver.save(keys) for keys in prompts] == [loader.load(keys) for keys in prompts] == [32] * 16
    store.configure(host_size="2MiB")
    assert [loader.load(keys) for keys in prompts] == [0] * 12 + [32] * 4
    assert shared_memory_bytes(daemon) == 2 * MIB
    with pytest.raises(ucm.InvalidArgumentError, match="can grow to"):
        store.configure(host_size="1000TiB")


def test_pins_can_keep_a_tier_from_shrinking(start_daemon, connect):
    engine = Engine(store := connect(start_daemon(host_size="2MiB", save_timeout_s=0.2)))
    engine.save(keys := engine.keys(64))
    engine.save(other := engine.keys(8, "other"))
    with pytest.raises(ucm.InvalidArgumentError, match="not 96 bytes"):
        store.configure(host_size=96)
    with engine.kv.pin(keys), pytest.raises(ucm.InvalidArgumentError, match="pins or stalled"):
        store.configure(host_size="512KiB")
    assert (engine.load(keys), engine.load(other)) == (64, 8) and store.stats().tiers["host"].capacity_bytes == 2 * MIB


def test_no_wrong_byte_while_sizes_and_policies_change(start_daemon, connect):
    daemon, is_running = start_daemon(host_size="4MiB", disk_size="16MiB"), [True]

    def traffic(transport):
        engine, hits = Engine(connect(daemon, transport=transport)), []
        while is_running or len(hits) < 40:
            hits.append(ask(engine, engine.keys(24, len(hits) ** 2 % 59)))
        return sum(hits)

    with ThreadPoolExecutor(2) as pool:
        clients, admin = [pool.submit(traffic, transport) for transport in ("auto", "stream")], connect(daemon)
        try:
            for number, policy in enumerate([*POLICIES] * 2):
                saved = admin.stats().counters["lookup_blocks"]
                eventually(lambda saved=saved: admin.stats().counters["lookup_blocks"] > saved + 100)
                admin.configure(
                    policy=policy, host_size=(1 + number % 3 * 3) * MIB, disk_size=(16 - number % 2 * 12) * MIB
                )
        finally:
            is_running.clear()
        assert all(client.result() > 0 for client in clients)
    admin.flush()
    assert disk_usage_bytes(daemon.folder) <= 4 * MIB and admin.check() == 0


def test_the_command_line_changes_a_daemon_and_shows_the_result(start_daemon, connect):
    daemon = start_daemon(host_size="2MiB", metrics_listen="127.0.0.1:0")
    flags = ["--host-size", "4 MiB", "--tenant-policy", "a=S3-FIFO", "--model-policy", "test=arc"]
    stats = ucm_json("configure", "--connect", daemon.address, *flags)
    assert stats["tiers"]["host"]["capacity_bytes"] == 4 * MIB
    assert list(stats["policies"]) == ["host", "host/arc", "host/s3fifo"]
    engine = Engine(connect(daemon), spec_with(model="other"))
    assert [ask(engine, engine.keys(4)) for _ in range(2)] == [0, 4]
    assert daemon.metrics()['ucm_shadow_hit_ratio{shadow="twice",tier="host"}'] == 0.5
    assert "auto, now lru" in run_ucm("stat", "--connect", daemon.address).stdout


def test_a_recorded_trace_replays_and_survives_a_cut(open_store, tmp_path):
    path = tmp_path / "trace.jsonl"
    for _ in range(2):
        with open_store(host_size="1MiB", trace_file=path) as store:
            ranks = [Engine(store, spec_with(tp_rank=rank, tp_size=2)) for rank in range(2)]
            for blocks in (3, 5):
                for engine in ranks:
                    ask(engine, engine.keys(blocks))
        whole = path.read_text()
        path.write_text(whole + '{"timestamp":1')
    path.write_text(whole)
    trace = read_trace([str(path)])
    assert (trace.full_blocks.tolist(), trace.distinct_blocks, trace.block_tokens) == ([3, 5, 3, 5], 5, 16)
    assert json.loads(whole.splitlines()[0]).keys() == {"timestamp", "input_length", "block_size", "hash_ids"}


def test_another_file_is_not_taken_for_a_trace(open_store, tmp_path):
    (path := tmp_path / "other.jsonl").write_text(text := '{"timestamp": 0, "input_length": 1, "hash_ids": [1]}')
    with pytest.raises(ucm.InvalidArgumentError, match="other than a trace"):
        open_store(host_size="1MiB", trace_file=path)
    assert path.read_text() == text
