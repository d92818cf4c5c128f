"""Loads and saves through each tier, beside the machine's limit."""

import functools
from collections.abc import Callable, Iterator

import ucm
from ucm.base.sizes import GIB, MIB
from ucm.bench import limits
from ucm.bench.figures import Figure, Job, medians, seconds_of
from ucm.bench.workload import BLOCK_SIZES_BYTES, Workload, random_memory

_HOST_TARGETS = dict(zip(BLOCK_SIZES_BYTES, (0.9, 0.85), strict=True))
_DISK_LOAD_TARGET, _DISK_SAVE_TARGET = 0.85, 0.75
_SMALL_LOAD_MS = 0.1
_SCATTERED_BYTES = 4 * MIB
_SHORT_TRIALS_PER_ROUND = 3  # all but disk saves are short, and so noisier


def host(job: Job) -> Iterator[Figure]:
    if job.device == "cpu":
        yield from _memory_tier(job, "host", limits.Memcpy(job.total_bytes))
    else:
        yield from _memory_tier(job, "host", limits.GpuCopy(job.total_bytes, job.device, from_host=True))
        yield from _memory_tier(job, "gpu", limits.GpuCopy(job.total_bytes, job.device, from_host=False))


def disk(job: Job) -> Iterator[Figure]:
    memory, raw = random_memory(job.total_bytes, job.device), limits.RawFiles(job.folders, job.total_bytes)
    open_store = functools.partial(job.open, disk_size=max(8 * GIB, 4 * job.total_bytes))
    for block_bytes in BLOCK_SIZES_BYTES:
        work = Workload(memory, block_bytes)
        save = functools.partial(_save_afresh, job, work, open_store)
        yield _rate(
            job,
            job.rounds,
            f"Save to disk, synced, {work.label}",
            save,
            "raw direct writes",
            raw.writes(),
            _DISK_SAVE_TARGET,
        )
        with open_store() as store:
            work.attach(store)
            work.check_load()
            load = functools.partial(_load_cold, job, work)
            rounds = _SHORT_TRIALS_PER_ROUND * job.rounds
            yield _rate(
                job, rounds, f"Load from disk, {work.label}", load, "raw direct reads", raw.reads(), _DISK_LOAD_TARGET
            )
            yield Figure(f"Load one block from disk, {work.label}", work.one_block_load_s() * 1e3, "ms")
        promoting, plain = (functools.partial(_load_afresh, work, open_store, size) for size in (job.total_bytes, 0))
        yield _rate(
            job, job.rounds, f"Load from disk and promote, {work.label}", promoting, "no host tier", [plain], None
        )
    raw.delete()
    job.empty_folders()


def _memory_tier(job: Job, tier: str, limit: limits.Memcpy | limits.GpuCopy) -> Iterator[Figure]:
    memory = random_memory(job.total_bytes, job.device)
    with job.open(**{f"{tier}_size": job.total_bytes}) as store:
        for block_bytes in BLOCK_SIZES_BYTES:
            work = Workload(memory, block_bytes)
            work.attach(store)
            trials: dict[str, Callable[[], float]] = {
                "limit": limit,
                "save": functools.partial(_save_cleared, store, work),
                "load": functools.partial(seconds_of, work.load),
            }
            seconds = medians(_SHORT_TRIALS_PER_ROUND * job.rounds, trials)
            rates = {name: job.total_bytes / value / 1e9 for name, value in seconds.items()}
            work.check_load()
            where = f"{'GPU' if tier == 'gpu' else tier} memory, {work.label}"
            target = _HOST_TARGETS[block_bytes] if job.device == "cpu" else None
            yield Figure(f"Save to {where}", rates["save"], "GB/s", limit.name, rates["limit"])
            yield Figure(f"Load from {where}", rates["load"], "GB/s", limit.name, rates["limit"], target)
            name, block_ms = f"Load one block from {where}", work.one_block_load_s() * 1e3
            if job.device == "cpu" and block_bytes == min(BLOCK_SIZES_BYTES):
                yield Figure(name, block_ms, "ms", "stated limit", _SMALL_LOAD_MS, at_most=1)
                yield _scattered(job, work, limit)
            else:
                yield Figure(name, block_ms, "ms")


def _scattered(job: Job, work: Workload, limit: limits.Memcpy | limits.GpuCopy) -> Figure:
    """Both sides take another place in their memory each time, so neither finds it in the cache."""
    assert isinstance(limit, limits.Memcpy)
    trials = {
        "ours": functools.partial(work.hit_s, _SCATTERED_BYTES),
        "flat": functools.partial(limit.piece_s, _SCATTERED_BYTES),
    }
    ours, flat = (_SCATTERED_BYTES / each / 1e9 for each in medians(100 * job.rounds, trials).values())
    return Figure("Look up and load 4 MiB in 1,024 scattered pages", ours, "GB/s", "memcpy, one thread", flat, 1.0)


def _rate(
    job: Job,
    rounds: int,
    name: str,
    ours: Callable[[], float],
    limit_name: str,
    raw: list[Callable[[], float]],
    target: float | None,
) -> Figure:
    our_s, *raw_s = medians(rounds, dict(enumerate([ours, *raw]))).values()
    gigabytes = job.total_bytes / 1e9
    return Figure(name, gigabytes / our_s, "GB/s", limit_name, gigabytes / min(raw_s), target)


def _save_cleared(store: ucm.Store, work: Workload) -> float:
    store.clear()
    return seconds_of(work.save)


def _save_afresh(job: Job, work: Workload, open_store: Callable[[], ucm.Store]) -> float:
    job.empty_folders()
    with open_store() as store:
        work.attach(store)
        return seconds_of(work.save) + seconds_of(store.flush)


def _load_afresh(work: Workload, open_store: Callable[..., ucm.Store], host_size: int) -> float:
    with open_store(host_size=host_size) as store:
        work.attach(store)
        return seconds_of(work.load)


def _load_cold(job: Job, work: Workload) -> float:
    limits.forget_cached([path for folder in job.folders for path in folder.iterdir()])
    return seconds_of(work.load)
