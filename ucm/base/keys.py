"""The hash chain that names blocks. docs/disk-format.md fixes its bytes: stored blocks depend on them."""

import operator
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np

from ucm import _native
from ucm.base import checks
from ucm.base.arrays import Keys
from ucm.base.errors import InvalidArgumentError

KEY_BYTES = 32
TOKEN_BYTES = 4
MAX_TOKEN_ID = 2**32 - 1


class Media(NamedTuple):
    """An image or other input whose placeholder tokens start at `offset`. `digest` names its content."""

    offset: int
    digest: str | bytes


def digest_of(*parts: bytes) -> bytes:
    """SHA-256 of the parts, each behind its length, so that ("ab", "c") and ("a", "bc") differ."""
    return sha256(b"".join(len(part).to_bytes(8, "little") + part for part in parts)).digest()


def label_bytes(name: str, label: str | bytes | None) -> bytes:
    if label is None or isinstance(label, bytes):
        return label or b""
    return checks.text(name, label).encode(errors="surrogatepass")


def pack_tokens(token_ids: Any) -> bytes:
    """Little-endian uint32s from a sequence, array or tensor of token ids."""
    tokens = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Sequence):
        raise InvalidArgumentError(f"token ids must be a sequence of numbers, not {type(token_ids).__name__}")
    packed = _native.pack_tokens(tokens if isinstance(tokens, list) else list(tokens))
    if packed is not None:
        return packed
    return b"".join(_token_bytes(position, token) for position, token in enumerate(tokens))


def _token_bytes(position: int, token: Any) -> bytes:
    try:
        if not isinstance(token, bool):
            return operator.index(token).to_bytes(TOKEN_BYTES, "little")
    except (TypeError, OverflowError):
        pass
    raise InvalidArgumentError(
        f"the token id at position {position} must be a whole number from 0 to {MAX_TOKEN_ID}, not {token!r:.60}"
    )


def chain(parent: bytes, tokens: bytes, block_tokens: int, media: Iterable[Media]) -> list[bytes]:
    """One key for each full block of packed tokens: SHA-256 of the key before it and its own tokens."""
    step = block_tokens * TOKEN_BYTES
    blocks = [tokens[end - step : end] for end in range(step, len(tokens) + 1, step)]
    for offset, digest in sorted(_checked(item, len(tokens) // TOKEN_BYTES) for item in media):
        block, within = divmod(offset, block_tokens)
        if block < len(blocks):
            blocks[block] += digest_of(b"media", within.to_bytes(8, "little"), digest)
    return [parent := sha256(parent + block).digest() for block in blocks]


def chain_starts(parent: bytes, tokens: bytes, block_tokens: int) -> list[bytes]:
    """The first key of a chain that would begin at each token."""
    step = block_tokens * TOKEN_BYTES
    return [sha256(parent + tokens[end - step : end]).digest() for end in range(step, len(tokens) + 1, TOKEN_BYTES)]


def _checked(media: Media, token_count: int) -> tuple[int, bytes]:
    if not isinstance(media, tuple) or len(media) != 2 or not media[1]:
        raise InvalidArgumentError(f"media must be (offset, digest) pairs, not {media!r:.60}")
    offset = checks.whole_number("a media offset", media[0], 0, token_count - 1)
    return offset, label_bytes("a media digest", media[1])


def key_array(keys: Sequence[bytes], name: str = "keys") -> Keys:
    try:
        if (
            isinstance(keys, (list, Sequence))  # the first is much the quicker test
            and set(map(len, keys)) <= {KEY_BYTES}
            and len(joined := b"".join(keys)) == len(keys) * KEY_BYTES
        ):
            return np.frombuffer(joined, np.uint64).reshape(-1, 4)
    except TypeError:
        pass
    raise InvalidArgumentError(
        f"{name} must come from spec.keys() or spec.adopt_keys(): a list of {KEY_BYTES}-byte values"
    )
