"""Reads trace files and request logs. A format is told by its fields; docs/traces.md lists them."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces import prompts
from ucm.planner.traces.clocks import UNITS_PER_SECOND, Clock, time_field
from ucm.planner.traces.conversations import turns_of
from ucm.planner.traces.fields import (
    fields_here,
    has_lengths,
    ids_field,
    input_tokens_field,
    output_tokens_field,
    tokens_field,
)
from ucm.planner.traces.json_stream import CutOffError, file_values
from ucm.planner.traces.oversize import refuse_oversize
from ucm.planner.traces.pieces import Pieces, is_piece_length
from ucm.planner.traces.texts import Texts
from ucm.planner.traces.trace import MAX_BLOCK_TOKENS, Trace, TraceBuilder, check_pace

_log = logging.getLogger(__name__)

_MOONCAKE_BLOCK_TOKENS = 512
_BAILIAN_BLOCK_TOKENS = 16
_WEKA_BLOCK_TOKENS = 64
_PIECES_BLOCK_TOKENS = 64
_TEXT_BLOCK_TOKENS = 16  # vLLM's
_BAILIAN_FIELDS = frozenset({"chat_id", "parent_chat_id"})
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz")
_TABLE_SUFFIXES = (".csv", ".tsv")
_FITTING_SHARE = 0.9  # of requests whose lengths must suit a block size

_NO_PREFIXES = (
    "this log has lengths but no prefixes, neither hash_ids nor the prompts' text, so it cannot give a hit rate. "
    "With its lengths, `ucm size MODEL --tokens N` tells the KV of a request. With its pace, "
    "`--workload chat --requests-per-s N` (or agent, or rag) plans for assumed reuse. "
    "For your own hit rate, log the prompts, or record a trace with the setting trace_file"
)


def read_trace(
    paths: Sequence[str],
    block_tokens: int | None = None,
    *,
    tokenizer: str | None = None,
    time_unit: str | None = None,
    requests_per_s: float | None = None,
) -> Trace:
    """One trace from files and folders.

    `block_tokens` is for files that do not state their block size. `tokenizer` is a model's folder or hub name, for
    prompts that are text. `requests_per_s` paces a log that has no times.
    """
    if block_tokens is not None:
        checks.whole_number("block_tokens", block_tokens, 1, MAX_BLOCK_TOKENS)
    if time_unit is not None:
        checks.one_of("time_unit", time_unit, UNITS_PER_SECOND)
    if requests_per_s is not None:
        check_pace(requests_per_s)
    files = list({file.resolve(): file for path in paths for file in _files(Path(path))}.values())  # each one once
    names = f"{', '.join(map(str, paths)):.300}"
    reader = _Reader(block_tokens, tokenizer, time_unit, requests_per_s)
    try:
        refuse_oversize(files)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{names}: {error}") from error
    for file in files:
        reader.read(file)
    try:
        return reader.trace()
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{names}: {error}") from error


def _files(path: Path) -> list[Path]:
    """A folder's tables count only if it has no JSON, beside which they are most often summaries."""
    if not path.is_dir():
        return [path]
    visible = [file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts)]
    for suffixes in (_JSON_SUFFIXES, _TABLE_SUFFIXES):
        named = (file for file in visible if any(suffix.lower() in suffixes for suffix in file.suffixes))
        if files := sorted(filter(Path.is_file, named)):
            return files
    raise InvalidArgumentError(f"{path} holds no file that ends in {', '.join(_JSON_SUFFIXES + _TABLE_SUFFIXES)}")


class _Reader:
    def __init__(
        self, block_tokens: int | None, tokenizer: str | None, time_unit: str | None, requests_per_s: float | None
    ) -> None:
        self._builder = TraceBuilder()
        self._pieces = Pieces()
        self._texts = Texts(self._builder, tokenizer, block_tokens or _TEXT_BLOCK_TOKENS)
        self._given_block_tokens = block_tokens
        self._stated_block_tokens = block_tokens
        self._usual_block_tokens: int | None = None  # of the format, where the requests state none
        self._time_unit = time_unit
        self._requests_per_s = requests_per_s
        self._clock = Clock(time_unit)
        self._records = 0

    def read(self, path: Path) -> None:
        self._clock, is_recording = Clock(self._time_unit), False
        try:
            for line, value in file_values(path):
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
        try:
            self._texts.flush()
            if doubt := self._clock.doubt():
                _log.warning("%r: %s", str(path), doubt)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{path}: {error}") from error

    def trace(self) -> Trace:
        block_tokens = self._stated_block_tokens or self._usual_block_tokens or _MOONCAKE_BLOCK_TOKENS
        self._texts.warn_of_other_lengths()
        if len(self._pieces):
            self._pieces.move_to(self._builder, block_tokens)
        if self._builder.has_only_lengths(block_tokens):
            raise InvalidArgumentError(_NO_PREFIXES)
        fit = self._builder.share_that_fits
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
            raise InvalidArgumentError("a request must be a JSON object")
        if isinstance(record.get("hash_ids"), dict):
            self._add_pieces(record)
        elif "hash_ids" in record:
            self._add_blocks(record)
        elif "requests" in record:
            self._add_conversation(record)
        elif request := prompts.request_in(record):
            self._state_block_tokens(self._given_block_tokens or _TEXT_BLOCK_TOKENS)
            timed = next(filter(time_field, [record, request, *prompts.responses_in(record)]), record)
            self._texts.add(self._arrival_s(timed, None), record, request)
        elif is_piece_length(record):
            self._pieces.add_length(record)
            return
        elif not self._records and any(map(has_lengths, prompts.responses_in(record))):
            raise InvalidArgumentError(_NO_PREFIXES)
        else:
            raise InvalidArgumentError(f"hash_ids is missing, as are messages and prompt; {fields_here(record)}")
        self._records += 1

    def _add_blocks(self, record: dict[str, Any]) -> None:
        ids, is_bailian = ids_field(record), not _BAILIAN_FIELDS.isdisjoint(record)
        self._note_block_size(record, _BAILIAN_BLOCK_TOKENS if is_bailian else _MOONCAKE_BLOCK_TOKENS)
        arrival_s = self._arrival_s(record, "s" if is_bailian else "ms")
        self._builder.add(arrival_s, input_tokens_field(record), output_tokens_field(record), ids)

    def _add_pieces(self, record: dict[str, Any]) -> None:
        self._state_block_tokens(self._given_block_tokens or _PIECES_BLOCK_TOKENS)
        lengths = input_tokens_field(record), output_tokens_field(record)
        self._pieces.add_request(self._arrival_s(record, "s"), *lengths, record["hash_ids"])

    def _add_conversation(self, record: dict[str, Any]) -> None:
        self._refuse_pace()
        self._note_block_size(record, _WEKA_BLOCK_TOKENS)
        scope = 0 if record.get("hash_id_scope") == "global" else self._records + 1
        for turn in turns_of(record):
            arrival_s = turn.arrival_s / UNITS_PER_SECOND[self._time_unit or "s"]
            self._builder.add(arrival_s, turn.input_tokens, turn.output_tokens, turn.ids, scope)

    def _arrival_s(self, record: dict[str, Any], usual_unit: str | None) -> float:
        if name := time_field(record):
            self._refuse_pace()
            return self._clock.seconds(name, record[name], usual_unit)
        if self._requests_per_s is None:
            raise InvalidArgumentError(
                f"timestamp is missing; {fields_here(record)}. For a log with no times, give --requests-per-s"
            )
        return self._records / self._requests_per_s

    def _refuse_pace(self) -> None:
        if self._requests_per_s is not None:
            raise InvalidArgumentError("--requests-per-s is for --workload or a log with no times, but this has them")

    def _note_block_size(self, record: dict[str, Any], usual_tokens: int) -> None:
        if stated := tokens_field(record, "block_size", 1, MAX_BLOCK_TOKENS):
            self._state_block_tokens(stated)
        else:
            self._usual_block_tokens = _the_same(usual_tokens, self._usual_block_tokens)

    def _state_block_tokens(self, tokens: int) -> None:
        self._stated_block_tokens = _the_same(tokens, self._stated_block_tokens)


def _the_same(block_tokens: int, earlier: int | None) -> int:
    if earlier not in (None, block_tokens):
        raise InvalidArgumentError(
            f"blocks of {block_tokens} tokens in a trace with blocks of {earlier}; replay each apart"
        )
    return block_tokens
