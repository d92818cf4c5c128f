"""Budgets, eviction, promotion and pins."""

import random

import pytest

from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import disk_usage_bytes, run_python
from ucm.store.local.lease import Promotion

BLOCK = SPEC.block_bytes


def test_tails_go_before_heads_and_old_chains_before_new(open_store):
    engine = Engine(store := open_store(host_size=10 * BLOCK))
    old, used, new = (engine.keys(4, salt) for salt in "abc")
    engine.save(used), engine.save(old), engine.load(used), engine.save(new)
    assert [engine.load(keys) for keys in (old, used, new)] == [2, 4, 4]
    assert store.stats().unreachable_bytes == 0


@pytest.mark.parametrize("tiers", [{"host_size": 10 * BLOCK}, {"disk_size": "1MiB"}], ids=str)
def test_a_chain_longer_than_the_tier_keeps_its_head(open_store, tiers):
    engine = Engine(store := open_store(**tiers), pages=200)
    saved = engine.save(keys := engine.keys(200))
    assert 10 <= saved < 64 and engine.load(keys) == saved
    assert store.stats().unreachable_bytes == 0


def test_a_save_larger_than_the_host_tier_flows_on_to_disk(open_store):
    engine = Engine(store := open_store(host_size=4 * BLOCK, disk_size="16MiB"))
    assert engine.save(engine.keys(64)) == engine.load(engine.keys(64)) == 64
    assert store.stats().tiers["host"].used_bytes <= 4 * BLOCK


def test_a_disk_hit_is_promoted(open_store):
    engine = Engine(store := open_store(host_size=8 * BLOCK, disk_size="16MiB"))
    engine.save(demoted := engine.keys(8, "a")), engine.save(engine.keys(8, "b")), store.flush()
    assert engine.load(demoted) == engine.load(demoted) == 8
    counters = store.stats().counters
    assert counters["loaded_blocks_disk"] == counters["promoted_blocks"] == counters["loaded_blocks_host"] == 8


def test_a_prefetch_brings_blocks_into_host_memory(open_store):
    with open_store(disk_size="16MiB") as store:
        Engine(store).save(keys := SPEC.keys(range(128)))
    engine = Engine(store := open_store(host_size="1MiB", disk_size="16MiB"))
    assert store.attach(SPEC).prefetch(keys).wait() == engine.load(keys) == 8
    assert store.stats().counters["loaded_blocks_host"] == 8


@pytest.mark.parametrize("tiers", [{"host_size": "1MiB"}, {"disk_size": "2MiB"}], ids=str)
def test_a_pin_outlasts_any_pressure(open_store, tiers):
    engine = Engine(open_store(**tiers))
    engine.save(keys := engine.keys(8))
    with engine.kv.pin(engine.keys(12)) as pin:
        assert all(engine.save(engine.keys(16, salt)) == 16 for salt in range(30))
        assert pin.count == engine.kv.lookup(keys) == engine.load(keys) == 8
    for salt in range(30, 60):
        engine.save(engine.keys(16, salt))
    assert engine.kv.lookup(keys) == 0


def test_a_tier_full_of_pins_drops_the_save(open_store):
    engine = Engine(store := open_store(host_size=4 * BLOCK))
    engine.save(engine.keys(4))
    with engine.kv.pin(engine.keys(4)):
        assert engine.save(engine.keys(2, "other")) == 0
    assert store.stats().counters["dropped_saves"] == 1


def test_lookups_pin_nothing(open_store):
    engine = Engine(store := open_store(host_size=4 * BLOCK))
    engine.save(keys := engine.keys(4))
    assert all(engine.kv.lookup(keys) == 4 for _ in range(100_000))
    assert store.stats().pinned_blocks == 0
    assert engine.save(engine.keys(4, "other")) == 4


def test_concurrent_disk_hits_larger_than_the_host_tier_all_finish(open_store):
    store = open_store(host_size=2 * BLOCK, disk_size="32MiB")
    engines = [Engine(store) for _ in range(8)]
    chains = [engine.keys(64, number) for number, engine in enumerate(engines)]
    assert all(engines[0].save(keys) == 64 for keys in chains)
    loads = [engine.kv.load(keys, range(64)) for engine, keys in zip(engines, chains, strict=True)]
    assert [load.wait() for load in loads] == [64] * 8
    assert all(engine.holds(keys, range(64)) for engine, keys in zip(engines, chains, strict=True))


def test_blocks_of_different_sizes_share_one_budget(open_store):
    store = open_store(host_size="1MiB")
    engines = [Engine(store, spec_with(layers=layers)) for layers in (1, 7, 30)]
    for salt in range(30):
        engine = engines[salt % 3]
        assert engine.save(engine.keys(7, salt)) == engine.load(engine.keys(7, salt)) == 7
        assert store.stats().tiers["host"].used_bytes <= 1 << 20


def test_reclaim_keeps_hot_blocks_within_the_budget(open_store, folder):
    engine = Engine(store := open_store(disk_size="8MiB"))
    hot = [engine.keys(2, f"hot {number}") for number in range(20)]
    for salt in range(160):
        engine.save(engine.keys(12, salt))
        assert (engine.save if salt < 20 else engine.load)(hot[salt % 20]) == 2
        assert salt % 8 or disk_usage_bytes(folder) <= 8 << 20
    stats = store.stats()
    assert stats.counters["disk_blocks_moved"] > 0 and stats.unreachable_bytes == 0
    assert stats.blocks * BLOCK > 0.5 * (8 << 20)
    store.close()
    engine = Engine(store := open_store(disk_size="8MiB"))
    assert store.stats().blocks == stats.blocks
    assert all(engine.load(keys) == 2 for keys in hot)


def test_the_budget_holds_over_restarts_and_when_it_shrinks(open_store, folder):
    for turn, budget_mib in enumerate([16, 16, 4, 8]):
        with open_store(disk_size=budget_mib << 20) as store:
            engine = Engine(store)
            assert disk_usage_bytes(folder) <= budget_mib << 20
            assert turn == 0 or engine.load(engine.keys(32, (turn - 1, 39))) == 32
            assert all(engine.save(engine.keys(32, (turn, salt))) == 32 for salt in range(40))
            assert disk_usage_bytes(folder) <= budget_mib << 20


def test_several_drives_share_the_blocks_and_may_be_named_in_any_order(open_store, tmp_path):
    paths = [tmp_path / name for name in "abc"]
    with open_store(disk_path=paths, disk_size="48MiB") as store:
        engine = Engine(store)
        assert all(engine.save(engine.keys(32, salt)) == 32 for salt in range(6))
    assert all(disk_usage_bytes(path) > 32 * BLOCK for path in paths)
    engine = Engine(open_store(disk_path=paths[::-1], disk_size="48MiB"))
    assert all(engine.load(engine.keys(32, salt)) == 32 for salt in range(6))


def test_the_arena_takes_its_size_and_gives_it_back():
    script = """
        import ucm
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
        before = resident()
        with ucm.open(host_size=2**31 + 2**20):
            print(resident() - before)
        print(resident() - before)
    """
    while_open, after = map(int, run_python(script).split())
    assert 2**31 < while_open < 1.05 * 2**31 and after < 32 << 20


@pytest.mark.parametrize("seed", range(4))
def test_a_drive_never_stops_taking_saves_as_budgets_and_block_sizes_change(open_store, folder, seed):
    chooser = random.Random(seed)
    for turn, budget_mib in enumerate([12, 3, 8, 2]):
        with open_store(disk_size=budget_mib << 20) as store:
            engines = [Engine(store, spec_with(layers=n), pages=24) for n in chooser.sample([1, 4, 32, 45], 2)]
            for salt in range(6 * budget_mib + 10):
                engine = chooser.choice(engines)
                count = min(chooser.randint(1, 24), (budget_mib << 20) // 5 // engine.spec.block_bytes)
                assert engine.kv.save(engine.keys(count, (turn, salt)), range(count)).wait() == count
                engine.kv.load(engine.keys(1, (turn, salt // 8)), [0]).wait()
            assert disk_usage_bytes(folder) <= budget_mib << 20


def test_a_block_that_is_deleted_under_its_load_is_not_promoted(open_store, monkeypatch):
    with open_store(disk_size="16MiB") as store:
        Engine(store).save(keys := SPEC.keys(range(64)))
    engine, end = Engine(open_store(host_size="1MiB", disk_size="16MiB")), Promotion.end
    monkeypatch.setattr(Promotion, "end", lambda *given: (engine.kv.delete(keys[:1]), end(*given)))
    assert engine.load(keys) == 4 and engine.kv.lookup(keys) == 0
