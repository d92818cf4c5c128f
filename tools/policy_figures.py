"""Hit rates of the eviction policies on a trace, at sizes that are shares of its distinct blocks.

    python tools/policy_figures.py TRACE [--policies lru,auto] [--shares 1,2,5,10,20] [--store] [--libcachesim]

TRACE is files, a folder, or chat, agent or rag. With --store, each replay also runs through a real store, and with
--libcachesim (pip install libcachesim) through that library's cache of the same name.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import ucm
from ucm.planner.replay import POLICY_NAMES, next_requests_of, replay
from ucm.planner.traces import WORKLOADS, Trace, generate, read_trace

sys.path.insert(0, str(Path(__file__).parents[1]))

_THEIR_NAMES = {"lru": "LRU", "arc": "ARC", "optimum": "Belady"}


def in_simulator(trace: Trace, capacity_blocks: int, policy: str) -> np.ndarray | None:
    return replay(trace, capacity_blocks, policy).hit_blocks


def in_store(trace: Trace, capacity_blocks: int, policy: str) -> np.ndarray | None:
    from tests.support.traffic import SMALL, hits_in_store

    if policy == "optimum":
        return None
    with ucm.open(host_size=capacity_blocks * SMALL.block_bytes, policy=policy) as store:
        return hits_in_store(store, trace)


def in_libcachesim(trace: Trace, capacity_blocks: int, policy: str) -> np.ndarray | None:
    """It knows no prefixes. So it gets each prompt from its end, and a hit is the leading blocks that it had before."""
    import libcachesim

    if policy not in _THEIR_NAMES:
        return None
    cache, hits = getattr(libcachesim, _THEIR_NAMES[policy])(capacity_blocks), []
    request, longest = libcachesim.Request(), int(trace.full_blocks.max())
    request.obj_size, next_requests = 1, next_requests_of(trace).tolist()
    for start, count in zip(trace.starts.tolist(), trace.full_blocks.tolist(), strict=False):
        ids, hit = trace.ids[start : start + count].tolist(), 0
        for request.obj_id in ids:
            if not cache.find(request, False):
                break
            hit += 1
        hits.append(hit)
        for depth in reversed(range(count)):
            request.obj_id, request.next_access_vtime = ids[depth], next_requests[start + depth] * longest + depth
            cache.get(request)
    return np.array(hits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", nargs="+")
    parser.add_argument("--policies", default=",".join(POLICY_NAMES))
    parser.add_argument("--shares", default="1,2,5,10,20", help="in percent")
    parser.add_argument("--store", action="store_true")
    parser.add_argument("--libcachesim", action="store_true")
    options = parser.parse_args()
    trace = generate(options.trace[0], 3000) if options.trace[0] in WORKLOADS else read_trace(options.trace)
    sizes = [int(trace.distinct_blocks * float(share) / 100) for share in options.shares.split(",")]
    for policy in options.policies.split(","):
        for run in [in_simulator, *[in_store] * options.store, *[in_libcachesim] * options.libcachesim]:
            if hits := [each for size in sizes if (each := run(trace, size, policy)) is not None]:
                percents = [100 * each.sum() / len(trace.ids) for each in hits]
                tails = [np.percentile(trace.input_tokens - each * trace.block_tokens, 90) for each in hits]
                print(f"{policy:12}{run.__name__:15}", *(f"{each:6.2f}" for each in percents), end="")
                print(f"  mean {np.mean(percents):.2f}  P90 uncached tokens", *map(round, tails), flush=True)


if __name__ == "__main__":
    main()
