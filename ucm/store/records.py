"""Values of any length, as chains of ordinary blocks. So they share the tiers, budgets and checksums."""

import secrets
import struct
from typing import Any, NamedTuple

import numpy as np

from ucm.base.arrays import Bytes
from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of, label_bytes
from ucm.base.owners import owned, owner_in
from ucm.base.sizes import GIB, KIB, format_size
from ucm.base.spec import KVSpec, LayerGroup
from ucm.store.runtime import Runtime
from ucm.store.view import KV, KVView

MAX_RECORD_BYTES = 64 * GIB

_CHUNK_BYTES = 16 * KIB
_MANIFEST = struct.Struct("<Q24s")  # the length, and a random name for this value's chunks
_PUT_TRIES = 4


class _Value(NamedTuple):
    length: int
    name: bytes
    chunk_keys: list[bytes]


class Records:
    """Byte strings by key, under a spec's namespace. From `store.records(spec)`. Calls block.

    A record is a manifest and its chunks. Each value's chunks have keys of their own, so the remains of an
    evicted value can never be mixed with a later one.
    """

    def __init__(self, runtime: Runtime, spec: KVSpec, salt: str | bytes | None) -> None:
        self._runtime = runtime
        self._salt = label_bytes("salt", salt)
        self._manifests = _opaque_spec(spec, _MANIFEST.size)
        self._chunks = _opaque_spec(spec, _CHUNK_BYTES)

    def put(self, key: bytes | str, value: Any) -> bool:
        """Stores a contiguous buffer, in place of the key's value. False if there is no room: the key then has none."""
        try:
            data = np.frombuffer(value, np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise InvalidArgumentError(f"a record must be bytes or a contiguous array: {error}") from error
        if len(data) > MAX_RECORD_BYTES:
            raise InvalidArgumentError(f"a record may hold {format_size(MAX_RECORD_BYTES)} at most")
        name = secrets.token_bytes(24)
        keys = self._chunk_keys(key, len(data), name)
        padded = np.zeros(len(keys) * _CHUNK_BYTES, np.uint8)
        padded[: len(data)] = data
        manifest = np.frombuffer(bytearray(_MANIFEST.pack(len(data), name)), np.uint8)
        chunks = self._attach(self._chunks, padded)
        # A save leaves a stored manifest as it is, and another put may have made one since the delete.
        for _ in range(_PUT_TRIES):
            if found := self._find(key):
                self._delete(key, found.chunk_keys)
            chunks.save(keys, range(len(keys))).wait()
            with chunks.pin(keys) as pin:
                if pin.count < len(keys):
                    return False
                self._attach(self._manifests, manifest).save(self._manifest_keys(key), [0]).wait()
                found = self._find(key)
            if found is None or found.name == name:
                return found is not None
        return False

    def get(self, key: bytes | str) -> memoryview | None:
        """The whole value, or None."""
        if (found := self._find(key)) is None:
            return None
        length, _, keys = found
        padded = np.empty(len(keys) * _CHUNK_BYTES, np.uint8)
        intact = self._attach(self._chunks, padded).load(keys, range(len(keys))).wait()
        return padded[:length].data if intact == len(keys) else None

    def delete(self, key: bytes | str) -> None:
        """Also where no value is found: that may be a tier out of reach, which must raise."""
        found = self._find(key)
        self._delete(key, found.chunk_keys if found else [])

    def __contains__(self, key: bytes | str) -> bool:
        found = self._find(key)
        return found is not None and _is_stored(KVView(self._runtime, self._chunks), found.chunk_keys)

    def _delete(self, key: bytes | str, chunk_keys: list[bytes]) -> None:
        try:
            KVView(self._runtime, self._manifests).delete(self._manifest_keys(key))
        finally:
            if chunk_keys:
                KVView(self._runtime, self._chunks).delete(chunk_keys)

    def _find(self, key: bytes | str) -> _Value | None:
        manifest, keys = np.empty(_MANIFEST.size, np.uint8), self._manifest_keys(key)
        kv = self._attach(self._manifests, manifest)
        if not (_is_stored(kv, keys) and kv.load(keys, [0]).wait()):
            return None
        length, name = _MANIFEST.unpack(manifest.data)
        return _Value(length, name, self._chunk_keys(key, length, name))

    def _manifest_keys(self, key: bytes | str) -> list[bytes]:
        return self._manifests.adopt_keys([key], self._salt)

    def _chunk_keys(self, key: bytes | str, length: int, name: bytes) -> list[bytes]:
        keys = (digest_of(name, b"%d" % start) for start in range(0, length, _CHUNK_BYTES))
        return owned(keys, owner_in(self._manifest_keys(key)))

    def _attach(self, spec: KVSpec, data: Bytes) -> KV:
        import torch

        return KV(self._runtime, spec, [torch.from_numpy(data.reshape(-1, *spec.page_shape()))])


def _is_stored(view: KVView, keys: list[bytes]) -> bool:
    """A record is no prompt, so this stays out of the hit rate, and of what policies learn."""
    return view.match(keys, is_counted=False).blocks == len(keys)


def _opaque_spec(spec: KVSpec, page_bytes: int) -> KVSpec:
    group = LayerGroup([0], page_shape=[page_bytes])
    return KVSpec(spec.model, 1, 1, 1, "uint8", 1, groups=[group], variant=f"records of {spec.namespace.hex()}")
