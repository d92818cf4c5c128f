"""Held blocks load whole, whatever happens to them or to their daemon."""

import time

import pytest

import ucm
from tests.support.engine import Engine, spec_with
from tests.support.faults import eventually


def loads_whole(engine, keys, places, last=0):
    engine.scramble()
    page_ids = engine.page_ids(len(keys))
    return engine.kv.load_held(keys, page_ids, places).wait() == len(keys) and engine.holds(
        keys[-last:], page_ids[-last:]
    )


@pytest.mark.parametrize("fault", ["kill", "freeze", "clear", "flood"])
def test_held_blocks_outlast_a_fault(start_daemon, connect, fault):
    daemon = start_daemon(host_size="2MiB", load_timeout_s=0.1)
    engine = Engine(store := connect(daemon, network_timeout_s=0.5))
    engine.save(keys := engine.keys(20))
    hold = engine.kv.hold(engine.keys(30))
    assert hold.count == 20
    if fault in ("kill", "freeze"):
        getattr(daemon, fault)()
        eventually(lambda: store.runtime.daemon.arena() is None)
    else:
        if fault == "clear":
            store.clear()
        time.sleep(0.5)  # an ordinary lease would have run out
        for salt in range(8):
            engine.save(engine.keys(40, salt))
    assert loads_whole(engine, keys, hold.places) and loads_whole(engine, keys[:7], hold.places)
    hold.release()
    if fault == "freeze":
        daemon.thaw()
    if fault != "kill":
        eventually(lambda: store.runtime.daemon.arena() and store.stats().pinned_blocks == 0)


def test_another_client_loads_what_one_holds_once_it_has_the_arena(start_daemon, connect):
    daemon = start_daemon(host_size="2MiB")
    holder, engine = Engine(connect(daemon)), Engine(store := connect(daemon))
    holder.save(keys := holder.keys(9))
    hold = holder.kv.hold(keys)
    places = hold.places
    with pytest.raises(ucm.InvalidArgumentError, match="does not have"):
        loads_whole(engine, keys, places)
    arena = store.runtime.remember(store.runtime.daemon.arena())
    assert arena and loads_whole(engine, keys, places)
    with pytest.raises(ucm.InvalidArgumentError, match="only 9 are held"):
        loads_whole(engine, engine.keys(10), places)
    hold.release()
    eventually(lambda: store.stats().counters["loaded_blocks_host"] == 9)


def test_a_window_is_held_whole_or_not_at_all(start_daemon, connect):
    spec = spec_with(groups=[ucm.LayerGroup(range(4), window_tokens=32)])
    engine = Engine(connect(start_daemon(host_size="2MiB")), spec)
    engine.save(keys := engine.keys(9))
    engine.kv.delete(keys[:3])
    hold = engine.kv.hold(keys)
    assert hold.count == 9 and loads_whole(engine, keys, hold.places, last=2)
    assert engine.kv.hold(engine.keys(10), within=hold).count == 0
    hold.release()


def test_nothing_is_held_outside_shared_host_memory(start_daemon, connect, open_store):
    daemon = start_daemon(disk_size="16MiB", host_size="2MiB")
    engine = Engine(store := connect(daemon))
    engine.save(keys := engine.keys(9)), store.flush()
    assert Engine(connect(daemon, transport="stream")).kv.hold(keys).count == 0
    assert Engine(open_store(host_size="2MiB")).kv.hold(keys).count == 0
    daemon.kill(), daemon.start()
    engine = Engine(connect(daemon))
    hold = engine.kv.hold(keys)
    assert hold.count == 0 and engine.kv.prefetch(keys).wait() == 9
    assert engine.kv.hold(keys, within=hold).count == 9 and loads_whole(engine, keys, hold.places)
    hold.release()
