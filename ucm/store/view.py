"""The store as one spec sees it, with or without an engine's tensors."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ucm.base import checks
from ucm.base.arrays import Bytes, Keys, leading
from ucm.base.errors import InvalidArgumentError
from ucm.base.family import Family, family_label
from ucm.base.keys import digest_of, key_array
from ucm.base.misses import Cause, Wording, behind_gaps, tokens_by_cause
from ucm.base.owners import owner_in
from ucm.base.recipe import Shard
from ucm.base.settings import MAX_TTL_S, parse_seconds
from ucm.base.spec import KVSpec
from ucm.store.books.index import DISK, GPU, HOST
from ucm.store.hold import HeldLoad, Hold, Places
from ucm.store.load import Load
from ucm.store.match import Match
from ucm.store.runtime import Runtime
from ucm.store.save import Save
from ucm.transfer.plan import Part


class Pin:
    """Keeps `count` leading blocks in the store until it is released. Also a context manager."""

    def __init__(self, count: int, releases: list[Callable[[], None]]) -> None:
        self.count = count
        self._releases = releases

    def release(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._releases.pop()()

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class KVView:
    """The calls that need no tensors, for a scheduler. From `store.attach(spec)`."""

    def __init__(self, runtime: Runtime, spec: KVSpec) -> None:
        self.spec = spec
        self.runtime = runtime
        self.reachable = GPU | HOST | DISK
        self.families = []
        for number, group in enumerate(spec.page_groups):
            label = family_label(spec.model, 0 if number else spec.block_tokens, unchained=group.window_blocks > 0)
            self.families.append(
                Family(digest_of(spec.namespace, b"%d" % number), len(group.layers), group.stored_bytes, label)
            )

    def lookup(self, keys: Sequence[bytes]) -> int:
        """How many leading blocks are stored. Of a window group, only the window before that point must be."""
        hit = self.match(keys).blocks
        if hit < len(keys):
            self.runtime.count_misses(tokens_by_cause(self.why_missed(keys, hit), self.spec.block_tokens))
        return hit

    def prefetch(self, keys: Sequence[bytes]) -> Load:
        """A hint: brings the stored prefix from disk into the host tier, if there is one. Returns at once."""
        array = key_array(keys)
        has_host_tier = self.runtime.has_other_tiers or self.runtime.settings.host_size
        parts = self.needed_parts(keys[: self._count_stored(array) if has_host_tier else 0])
        return Load(self.runtime, self.runtime.cpu, HOST | DISK, parts, range(self.spec.layers), promote=True)

    def pin(self, keys: Sequence[bytes]) -> Pin:
        """Protects the stored prefix from eviction. It may still move from memory to disk."""
        self.runtime.check_usable()
        array = key_array(keys)
        array = array[: self._count_stored(array)]
        parts = self.needed_parts(keys[: len(array)])
        releases = [source.pin(part.family, part.keys) for part in parts for source in self.runtime.sources]
        return Pin(self._count_stored(array), releases)  # some may have gone before the pin held

    def hint(self, keys: Sequence[bytes], *, ttl_s: float | None = None, ended: bool = False) -> None:
        """Says what will become of stored blocks. Those that other blocks follow stay for as long as those do.

        With `ttl_s` they are dropped once unused for that long. With `ended` they are the first to be evicted.
        """
        self.runtime.check_usable()
        array, seconds = key_array(keys), 0 if ttl_s is None else parse_seconds("ttl_s", ttl_s, MAX_TTL_S)
        if not isinstance(ended, bool) or not (seconds or ended):
            raise InvalidArgumentError("a hint needs ttl_s, or ended=True")
        for family in self.families:
            self.runtime.hint(family, family.stored_keys(array), seconds, ended)

    def delete(self, keys: Sequence[bytes]) -> None:
        """Removes the blocks from every tier for good, pinned or not."""
        self.runtime.check_usable()
        array = key_array(keys)
        for family in self.families:
            self.runtime.delete(family, family.stored_keys(array))

    def match(self, keys: Sequence[bytes], is_counted: bool = True) -> Match:
        """For connectors. One that asks again for the same request keeps that out of the hit rate."""
        self.runtime.check_usable()
        match = self._match(key_array(keys), is_counted)
        if is_counted:
            self.runtime.tiers.counters.add("lookup_blocks", len(keys))
            self.runtime.tiers.counters.add("lookup_hit_blocks", match.blocks)
        return match

    def why_missed(self, keys: Sequence[bytes], hit: int, wording: Wording | None = None) -> Bytes:
        """A `Cause` for each block behind the hit. The wording is of all the keys."""
        array, causes = key_array(keys[hit:]), np.zeros(len(keys) - hit, np.uint8)
        if wording:
            wording = wording._replace(marks=wording.marks[hit : len(keys)])
        for family in self.families:
            own = self.runtime.diagnose(family, family.stored_keys(array), wording)
            if not family.is_chained:  # most blocks of a window group are never saved
                own[own == Cause.NEVER_SEEN] = 0
            causes, wording = np.maximum(causes, own), None
        return behind_gaps(causes)

    def why_lost(self, keys: Sequence[bytes], intact: int) -> Bytes:
        """A `Cause` for each block that a load did not bring. If none has left, the store was too slow or far away."""
        causes = self.why_missed(keys, intact)
        causes[causes == Cause.NEVER_SEEN] = Cause.STORE_AWAY
        return causes

    def shards(self) -> list[Shard]:
        """For a `Recipe`."""
        pairs = zip(self.families, self.spec.page_groups, strict=True)
        return [Shard(family, self.spec.block_tokens, group.window_blocks) for family, group in pairs]

    def locate(self, keys: Sequence[bytes], is_counted: bool = False) -> Bytes:
        """Each block's tier, or 0 if any group lacks it. For a connector with rules of its own about what a hit is."""
        array, reachable = key_array(keys), self.reachable
        tiers = [
            self.runtime.locate(family, family.stored_keys(array), reachable, is_counted and not number)
            for number, family in enumerate(self.families)
        ]
        slowest: Bytes = np.max(tiers, axis=0) * np.all(tiers, axis=0)
        return slowest

    def hold(self, keys: Sequence[bytes], within: Hold | None = None) -> Hold:
        """For connectors: the leading blocks that are in a daemon's memory, for `load_held`. A hold takes one of the
        process's connections, and may be added to."""
        self.runtime.check_usable()
        hold = within or Hold(self.runtime)
        hold.add(self.needed_parts(keys))
        return hold

    def needed_parts(self, keys: Sequence[bytes]) -> list[Part]:
        """What a hit of these blocks reads, with no pages."""
        array, owner, parts = key_array(keys), owner_in(keys), []
        for family, group in zip(self.families, self.spec.page_groups, strict=True):
            first = max(0, len(keys) - group.window_blocks) if group.window_blocks else 0
            stored_keys, no_ids = family.stored_keys(array[first:]), np.zeros(len(keys) - first, np.int64)
            parts.append(Part(family, group.layers, group.window_blocks, None, first, stored_keys, no_ids, None, owner))
        return parts

    def _count_stored(self, keys: Keys) -> int:
        return self._match(keys, is_lookup=False).blocks

    def _match(self, keys: Keys, is_lookup: bool) -> Match:
        matches: list[Match] = []
        for family, group in zip(self.families, self.spec.page_groups, strict=True):
            wanted = keys[: matches[-1].blocks] if matches and not is_lookup else keys  # policies need all
            tiers = self.runtime.locate(family, family.stored_keys(wanted), self.reachable, is_lookup)
            matches.append(Match.of(tiers, group.window_blocks))
        return Match.common(matches)


class KV(KVView):
    """A spec with an engine's pages. From `store.attach(spec, pages)`.

    `page_ids` has one page number for each key. With layer groups it may be one such list for each group, and
    a window group's list may cover just the last keys.
    """

    def __init__(self, runtime: Runtime, spec: KVSpec, pages: Any) -> None:
        super().__init__(runtime, spec)
        from ucm.transfer import tensors  # it imports torch, which a daemon does without

        self._pages, device = tensors.check_pages(spec, pages)
        if device != runtime.pool_device:
            self.reachable = HOST | DISK
            if HOST not in runtime.tiers.memory and not runtime.has_other_tiers:
                raise InvalidArgumentError(
                    f"the store's only tier is on {runtime.pool_device}, and the pages are on {device}"
                )
        self._executor = runtime.executor_for(device, self.families)
        self._executor.rehearse({size for group in self._pages for size in group.run_sizes_bytes()})

    def load(self, keys: Sequence[bytes], page_ids: Any) -> Load:
        """Starts to copy the blocks into the pages, first layer first. A missing block shortens the count."""
        parts = [self._stored_window(part) for part in self._parts(keys, page_ids, distinct=True)]
        return Load(self.runtime, self._executor, self.reachable, parts, range(self.spec.layers), promote=True)

    def load_held(self, keys: Sequence[bytes], page_ids: Any, places: Places) -> Load:
        """A load that cannot fall short, of the blocks that some process holds. That must outlast it."""
        parts = self._parts(keys, page_ids, distinct=True)
        return HeldLoad(self.runtime, self._executor, parts, range(self.spec.layers), places)

    def load_layer(self, layer: int, keys: Sequence[bytes], page_ids: Any) -> Load:
        """Loads one layer of any blocks, in any order. `page_ids` is one flat list. Nothing is promoted."""
        layer = checks.whole_number("layer", layer, 0, self.spec.layers - 1)
        number = next(n for n, group in enumerate(self.spec.page_groups) if layer in group.layers)
        part = self._part(number, key_array(keys), owner_in(keys), page_ids, distinct=True, may_be_short=False)
        return Load(self.runtime, self._executor, self.reachable, [part], range(layer, layer + 1), promote=False)

    def save(self, keys: Sequence[bytes], page_ids: Any, *, parent: bytes | None = None) -> Save:
        """Starts to store the blocks that are not stored yet. `parent` is the key before the first, if any."""
        return self.begin_save(keys, page_ids, parent=parent).commit_whole()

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
        parts = self._parts(keys, page_ids, distinct=False)
        if parent_key is not None:
            parts = [part._replace(parent=part.family.stored_keys(parent_key)) for part in parts]
        count_stored = functools.partial(self._count_stored, array)
        return Save(self.runtime, self._executor, self.reachable, parts, count_stored, after)

    def _stored_window(self, part: Part) -> Part:
        """A hit needs only a window group's last blocks, so a load skips earlier ones that are gone."""
        spare = len(part.keys) - part.window_blocks
        if part.first and spare < 0:
            raise InvalidArgumentError(
                f"a window of {part.window_blocks} blocks cannot load into {len(part.keys)} pages"
            )
        if not part.window_blocks or spare <= 0:
            return part
        stored = self.runtime.locate(part.family, part.keys[:spare], self.reachable) != 0
        skipped = spare - leading(stored[::-1])
        return part._replace(first=part.first + skipped, keys=part.keys[skipped:], page_ids=part.page_ids[skipped:])

    def _parts(self, keys: Sequence[bytes], page_ids: Any, distinct: bool) -> list[Part]:
        array, owner, groups = key_array(keys), owner_in(keys), len(self.families)
        has_lists = (
            self.spec.groups and _is_indexed(page_ids) and _length(page_ids) and _length(page_ids[0]) is not None
        )
        if not has_lists:
            return [self._part(n, array, owner, page_ids, distinct, may_be_short=False) for n in range(groups)]
        if len(page_ids) != groups:
            raise InvalidArgumentError(f"page_ids has {len(page_ids)} lists for {groups} layer groups")
        return [self._part(n, array, owner, ids, distinct, may_be_short=True) for n, ids in enumerate(page_ids)]

    def _part(self, number: int, keys: Keys, owner: int, page_ids: Any, distinct: bool, may_be_short: bool) -> Part:
        self.runtime.check_usable()
        family, group, pages = self.families[number], self.spec.page_groups[number], self._pages[number]
        ids = pages.checked_ids(page_ids, distinct)
        first = len(keys) - len(ids)
        if first < 0 or (first and not (may_be_short and group.window_blocks)):
            raise InvalidArgumentError(f"there are {len(keys)} keys but {len(ids)} page ids")
        stored_keys = family.stored_keys(keys[first:])
        return Part(family, group.layers, group.window_blocks, pages, first, stored_keys, ids, None, owner)


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:
        return None


def _is_indexed(value: Any) -> bool:
    return isinstance(value, Sequence) or hasattr(value, "shape")
