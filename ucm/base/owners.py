"""Whose a block is. Keys are hashes, so without this nobody could find the blocks of one salt."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of, label_bytes

NO_OWNER = 0  # of blocks that have no salt
UNKNOWN_OWNER = 1  # of blocks that were stored without one. They may be anyone's, so each erasure takes them.


class OwnedKey(bytes):
    """A key that remembers its owner, however the list that it came in is cut. Each owner has a subclass."""

    __slots__ = ()
    owner: ClassVar[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return owned_key, (bytes(self), self.owner)


def owner_of(salt: str | bytes | None) -> int:
    """64 bits of a hash, which stand for the salt in files, remotes and calls. A key as a salt keeps its owner."""
    if isinstance(salt, OwnedKey):
        return salt.owner
    if not (label := label_bytes("salt", salt)):
        return NO_OWNER
    return max(int.from_bytes(digest_of(b"owner", label)[:8], "little"), UNKNOWN_OWNER + 1)


def named_owner(salt: str | bytes) -> int:
    """For a call about one customer, where an empty salt is a slip, such as a variable that was not set."""
    if (owner := owner_of(salt)) == NO_OWNER:
        raise InvalidArgumentError("the salt is empty")
    return owner


def owner_in(keys: Sequence[bytes]) -> int:
    """Of one chain's keys."""
    if len(keys) and isinstance(first := keys[0], OwnedKey) and first.owner == getattr(keys[-1], "owner", None):
        return first.owner
    return UNKNOWN_OWNER


def owned(keys: Iterable[bytes], owner: int) -> list[bytes]:
    return list(map(_key_class(owner), keys))


def owned_key(key: bytes, owner: int) -> bytes:
    return _key_class(owner)(key)


@functools.lru_cache(1024)
def _key_class(owner: int) -> type[OwnedKey]:
    return type(OwnedKey.__name__, (OwnedKey,), {"__slots__": (), "owner": owner})
