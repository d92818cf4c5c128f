"""One seed's run. The seed fixes the settings, the calls and the faults; the store's threads race for real."""

import contextlib
import faulthandler
import random
import shutil
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import pytest

import ucm
from tests.simulation import watch
from tests.simulation.caller import LONGEST_CHAIN, MAX_IN_FLIGHT, Caller
from tests.simulation.drive import IO_FAULTS, SILENT_FAULTS, Drive
from tests.simulation.model import BrokenPromiseError, Model
from tests.support.gpu import SimulatedGpu

FAULTS = (*IO_FAULTS, "flipped bit", "full disk", "stalled reader", "expired lease", "power loss", "kill", "restart")

_SPECS = (
    ucm.KVSpec("small", layers=2, kv_heads=1, head_dim=256, dtype="uint8", block_tokens=4),  # 4 KiB a block
    ucm.KVSpec("odd", layers=3, kv_heads=1, head_dim=388, dtype="uint8", block_tokens=4),
    ucm.KVSpec("sectors", layers=2, kv_heads=1, head_dim=4096, dtype="uint8", block_tokens=4),  # read in place
)
_CALL_WEIGHTS = {"save": 28, "load": 28, "lookup": 22, "finish": 6, "cancel": 2, "pin": 4, "flush": 3, "delete": 1}
_FAULT_CHANCE, _RESTART_CHANCE = 0.01, 0.003  # for each call; the first is for each kind
_RESTARTS = {"power loss", "kill", "restart"}
_UNDO_DELETES = {*SILENT_FAULTS, "sync error"}  # a drive that drops the erasure leaves the block there
_CHAINS, _MAX_PINS = 120, 3
_UNPIN_S = 10
_MEMORY_FOLDER = Path("/dev/shm")


def simulate(seed, calls, faults=None, gpu=None, hang_s=60, on_hang=faulthandler.dump_traceback):
    """Returns counts of the calls and of the faults that struck, or raises BrokenPromiseError.

    `gpu` is "cuda" or "portable" for that executor, on the simulated runtime.
    """
    outcome = Future()
    parent = _MEMORY_FOLDER if _MEMORY_FOLDER.is_dir() else None
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(dir=parent) as home:
        if gpu:
            SimulatedGpu(seed, has_cupy=gpu == "cuda").install(patch)
        run = _Run(seed, faults, Path(home), patch)

        def work():
            try:
                outcome.set_result(run.make(calls))
            except BaseException as error:
                outcome.set_exception(error)

        (thread := threading.Thread(target=work, daemon=True)).start()
        while thread.is_alive():
            thread.join(0.2)
            if time.monotonic() - run.progress_at > hang_s:
                on_hang()
                thread.join(hang_s)
                raise BrokenPromiseError("hang")
    return outcome.result()


class _Run:
    def __init__(self, seed, faults, home, patch):
        self.progress_at = time.monotonic()
        self._random = rng = random.Random(seed)
        # Each run has only some kinds of fault. With all at once, damage would excuse most losses.
        self._faults = faults or [fault for fault in FAULTS if rng.random() < (0.7 if fault in _RESTARTS else 0.25)]
        self._has_daemon = "expired lease" in self._faults
        self._settings = {"disk_size": rng.choice(["2MiB", "3MiB"]), "host_size": rng.choice([0, "128KiB", "512KiB"])}
        self._settings |= {"staging_size": "1MiB", "policy": rng.choice(["auto", "lru", "lfu", "s3fifo", "arc"])}
        if self._has_daemon:
            self._settings["host_size"] = "128KiB"
        if {"stalled reader", "expired lease"} & set(self._faults):
            # The caller makes a small copy itself, and if that stalled, nothing would turn the tiers over.
            patch.setattr("ucm.transfer.executors.cpu._MOST_BYTES_AT_ONCE", 0)
        self._specs = _SPECS[:-1]
        if seed % 4 == 3:  # the last spec's blocks are 16 times as large, and need larger tiers
            self._specs = _SPECS
            host_size = {0: 0, "128KiB": "768KiB", "512KiB": "2MiB"}[self._settings["host_size"]]
            self._settings |= {"disk_size": "12MiB", "host_size": host_size, "staging_size": "4MiB"}
        if seed % 5 == 4:
            (home / "key").write_text("5a" * 32)
            self._settings["encryption_key_file"] = home / "key"
        self._chains = [[_chain(spec, number) for number in range(_CHAINS)] for spec in self._specs]
        self._home, self._patch, self._model, self._counts = home, patch, Model(), Counter()
        self._drive = Drive(patch, seed, self._model)
        watch.report_to(self._model, patch)

    def make(self, calls):
        while True:
            self._drive.mount(folder := self._home / f"{self._counts['lives']}")
            self._counts["lives"] += 1
            settings = self._settings | {"disk_path": folder}
            is_last = self._counts["calls"] >= calls
            if is_last or self._has_daemon:  # through a daemon, an expired lease may make any load miss
                with self._opened(ucm.open(**settings)):
                    self._check_flushed()
            if is_last:
                return self._counts + self._drive.struck
            daemon = watch.through_a_daemon(self._home / "socket", settings, self._patch)
            with self._opened(daemon if self._has_daemon else ucm.open(**settings)):
                if not self._has_daemon:
                    self._check_flushed()
                self._live(calls)
            self._drive.crash_now("power loss")  # after a close, unless the crash came first
            shutil.rmtree(folder)

    @contextlib.contextmanager
    def _opened(self, opening):
        with opening as self._store:
            self._callers = [Caller(self._store, spec, self._model) for spec in self._specs]
            self._in_flight, self._pins = [], []
            try:
                yield
            finally:
                self._drive.armed.clear()
                self._drive.is_full = False
                self._flush()

    def _live(self, calls):
        rng, restarts = self._random, [fault for fault in self._faults if fault in _RESTARTS]
        while self._counts["calls"] < calls and not self._drive.image:
            for fault in self._faults:
                if fault not in _RESTARTS and rng.random() < _FAULT_CHANCE:
                    self._inject(fault)
            self._drive.is_full &= rng.random() > 0.05
            if restarts and rng.random() < _RESTART_CHANCE:
                if (kind := rng.choice(restarts)) == "restart":
                    self._counts[kind] += 1
                    break
                self._drive.crash_after(kind, rng.randrange(20))
            self._call(*rng.choices([*_CALL_WEIGHTS], [*_CALL_WEIGHTS.values()]))
        self._finish(lambda _: True)
        self._check_pins()

    def _inject(self, fault):
        if fault == "flipped bit":
            self._drive.flip_bit()
        elif fault == "full disk":
            self._drive.is_full = True
        else:
            self._drive.armed.add(fault)

    def _call(self, kind):
        rng, self.progress_at = self._random, time.monotonic()
        self._counts["calls"] += 1
        caller, chains = rng.choice([*zip(self._callers, self._chains, strict=True)])
        # Hot chains among cold ones make reclaim move blocks.
        keys = chains[int(_CHAINS * rng.random() ** 2)][: rng.randint(1, LONGEST_CHAIN)]
        if self._in_flight and (kind in ("finish", "cancel") or len(self._in_flight) == MAX_IN_FLIGHT):
            # Those that have ended go first, so that a stalled one stays in flight while others run.
            chosen = min(self._in_flight[::-1], key=lambda each: not each.transfer.done())
            if kind == "cancel":
                (chosen := self._in_flight[0]).transfer.cancel()
            self._finish(lambda each: each is chosen)
        if kind == "save":
            self._in_flight.append(caller.start_save(keys, is_layered=rng.random() < 0.3))
        elif kind == "load":
            self._in_flight.append(caller.start_load(keys))
        elif kind == "lookup":
            self._require_flushed(caller, keys, caller.kv.lookup(keys))
        elif kind == "pin":
            self._pins.append(caller.kv.pin(keys))
            while len(self._pins) > _MAX_PINS:
                self._pins.pop(0).release()
        elif kind == "flush":
            self._flush()
        elif kind == "delete":
            self._delete(caller, keys[rng.randrange(len(keys)) :])

    def _finish(self, is_wanted):
        for each in [*filter(is_wanted, self._in_flight)]:
            self._in_flight.remove(each)
            self._counts["saved blocks" if each.is_save else "loaded blocks"] += each.finish()

    def _flush(self):
        self._finish(lambda each: each.is_save)
        try:
            self._store.flush()
        except ucm.DiskError:
            self._model.did_flush(False)
        else:
            self._model.did_flush(not self._drive.image)

    def _delete(self, caller, keys):
        self._finish(lambda each: each.is_save)
        self._model.will_delete(names := caller.names(keys))
        with contextlib.suppress(ucm.DiskError):
            caller.kv.delete(keys)
            if not self._drive.image and not _UNDO_DELETES & {*self._faults}:
                self._model.did_delete(names)

    def _require_flushed(self, caller, keys, count):
        if count < len(keys) and caller.names(keys)[count] in self._model.flushed():
            raise BrokenPromiseError("a flushed block is lost")

    def _check_flushed(self):
        """Loads every flushed block, also those whose head is gone."""
        flushed = self._model.flushed()
        for caller, chains in zip(self._callers, self._chains, strict=True):
            for chain in chains:
                if keys := [key for key, name in zip(chain, caller.names(chain), strict=True) if name in flushed]:
                    self.progress_at = time.monotonic()
                    self._require_flushed(caller, keys, caller.start_load(keys).finish())
                    self._counts["flushed blocks found again"] += len(keys)

    def _check_pins(self):
        for pin in self._pins:
            pin.release()
        self._flush()
        deadline = time.monotonic() + _UNPIN_S  # a cancelled load lets go when its stalled step ends
        while self._store.stats().pinned_blocks:
            if time.monotonic() > deadline:
                raise BrokenPromiseError("leaked pin")
            time.sleep(0.005)


def _chain(spec, number):
    """Chains share their first two blocks in fours."""
    return spec.keys([number // 4] * 2 * spec.block_tokens + [number] * (LONGEST_CHAIN - 2) * spec.block_tokens)
