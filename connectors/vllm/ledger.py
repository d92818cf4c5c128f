"""What routers have been told of one KV cache group, and the events that keep it true."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_manager import KVCacheManager

from ucm.base.keys import TOKEN_BYTES
from ucm.connectors.vllm.listings import Listing, Span, chains
from ucm.daemon.client.catalog import Catalog
from ucm.store.books.index import DISK, HOST, REMOTE
from ucm.store.view import KVView

_Item = TypeVar("_Item")

_PLACES = {
    HOST: {"medium": MEDIUM_CPU, "locality": "LOCAL"},
    DISK: {"medium": MEDIUM_STORAGE, "locality": "LOCAL"},
    REMOTE: {"medium": MEDIUM_STORAGE, "locality": "REMOTE"},
}
_TOKENS_PER_PIECE = 1 << 16  # of an event, and of a call to the daemon
_LISTING_BYTES = 320  # in Python, beside its tokens
_MARK_BYTES = 100


class Ledger:
    """Routers count the events of a block and tier, so each block is listed once, under its fastest tier."""

    def __init__(
        self,
        group: int,
        views: list[KVView],
        manager: KVCacheManager,
        catalog: Catalog,
        send: Callable[[Any], None],
        limit_bytes: int,
    ) -> None:
        self._group = group
        self._views = views
        self._families = [family for view in views for family in view.families]
        self._hash_tokens = manager.block_pool.hash_block_size
        self._kind, self._window_tokens = manager.kv_cache_event_metadata[group]
        self._catalog = catalog
        self._send = send
        self._limit_bytes = limit_bytes
        self._block_tokens = views[0].spec.block_tokens
        self._topic = b""
        self._listed: dict[bytes, Listing] = {}  # the longest unused first
        self._by_mark: dict[int, Listing] = {}  # a tenant's block has a mark for each rank
        self._remote: dict[bytes, Listing] = {}  # the longest unchecked first
        self._unnoted: list[Listing] = []

    def turn_to(self, topic: bytes) -> None:
        """A topic stands for all that keys and hashes depend on. Blocks of the last one are of no use any more."""
        self.withdraw_all()
        self._topic, self._unnoted = topic, []

    def learn(self, span: Span) -> None:
        places = [place for place, key in enumerate(span.keys) if key not in self._listed]
        tiers = self._locate([span.keys[place] for place in places])
        new = span.listings(list(itertools.compress(places, tiers)), self._block_tokens, self._hash_tokens)
        self._move(new, list(filter(None, tiers)))
        if span.may_be_noted:
            self._unnoted += new
        for key in reversed(span.keys):  # so that a head outlasts its tails
            if listing := self._listed.pop(key, None):
                self._listed[key] = listing

    def check_marked(self, marks: list[int]) -> None:
        self._check({listing.key: listing for listing in map(self._by_mark.get, marks) if listing}.values())

    def check_remote(self, count: int) -> None:
        """A remote tier tells of no eviction."""
        keys = list(itertools.islice(self._remote, count))
        self._remote |= {key: self._remote.pop(key) for key in keys}
        self._check([self._remote[key] for key in keys])

    def check_all(self) -> None:
        """Also the blocks that only the store's notes know of."""
        self._check(({listing.key: listing for listing in self._noted()} | self._listed).values())

    def repeat_all(self) -> None:
        """For routers that have forgotten everything."""
        for chain in chains(list(self._listed.values())):
            self._send_stored(chain)

    def withdraw_all(self) -> None:
        self._move(list(self._listed.values()), [0] * len(self._listed))

    def trim(self) -> None:
        each_bytes = _LISTING_BYTES + TOKEN_BYTES * self._block_tokens
        if self._listed:
            each_bytes += _MARK_BYTES * len(self._by_mark) // len(self._listed)
        if (excess := len(self._listed) - self._limit_bytes // each_bytes) > 0:
            self._move(list(itertools.islice(self._listed.values(), excess)), [0] * excess)

    def write_notes(self) -> None:
        unnoted, self._unnoted = self._unnoted, []
        for piece in self._pieces(unnoted):
            notes = [self._topic + msgspec.msgpack.encode(listing) for listing in piece]
            self._catalog.annotate(self._families[0], [listing.key for listing in piece], notes)

    def _noted(self) -> Iterator[Listing]:
        decoder = msgspec.msgpack.Decoder(Listing)
        for note in self._catalog.notes(self._families[0]):
            if note.startswith(self._topic):
                listing = decoder.decode(note[len(self._topic) :])
                listing.tier = 0
                yield listing

    def _check(self, listings: Iterable[Listing]) -> None:
        for chain in chains(list(listings)):  # a remote tier is searched for a chain's end
            self._move(chain, self._locate([listing.key for listing in chain]))

    def _locate(self, keys: list[bytes]) -> list[int]:
        """A block is as slow as its slowest rank."""
        tiers = [view.locate(keys) for view in self._views]
        return list((np.max(tiers, axis=0) * np.all(tiers, axis=0)).tolist())

    def _move(self, listings: list[Listing], tiers: list[int]) -> None:
        """The new tier is told first: llm-d forgets the hash of a block that is in none."""
        moved: list[Listing] = []
        by_old_tier = defaultdict(list)
        for listing, tier in zip(listings, tiers, strict=True):
            if listing.tier != tier:
                by_old_tier[listing.tier].append(listing)
                listing.tier = tier
                moved.append(listing)
        self._record(moved)
        self._send_stored([listing for listing in moved if listing.tier])
        for tier in _PLACES:
            for piece in self._pieces(by_old_tier[tier]):
                self._send(BlockRemoved([listing.hash for listing in piece], group_idx=self._group, **_PLACES[tier]))

    def _record(self, moved: list[Listing]) -> None:
        for piece in self._pieces([listing for listing in moved if not (listing.tier and listing.key in self._listed)]):
            keys = [listing.key for listing in piece]
            for family in self._families:
                for mark, listing in zip(self._catalog.marks(family, keys), piece, strict=True):
                    _keep_if(listing.tier != 0, self._by_mark, mark, listing)
        for listing in reversed(moved):
            _keep_if(listing.tier != 0, self._listed, listing.key, listing)
            _keep_if(listing.tier == REMOTE, self._remote, listing.key, listing)

    def _send_stored(self, listings: list[Listing]) -> None:
        start = 0
        for end, (last, following) in enumerate(itertools.zip_longest(listings, listings[1:]), 1):
            if not following or following.parent != last.hash or following.tier != last.tier:
                for piece in self._pieces(listings[start:end]):
                    self._send(self._stored_event(piece))
                start = end

    def _stored_event(self, run: list[Listing]) -> BlockStored:
        first = run[0]
        lora_id, lora_name = first.lora or (None, None)
        return BlockStored(
            block_hashes=[listing.hash for listing in run],
            parent_block_hash=first.parent,
            token_ids=np.frombuffer(b"".join(listing.tokens for listing in run), "<u4").tolist(),
            block_size=self._block_tokens,
            lora_id=lora_id,
            lora_name=lora_name,
            extra_keys=[listing.extra_keys for listing in run],
            group_idx=self._group,
            kv_cache_spec_kind=self._kind,
            kv_cache_spec_sliding_window=self._window_tokens,
            **_PLACES[first.tier],
        )

    def _pieces(self, listings: list[Listing]) -> Iterator[list[Listing]]:
        count = max(1, _TOKENS_PER_PIECE // self._block_tokens)
        return (listings[start : start + count] for start in range(0, len(listings), count))


def _keep_if(is_kept: bool, table: dict[_Item, Listing], name: _Item, listing: Listing) -> None:
    if is_kept:
        table[name] = listing
    else:
        table.pop(name, None)
