"""The contract that every tier keeps."""

import threading

import numpy as np
import pytest
import torch

import ucm
from tests.support.engine import SPEC, Engine, as_bytes, spec_with


def test_blocks_load_into_other_pages_layer_by_layer(store):
    engine = Engine(store)
    keys = engine.keys(10)
    assert engine.kv.lookup(keys) == 0
    assert engine.save(keys[:7]) == 7
    assert engine.kv.lookup(keys) == store.attach(SPEC).lookup(keys) == 7
    engine.scramble()
    load = engine.kv.load(keys, page_ids := list(range(20, 10, -1)))
    for layer in range(SPEC.layers):
        assert load.wait_layer(layer) == 7
        assert engine.holds(keys[:7], page_ids, [layer])
    assert load.wait() == 7 and load.done()
    assert all((layer[:14] == 1).all() and (layer[21:] == 1).all() for layer in engine.pages)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float32", "kv_heads": 8},
        {"dtype": "bfloat16", "kv_heads": 1},
        {"dtype": "float8_e4m3fn"},
        {"dtype": "float8_e5m2", "kv_heads": 3, "head_dim": 5, "block_tokens": 3},
        {"kv_heads": 1, "head_dim": 576, "value_dim": 0},
        {"layout": "packed-nhd"},
        {"layout": "split"},
        {"layout": "split-nhd"},
        {"layers": 61},
        {"groups": [ucm.LayerGroup([0, 2]), ucm.LayerGroup([1, 3], kv_heads=5, dtype="float32")]},
        {"groups": [ucm.LayerGroup([0, 1, 2]), ucm.LayerGroup([3], page_shape=[7, 11])]},
    ],
    ids=str,
)
def test_every_kind_of_page(store, change):
    engine = Engine(store, spec_with(**change), pages=12)
    assert engine.save(engine.keys(9)) == engine.load(engine.keys(9)) == 9


def permuted(*order):
    def make(_, shape, dtype):
        return torch.zeros([shape[axis] for axis in order], dtype=dtype).permute(*np.argsort(order))

    return make


def sliced(_, shape, dtype):
    return torch.zeros(2 * shape[0], *shape[1:-1], shape[-1] + 3, dtype=dtype)[::2, ..., 1:-2]


STRIDES = {
    "tokens first": permuted(0, 2, 1, 3),
    "heads outside the pages": permuted(1, 0, 2, 3),
    "pages innermost": permuted(1, 2, 3, 0),
    "sliced and unaligned": sliced,
    "different in each layer": lambda layer, *rest: [sliced, permuted(0, 2, 1, 3)][layer % 2](layer, *rest),
}


@pytest.mark.parametrize("make_layer", STRIDES.values(), ids=STRIDES)
def test_strides_do_not_change_what_is_stored(store, make_layer):
    plain, strided = Engine(store), Engine(store, make_layer=make_layer)
    assert plain.save(plain.keys(40, "a")) == strided.load(plain.keys(40, "a")) == 40
    assert strided.save(plain.keys(40, "b")) == plain.load(plain.keys(40, "b")) == 40


def test_a_large_call_spans_many_steps_and_segments(open_store):
    for tier in ("host_size", "disk_size"):
        engine = Engine(open_store(**{tier: "256MiB"}), spec_with(layers=19), pages=700)
        assert engine.save(engine.keys(700)) == engine.load(engine.keys(700)) == 700


def test_a_shared_prefix_is_stored_once(store):
    engine = Engine(store)
    saved_before = store.stats().counters["saved_blocks"]
    one, other = (SPEC.keys([*range(64), *[last] * 32]) for last in (1, 2))
    assert engine.save(one) == engine.save(other) == engine.save(one) == 6
    assert store.stats().blocks == store.stats().counters["saved_blocks"] - saved_before == 8


def test_a_second_save_does_not_replace_the_bytes(store):
    engine = Engine(store)
    engine.save(keys := engine.keys(3))
    engine.scramble()
    assert engine.kv.save(keys, [0, 1, 2]).wait() == engine.load(keys) == 3


def test_empty_calls(store):
    engine = Engine(store)
    assert engine.kv.lookup([]) == engine.kv.save([], []).wait() == engine.kv.load([], []).wait_layer(0) == 0


def test_keys_miss_under_another_spec(store):
    engine = Engine(store)
    engine.save(keys := engine.keys(3))
    other = Engine(store, spec_with(dtype="bfloat16"))
    assert other.kv.lookup(other.keys(3)) == other.kv.lookup(keys) == other.load(keys) == 0


def test_an_engines_own_hashes_in_batches_that_start_mid_chain(store):
    engine = Engine(store)
    keys = SPEC.adopt_keys([f"hash {number}" for number in range(6)])
    assert engine.save(keys[3:], parent=keys[2]) == 3
    assert store.stats().unreachable_bytes == 3 * SPEC.block_bytes
    assert engine.save(keys[:3]) == 3
    assert engine.load(keys) == 6
    assert store.stats().unreachable_bytes == 0


def test_blocks_behind_any_gap_are_unreachable(open_store):
    store = open_store(host_size="8MiB")
    small, large = Engine(store), Engine(store, spec_with(layers=8))
    small.save(keys := small.keys(50)), small.save(small.keys(9, "whole")), large.save(large.keys(7))
    small.kv.delete([keys[12], keys[30]]), large.kv.delete(large.keys(1))
    assert store.stats().unreachable_bytes == 36 * SPEC.block_bytes + 6 * large.spec.block_bytes


def test_one_layer_of_any_blocks(store):
    engine = Engine(store)
    engine.save(keys := engine.keys(40))
    engine.scramble()
    chosen = [keys[number] for number in (39, 2, 3, 17, 2)]
    assert engine.kv.load_layer(2, chosen, range(5)).wait() == 5
    assert engine.holds(chosen, range(5), [2])
    assert all((engine.pages[layer] == 1).all() for layer in (0, 1, 3))


def test_a_window_group_needs_only_its_last_blocks(store):
    groups = [ucm.LayerGroup([0, 2]), ucm.LayerGroup([1, 3], window_tokens=32)]
    engine = Engine(store, spec_with(groups=groups))
    keys = engine.keys(6)
    engine.compute(keys, range(6), [0, 2])
    engine.compute(keys[4:], [9, 8], [1, 3])
    assert engine.kv.save(keys, [range(6), [9, 8]]).wait() == 6
    assert [engine.kv.lookup(keys[:count]) for count in (6, 5, 1)] == [6, 0, 0]
    engine.scramble()
    assert engine.kv.load(keys, [range(10, 16), [0, 1]]).wait() == 6
    assert engine.holds(keys, range(10, 16), [0, 2]) and engine.holds(keys[4:], [0, 1], [1, 3])
    assert engine.kv.load(keys, range(20, 26)).wait() == 6 and engine.holds(keys[4:], [24, 25], [1, 3])
    with pytest.raises(ucm.InvalidArgumentError, match="window of 2 blocks"):
        engine.kv.load(keys, [range(6), []])


@pytest.mark.parametrize("length", [0, 1, 16384, 100_001])
def test_records_of_any_length(store, length):
    records, value = store.records(SPEC), np.random.default_rng(length).bytes(length)
    assert records.get("name") is None
    assert records.put("name", value) and records.get("name") == value
    assert "name" not in store.records(spec_with(model="other"))
    assert records.put("name", b"second") and records.get("name") == b"second"
    records.delete("name")
    assert "name" not in records and store.stats().blocks == 0


def test_clearing_one_model_leaves_the_others(store):
    one, other = Engine(store), Engine(store, spec_with(model="other"))
    one.save(one.keys(3)), other.save(other.keys(4))
    assert store.clear("test") == 3
    assert (one.load(one.keys(3)), other.load(other.keys(4))) == (0, 4)


def test_arguments_are_copied_at_the_call(store):
    engine = Engine(store)
    keys, page_ids = engine.keys(5), np.arange(5)
    engine.compute(keys, page_ids)
    save = engine.kv.save(listed := list(keys), page_ids)
    listed.clear(), page_ids.fill(63)
    assert save.wait() == engine.load(keys) == 5


def test_fp8_may_live_in_uint8_tensors(store):
    spec = spec_with(dtype="fp8")
    engine = Engine(store, spec)
    engine.save(keys := engine.keys(1))
    pages = [torch.zeros(1, *spec.page_shape(), dtype=torch.uint8) for _ in range(spec.layers)]
    assert store.attach(spec, pages).load(keys, [0]).wait() == 1
    assert torch.equal(pages[3][0], as_bytes(engine.right_page(keys[0], 3)))


@pytest.mark.parametrize(
    "tiers",
    [{"host_size": "1MiB"}, {"disk_size": "4MiB"}, {"host_size": "512KiB", "disk_size": "4MiB"}],
    ids=str,
)
def test_many_threads_under_eviction_never_see_a_wrong_byte(open_store, tiers):
    store, hits = open_store(**tiers), []

    def work(seed):
        engine, random = Engine(store, pages=24), np.random.default_rng(seed)
        count = 0
        for _ in range(120):
            keys, action = engine.keys(random.integers(1, 24), random.integers(24)), random.integers(100)
            if action < 45:
                engine.save(keys)
            elif action < 88:
                count += engine.load(keys)
            elif action < 92:
                engine.kv.load(keys, range(len(keys))).cancel()
            elif action < 96:
                engine.kv.prefetch(keys).wait()
            elif action < 98:
                store.flush()
            else:
                engine.kv.delete(keys[-3:])
        hits.append(count)

    threads = [threading.Thread(target=work, args=[seed]) for seed in range(6)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert len(hits) == 6 and min(hits) > 0
    store.close()
    stats = store.stats()
    assert stats.pinned_blocks == stats.counters["damaged_blocks"] == stats.counters["disk_write_errors"] == 0
