"""The values of a file, one at a time: JSON Lines, whole documents or a table's rows, plain or gzipped."""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB, format_size
from ucm.planner.traces.tables import table_rows

MAX_LINE_BYTES = 64 * MIB
MAX_DOCUMENT_BYTES = 256 * MIB

_GZIP_MARK = b"\x1f\x8b"
# Files that were joined keep their byte-order marks, and a power cut can leave zeros at the end of one.
_PADDING = " \t\n\ufeff\0\x1a"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")


class CutOffError(InvalidArgumentError):
    """The file ends in the middle of its last line."""


def file_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each value, after the number of the line on which it starts."""
    try:
        with _opened_text(path) as file:
            lines = _lines(path, file)
            filled = ((number, line) for number, line in lines if line.strip(_PADDING))
            head = list(itertools.islice(filled, 1))
            if head and not head[0][1].lstrip(_PADDING).startswith(("{", "[")):
                yield from table_rows(path, itertools.chain(head, lines), MAX_LINE_BYTES)
                return
            head += itertools.islice(filled, 1)
            if _spans_lines([line for _, line in head]):
                yield from _documents(path, head, file)
                return
            for number, line in itertools.chain(head, lines):
                if text := line.strip(_PADDING):
                    try:
                        value = json.loads(text)
                    except (ValueError, RecursionError) as error:
                        kind = InvalidArgumentError if line.endswith("\n") else CutOffError
                        raise kind(f"{path}, line {number}: {_complaint(error)}") from error
                    yield number, value
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InvalidArgumentError(f"{path}: the gzip data is damaged or cut off ({error})") from error
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from error


@contextlib.contextmanager
def opened_bytes(path: Path) -> Iterator[gzip.GzipFile | io.BufferedReader]:
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MARK) else file


@contextlib.contextmanager
def _opened_text(path: Path) -> Iterator[TextIO]:
    """A byte that is not text either breaks its line, which is then named, or changes one character of a string."""
    with (
        opened_bytes(path) as data,
        io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors="replace") as text,
    ):
        yield text


def _lines(path: Path, file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), ""), start=1):
        if len(line) > MAX_LINE_BYTES:
            raise InvalidArgumentError(f"{path}, line {number}: longer than the limit of {format_size(MAX_LINE_BYTES)}")
        yield number, line


def _spans_lines(head: list[str]) -> bool:
    """Tells an indented document from JSON Lines, even if their first line is broken."""
    if len(head) < 2 or _is_object(head[0]):
        return False
    return head[0].rstrip().endswith("[") or not _is_object(head[1])


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line.strip(_PADDING)), dict)
    except (ValueError, RecursionError):
        return False


def _documents(path: Path, head: list[tuple[int, str]], rest: TextIO) -> Iterator[tuple[int, Any]]:
    (first_number, first), (second_number, second) = head
    text = "\n" * (first_number - 1) + first + "\n" * (second_number - first_number - 1) + second
    text += rest.read(MAX_DOCUMENT_BYTES + 1)
    if len(text) > MAX_DOCUMENT_BYTES:
        limit = format_size(MAX_DOCUMENT_BYTES)
        raise InvalidArgumentError(f"{path} is larger than {limit}; save it as JSON Lines, a request to a line")
    decoder = json.JSONDecoder()
    number, start, end = 1, 0, 0
    while found := _NOT_PADDING.search(text, end):
        number, start = number + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(
                f"{path}, line {getattr(error, 'lineno', number)}: {_complaint(error)}"
            ) from error
        yield number, value


def _complaint(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "values are nested too deeply" if isinstance(error, RecursionError) else "a number has too many digits"
