"""Keeps a daemon busy with many clients, and reports errors, the daemon's memory and latencies.

    python tools/soak.py [--clients 64] [--minutes 10]

Each client has its own connection and pages, checks every byte that it loads, and pauses between requests.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import ucm
from ucm.bench.daemon import serving

SPEC = ucm.KVSpec("soak", layers=8, kv_heads=1, head_dim=16, dtype="float32")  # 16 KiB a block
BLOCKS = 128
PROMPTS = 400  # 800 MiB, so both tiers evict all the time
PROCESSES = 4

Tally = tuple[Counter[str], dict[str, list[float]]]


def client(number: int, address: str, ends_at: float, pause_s: float) -> Tally:
    counts, seconds, random = Counter[str](), defaultdict(list), np.random.default_rng(number)
    pages = torch.zeros(SPEC.layers, BLOCKS, *SPEC.page_shape())

    def timed(name, call):
        started_at, result = time.perf_counter(), call()
        seconds[name].append(time.perf_counter() - started_at)
        return result

    with ucm.connect(address, transport="stream" if number % 4 == 0 else "auto") as store:
        kv = store.attach(SPEC, list(pages))
        while time.time() < ends_at:
            prompt = int(PROMPTS * random.random() ** 2)
            keys = SPEC.keys(range(BLOCKS * SPEC.block_tokens), str(prompt))
            right = torch.arange(SPEC.layers * BLOCKS).view(SPEC.layers, BLOCKS, 1, 1, 1) + prompt * 4096.0
            hit = timed("lookup", lambda keys=keys: kv.lookup(keys))
            loaded = timed("load", lambda keys=keys[:hit]: kv.load(keys, range(len(keys))).wait()) if hit else 0
            counts.update(requests=1, blocks_hit=loaded, wrong=not (pages == right)[:, :loaded].all().item())
            if loaded < BLOCKS:
                pages[:] = right
                counts["short_saves"] += timed("save", lambda keys=keys: kv.save(keys, range(BLOCKS)).wait()) < BLOCKS
            time.sleep(random.exponential(pause_s))
        counts["errors"] = store.stats().counters["daemon_errors"]
    return counts, seconds


def clients(numbers: range, *arguments) -> list[Tally]:
    torch.set_num_threads(1)
    with ThreadPoolExecutor(len(numbers)) as threads:
        return list(threads.map(lambda number: client(number, *arguments), numbers))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--pause-s", type=float, default=1.0, help="each client's mean pause")
    options, resident_mib = parser.parse_args(), []
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(host_size="128MiB", disk_path=folder, disk_size="512MiB") as (address, process_id),
        ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool,
    ):
        shares = [range(first, options.clients, PROCESSES) for first in range(min(PROCESSES, options.clients))]
        running = [
            pool.submit(clients, share, address, time.time() + 60 * options.minutes, options.pause_s)
            for share in shares
        ]
        for _ in range(9):
            time.sleep(6 * options.minutes)
            resident_mib.append(int(Path(f"/proc/{process_id}/statm").read_text().split()[1]) // 256)
        tallies = [tally for each in running for tally in each.result()]
    counts = sum((each for each, _ in tallies), Counter())
    print({name: counts[name] for name in ("requests", "blocks_hit", "short_saves", "errors", "wrong")})
    print("The daemon's resident MiB at each tenth of the time:", resident_mib)
    for name in ("lookup", "load", "save"):
        median_ms, p99_ms = 1e3 * np.percentile([each for _, seconds in tallies for each in seconds[name]], [50, 99])
        print(f"{name}: median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms")
    return int(counts["errors"] + counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main())
