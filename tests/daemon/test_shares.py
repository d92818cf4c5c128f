"""Pins and prefetches that requests ask for stay within `hint_share`."""

import pytest

from tests.support.engine import SPEC, Engine
from tests.support.faults import eventually
from tests.support.rpc import Plain, blocks
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.daemon.server.pins import MAX_PINS_PER_TENANT


def pin(engine, keys, seconds=60):
    return engine.kv.runtime.daemon.pin_for(*engine.kv.needed_parts(keys), seconds)


@pytest.fixture
def small(start_daemon):
    return start_daemon(host_size=32 * SPEC.block_bytes)  # a quarter is 8 blocks


def test_a_pin_outlasts_its_client_and_a_flood_until_its_time_ends(small, connect):
    engine = Engine(store := connect(small))
    engine.save(keys := engine.keys(4, "kept"))
    engine.save(brief := engine.keys(4, "brief"))
    assert pin(engine, keys) == 4 == pin(engine, brief, 0.01)
    store.close()
    engine = Engine(store := connect(small))
    eventually(lambda: store.stats().pinned_blocks == 4)
    assert engine.save(engine.keys(32)) == 28
    assert (engine.load(keys), engine.load(brief)) == (4, 0)


def test_one_salt_gets_half_of_the_share_and_all_together_no_more_than_it(small, connect):
    engine = Engine(store := connect(small))
    for salt in "abc":
        engine.save(engine.keys(6, salt))
    assert [pin(engine, engine.keys(6, salt)) for salt in "aabc"] == [4, 4, 4, 0]
    assert store.stats().pinned_blocks == 8
    store.clear(salt="a")
    assert pin(engine, engine.keys(6, "c")) == 4


def test_a_prompt_may_be_pinned_any_number_of_times(small, connect):
    engine = Engine(store := connect(small))
    engine.save(keys := engine.keys(2))
    assert {pin(engine, keys, 0.5) for _ in range(MAX_PINS_PER_TENANT + 1)} == {2}
    with engine.kv.pin(keys) as own:
        assert own.count == 2
    eventually(lambda: store.stats().pinned_blocks == 0)


def test_blocks_that_the_disk_refuses_get_only_the_host_tiers_share(start_daemon, connect):
    daemon = start_daemon(host_size=32 * SPEC.block_bytes, disk_size="16MiB", disk_write_budget=1)
    engine = Engine(connect(daemon))
    engine.save(keys := engine.keys(32))
    assert pin(engine, keys) == 8


@pytest.fixture
def client(start_daemon, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(f"[a]\ntoken = '{'a' * 16}'\nquota = '48000'")
    return Plain(start_daemon(host_size="1MiB", tenants_file=tenants), "a" * 16)


def test_a_made_up_block_size_pins_nothing(client):
    assert client.put(request := blocks(10)) == 10
    request.family.layers = request.family.page_bytes = 1
    assert client.call("Pin", pb.PinRequest(blocks=request, ttl_s=60)).blocks == 0


def test_a_tenants_share_is_of_its_quota(client):
    assert client.put(request := blocks(10)) == 10  # of 3,000 bytes
    first = client.call("Pin", pb.PinRequest(blocks=request, ttl_s=60))
    assert first.blocks == 4 and client.put(other := blocks(2, "other")) == 2
    assert client.call("Pin", pb.PinRequest(blocks=other, ttl_s=60)).blocks == 0
    client.call("Unpin", pb.UnpinRequest(pin=first.pin))
    assert client.call("Pin", pb.PinRequest(blocks=other, ttl_s=60)).blocks == 2


def test_prefetches_cannot_flush_the_host_tier(start_daemon, connect):
    daemon = start_daemon(host_size=32 * SPEC.block_bytes, disk_size="16MiB")
    engine = Engine(store := connect(daemon))
    for salt in "abc":
        engine.save(engine.keys(6, salt))
    store.flush()
    daemon.kill()
    daemon.start()
    engine = Engine(store := connect(daemon))
    parts = [engine.kv.needed_parts(engine.keys(6, salt))[0] for salt in "aabc"]
    assert [store.runtime.daemon.recall(part) for part in parts] == [4, 4, 4, 0]
    assert store.stats().tiers["host"].blocks == 8
