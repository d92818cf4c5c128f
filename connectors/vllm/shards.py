"""The store as the scheduler sees it: a shard for each rank and KV cache group, of which a hit needs all."""

import math

import numpy as np

from ucm.connectors.vllm.messages import Blocks, Handshake
from ucm.store.match import Match
from ucm.store.store import Store


class Shards:
    def __init__(self, store: Store, handshakes: list[Handshake]) -> None:
        self.workers = len(handshakes)
        distinct = dict.fromkeys(pair for handshake in handshakes for pair in handshake.specs.items())
        self.specs = [spec for _, spec in distinct]
        self.block_tokens = {group: spec.block_tokens for group, spec in distinct}  # by group
        self.hit_tokens = math.lcm(*self.block_tokens.values())  # hits and saves are multiples of this
        self.key_tokens = math.gcd(*self.block_tokens.values())
        self.has_windows = any(layers.window_tokens for spec in self.specs for layers in spec.groups)
        self._views = [(group, store.attach(spec)) for group, spec in distinct]

    def look_up(self, keys: dict[int, list[bytes]], is_counted: bool) -> Match:
        """`keys` has each group's, for the same tokens. The match counts in `hit_tokens`."""
        # Each shard gets all its keys, since the store's policies learn from lookups, and must keep the shards alike.
        matches = [
            view.match(keys[group], is_counted).coarsened(self.hit_tokens // self.block_tokens[group])
            for group, view in self._views
        ]
        return Match.common(matches)

    def missing(self, group: int, keys: list[bytes]) -> list[int]:
        """The places of the keys that some rank lacks."""
        tiers = [view.locate(keys) for its_group, view in self._views if its_group == group]
        return [int(place) for place in np.flatnonzero(~np.all(tiers, axis=0))]

    def hint(self, keys: dict[int, list[bytes]], /, ttl_s: float | None = None, ended: bool = False) -> None:
        for group, view in self._views:
            view.hint(keys[group], ttl_s=ttl_s, ended=ended)

    def delete(self, groups: dict[int, Blocks]) -> None:
        for group, view in self._views:
            view.delete(groups[group].keys if group in groups else [])
