"""The protocol's limits, and its messages as the store's own types."""

import functools
from collections.abc import Iterator
from dataclasses import asdict
from hashlib import sha256
from typing import NamedTuple

import numpy as np
from grpc import StatusCode

from ucm.base.arrays import Int64s, Keys
from ucm.base.family import Family, family_label
from ucm.base.keys import KEY_BYTES, digest_of
from ucm.base.metrics import PolicyStats, Stats, TierStats
from ucm.base.owners import UNKNOWN_OWNER
from ucm.base.sizes import MIB
from ucm.base.spec import MAX_DIMENSION, MAX_LAYERS, MAX_MODEL_NAME_BYTES, MAX_PAGE_BYTES
from ucm.daemon.protocol.v1 import store_pb2 as pb
from ucm.storage_backends.nvme.read import BUFFER_BYTES
from ucm.transfer.pages import Pages
from ucm.transfer.plan import Part

MAX_KEYS = 1 << 17
MAX_MESSAGE_BYTES = 8 * MIB

_FRAME_BYTES = 2 * BUFFER_BYTES  # smaller frames cost more in Python than they gain in the cache


class RefusalError(Exception):
    def __init__(self, code: StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def require(condition: object, reason: str, code: StatusCode = StatusCode.INVALID_ARGUMENT) -> None:
    if not condition:
        raise RefusalError(code, reason)


class Batch(NamedTuple):
    family: Family
    keys: Keys  # as the index holds them
    sent_keys: Keys
    owner: int

    def part(self, pages: Pages | None = None, parent: Keys | None = None) -> Part:
        return Part.of(self.family, self.keys, pages, parent, self.owner)


def blocks_message(family: Family, stored_keys: Keys, owner: int | None = None) -> pb.Blocks:
    return pb.Blocks(family=_family_message(family), keys=family.stored_keys(stored_keys).tobytes(), owner=owner)


def batch_of(blocks: pb.Blocks, tenant: str) -> Batch:
    given = blocks.family
    family = _family(
        given.namespace, given.layers, given.page_bytes, given.model, given.block_tokens, given.unchained, tenant
    )
    keys, owner = stored_keys_of(blocks.keys, family), blocks.owner if blocks.HasField("owner") else UNKNOWN_OWNER
    return Batch(family, keys, np.frombuffer(blocks.keys, np.uint64).reshape(-1, 4), owner)


def stored_keys_of(sent: bytes, family: Family) -> Keys:
    """A tenant's keys are hashed with its name, so that no key it can make up is another tenant's."""
    require(len(sent) % KEY_BYTES == 0, f"keys must be {KEY_BYTES} bytes each")
    require(len(sent) <= MAX_KEYS * KEY_BYTES, f"a call may have {MAX_KEYS} keys", StatusCode.RESOURCE_EXHAUSTED)
    if family.tenant:
        starts, namespace = range(0, len(sent), KEY_BYTES), family.namespace
        sent = b"".join([sha256(namespace + sent[start : start + KEY_BYTES]).digest() for start in starts])
    return family.stored_keys(np.frombuffer(sent, np.uint64).reshape(-1, 4))


def layers_of(request: pb.GetRequest) -> range:
    layers = request.blocks.family.layers
    stop = request.first_layer + request.layer_count if request.layer_count else layers
    require(request.first_layer < stop <= layers, f"the family has {layers} layers")
    return range(request.first_layer, stop)


def frames(layers: int, blocks: int, cell_bytes: int, frame_bytes: int = _FRAME_BYTES) -> Iterator[tuple[range, slice]]:
    """Cuts a grid of cells into pieces to send."""
    cells = max(1, frame_bytes // cell_bytes)
    step_layers = min(layers, cells)
    for first in range(0, layers, step_layers):
        for start in range(0, blocks, cells // step_layers):
            yield range(first, min(first + step_layers, layers)), slice(start, start + cells // step_layers)


def int64s(data: bytes) -> Int64s:
    require(len(data) % 8 == 0, "an array must be made of 8-byte numbers")
    return np.frombuffer(data, np.int64)


def stats_message(stats: Stats) -> pb.StatsReply:
    # Before 6.30, protobuf does not make a map's messages from dictionaries.
    fields = asdict(stats)
    fields["tiers"] = {name: pb.StatsReply.Tier(**tier) for name, tier in fields["tiers"].items()}
    fields["policies"] = {name: pb.StatsReply.Policy(**policy) for name, policy in fields["policies"].items()}
    return pb.StatsReply(**fields)


def stats_of(reply: pb.StatsReply) -> Stats:
    tiers = {
        name: TierStats(tier.blocks, tier.used_bytes, tier.capacity_bytes) for name, tier in sorted(reply.tiers.items())
    }
    policies = {
        name: PolicyStats(
            p.policy, p.requested_blocks, p.hit_blocks, p.ranking, p.switches, dict(sorted(p.shadow_hit_ratios.items()))
        )
        for name, p in sorted(reply.policies.items())
    }
    return Stats(
        tiers,
        reply.blocks,
        dict(reply.bytes_by_model),
        reply.pinned_blocks,
        reply.unreachable_bytes,
        reply.index_bytes,
        dict(reply.io_paths),
        dict(reply.counters),
        dict(reply.queued),
        dict(reply.fragmented_bytes),
        policies,
    )


@functools.lru_cache(1024)
def _family_message(family: Family) -> pb.Family:
    return pb.Family(
        namespace=family.namespace,
        layers=family.layers,
        page_bytes=family.page_bytes,
        model=family.model,
        block_tokens=family.block_tokens,
        unchained=not family.is_chained,
    )


@functools.lru_cache(1024)
def _family(
    namespace: bytes, layers: int, page_bytes: int, model: str, block_tokens: int, unchained: bool, tenant: str
) -> Family:
    require(len(namespace) == KEY_BYTES, f"a family's namespace must be {KEY_BYTES} bytes")
    require(0 < layers <= MAX_LAYERS, f"a family must have 1 to {MAX_LAYERS} layers")
    require(0 < page_bytes <= MAX_PAGE_BYTES, f"a page must have 1 to {MAX_PAGE_BYTES} bytes")
    require(
        0 < len(model.encode()) <= MAX_MODEL_NAME_BYTES, f"a model's name must have 1 to {MAX_MODEL_NAME_BYTES} bytes"
    )
    require(block_tokens <= MAX_DIMENSION, f"a block may have {MAX_DIMENSION} tokens")
    if tenant:
        namespace = digest_of(b"tenant", tenant.encode(), namespace)
    return Family(namespace, layers, page_bytes, family_label(model, block_tokens, unchained, tenant))
