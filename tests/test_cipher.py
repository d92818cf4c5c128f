import base64
import sys
import traceback

import numpy as np
import pytest

from ucm.base.cipher import OVERHEAD_BYTES, Cipher, read_cipher
from ucm.base.errors import InvalidArgumentError

KEY = bytes(range(0xA0, 0xC0))
DIGITS = KEY.hex()


def sealed_by(cipher, plain):
    sealed = np.empty(len(plain) + OVERHEAD_BYTES, np.uint8)
    cipher.seal_into(plain, b"name", sealed)
    return sealed


@pytest.mark.parametrize("size_bytes", [0, 1, 4096, 100_001])
def test_a_buffer_opens_as_it_was_and_never_seals_the_same_twice(size_bytes):
    cipher, plain = Cipher(KEY), np.random.default_rng(0).integers(256, size=size_bytes, dtype=np.uint8)
    first, second, opened = sealed_by(cipher, plain), sealed_by(cipher, plain), np.empty_like(plain)
    assert Cipher(KEY).open_into(first.tobytes(), b"name", opened)
    assert np.array_equal(opened, plain)
    assert np.mean(first == second) < 0.2


def test_any_change_another_context_and_another_key_fail():
    cipher, opened = Cipher(KEY), bytearray(20)
    sealed = sealed_by(cipher, bytes(20))
    for at in range(len(sealed)):
        changed = sealed.copy()
        changed[at] ^= 1
        assert not cipher.open_into(changed, b"name", opened)
    assert not cipher.open_into(sealed[:-1], b"name", opened)
    assert not cipher.open_into(sealed, b"other", opened)
    assert not Cipher(bytes(32)).open_into(sealed, b"name", opened)
    assert cipher.open_into(sealed, b"name", opened)


@pytest.mark.parametrize(
    "data",
    [
        DIGITS.encode(),
        f"{DIGITS}\n".encode(),
        f"  {DIGITS.upper()} \r\n\r\n".encode("utf-8-sig"),
        f"{DIGITS}\r\n".encode("utf-16"),
        f"# production\n{DIGITS}  # since March\n".encode(),
    ],
    ids=["bare", "openssl", "notepad", "powershell", "comments"],
)
def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "key").write_bytes(data)
    assert read_cipher(str(tmp_path / "key")).key_id == Cipher(KEY).key_id != Cipher(bytes(32)).key_id


def test_later_lines_are_former_keys_and_no_file_is_no_cipher(tmp_path):
    (tmp_path / "key").write_text(f"{'0' * 64}\n{DIGITS}\n")
    cipher = read_cipher(str(tmp_path / "key"))
    assert [each.key_id for each in (cipher, *cipher.former)] == [Cipher(bytes(32)).key_id, Cipher(KEY).key_id]
    assert read_cipher("") is None


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"\n", "holds no key"),
        (DIGITS[:-1].encode(), "line 1: a key is 64 hexadecimal digits, but this has 63"),
        (f"\nkey={DIGITS}".encode(), "line 2: .* other characters"),
        (DIGITS.encode() + KEY, "not UTF-8"),
        (DIGITS.encode() * 1000, "larger than the limit"),
    ],
    ids=["missing", "empty", "short", "named", "binary", "huge"],
)
def test_a_wrong_file_is_named_with_its_fault_and_without_its_key(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "key").write_bytes(data)
    with pytest.raises(InvalidArgumentError, match=f"encryption_key_file: .*{cause}") as caught:
        read_cipher(str(tmp_path / "key"))
    assert str(tmp_path / "key") in str(caught.value)
    assert DIGITS[:16] not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "value", [DIGITS, base64.b64encode(KEY).decode(), base64.b64encode(b"\xff" + KEY[1:]).decode()]
)
def test_a_key_in_place_of_the_path_is_not_shown(value):
    with pytest.raises(InvalidArgumentError, match="looks like a key") as caught:
        read_cipher(value)
    assert value not in str(caught.value)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cryptography.exceptions", None)
    with pytest.raises(InvalidArgumentError, match="encryption extra"):
        Cipher(KEY)
