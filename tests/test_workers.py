import os

from ucm.base.workers import NICE, Workers


def test_a_niced_pool_leaves_other_threads_alone():
    before = os.nice(0)
    saves, loads = Workers("saves", 1, NICE), Workers("loads", 1)
    assert saves.submit(os.nice, 0).result(10) == min(19, before + NICE)
    assert loads.submit(os.nice, 0).result(10) == os.nice(0) == before
    assert saves.stop(10) and loads.stop(10)
