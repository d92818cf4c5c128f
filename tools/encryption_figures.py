"""What encryption costs a disk tier: python -m tools.encryption_figures FOLDER

Stores with and without a key take turns, in an empty folder on the drive. Each figure is the median of its rounds.
"""

import contextlib
import functools
import os
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import ucm
from ucm.base.sizes import GIB, MIB
from ucm.bench.figures import seconds_of
from ucm.bench.limits import forget_cached
from ucm.bench.workload import BLOCK_SIZES_BYTES, Workload, random_memory
from ucm.report.terminal import print_table

TOTAL_BYTES = 512 * MIB
DISK_BYTES = 8 * GIB
ROUNDS = 3


@contextlib.contextmanager
def through_a_daemon(folder: Path, key_file: str, host_bytes: int) -> Iterator[ucm.Store]:
    address = f"unix://{folder}.sock"
    flags = f"--listen={address}", f"--disk-path={folder}", f"--disk-size={DISK_BYTES}", f"--host-size={host_bytes}"
    command = [sys.executable, "-m", "ucm", "serve", *flags, f"--encryption-key-file={key_file}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert daemon.stderr and any("listening" in line for line in daemon.stderr), "the daemon did not start"
            with ucm.connect(address) as store:
                yield store
        finally:
            daemon.terminate()


def one_round(work: Workload, folder: Path, key_file: str) -> dict[str, float]:
    """Seconds, by figure."""
    seconds = {}

    def measure(name: str, call: Callable[[], object]) -> None:
        forget_cached(list(folder.iterdir()))
        cpu_before_s = time.process_time()
        seconds[name] = seconds_of(call)
        seconds[f"{name}, CPU"] = time.process_time() - cpu_before_s

    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    with ucm.open(disk_path=folder, disk_size=DISK_BYTES, encryption_key_file=key_file) as store:
        work.attach(store)
        measure("Save, synced", functools.partial(work.save_anew_s, store))
        work.check_load()
        measure("Load", work.load)
    for name, host_bytes in (("Load through a daemon", 2 * TOTAL_BYTES), ("The same, with no host tier", 0)):
        with through_a_daemon(folder, key_file, host_bytes) as store:
            work.attach(store)
            seconds[name] = seconds_of(work.load)
    return seconds


def first_opening_s(work: Workload, folder: Path, key_file: str) -> float:
    """With a key, of a folder that was filled with none."""
    shutil.rmtree(folder)
    with ucm.open(disk_path=folder, disk_size=DISK_BYTES) as store:
        work.attach(store)
        work.save()
    return seconds_of(lambda: ucm.open(disk_path=folder, disk_size=DISK_BYTES, encryption_key_file=key_file).close())


def rows_of(work: Workload, folder: Path, key_file: str) -> Iterator[list[str]]:
    trials: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for key in ("", key_file):
            for name, seconds in one_round(work, folder, key).items():
                trials[name, key].append(seconds)
    gigabytes = TOTAL_BYTES / 1e9
    for name in dict.fromkeys(name for name, _ in trials):
        both_s = [statistics.median(trials[name, key]) for key in ("", key_file)]
        if name.endswith("CPU"):
            unit, (plain, encrypted) = "s/GB", (seconds / gigabytes for seconds in both_s)
        else:
            unit, (plain, encrypted) = "GB/s", (gigabytes / seconds for seconds in both_s)
        yield [work.label, f"{name}, {unit}", f"{plain:.2f}", f"{encrypted:.2f}", f"{encrypted / plain:.2f}"]
    opening_s = statistics.median(first_opening_s(work, folder, key_file) for _ in range(ROUNDS))
    yield [work.label, "First opening with a key, GB/s", "", f"{gigabytes / opening_s:.2f}", ""]


def main(parent: str) -> None:
    memory, rows = random_memory(TOTAL_BYTES, "cpu"), list[list[str]]()
    with tempfile.TemporaryDirectory(dir=parent) as home:
        (key_file := Path(home, "key")).write_text(secrets.token_hex(32))
        for block_bytes in BLOCK_SIZES_BYTES:
            rows += rows_of(Workload(memory, block_bytes), Path(home, "store").resolve(), str(key_file))
    print_table(["Blocks", "Figure", "No key", "With a key", "Ratio"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
