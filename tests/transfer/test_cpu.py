"""The CPU executor, with plans that are too large for the calling thread."""

import ctypes
import sys
import threading
import time

import numpy as np
import pytest
import torch

from tests.support import seams
from tests.support.engine import Engine, spec_with
from tests.support.faults import eventually
from ucm.base.arrays import Grid
from ucm.transfer.executors import dma
from ucm.transfer.table import CopyTable, Runs

WIDE = spec_with(layers=8, kv_heads=32)  # 512 KiB a block


def test_a_whole_load_runs_while_another_thread_holds_the_gil(open_store):
    engine = Engine(open_store(host_size="16MiB"), WIDE, pages=16)
    engine.save(keys := engine.keys(16))
    engine.scramble()
    last_page = np.frombuffer(engine.pages[-1][15].numpy(), np.uint8).data
    right = engine.right_page(keys[15], WIDE.layers - 1).numpy().tobytes()
    sleep_with_the_gil, deadline = ctypes.PyDLL(None).usleep, time.monotonic() + 30
    interval_s = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so no other thread gets it
    try:
        load = engine.kv.load(keys, range(16))
        while last_page != right and time.monotonic() < deadline:
            sleep_with_the_gil(1000)
        assert last_page == right
    finally:
        sys.setswitchinterval(interval_s)
    assert load.wait() == 16 and engine.holds(keys, range(16))


def test_a_load_that_nobody_waits_for_ends_and_starts_no_thread(open_store):
    engine = Engine(store := open_store(host_size="16MiB"), WIDE, pages=16)
    engine.save(keys := engine.keys(16))
    before = set(threading.enumerate())
    load = engine.kv.load(keys, range(16))
    eventually(lambda: not store.stats().pinned_blocks)
    eventually(load.done)
    assert set(threading.enumerate()) <= before


def test_a_cancel_waits_for_the_copy_in_progress_and_no_other_starts(open_store, monkeypatch):
    engine = Engine(open_store(host_size="16MiB"), WIDE, pages=16)
    engine.save(keys := engine.keys(16))
    inside, resumed = threading.Event(), threading.Event()
    seams.before_copies(monkeypatch, lambda _: (inside.set(), resumed.wait(60)))
    engine.scramble()
    load = engine.kv.load(keys, range(16))
    assert inside.wait(30)
    (canceller := threading.Thread(target=load.cancel)).start()
    canceller.join(0.2)
    assert canceller.is_alive()
    resumed.set(), canceller.join()
    assert load.wait() == 0 and (engine.pages[-1] == 1).all()


@pytest.mark.parametrize("tier", ["host_size", "disk_size"])
def test_layers_with_strides_of_their_own(open_store, tier):
    def make_layer(layer, shape, dtype):
        return torch.zeros(*shape[:-1], shape[-1] + 8 * layer, dtype=dtype)[..., : shape[-1]]

    engine = Engine(open_store(**{tier: "64MiB"}), WIDE, pages=8, make_layer=make_layer)
    assert engine.save(keys := engine.keys(8)) == engine.load(keys) == 8


def test_only_pieces_that_are_neighbours_on_both_sides_merge():
    pages, packed = np.array([0, 20, 40, 100, 120]), np.array([0, 20, 50, 70, 90])
    table = CopyTable(Grid(np.array([1000]), pages), Grid(np.array([5000]), packed), Runs(np.array([0, 10]), 10), True)
    assert dma.pieces_of(table).T.tolist() == [[1000, 5000, 40], [1040, 5050, 20], [1100, 5070, 40]]
