"""The operator's key, and AES-256-GCM under keys that are derived from it. docs/encryption.md describes both."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from ucm.base.arrays import Bytes
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import KIB
from ucm.base.text_files import read_text

_Buffer: TypeAlias = bytes | bytearray | memoryview | Bytes

_KEY_BYTES = 32
_ID_BYTES = 8
_SEED_BYTES = 32
_TAG_BYTES = 16
_NONCE = bytes(12)  # each derived key seals one buffer
_KEY_LINE = re.compile(r"[0-9a-fA-F]{64}")
_LIKE_A_KEY = re.compile(r"[0-9a-fA-F\s]{32,}|[0-9A-Za-z+/]{43}=")
_MAX_FILE_BYTES = 16 * KIB
_HOW_TO_MAKE = "make one with `openssl rand -hex 32 > FILE`"

OVERHEAD_BYTES = _SEED_BYTES + _TAG_BYTES


class Cipher:
    """A sealed buffer is a random seed, the encrypted bytes and a tag. Any thread may call, and the GIL is released.

    Each seed gives a key of its own. Random nonces under one key would be safe for only 2^32 buffers.
    """

    def __init__(self, key: bytes, former: Sequence["Cipher"] = ()) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            from cryptography.hazmat.primitives.hashes import SHA256
            from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
        except ImportError as error:
            raise InvalidArgumentError(
                "encryption_key_file needs the cryptography package: install UCM with its encryption extra"
            ) from error
        self._aead, self._invalid_tag = AESGCM, InvalidTag
        self._expander = functools.partial(HKDFExpand, SHA256(), _KEY_BYTES)
        self._key = key
        self.key_id = self.derive(b"ucm key id")[:_ID_BYTES].hex()  # it may be shown and stored
        self.former = tuple(former)  # the keys that this one replaces

    @property
    def by_key_id(self) -> dict[str, "Cipher"]:
        """This one and the former ones."""
        return {each.key_id: each for each in (self, *self.former)}

    def derive(self, purpose: bytes) -> bytes:
        """A secret key of 32 bytes, from which nobody can tell the key for another purpose."""
        return self._expander(purpose).derive(self._key)

    def seal_into(self, plain: _Buffer, context: bytes, sealed: _Buffer) -> None:
        """Fills `sealed`, which is OVERHEAD_BYTES longer than `plain`. Both are contiguous, apart and under 2 GiB.

        `context` says where the buffer belongs, such as its name. It is not stored, and opening needs the same.
        """
        view, seed = memoryview(sealed), os.urandom(_SEED_BYTES)  # type: ignore[arg-type]
        view[:_SEED_BYTES] = seed
        aead = self._aead(self.derive(b"ucm buffer" + seed))
        aead.encrypt_into(_NONCE, memoryview(plain), context, view[_SEED_BYTES:])  # type: ignore[arg-type]

    def open_into(self, sealed: _Buffer, context: bytes, plain: _Buffer) -> bool:
        """False for a buffer of another size, key or context, or a changed one. Then `plain` must not be used."""
        view, opened = memoryview(sealed), memoryview(plain)  # type: ignore[arg-type]
        if view.nbytes != opened.nbytes + OVERHEAD_BYTES:
            return False
        aead = self._aead(self.derive(b"ucm buffer" + view[:_SEED_BYTES]))
        try:
            aead.decrypt_into(_NONCE, view[_SEED_BYTES:], context, opened)
        except self._invalid_tag:
            return False
        return True


def read_cipher(key_file: str) -> Cipher | None:
    """For the setting `encryption_key_file`, and None where it is empty. The first key is the current one."""
    if not key_file:
        return None
    path = Path(os.path.expanduser(key_file))
    if _LIKE_A_KEY.fullmatch(key_file) and not os.path.exists(path):
        raise InvalidArgumentError("encryption_key_file must be the path of a file, but it looks like a key")
    try:
        text = read_text(path, _MAX_FILE_BYTES)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"encryption_key_file: {error}; {_HOW_TO_MAKE}") from None  # the cause has its bytes
    keys = []
    for number, line in enumerate(text.split("\n"), 1):
        if digits := line.partition("#")[0].strip():
            if not _KEY_LINE.fullmatch(digits):
                raise InvalidArgumentError(
                    f"encryption_key_file: {path}, line {number}: a key is 64 hexadecimal digits, "
                    f"but {_fault_of(digits)}; {_HOW_TO_MAKE}"
                )
            keys.append(bytes.fromhex(digits))
    if not keys:
        raise InvalidArgumentError(f"encryption_key_file: {path} holds no key; {_HOW_TO_MAKE}")
    return Cipher(keys[0], [Cipher(key) for key in keys[1:]])


def _fault_of(line: str) -> str:
    return f"this has {len(line)}" if re.fullmatch(r"[0-9a-fA-F]+", line) else "this has other characters"
