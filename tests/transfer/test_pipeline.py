import functools
import random

import pytest

from ucm.transfer.pipeline import Pipeline, Step


class HeldWorkers:
    """The test decides which queued step runs next."""

    def __init__(self):
        self.queued = []

    def start(self, task):
        self.queued.append(task)


@pytest.mark.parametrize("lookahead", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_steps_run_a_bounded_way_ahead_and_layers_arrive_in_order(lookahead, seed):
    workers, ran, ended, chooser = HeldWorkers(), [], [], random.Random(seed)
    pipeline = Pipeline(count=7, lookahead=lookahead, timeout_s=60)
    steps = [Step(layer, workers, functools.partial(ran.append, layer)) for layer in [*range(8)] * 2]
    pipeline.start(steps, lambda: ended.append(len(ran)))
    while workers.queued:
        oldest = next(layer for layer in range(8) if ran.count(layer) < 2)
        assert len(ran) + len(workers.queued) == 2 * min(8, oldest + 1 + lookahead)
        assert not pipeline.done() and (oldest == 0 or pipeline.wait(oldest - 1) == 7)
        workers.queued.pop(chooser.randrange(len(workers.queued)))()
    assert pipeline.wait(None) == 7 and ended == [16]


def test_a_later_layer_does_not_stand_in_for_an_earlier_one():
    workers, pipeline = HeldWorkers(), Pipeline(count=7, lookahead=1, timeout_s=0.01)
    pipeline.start([Step(layer, workers, lambda: None) for layer in range(2)], lambda: None)
    workers.queued.pop()()
    assert pipeline.wait(1) == 0 and pipeline.timed_out


def test_a_step_that_raises_is_a_miss():
    workers, pipeline = HeldWorkers(), Pipeline(count=7, lookahead=0, timeout_s=60)
    pipeline.start([Step(0, workers, lambda: 1 / 0)], lambda: None)
    workers.queued.pop()()
    assert pipeline.done() and pipeline.wait(None) == 0
