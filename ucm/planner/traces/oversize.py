"""Refuses files that are past the limits by counting in their bytes, which is far quicker than parsing them."""

import contextlib
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ucm.base.sizes import MIB
from ucm.planner.traces import trace
from ucm.planner.traces.json_stream import opened_bytes

_IDS_KEY = b'"hash_ids"'
_ID_LIST = re.compile(rb'"hash_ids": ?\[[^\]]*')
_CHUNK_BYTES = 16 * MIB
_FEWEST_BYTES_PER_ID = 2
_FEWEST_BYTES_PER_REQUEST = 12
_MOST_GZIP_GAIN = 1032


def refuse_oversize(files: Sequence[Path]) -> None:
    """The counts are never too high. What they miss, the reader refuses when it gets there."""
    regular = [file for file in files if file.is_file()]  # a pipe can be read only once
    most_bytes = sum(file.stat().st_size * (_MOST_GZIP_GAIN if file.suffix == ".gz" else 1) for file in regular)
    if most_bytes < min(trace.MAX_BLOCK_IDS * _FEWEST_BYTES_PER_ID, trace.MAX_REQUESTS * _FEWEST_BYTES_PER_REQUEST):
        return
    requests = ids = 0
    for chunk in (chunk for file in regular for chunk in _chunks(file)):
        requests += chunk.count(_IDS_KEY) or chunk.count(b"}\n{")
        trace.check_size(requests, ids)
        ids += b"".join(_ID_LIST.findall(chunk)).count(b",")
        trace.check_size(requests, ids)


def _chunks(path: Path) -> Iterator[bytes]:
    with contextlib.suppress(OSError, EOFError, zlib.error), opened_bytes(path) as file:  # the reader names the fault
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
