"""Times a lookup and a restart with many blocks on disk.

    python tools/scale_figures.py FOLDER [--blocks 10000000]

The blocks are tiny, and lie 256 to a segment as blocks of 128 KiB do. FOLDER keeps them for the next run: 250 B each.
"""

import argparse
import random
import time
from pathlib import Path

import torch

import ucm
from ucm.bench.figures import expect, medians, seconds_of

_CHAIN_BLOCKS = 256
_FEW_BLOCKS = 10_000
_LOOKUPS = 2000
_SPEC = ucm.KVSpec("scale", layers=1, kv_heads=1, head_dim=4, dtype="float16", block_tokens=1)


def keys_of(chain: int) -> list[bytes]:
    noise = random.Random(chain).randbytes(32 * _CHAIN_BLOCKS)  # hashing would take longer than all the rest
    return [noise[start : start + 32] for start in range(0, len(noise), 32)]


def attached(store: ucm.Store) -> ucm.KV:
    return store.attach(_SPEC, [torch.zeros(_CHAIN_BLOCKS, *_SPEC.page_shape(), dtype=torch.float16)])


def opened(folder: Path) -> ucm.Store:
    return ucm.open(disk_path=folder, disk_size="64GiB")


def fill(folder: Path, chains: int) -> None:
    if not (done := folder / "filled").exists():
        with opened(folder) as store:
            kv = attached(store)
            for chain in range(chains):
                expect(kv.save(keys_of(chain), range(_CHAIN_BLOCKS)).wait() == _CHAIN_BLOCKS, "a save fell short")
        done.touch()


def lookup_s(kv: ucm.KV, chains: int) -> float:
    keys, started_at = keys_of(random.randrange(chains)), time.perf_counter()
    expect(kv.lookup(keys) == len(keys), "a lookup fell short")
    return time.perf_counter() - started_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--blocks", type=int, default=10_000_000)
    options = parser.parse_args()
    few, many = (-(-blocks // _CHAIN_BLOCKS) for blocks in (_FEW_BLOCKS, options.blocks))
    for chains in (few, many):
        fill(options.folder / str(chains), chains)
    started_at = time.perf_counter()
    with opened(options.folder / str(many)) as large:
        kv = attached(large)
        expect(kv.load(keys_of(0), range(_CHAIN_BLOCKS)).wait() == _CHAIN_BLOCKS, "a load fell short")
        print(
            f"From opening {many * _CHAIN_BLOCKS:,} blocks to the first hit: {time.perf_counter() - started_at:.1f} s"
        )
        with opened(options.folder / str(few)) as small:
            small_kv = attached(small)
            seconds = medians(_LOOKUPS, {few: lambda: lookup_s(small_kv, few), many: lambda: lookup_s(kv, many)})
        for chains, each in seconds.items():
            print(f"A lookup of {_CHAIN_BLOCKS} keys among {chains * _CHAIN_BLOCKS:,}: {each * 1e6:.0f} us")
        print(f"stats(): {seconds_of(large.stats):.2f} s")


if __name__ == "__main__":
    main()
