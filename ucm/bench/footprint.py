"""How much memory a store really takes. Each figure comes from a new process, where no freed memory hides it."""

import multiprocessing
import shutil
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import ucm
from ucm.base.sizes import GIB, MIB
from ucm.bench.figures import Figure, Job, expect
from ucm.bench.workload import BLOCK_SIZES_BYTES, Workload, random_memory

OVERHEAD_LIMIT_BYTES = 64 * MIB  # for each drive; docs/settings.md itemizes it

_INDEX_LIMIT_BYTES = 200
_BLOCKS = 500_000
_BLOCKS_PER_CALL = 1000


def memory(job: Job) -> Iterator[Figure]:
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as process:
        overhead_mib = process.submit(_overhead_bytes, job).result() / MIB
        limit_mib = OVERHEAD_LIMIT_BYTES * len(job.folders) / MIB
        yield Figure("Peak memory beyond the budget", overhead_mib, "MiB", "stated limit", limit_mib, at_most=1)
        block_bytes = process.submit(_bytes_per_block, job).result()
        name = f"Index memory for each of {_BLOCKS:,} blocks"
        yield Figure(name, block_bytes, "B", "stated limit", _INDEX_LIMIT_BYTES, at_most=1)


def _overhead_bytes(job: Job) -> int:
    work = Workload(random_memory(job.total_bytes, "cpu"), BLOCK_SIZES_BYTES[0])
    host_bytes, before_bytes = job.total_bytes // 4, _status_bytes("VmRSS")
    with job.open(host_size=host_bytes, disk_size=max(GIB, 2 * job.total_bytes)) as store:
        work.attach(store)
        work.save()
        store.flush()
        work.load()
        store.check()
    _remove_folders(job)
    return _status_bytes("VmHWM") - before_bytes - host_bytes


def _bytes_per_block(job: Job) -> float:
    spec = ucm.KVSpec("bench", layers=1, kv_heads=1, head_dim=4, dtype="float16", block_tokens=1)
    pages = [torch.zeros(_BLOCKS_PER_CALL, *spec.page_shape(), dtype=torch.float16)]
    with job.open(host_size=16 * MIB, disk_size=GIB) as store:
        kv = store.attach(spec, pages)

        def fill(calls: range) -> int:
            for call in calls:
                kv.save(spec.keys(range(_BLOCKS_PER_CALL), str(call)), range(_BLOCKS_PER_CALL)).wait()
                store.flush()
            return _status_bytes("RssAnon")

        before_bytes = fill(range(-10, 0))  # the threads take their buffers
        grown_bytes = fill(range(_BLOCKS // _BLOCKS_PER_CALL)) - before_bytes
        expect(store.stats().tiers["disk"].blocks > _BLOCKS, "blocks were lost")
    _remove_folders(job)
    return grown_bytes / _BLOCKS


def _status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def _remove_folders(job: Job) -> None:
    for folder in job.folders:
        shutil.rmtree(folder)
