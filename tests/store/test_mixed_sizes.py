"""Tiers that hold blocks of several sizes."""

import random

import numpy as np
import pytest

from tests.support.engine import SPEC, Engine, spec_with
from tests.support.gpu import SimulatedGpu
from ucm.base.family import Family, family_label
from ucm.base.metrics import Counters
from ucm.base.settings import Settings
from ucm.base.sizes import KIB, MIB, SECTOR_BYTES
from ucm.storage_backends.memory import Mapping
from ucm.store.books.evictor import Evictor
from ucm.store.books.index import HOST, BlockIndex
from ucm.store.books.memory_tier import MemoryTier

LARGE = spec_with(model="large", kv_heads=16)  # 128 KiB, in pages of whole sectors


class Arena:
    """A tier whose blocks are filled with a byte of their own."""

    def __init__(self, size_bytes):
        self.memory, self.index = Mapping(size_bytes), BlockIndex()
        evictor = Evictor(HOST, self.index, Settings(policy="lru"), size_bytes)
        self.tier = MemoryTier(HOST, self.memory.address, size_bytes, self.index, evictor, Counters(), self.memory.move)
        self._saved = 0

    def save(self, family, count):
        keys = np.repeat(np.arange(count, dtype=np.uint64) + self._saved + 1, 4).reshape(-1, 4)
        self._saved += count
        rows = self.index.pin_keys(keys)
        slots = self.tier.reserve(family, np.arange(count), rows)
        for offset, key in zip(slots.offsets, keys, strict=False):
            self.memory.array[offset : offset + family.block_bytes] = key[0] % 251
        self.index.describe(slots.rows, np.zeros(len(slots), np.int32), family)
        self.tier.publish(slots, np.ones(len(slots), np.bool_))
        self.index.unpin(rows)
        return slots.rows

    def hold(self, rows):
        return [self.tier.hold(self.index.families[self.index.family_ids[row]], row[None], row[None]) for row in rows]

    def check(self, held):
        for slots in held:
            offset, family = int(slots.offsets[0]), slots.family
            assert (self.memory.array[offset:][: family.block_bytes] == self.index.keys[slots.rows[0], 0] % 251).all()
            assert not family.has_sector_pages or offset % SECTOR_BYTES == 0
            assert self.tier.still_has(slots).all()
            self.tier.release(slots)


@pytest.mark.parametrize(
    "sizes",
    [(4 * KIB, 256 * KIB), (64 * KIB, 128 * KIB), (96 * KIB, 160 * KIB), (3000, 20_000, 32 * KIB, 200 * KIB)],
    ids=str,
)
def test_any_mix_evicts_about_what_it_needs_and_keeps_every_byte(sizes):
    arena, chance = Arena(8 * MIB), random.Random(0)
    families = [Family(bytes([n]) * 32, 1, size, family_label("m", 0, False)) for n, size in enumerate(sizes)]
    for _ in range(300):
        stored = arena.index.stored_rows()
        arena.tier.evictor.touch(np.array(chance.sample(stored.tolist(), len(stored)), np.int32))
        held = arena.hold(stored[:1])
        family, count, before_bytes = chance.choice(families), chance.randint(1, 3), arena.tier.extents.used_bytes
        assert len(arena.save(family, count)) == count
        assert before_bytes - arena.tier.extents.used_bytes <= 3 * max(sizes)
        arena.check(held)
    assert arena.tier.extents.used_bytes > 7 * MIB
    arena.check(arena.hold(arena.index.stored_rows()))


def fill_and_shuffle(engine, blocks):
    chains = [engine.keys(1, salt) for salt in range(blocks)]
    for keys in chains:
        engine.save(keys)
    random.Random(0).shuffle(chains)
    for keys in chains:
        engine.load(keys)
    return chains


@pytest.mark.parametrize("tier", ["host", "gpu"])
def test_a_large_block_takes_the_place_of_the_oldest_small_ones(open_store, monkeypatch, tier):
    gpu = SimulatedGpu(0).install(monkeypatch) if tier == "gpu" else None
    store = open_store(policy="lru", **{f"{tier}_size": 32 * SPEC.block_bytes})
    small, large = Engine(store, pages=1), Engine(store, LARGE, pages=1)
    chains = fill_and_shuffle(small, 32)
    assert large.save(keys := large.keys(1)) == large.load(keys) == 1
    assert [small.load(keys) for keys in chains] == [0] * 8 + [1] * 24
    assert not (gpu and gpu.faults)


def test_a_tenant_within_its_quota_loses_nothing_to_larger_blocks(start_daemon, connect, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(
        "".join(f'[{name}]\ntoken = "{name * 16}"\nquota = "512KiB"\n' for name in "ab")
    )
    daemon = start_daemon(host_size="1MiB", tenants_file=tenants)
    quiet, noisy = (connect(daemon, token=name * 16) for name in "ab")
    kept, replaced, large = Engine(quiet, pages=1), Engine(noisy, pages=1), Engine(noisy, LARGE, pages=1)
    for salt in range(32):  # so their blocks alternate
        kept.save(kept.keys(1, salt)), replaced.save(replaced.keys(1, salt))
    assert [large.save(large.keys(1, salt)) for salt in range(6)] == [1] * 6
    assert [large.load(large.keys(1, salt)) for salt in range(2, 6)] == [1] * 4
    assert [kept.load(kept.keys(1, salt)) for salt in range(32)] == [1] * 32
