"""Measures UCM, its peers and this machine's limits in one run. The first run installs the peers, with micromamba.

    python tools/compare [host] [disk] [daemon] [tcp] [--size 1GiB] [--rounds 5] [--home build/peers]

It runs in namespaces of its own: one peer listens on every interface, and another leaves shared memory behind.
"""

import argparse
import contextlib
import fcntl
import functools
import os
import socket
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from install import install
from rivals import RIVALS, Cost, running

import ucm
from ucm.base.sizes import format_size, parse_size
from ucm.bench import daemon, limits
from ucm.bench.figures import seconds_of
from ucm.bench.workload import BLOCK_SIZES_BYTES, CALL_BYTES, Workload, random_memory

Trials = list[tuple[str, Callable[[], float | Cost]]]

_ISOLATED = "COMPARE_IS_ISOLATED"
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class Match:
    """One path at one block size. All that it opens stays open until it ends."""

    def __init__(self, options: argparse.Namespace, path: str, block_bytes: int, opened: contextlib.ExitStack) -> None:
        self._size_bytes, self._opened, self._home = options.size, opened, options.home
        self._work = Workload(random_memory(options.size, "cpu"), block_bytes)
        sizes = {"blocks": options.size // block_bytes, "call_blocks": CALL_BYTES // block_bytes}
        self._rivals = [
            (
                rival.name,
                opened.enter_context(running(rival, self._home, self._folder(), block_bytes=block_bytes, **sizes)),
            )
            for rival in RIVALS[path]
        ]

    def host(self) -> Iterator[tuple[str, Trials]]:
        store = ucm.open(host_size=self._size_bytes)
        yield "Load from host memory", self._loads(store, [limits.Memcpy(self._size_bytes)])

    def daemon(self) -> Iterator[tuple[str, Trials]]:
        yield "Load through the local daemon", self._loads(self._connected("auto"), [limits.Memcpy(self._size_bytes)])

    def tcp(self) -> Iterator[tuple[str, Trials]]:
        yield "Load over TCP", self._loads(self._connected("stream"), [limits.BareSocket(self._size_bytes)])

    def disk(self) -> Iterator[tuple[str, Trials]]:
        """The peers write into free space, which is their best case. UCM's tier is full, and must reclaim."""
        raw = limits.RawFiles([self._folder() / "store"], self._size_bytes)
        store = self._opened.enter_context(ucm.open(disk_path=self._folder(), disk_size=3 * self._size_bytes))
        self._work.attach(store)
        save = functools.partial(self._work.save_anew_s, store)
        for _ in range(4):
            save()
        peers = [(name, functools.partial(ask, "save")) for name, ask in self._rivals]
        yield "Save to disk, synced", [("UCM", save), *(("limit", each) for each in raw.writes()), *peers]
        self._work.check_load()
        yield "Load from disk", self._load_trials(raw.reads())

    def _loads(self, store: ucm.Store, limit: list[Callable[[], float]]) -> Trials:
        self._work.attach(self._opened.enter_context(store))
        self._work.save()
        self._work.check_load()
        for _, ask in self._rivals:
            ask("save")
        return self._load_trials(limit)

    def _load_trials(self, limit: list[Callable[[], float]]) -> Trials:
        peers = [(name, functools.partial(ask, "load")) for name, ask in self._rivals]
        return [("UCM", functools.partial(seconds_of, self._work.load)), *(("limit", each) for each in limit), *peers]

    def _connected(self, transport: str) -> ucm.Store:
        address, _ = self._opened.enter_context(daemon.serving(host_size=self._size_bytes))
        return daemon.connect(address, transport=transport)

    def _folder(self) -> Path:
        return Path(self._opened.enter_context(tempfile.TemporaryDirectory(dir=self._home)))


def row(title: str, trials: Trials, options: argparse.Namespace) -> str:
    """Each in GB/s, and in CPU seconds for each GB. Of a system's several settings, the fastest counts."""
    rounds = [[_measured(trial) for _, trial in trials] for _ in range(options.rounds)]
    best: dict[str, tuple[float, float]] = {}
    for (name, _), costs in zip(trials, zip(*rounds, strict=True), strict=True):
        seconds, cpu_s = (statistics.median(column) / (options.size / 1e9) for column in zip(*costs, strict=True))
        best[name] = max(best.get(name, (0, 0)), (1 / seconds, cpu_s))
    ours, our_cpu_s = best.pop("UCM")
    others = ", ".join(f"{name} {rate:.2f} ({ours / rate:.2f}; {cpu_s:.2f} s)" for name, (rate, cpu_s) in best.items())
    return f"| {title} | {ours:.2f} ({our_cpu_s:.2f} s) | {others} |"


def _measured(trial: Callable[[], float | Cost]) -> Cost:
    """A peer's process reports its own CPU time. Neither side's covers a server's."""
    before_s = time.process_time()
    result = trial()
    return result if isinstance(result, Cost) else Cost(result, time.process_time() - before_s)


def isolate() -> None:
    if not os.environ.get(_ISOLATED):
        command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {_ISOLATED: "1"})
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", _IFF_UP))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paths", nargs="*", choices=[[], *RIVALS], metavar="PATH")
    parser.add_argument("--size", default="1GiB", help="bytes to move in each trial, rounded up to whole calls")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--home", type=Path, default=Path("build/peers"), help="a folder on the drive to measure")
    options = parser.parse_args()
    options.size = -(-parse_size("--size", options.size) // CALL_BYTES) * CALL_BYTES
    options.home = options.home.absolute()
    install(options.home)
    isolate()
    print("| Path | Block | UCM, GB/s (CPU for each GB) | Others (UCM's ratio; CPU for each GB) |\n|---|---|---|---|")
    for path in options.paths or RIVALS:
        for block_bytes in BLOCK_SIZES_BYTES:
            with contextlib.ExitStack() as opened:
                for title, trials in getattr(Match(options, path, block_bytes, opened), path)():
                    print(row(f"{title} | {format_size(block_bytes)}", trials, options), flush=True)


main()
