"""A router as docs/sglang.md describes it. Of UCM it knows only the daemon's gRPC interface."""

import hashlib

import grpc

from ucm.daemon.protocol.v1 import store_pb2


def key_of(key_root, page_hash):
    parts = bytes.fromhex(key_root), page_hash.encode()
    return hashlib.sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


def pages_found(address, layout, hashes):
    """The length of the longest hit."""
    assert layout["enabled"] and layout["backend"] == "ucm", layout
    ends = set(range(len(hashes) + 1))
    with grpc.insecure_channel(address) as channel:
        look_up = channel.unary_unary(
            "/ucm.v1.Store/Lookup", store_pb2.Blocks.SerializeToString, store_pb2.LookupReply.FromString
        )
        for pool in layout["hicache_object_layout"]["pools"]:
            needed = pool["trailing_pages"] if pool["hit_policy"] == "trailing_pages" else len(hashes)
            for each in pool["objects"]:
                family = each["family"] | {"namespace": bytes.fromhex(each["family"]["namespace"])}
                keys = b"".join(key_of(each["key_root"], page_hash) for page_hash in hashes)
                stored = look_up(store_pb2.Blocks(family=family, keys=keys)).stored
                ends = {end for end in ends if all(stored[max(0, end - needed) : end])}
    return max(ends)
