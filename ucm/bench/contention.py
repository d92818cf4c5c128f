"""Loads while another thread saves new blocks as fast as the store takes them."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import ucm
from ucm.bench.figures import Figure, Job, medians, seconds_of
from ucm.bench.workload import BLOCK_SIZES_BYTES, CALL_BYTES, Workload, random_memory

_TARGET = 0.5
_TRIALS_PER_ROUND = 3
_TIERS = {"host memory": (2, 0), "disk": (0, 4), "host memory over a disk": (2, 4)}  # in multiples of what is loaded


def contention(job: Job) -> Iterator[Figure]:
    loaded, saved = (random_memory(size, job.device) for size in (job.total_bytes, min(job.total_bytes, CALL_BYTES)))
    for where, (host_multiple, disk_multiple) in _TIERS.items():
        for block_bytes in BLOCK_SIZES_BYTES:
            loader, saver = Workload(loaded, block_bytes), Workload(saved, block_bytes)
            disk_size = disk_multiple * max(job.total_bytes, CALL_BYTES)
            with job.open(host_size=host_multiple * job.total_bytes, disk_size=disk_size) as store:
                loader.attach(store)
                saver.attach(store)
                loader.save()
                trials = {
                    "alone": functools.partial(_load_alone_s, store, loader),
                    "busy": functools.partial(_load_beside_saves_s, loader, saver),
                }
                with loader.pinned():
                    alone, busy = (
                        job.total_bytes / each / 1e9
                        for each in medians(_TRIALS_PER_ROUND * job.rounds, trials).values()
                    )
                    loader.check_load()
            job.empty_folders()
            yield Figure(f"Load from {where} during saves, {loader.label}", busy, "GB/s", "alone", alone, _TARGET)


def _load_alone_s(store: ucm.Store, loader: Workload) -> float:
    store.flush()
    return seconds_of(loader.load)


def _load_beside_saves_s(loader: Workload, saver: Workload) -> float:
    done = threading.Event()

    def keep_saving() -> None:
        while not done.is_set():
            saver.save_anew()

    saver.save_anew()  # so that the drive is busy from the start
    with ThreadPoolExecutor(1) as thread:
        saving = thread.submit(keep_saving)
        try:
            return seconds_of(loader.load)
        finally:
            done.set()
            saving.result()
