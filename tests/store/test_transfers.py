"""Loads and saves in flight: order, deadlines, cancelling, and what is published when."""

import errno

import pytest

import ucm
from tests.support.engine import SPEC, Engine, spec_with
from tests.support.faults import damage_page, eventually, failing_with
from ucm.base.keys import key_array
from ucm.store.books.index import HOST
from ucm.store.local.lease import TierLease


def computed_save(engine, keys, **options):
    save = engine.kv.begin_save(keys, range(len(keys)), **options)
    for layer in range(engine.spec.layers):
        engine.compute(keys, range(len(keys)), [layer])
        save.save_layer(layer)
    return save


@pytest.mark.parametrize("spec", [SPEC, spec_with(kv_heads=64)], ids=["small layers", "large layers"])
def test_a_layered_save_shows_only_after_its_commit(store, spec):
    engine = Engine(store, spec, pages=8)
    save = computed_save(engine, keys := engine.keys(8))
    assert engine.kv.lookup(keys) == 0 and not save.done()
    assert save.commit().wait() == engine.load(keys) == 8


def test_layers_may_be_saved_in_any_order(store):
    engine = Engine(store)
    engine.compute(keys := engine.keys(3), range(3))
    save = engine.kv.begin_save(keys, range(3))
    for layer in (3, 0, 2):
        save.save_layer(layer)
    with pytest.raises(ucm.InvalidArgumentError, match="layer 1 was not saved"):
        save.commit()
    save.save_layer(1)
    assert save.commit().wait() == engine.load(keys) == 3


def test_an_aborted_save_leaves_nothing(store):
    engine = Engine(store)
    with computed_save(engine, keys := engine.keys(8)) as save:
        pass
    assert save.wait() == engine.kv.lookup(keys) == store.stats().pinned_blocks == 0
    assert all(tier.used_bytes == 0 for tier in store.stats().tiers.values())


def test_a_clear_also_voids_saves_in_flight(store):
    engine = Engine(store)
    save = computed_save(engine, keys := engine.keys(8))
    store.clear()
    assert save.commit().wait() == engine.kv.lookup(keys) == 0


def test_kv_computed_on_a_failed_load_is_never_published(open_store, folder):
    engine = Engine(store := open_store(disk_size="16MiB"))
    keys = engine.keys(8)
    engine.save(keys[:4]), store.flush()
    damage_page(folder, engine.right_page(keys[2], layer=3))
    load = engine.kv.load(keys[:4], range(20, 24))
    counts = [load.wait_layer(layer) for layer in range(4)]
    assert counts == sorted(counts, reverse=True) and counts[-1] == 2
    assert computed_save(engine, keys, after=load).commit().wait() == 2
    assert engine.lost(keys) == [2, 4, 5, 6, 7]


def test_a_stalled_load_misses_at_its_deadline_and_then_leaves_the_pages_alone(open_store, drive):
    engine = Engine(store := open_store(disk_size="16MiB", load_timeout_s=0.1))
    engine.save(keys := engine.keys(8))
    engine.scramble()
    drive.before_read = drive.stall
    assert engine.kv.load(keys, range(8)).wait_layer(0) == 0
    drive.heal()
    eventually(lambda: store.stats().counters["load_timeouts"] == 1)
    assert all((layer == 1).all() for layer in engine.pages)
    assert store.stats().pinned_blocks == 0 and engine.kv.lookup(keys) == 8


def test_a_cancelled_load_leaves_the_pages_alone(open_store, drive):
    engine = Engine(store := open_store(disk_size="16MiB"))
    engine.save(keys := engine.keys(8))
    engine.scramble()
    drive.before_read = drive.stall
    load = engine.kv.load(keys, range(8))
    assert drive.stalled.wait(30) and not load.done()
    load.cancel()
    drive.heal()
    eventually(lambda: store.stats().pinned_blocks == 0)
    assert load.done() and load.wait() == 0 and all((layer == 1).all() for layer in engine.pages)


def test_a_slow_reader_gets_its_own_bytes_though_the_tier_turns_over(open_store, drive):
    store = open_store(disk_size="2MiB", load_timeout_s=60)
    reader, writer = Engine(store), Engine(store)
    writer.save(keys := writer.keys(3))
    drive.before_read = drive.stall
    load = reader.kv.load(keys, range(3))
    assert drive.stalled.wait(30)
    drive.before_read = None
    assert all(writer.save(writer.keys(16, salt)) == 16 for salt in range(30))
    drive.heal()
    assert load.wait() == 3 and reader.holds(keys, range(3))


def test_a_stalled_drive_drops_saves_at_their_deadline(open_store, drive):
    engine = Engine(store := open_store(host_size=4 * SPEC.block_bytes, disk_size="16MiB", save_timeout_s=0.2))
    drive.before_write = drive.stall
    assert engine.save(keys := engine.keys(12)) == engine.load(keys) == 4
    assert store.stats().counters["dropped_saves"] == 1
    with pytest.raises(ucm.DiskError, match="no answer"):
        store.flush()
    drive.heal()
    eventually(lambda: engine.save(keys) == 12)


@pytest.mark.parametrize("host_size", [0, "1MiB"])
def test_a_full_filesystem_is_reported_while_reads_go_on_and_writes_recover(open_store, drive, host_size):
    engine = Engine(store := open_store(host_size=host_size, disk_size="16MiB"))
    engine.save(before := engine.keys(8, "a")), store.flush()
    drive.before_write = failing_with(errno.ENOSPC)
    engine.save(during := engine.keys(8, "b"))
    with pytest.raises(ucm.DiskError, match="No space left"):
        store.flush()
    assert engine.load(before) == 8
    drive.heal()
    assert engine.save(during) == 8
    store.close()
    engine = Engine(open_store(disk_size="16MiB"))
    assert engine.load(before) == engine.load(during) == 8


def test_blocks_of_an_earlier_failure_do_not_hide_a_later_loss_from_a_flush(open_store, drive):
    engine = Engine(store := open_store(host_size=8 * SPEC.block_bytes, disk_size="16MiB", policy="lru"))
    engine.save(durable := engine.keys(4, "durable")), store.flush()
    drive.before_write = failing_with(errno.ENOSPC)
    engine.save(reported := engine.keys(4, "reported"))
    with pytest.raises(ucm.DiskError):
        store.flush()
    errors = store.stats().counters["disk_write_errors"]
    with engine.kv.pin(reported):
        assert engine.save(lost := engine.keys(1, "lost")) == 1
        eventually(lambda: store.stats().counters["disk_write_errors"] > errors)
        eventually(lambda: engine.load(durable) and not engine.kv.lookup(lost))  # they take its place in memory
    drive.heal()
    with pytest.raises(ucm.DiskError, match="No space left"):
        store.flush()
    store.close()
    assert Engine(open_store(disk_size="16MiB")).load(reported) == 4


def test_a_read_error_is_one_counted_miss_and_the_workers_live(open_store, drive):
    engine = Engine(store := open_store(disk_size="16MiB"))
    for salt in range(12):
        engine.save(keys := engine.keys(1, salt))
        drive.before_read = failing_with(errno.EIO)
        assert engine.load(keys) == engine.kv.lookup(keys) == 0
        drive.heal()
    assert store.stats().counters["failed_loads"] == store.stats().counters["damaged_blocks"] == 12
    assert engine.save(keys) == engine.load(keys) == 1


def test_running_out_of_descriptors_costs_no_block(open_store, drive):
    engine = Engine(open_store(disk_size="16MiB"))
    engine.save(keys := engine.keys(4))
    drive.before_read = failing_with(errno.EMFILE)
    assert engine.load(keys) == 0
    drive.heal()
    assert engine.load(keys) == 4


def test_saves_that_wait_for_room_do_not_hold_up_the_commit_that_frees_it(open_store):
    engine = Engine(open_store(disk_size="16MiB", staging_size=SPEC.block_bytes, save_timeout_s=3))
    holding = computed_save(engine, engine.keys(1))
    waiting = [engine.kv.save(engine.keys(1, salt), [9]) for salt in range(8)]
    assert [save.wait() for save in [holding.commit(), *waiting]] == [1] * 9


def test_a_flush_says_that_pins_fill_the_disk_and_works_once_they_go(open_store):
    engine = Engine(store := open_store(host_size="4MiB", disk_size="1MiB"), pages=100)
    engine.save(engine.keys(100, "pinned")), store.flush()
    with engine.kv.pin(engine.keys(100, "pinned")):
        assert engine.save(keys := engine.keys(8)) == 8
        with pytest.raises(ucm.DiskError, match="pinned blocks fill"):
            store.flush()
    engine.save(keys), store.close()
    assert Engine(open_store(disk_size="1MiB")).load(keys) == 8


def test_without_a_host_tier_a_block_that_pins_keep_off_the_disk_is_a_counted_miss(open_store):
    engine = Engine(store := open_store(disk_size="1MiB"), pages=100)
    engine.save(pinned := engine.keys(100, "pinned")), store.flush()
    refused = store.stats().counters["disk_blocks_refused"]
    with engine.kv.pin(pinned) as pin:
        engine.save(keys := engine.keys(8)), store.flush()
        assert store.stats().counters["disk_blocks_refused"] == refused + 8
        assert engine.kv.lookup(keys) == 0
        assert engine.load(pinned[: pin.count]) == pin.count > 0
    engine.save(keys), store.flush()
    assert engine.load(keys) == 8


def test_a_chain_that_cannot_fit_does_not_wait_for_other_transfers(open_store):
    engine = Engine(store := open_store(host_size=8 * SPEC.block_bytes, save_timeout_s=1000))
    engine.save(keys := engine.keys(1))
    lease = TierLease(store.runtime.tiers, family := engine.kv.families[0], family.stored_keys(key_array(keys)), HOST)
    assert engine.save(engine.keys(20)) == 8
    lease.end(0)
