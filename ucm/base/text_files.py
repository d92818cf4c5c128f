"""Reads text files as editors on any system save them."""

import codecs
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB, format_size

_Result = TypeVar("_Result")

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, limit_bytes: int) -> str:
    """The file's text, without a byte-order mark and with Unix line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(limit_bytes + 1)
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit_bytes:
        raise InvalidArgumentError(f"{path} is larger than the limit of {format_size(limit_bytes)}")
    encoding = next((name for mark, name in _ENCODING_BY_MARK.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise InvalidArgumentError(f"{path} holds NUL characters; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path, interpret: Callable[[dict[str, Any]], _Result]) -> _Result:
    """Errors, those of `interpret` too, name the file."""
    text = read_text(path, limit_bytes=MIB)
    try:
        return interpret(tomllib.loads(text))
    except RecursionError as error:
        raise InvalidArgumentError(f"{path}: values are nested too deeply") from error
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}") from error
