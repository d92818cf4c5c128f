"""A block as routers know it. They hash its tokens themselves, and find its place by its parent's hash."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

from ucm.base.keys import pack_tokens


# Python's collector is kept away from them, or each of its passes would take longer with every block.
class Listing(msgspec.Struct, array_like=True, gc=False):  # type: ignore[call-arg]
    key: bytes
    hash: int | bytes  # vLLM's own
    parent: int | bytes | None
    tokens: bytes  # packed
    extra_keys: tuple[Any, ...] | None
    lora: tuple[int, str] | None
    tier: int = 0  # where routers were told that it is


class Span(NamedTuple):
    """Consecutive blocks of a request. Another thread may read them, since computed tokens never change."""

    request: Request
    group: int
    keys: list[bytes]
    end_token: int

    @property
    def may_be_noted(self) -> bool:
        """A salt is a secret, and after a restart an adapter's name may stand for other weights."""
        return not (self.request.cache_salt or self.request.lora_request)

    def listings(self, places: list[int], block_tokens: int, hash_tokens: int) -> list[Listing]:
        request = self.request
        lora = request.lora_request and (request.lora_request.adapter_id, request.lora_request.name)
        hashes, listings = request.block_hashes, []
        for place in places:
            start = self.end_token - (len(self.keys) - place) * block_tokens
            end = start + block_tokens
            own = maybe_convert_block_hash(hashes[end // hash_tokens - 1])
            parent = maybe_convert_block_hash(hashes[start // hash_tokens - 1]) if start else None
            tokens = pack_tokens(request.all_token_ids[start:end])
            (extra_keys,) = to_event_extra_keys([generate_block_hash_extra_keys(request, start, end, 0)[0]])
            listings.append(Listing(self.keys[place], own, parent, tokens, extra_keys, lora))
        return listings


def chains(listings: list[Listing]) -> Iterator[list[Listing]]:
    """In each, a block is the parent of the next. A parent's chain comes first, or llm-d would drop the child."""
    hashes, children = {listing.hash for listing in listings}, defaultdict(list)
    for listing in listings:
        children[listing.parent if listing.parent in hashes else None].append(listing)
    waiting = children.pop(None, [])
    while waiting:
        chain = [waiting.pop()]
        while following := children.pop(chain[-1].hash, None):
            chain.append(following.pop())
            waiting += following
        yield chain
