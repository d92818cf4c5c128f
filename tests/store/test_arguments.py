"""A wrong call raises an error that names the cause, and changes nothing."""

import os

import pytest
import torch

import ucm
from tests.support.engine import SPEC, Engine, spec_with

SHAPE = (8, *SPEC.page_shape())


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("last_layer", "cause"),
    [
        (half(8, 16, 2, 64), r"pages\[3\] has shape \[8, 16, 2, 64\].*\[pages, 2, 16, 64\]"),
        (torch.zeros(SHAPE, dtype=torch.bfloat16), "dtype bfloat16"),
        (half(1, *SHAPE[1:]).expand(SHAPE), "overlap"),
        (half(*SHAPE).numpy(), "not a dense torch tensor"),
        (half(*SHAPE).to("meta"), "one CUDA device"),
    ],
    ids=["shape", "dtype", "overlap", "numpy", "device"],
)
def test_wrong_pages(open_store, last_layer, cause):
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        open_store(host_size="1MiB").attach(SPEC, [half(*SHAPE)] * 3 + [last_layer])


def test_a_wrong_number_of_layers(open_store):
    with pytest.raises(ucm.InvalidArgumentError, match="each of 4 layers, not 3"):
        open_store(host_size="1MiB").attach(SPEC, [half(*SHAPE)] * 3)


@pytest.mark.parametrize("call", ["load", "save"])
@pytest.mark.parametrize(
    ("page_ids", "cause"),
    [
        ([0, 64], "page id 64 is out of range"),
        ([0, -1], "page id -1 is out of range"),
        ([0, 1.0], "whole numbers"),
        ([0, 2**70], "whole numbers"),
        ([0], "2 keys but 1 page ids"),
        (None, "whole numbers"),
        ({1: 0}, "whole numbers"),
    ],
)
def test_wrong_page_ids(open_store, call, page_ids, cause):
    engine = Engine(store := open_store(host_size="1MiB"))
    engine.save(engine.keys(1))
    engine.scramble()
    with pytest.raises(ucm.InvalidArgumentError, match=cause):
        getattr(engine.kv, call)(engine.keys(2), page_ids)
    assert store.stats().blocks == 1 and store.stats().pinned_blocks == 0
    assert all((layer == 1).all() for layer in engine.pages)


def test_repeats_and_foreign_keys(open_store):
    engine = Engine(open_store(host_size="1MiB"))
    with pytest.raises(ucm.InvalidArgumentError, match="page id 3 is given twice"):
        engine.kv.load(engine.keys(2), [3, 3])
    with pytest.raises(ucm.InvalidArgumentError, match="appears twice"):
        engine.kv.save(engine.keys(1) * 2, [0, 1])
    for keys in ([b"short"], [1, 2], engine.keys(1)[0], set(engine.keys(2)), None):
        with pytest.raises(ucm.InvalidArgumentError, match=r"spec\.keys"):
            engine.kv.lookup(keys)
    with pytest.raises(ucm.InvalidArgumentError, match="layer"):
        engine.kv.load([], []).wait_layer(4)


@pytest.mark.parametrize("setting", ["host_size", "disk_size"])
def test_a_tier_too_small_for_one_block(open_store, setting):
    with pytest.raises(ucm.InvalidArgumentError, match=setting):
        Engine(open_store(**{setting: "1MiB"}), spec_with(layers=512), pages=1)


def test_pages_whose_memory_was_freed(open_store):
    engine = Engine(open_store(host_size="1MiB"))
    engine.pages[0].untyped_storage().resize_(0)
    with pytest.raises(ucm.InvalidArgumentError, match="moved or freed"):
        engine.kv.save(engine.keys(1), [0])


def test_a_closed_store(store):
    engine = Engine(store)
    store.close(), store.close()
    for call in (store.flush, lambda: engine.kv.lookup([]), lambda: engine.kv.load(engine.keys(1), [0])):
        with pytest.raises(ucm.StoreClosedError):
            call()


@pytest.mark.filterwarnings("ignore:This process")
def test_a_forked_child_is_refused_and_harms_nothing(store):
    engine = Engine(store)
    keys = engine.keys(2)
    if (child := os.fork()) == 0:
        try:
            store.close()
            engine.kv.lookup(keys)
        except ucm.StoreClosedError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert engine.save(keys) == engine.load(keys) == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_pool_with_no_gpu(folder):
    with pytest.raises(ucm.InvalidArgumentError, match=r"gpu_size is set, but .* no CUDA device"):
        ucm.open(gpu_size="1MiB", disk_path=folder, disk_size="8MiB")
    assert not folder.exists()
