"""Reads Mooncake, Bailian and WEKA traces, and the store's own recordings. A format is told by its fields."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.fields import ids_field, required, time_field, tokens_field
from ucm.planner.traces.json_stream import CutOffError, json_values
from ucm.planner.traces.trace import MAX_BLOCK_TOKENS, Trace, TraceBuilder

_log = logging.getLogger(__name__)

_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_WEKA_BLOCK_TOKENS = 64
_BAILIAN_FIELDS = frozenset({"chat_id", "parent_chat_id"})
_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson", ".gz"})
_MAX_NESTING = 32
_FITTING_SHARE = 0.9  # of requests whose lengths must suit a block size


def read_trace(paths: Sequence[str], block_tokens: int | None = None) -> Trace:
    """One trace from files and folders. `block_tokens` is for files that do not state their block size."""
    if block_tokens is not None:
        checks.whole_number("block_tokens", block_tokens, 1, MAX_BLOCK_TOKENS)
    reader = _Reader(block_tokens)
    files = {file.resolve(): file for path in paths for file in _files(Path(path))}  # each one once
    for file in files.values():
        reader.read(file)
    try:
        return reader.trace()
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{', '.join(map(str, paths)):.300}: {error}") from error


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    files = sorted(file for file in visible if file.is_file() and _SUFFIXES.intersection(map(str.lower, file.suffixes)))
    if not files:
        raise InvalidArgumentError(f"{path} holds no file that ends in {', '.join(sorted(_SUFFIXES))}")
    return files


class _Reader:
    def __init__(self, block_tokens: int | None) -> None:
        self._builder = TraceBuilder()
        self._stated_block_tokens = block_tokens
        self._usual_block_tokens: int | None = None  # of the format, where the requests state none
        self._conversations = 0

    def read(self, path: Path) -> None:
        is_recording = False
        try:
            for line, value in json_values(path):
                for place, record in enumerate(value if isinstance(value, list) else [value], start=1):
                    try:
                        self._add(record)
                    except InvalidArgumentError as error:
                        item = f", item {place}" if isinstance(value, list) else ""
                        raise InvalidArgumentError(f"{path}, line {line}{item}: {error}") from error
                    is_recording = "block_size" in record and "hash_ids" in record
        except CutOffError:
            if not is_recording:
                raise
            _log.warning("%r: the recording's last line was cut off, and is left out", str(path))

    def trace(self) -> Trace:
        fit = self._builder.share_that_fits
        block_tokens = self._stated_block_tokens or self._usual_block_tokens or _MOONCAKE_BLOCK_TOKENS
        if self._stated_block_tokens and self._usual_block_tokens not in (None, block_tokens) and fit(block_tokens) < 1:
            _log.warning("some requests state no block size, and are read with %d tokens like the rest", block_tokens)
        if not self._stated_block_tokens and fit(block_tokens) < _FITTING_SHARE:
            best = max((1 << power for power in range(13)), key=fit)
            block_tokens = best if fit(best) >= _FITTING_SHARE else block_tokens
        if fit(block_tokens) < _FITTING_SHARE:
            _log.warning(
                "the requests' lengths do not suit blocks of %d tokens, so bytes and times may be wrong; "
                "give the true size with --block-tokens",
                block_tokens,
            )
        return self._builder.build(block_tokens)

    def _add(self, record: object) -> None:
        if not isinstance(record, dict):
            raise InvalidArgumentError(f"a request must be a JSON object, not {record!r:.60}")
        if "requests" in record and "hash_ids" not in record:
            self._note_block_size(record, _WEKA_BLOCK_TOKENS)
            self._conversations += 1
            scope = 0 if record.get("hash_id_scope") == "global" else self._conversations
            self._add_conversation(record, 0.0, scope, ())
            return
        ids = ids_field(record)
        is_bailian = not _BAILIAN_FIELDS.isdisjoint(record)
        self._note_block_size(record, _BAILIAN_BLOCK_TOKENS if is_bailian else _MOONCAKE_BLOCK_TOKENS)
        arrival_s = time_field(record, "timestamp") / (1 if is_bailian else 1000)
        self._builder.add(arrival_s, tokens_field(record, "input_length"), tokens_field(record, "output_length"), ids)

    def _add_conversation(self, parent: dict[str, Any], start_s: float, scope: int, outer: tuple[int, ...]) -> None:
        """A sub-agent's requests are nested in its own, and their clock starts with it."""
        requests = required(parent, "requests")
        if not isinstance(requests, list) or not all(isinstance(request, dict) for request in requests):
            raise InvalidArgumentError("requests must be a list of JSON objects")
        if len(outer) > _MAX_NESTING:
            raise InvalidArgumentError(f"requests are nested more than {_MAX_NESTING} deep")
        for number, request in enumerate(requests, start=1):
            try:
                arrival_s = start_s + time_field(request, "t")
                if "hash_ids" in request or "requests" not in request:
                    lengths = tokens_field(request, "in"), tokens_field(request, "out")
                    self._builder.add(arrival_s, *lengths, ids_field(request), scope)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"request {'.'.join(map(str, (*outer, number)))}: {error}") from error
            if request.get("requests") is not None:
                self._add_conversation(request, arrival_s, scope, (*outer, number))

    def _note_block_size(self, record: dict[str, Any], usual_tokens: int) -> None:
        if stated := tokens_field(record, "block_size", 1, MAX_BLOCK_TOKENS):
            size, earlier = stated, self._stated_block_tokens
            self._stated_block_tokens = stated
        else:
            size, earlier = usual_tokens, self._usual_block_tokens
            self._usual_block_tokens = usual_tokens
        if earlier not in (None, size):
            raise InvalidArgumentError(
                f"blocks of {size} tokens in a trace with blocks of {earlier}; replay each apart"
            )
