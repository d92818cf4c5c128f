"""The store as the scheduler sees it: a shard for each rank and KV cache group, of which a hit needs all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ucm.base.arrays import Bytes
from ucm.base.misses import Cause, Wording
from ucm.base.owners import owned
from ucm.connectors.vllm.keys import Chain
from ucm.connectors.vllm.messages import Blocks, Description
from ucm.store.hold import Hold, Places
from ucm.store.match import Match
from ucm.store.store import Store
from ucm.transfer.plan import Part

KeysByGroup = dict[int, list[bytes]]  # for the same tokens

_NO_CAUSES = np.zeros(0, np.uint8)


class _ShardTiers(NamedTuple):
    tiers: Bytes  # of its own blocks
    stride: int  # so many of those make `hit_tokens`
    window_blocks: int


class Found(NamedTuple):
    """In blocks of `hit_tokens`."""

    match: Match
    shared_blocks: int = 0  # that an earlier prompt had too, whether or not its windows and states are stored
    shards: Sequence[_ShardTiers] = ()
    causes: Bytes = _NO_CAUSES  # of the blocks behind the hit

    def tiers_read(self, start: int, stop: int) -> Bytes:
        """For a load of these blocks. Unlike the match's, they leave out what lies before a window."""
        slowest = np.zeros(stop - start, np.uint8)
        for tiers, stride, window_blocks in self.shards if stop > start else ():
            own = tiers[start * stride : stop * stride].copy()
            if window_blocks:
                own[:-window_blocks] = 0
            np.maximum(slowest, own.reshape(-1, stride).max(axis=1), out=slowest)
        return slowest


class HeldHit(NamedTuple):
    hold: Hold
    places: dict[bytes, Places]  # by the namespace of each shard's spec


class Shards:
    def __init__(self, store: Store, descriptions: list[Description]) -> None:
        self.workers = len(descriptions)
        self.documents = [each.documents for each in descriptions if each.documents]
        distinct = dict.fromkeys(pair for description in descriptions for pair in description.specs)
        self.specs = [spec for _, spec in distinct]
        self.views = [(group, store.attach(spec)) for group, spec in distinct]
        self.block_tokens = {group: spec.block_tokens for group, spec in distinct}  # by group
        self.window_blocks = {group: spec.page_groups[0].window_blocks for group, spec in distinct}  # 0 for all
        self.hit_tokens = math.lcm(*self.block_tokens.values())  # hits and saves are multiples of this
        self.key_tokens = math.gcd(*self.block_tokens.values())
        self.has_windows = any(self.window_blocks.values())
        self.runtime = store.runtime

    def keys_of(self, chain: Chain, tokens: range) -> KeysByGroup:
        return {
            group: owned(chain.keys(tokens.stop, size)[tokens.start // size :], chain.owner)
            for group, size in self.block_tokens.items()
        }

    def look_up(self, keys: KeysByGroup, is_counted: bool) -> Found:
        # Each shard gets all its keys, since the store's policies learn from lookups, and must keep the shards alike.
        matches, shards, shared = [], [], []
        for group, view in self.views:
            match, stride = view.match(keys[group], is_counted), self.hit_tokens // self.block_tokens[group]
            matches.append(match.coarsened(stride))
            shards.append(_ShardTiers(match.tiers, stride, self.window_blocks[group]))
            if not self.window_blocks[group]:
                shared.append(matches[-1].blocks)
        return Found(Match.common(matches), min(shared, default=0), shards)

    def why_missed(self, keys: KeysByGroup, found: Found, wording: Wording) -> Bytes:
        """For the blocks behind the hit, by the shard at which it ends. The wording has a mark for each block."""
        hit = found.match.blocks
        # An uncounted lookup's tiers may end at the hit.
        has_next = [bool(window or tiers[(hit + 1) * stride - 1 :][:1].any()) for tiers, stride, window in found.shards]
        number = has_next.index(False) if False in has_next else len(has_next) - 1
        (group, view), stride = self.views[number], found.shards[number].stride
        return view.why_missed(keys[group][stride - 1 :: stride], hit, wording)

    def why_lost(self, keys: KeysByGroup) -> Cause:
        """Of a load that brought none of these blocks."""
        return Cause(min(view.why_lost(keys[group], 0)[0] for group, view in self.views))

    def pin_for(self, keys: KeysByGroup, seconds: float) -> bool:
        """Whether all that is stored of them is pinned."""
        assert self.runtime.daemon is not None
        parts = self._stored_parts(keys)
        counts = [self.runtime.daemon.pin_for(part, seconds) for part in parts]
        return counts == [len(part.keys) for part in parts]

    def recall(self, keys: KeysByGroup) -> None:
        """A prefetch that a request has asked for."""
        assert self.runtime.daemon is not None
        for part in self._stored_parts(keys):
            self.runtime.daemon.recall(part)

    def prefetch(self, keys: KeysByGroup) -> None:
        for load in [view.prefetch(keys[group]) for group, view in self.views]:
            load.wait()

    def hold(self, keys: KeysByGroup) -> HeldHit | None:
        """All of these blocks in host memory, or none."""
        hold, places = Hold(self.runtime), {}
        for group, view in self.views:
            if view.hold(keys[group], within=hold).count < len(keys[group]):
                hold.release(was_loaded=False)
                return None
            places[view.spec.namespace] = hold.places
        return HeldHit(hold, places)

    def hint(self, keys: KeysByGroup, /, ttl_s: float | None = None, ended: bool = False) -> None:
        for group, view in self.views:
            view.hint(keys.get(group, []), ttl_s=ttl_s, ended=ended)

    def delete(self, groups: dict[int, Blocks]) -> None:
        for group, view in self.views:
            view.delete(groups[group].keys if group in groups else [])

    def _stored_parts(self, keys: KeysByGroup) -> list[Part]:
        tokens = self.look_up(keys, is_counted=False).match.blocks * self.hit_tokens
        stored = {group: own[: tokens // self.block_tokens[group]] for group, own in keys.items()}
        return [part for group, view in self.views for part in view.needed_parts(stored[group]) if tokens]
