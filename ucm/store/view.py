"""The store as one spec sees it, with or without an engine's tensors."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ucm import checks
from ucm.arrays import Keys, Rows, leading
from ucm.errors import InvalidArgumentError
from ucm.keys import digest_of, key_array
from ucm.spec import KVSpec
from ucm.storage_backends.family import Family
from ucm.store.index import DISK, GPU, HOST
from ucm.store.load import Load
from ucm.store.request import Part
from ucm.store.runtime import Runtime
from ucm.store.save import Save
from ucm.transfer.pages import check_pages


class Pin:
    """Keeps `count` leading blocks in the store until it is released. Also a context manager."""

    def __init__(self, runtime: Runtime, rows: Rows, count: int) -> None:
        self.count = count
        self._tiers = runtime.tiers
        self._rows = rows

    def release(self) -> None:
        with self._tiers.lock:
            rows, self._rows = self._rows, self._rows[:0]
            self._tiers.unpin(rows)

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class KVView:
    """The calls that need no tensors, for a scheduler. From `store.attach(spec)`."""

    def __init__(self, runtime: Runtime, spec: KVSpec) -> None:
        self.spec = spec
        self._runtime = runtime
        self._reachable = GPU | HOST | DISK
        label = json.dumps({"model": spec.model}).encode()
        self._families = [
            Family(digest_of(spec._namespace, b"%d" % number), len(group.layers), group.page_bytes, label)
            for number, group in enumerate(spec._page_groups)
        ]

    def lookup(self, keys: Sequence[bytes]) -> int:
        """How many leading blocks are stored. Of a window group, only the window before that point must be."""
        self._runtime.check_usable()
        count = self._count_stored(key_array(keys))
        self._runtime.tiers.counters.add("lookup_blocks", len(keys))
        self._runtime.tiers.counters.add("lookup_hit_blocks", count)
        return count

    def prefetch(self, keys: Sequence[bytes]) -> Load:
        """A hint: brings the stored prefix from disk into the host tier, if there is one. Returns at once."""
        array = key_array(keys)
        count = self._count_stored(array) if self._runtime.settings.host_size else 0
        route, parts = self._runtime.route_to("cpu"), self._needed_parts(array[:count])
        return Load(self._runtime, self.spec, route, HOST | DISK, parts, range(self.spec.layers))

    def pin(self, keys: Sequence[bytes]) -> Pin:
        """Protects the stored prefix from eviction. It may still move from memory to disk."""
        self._runtime.check_usable()
        array, tiers = key_array(keys), self._runtime.tiers
        with tiers.lock:
            count = self._count_stored(array)
            rows = tiers.index.pin_keys(np.concatenate([part.keys for part in self._needed_parts(array[:count])]))
        return Pin(self._runtime, rows, count)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Removes the blocks from every tier for good, pinned or not."""
        self._runtime.check_usable()
        array = key_array(keys)
        self._runtime.tiers.delete(np.concatenate([family.stored_keys(array) for family in self._families]))

    def _count_stored(self, keys: Keys) -> int:
        count, windows = len(keys), []
        with self._runtime.tiers.lock:
            for family, group in zip(self._families, self.spec._page_groups, strict=True):
                stored = self._runtime.tiers.contains(family.stored_keys(keys[:count]), self._reachable)
                if group.window_blocks:
                    windows.append((stored, group.window_blocks))
                else:
                    count = leading(stored)
        if not windows:
            return count
        ends = np.arange(count + 1)
        usable = np.ones(count + 1, np.bool_)
        for stored, window_blocks in windows:
            missing_before = np.concatenate([[0], np.cumsum(~stored)])
            usable &= missing_before[ends] == missing_before[np.maximum(0, ends - window_blocks)]
        return int(ends[usable][-1])

    def _needed_parts(self, keys: Keys) -> list[Part]:
        """What a hit of these blocks reads, with no pages."""
        parts = []
        for family, group in zip(self._families, self.spec._page_groups, strict=True):
            first = max(0, len(keys) - group.window_blocks) if group.window_blocks else 0
            stored_keys, no_ids = family.stored_keys(keys[first:]), np.zeros(len(keys) - first, np.int64)
            parts.append(Part(family, group.layers, group.window_blocks, None, first, stored_keys, no_ids))
        return parts


class KV(KVView):
    """A spec with an engine's pages. From `store.attach(spec, pages)`.

    `page_ids` has one page number for each key. With layer groups it may be one such list for each group, and
    a window group's list may cover just the last keys.
    """

    def __init__(self, runtime: Runtime, spec: KVSpec, pages: Any) -> None:
        super().__init__(runtime, spec)
        self._pages, device = check_pages(spec, pages)
        if device != runtime.pool_device:
            self._reachable = HOST | DISK
            if HOST not in runtime.tiers.memory:
                raise InvalidArgumentError(
                    f"the store's only tier is on {runtime.pool_device}, and the pages are on {device}"
                )
        for family in self._families:
            runtime.tiers.check_fits(family)
        self._route = runtime.route_to(device)

    def load(self, keys: Sequence[bytes], page_ids: Any) -> Load:
        """Starts to copy the blocks into the pages, first layer first. A missing block shortens the count."""
        parts = self._parts(key_array(keys), page_ids, distinct=True)
        return Load(self._runtime, self.spec, self._route, self._reachable, parts, range(self.spec.layers))

    def load_layer(self, layer: int, keys: Sequence[bytes], page_ids: Any) -> Load:
        """Loads one layer of any blocks, in any order. `page_ids` is one flat list. Nothing is promoted."""
        layer = checks.whole_number("layer", layer, 0, self.spec.layers - 1)
        number = next(n for n, group in enumerate(self.spec._page_groups) if layer in group.layers)
        part = self._part(number, key_array(keys), page_ids, distinct=True, may_be_short=False)
        return Load(self._runtime, self.spec, self._route, self._reachable, [part], range(layer, layer + 1))

    def save(self, keys: Sequence[bytes], page_ids: Any, *, parent: bytes | None = None) -> Save:
        """Starts to store the blocks that are not stored yet. `parent` is the key before the first, if any."""
        return self.begin_save(keys, page_ids, parent=parent)._commit_whole()

    def begin_save(
        self, keys: Sequence[bytes], page_ids: Any, *, parent: bytes | None = None, after: Load | None = None
    ) -> Save:
        """A save that takes `save_layer` for each layer, then `commit` or `abort`.

        `after` is the load that these pages were computed on. If that falls short, nothing is published.
        """
        array = key_array(keys)
        parent_key = None if parent is None else key_array([parent], "parent")
        if len({*map(bytes, keys), parent}) <= len(keys):
            raise InvalidArgumentError("a key appears twice in one save, or is its own parent")
        if not isinstance(after, Load | None):
            raise InvalidArgumentError(f"after must be a load, not {type(after).__name__}")
        parts = self._parts(array, page_ids, distinct=False)
        parents = [None if parent_key is None else part.family.stored_keys(parent_key) for part in parts]
        count_stored = functools.partial(self._count_stored, array)
        device = self._route.device
        return Save(self._runtime, self.spec, device, self._reachable, parts, parents, count_stored, after)

    def _parts(self, keys: Keys, page_ids: Any, distinct: bool) -> list[Part]:
        groups = len(self._families)
        first_item = page_ids[0] if hasattr(page_ids, "__getitem__") and _length(page_ids) else None
        if not self.spec.groups or _length(first_item) is None:
            return [self._part(n, keys, page_ids, distinct, may_be_short=False) for n in range(groups)]
        if len(page_ids) != groups:
            raise InvalidArgumentError(f"page_ids has {len(page_ids)} lists for {groups} layer groups")
        return [self._part(n, keys, ids, distinct, may_be_short=True) for n, ids in enumerate(page_ids)]

    def _part(self, number: int, keys: Keys, page_ids: Any, distinct: bool, may_be_short: bool) -> Part:
        self._runtime.check_usable()
        family, group, pages = self._families[number], self.spec._page_groups[number], self._pages[number]
        ids = pages.checked_ids(page_ids, distinct)
        first = len(keys) - len(ids)
        if first < 0 or (first and not (may_be_short and group.window_blocks)):
            raise InvalidArgumentError(f"there are {len(keys)} keys but {len(ids)} page ids")
        return Part(family, group.layers, group.window_blocks, pages, first, family.stored_keys(keys[first:]), ids)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return None
