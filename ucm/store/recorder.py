"""Writes lookups to a trace for `ucm simulate`: times, lengths and hashes of keys, and no tokens."""

import json
import logging
import os
import re
import threading
import time

from ucm.base.arrays import Keys
from ucm.base.errors import InvalidArgumentError
from ucm.base.family import Family
from ucm.base.sizes import GIB, format_size
from ucm.base.workers import Workers
from ucm.eviction.policy import marks_of

_log = logging.getLogger(__name__)

MAX_TRACE_BYTES = GIB

_MAX_WAITING_LOOKUPS = 256
_MAX_MODELS = 4096
_SILENCE_S = 60
_OWN_START = re.compile(rb'{"timestamp":[\d.]+,"input_length":\d+,"block_size":')


class Recorder:
    """A prompt is looked up once for each rank. So of each model it follows one family, until that falls silent."""

    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._descriptor = os.open(os.path.expanduser(path), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write trace_file {path}: {error.strerror}") from error
        self._size_bytes = os.fstat(self._descriptor).st_size
        if self._size_bytes and not _OWN_START.match(os.pread(self._descriptor, 128, 0)):
            os.close(self._descriptor)
            raise InvalidArgumentError(
                f"trace_file {path} holds something other than a trace of UCM's; name a new file"
            )
        self._drop_unfinished_line()
        self._followed: dict[tuple[str, str], tuple[Family, float]] = {}
        self._free_places = threading.Semaphore(_MAX_WAITING_LOOKUPS)
        self._writer = Workers("record", 1)

    def note(self, family: Family, keys: Keys) -> None:
        if family.block_tokens and self._size_bytes < MAX_TRACE_BYTES and self._free_places.acquire(blocking=False):
            now = time.time()
            self._writer.start(lambda: self._write(family, keys, now))

    def close(self, timeout_s: float) -> None:
        if self._writer.stop(timeout_s):
            os.close(self._descriptor)

    def _write(self, family: Family, keys: Keys, now: float) -> None:
        self._free_places.release()
        followed, seen_at = self._followed.get(name := (family.tenant, family.model), (family, now))
        if (followed != family and now < seen_at + _SILENCE_S) or self._size_bytes >= MAX_TRACE_BYTES:
            return
        if len(self._followed) >= _MAX_MODELS:
            self._followed.clear()
        self._followed[name] = family, now
        fields = {"timestamp": round(now * 1000, 3), "input_length": len(keys) * family.block_tokens}
        ids = (marks_of(keys) >> 11).tolist()  # other programs read JSON's numbers as doubles
        line = json.dumps(fields | {"block_size": family.block_tokens, "hash_ids": ids}, separators=(",", ":")) + "\n"
        why = f"it has reached {format_size(MAX_TRACE_BYTES)}"
        try:
            if os.write(self._descriptor, line.encode()) < len(line):
                raise OSError("the disk is full")
            self._size_bytes += len(line)
        except OSError as error:
            self._size_bytes, why = MAX_TRACE_BYTES, str(error)
        if self._size_bytes >= MAX_TRACE_BYTES:
            _log.warning("the trace %s ends here: %s", self._path, why)

    def _drop_unfinished_line(self) -> None:
        """A kill or a full disk may have left one."""
        end = self._size_bytes
        while end and b"\n" not in (piece := os.pread(self._descriptor, min(end, 4096), max(0, end - 4096))):
            end -= len(piece)
        whole_bytes = end and end - len(piece) + piece.rindex(b"\n") + 1
        if whole_bytes < self._size_bytes:
            os.ftruncate(self._descriptor, whole_bytes)
