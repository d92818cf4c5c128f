"""What an engine would find of a prompt. It changes nothing, and stays out of the hit rate."""

import itertools
import math
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from ucm.base.keys import chain, digest_of, key_array, label_bytes, pack_tokens
from ucm.base.misses import Cause, behind_gaps
from ucm.base.recipe import Recipe
from ucm.store.books.index import DISK, HOST, TIER_NAMES
from ucm.store.match import Match
from ucm.store.runtime import Runtime


class Span(NamedTuple):
    start: int
    stop: int
    tier: str | None  # of a hit
    cause: str | None  # of a miss


def hit_tokens(spans: list[Span]) -> int:
    return max((span.stop for span in spans if span.tier), default=0)


def explain(runtime: Runtime, recipe: Recipe, tokens: list[int], salt: str | None) -> list[Span]:
    size = math.lcm(*(shard.block_tokens for shard in recipe.shards))
    # A server computes the block with the last token, and transformers only that token.
    unserved_tokens = max(recipe.lookahead_tokens, int(recipe.engine != "transformers"))
    blocks = max(0, len(tokens) - unserved_tokens) // size
    keys = key_array(_keys(recipe, tokens, salt)[: blocks * size // recipe.key_tokens])
    matches, causes = [], np.zeros(blocks, np.uint8)
    for family, block_tokens, window_blocks in recipe.shards:
        own_stride, stride = block_tokens // recipe.key_tokens, size // block_tokens
        stored_keys = family.stored_keys(keys[own_stride - 1 :: own_stride])
        tiers = runtime.locate(family, stored_keys, HOST | DISK)
        matches.append(Match.of(tiers, window_blocks).coarsened(stride))
        own = runtime.diagnose(family, stored_keys) * (tiers == 0)
        if window_blocks:  # most of its blocks are never saved
            own[own == Cause.NEVER_SEEN] = 0
        causes = np.maximum(causes, own.reshape(blocks, stride).max(axis=1))
    match = Match.common(matches)
    slowest = int(match.tiers[: match.blocks].max(initial=0))  # for blocks before a window, which need not be stored
    found: list[tuple[str | None, str | None]] = [
        (TIER_NAMES[tier or slowest], None) for tier in match.tiers[: match.blocks].tolist()
    ]
    found += [(None, Cause(cause).label) for cause in behind_gaps(causes[match.blocks :]).tolist()]
    spans, start = [], 0
    for (tier, cause), run in itertools.groupby(found):
        spans.append(Span(start, start := start + size * len(list(run)), tier, cause))
    if start < len(tokens):
        spans.append(Span(start, len(tokens), None, Cause.TOO_SHORT.label))
    return spans


def blame_other_model(spans: list[Span], its_hit_tokens: int) -> list[Span]:
    """Tokens that are stored under another recipe have been seen."""
    blamed = []
    for span in spans:
        if span.cause == Cause.NEVER_SEEN.label and span.start < its_hit_tokens:
            blamed.append(span._replace(stop=min(span.stop, its_hit_tokens), cause=Cause.OTHER_MODEL.label))
            span = span._replace(start=blamed[-1].stop)
        if span.start < span.stop:
            blamed.append(span)
    return blamed


def differences(one: Recipe, other: Recipe) -> dict[str, tuple[str, str]]:
    """The parts of the key that are not the same."""
    if one.engine != other.engine:
        return {"engine": (one.engine, other.engine)}
    pairs = {name: (one.parts.get(name, "none"), other.parts.get(name, "none")) for name in one.parts | other.parts}
    found = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    if not found and one.identity != other.identity:
        return {"other settings of the model": (one.identity[:12], other.identity[:12])}
    return found


def _keys(recipe: Recipe, tokens: list[int], salt: str | None) -> list[bytes]:
    """As `KVSpec.keys` and the vLLM connector's `Chain` make them."""
    if recipe.engine == "SGLang":
        return _adopted_keys(recipe, tokens, salt)
    root = digest_of(b"chain", bytes.fromhex(recipe.seed), label_bytes("salt", salt), bytes.fromhex(recipe.adapter))
    size, ahead = recipe.key_tokens, recipe.lookahead_tokens
    links = chain(root, pack_tokens(tokens[: len(tokens) - ahead]), size, ())
    if not ahead:
        return links
    ends = itertools.count(size, size)
    return [
        chain(link, pack_tokens(tokens[end : end + ahead]), ahead, ())[0]
        for link, end in zip(links, ends, strict=False)
    ]


def _adopted_keys(recipe: Recipe, tokens: list[int], salt: str | None) -> list[bytes]:
    """SGLang's own hashes are the same kind of chain, which starts at a hash of the salt or at nothing."""
    start = b""
    if label := label_bytes("salt", salt):
        start = sha256(b"sglang-cache-namespace-v1\0\1" + len(label).to_bytes(8, "little") + label).digest()
    hashes = chain(start, pack_tokens(tokens), recipe.key_tokens, ())
    return [digest_of(bytes.fromhex(recipe.seed), each.hex().encode()) for each in hashes]
