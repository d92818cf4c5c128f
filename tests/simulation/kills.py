"""Real `kill -9`, at random moments, of a process that saves into a full disk tier."""

import itertools
import multiprocessing
import random
import threading
import time
from collections import Counter

import ucm
from tests.simulation.model import BrokenPromiseError
from tests.support.engine import Engine

_SETTINGS = {"host_size": "1MiB", "disk_size": "8MiB"}
_KEPT, _CHURNED = 30, 40  # chains; the second kind does not fit
_LONGEST_LIFE_S = 0.3


def kill_and_check(folder, cycles, seed):
    rng, counts, processes = random.Random(seed), Counter(), multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    for cycle in range(cycles):
        ours, theirs = processes.Pipe(duplex=False)
        (child := processes.Process(target=_save_forever, args=(folder, cycle, theirs))).start()
        theirs.close()
        ours.poll(None)
        time.sleep(rng.random() * _LONGEST_LIFE_S)
        child.kill(), child.join()
        flushed = [*_received(ours)]
        assert flushed, "the child ended before its first flush"
        with ucm.open(disk_path=folder, **_SETTINGS) as store:
            engine = Engine(store)
            if any(engine.load(engine.keys(2, salt)) < 2 for salt in flushed):
                raise BrokenPromiseError("a flushed block is lost")
            for salt in range(_CHURNED):
                engine.load(engine.keys(16, salt))  # it checks the bytes
            if store.check():
                raise BrokenPromiseError("a kill left a damaged block")
        counts += {"real kills": 1, "flushed blocks found after a real kill": 2 * len(flushed)}
    return counts


def _save_forever(folder, cycle, pipe):
    store, pins = ucm.open(disk_path=folder, **_SETTINGS), []
    engine, noisy = Engine(store), Engine(store)

    def churn():
        for salt in itertools.cycle(range(_CHURNED)):
            noisy.save(noisy.keys(16, salt))

    threading.Thread(target=churn).start()
    for salt in (f"{cycle}/{number}" for number in range(_KEPT)):
        engine.save(keys := engine.keys(2, salt))
        pins.append(engine.kv.pin(keys))
        store.flush()
        if pins[-1].count == 2:  # so eviction is no excuse
            pipe.send(salt)
    threading.Event().wait()


def _received(pipe):
    try:
        while True:
            yield pipe.recv()
    except EOFError:
        return
