"""RAGPulse's format: ids grouped by the part of the prompt. An id names a piece of any length, not a block."""

import logging
from array import array
from typing import Any

import numpy as np

from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.fields import as_ids, tokens_field
from ucm.planner.traces.trace import Counts, Floats, TraceBuilder, as_array, check_size, prefix_hashes

_log = logging.getLogger(__name__)

# A program that sorts the keys of its JSON loses their order, which for these is known.
_RAGPULSE_PARTS = ("sys_prompt", "passages_ids", "history", "web_search", "user_input")
_FITTING_ROUNDS = 300
_QUESTION_SHARE = 0.1  # of another piece's length


def is_piece_length(record: dict[str, Any]) -> bool:
    return len(record) == 2 and "token_length" in record


class Pieces:
    """Keeps the requests until all files are read, since any of them may tell the lengths of the pieces."""

    def __init__(self) -> None:
        self._requests: list[tuple[float, int, int]] = []  # the arrival, and the tokens in and out
        self._counts = array("q")  # of each request's pieces
        self._ids = array("Q")
        self._parts = array("q")  # the number of each id's part
        self._part_numbers: dict[str, int] = {}
        self._stated_tokens: dict[int, int] = {}  # by id

    def __len__(self) -> int:
        return len(self._requests)

    def add_request(self, arrival_s: float, input_tokens: int, output_tokens: int, parts: dict[str, Any]) -> None:
        before = len(self._ids)
        for name in _RAGPULSE_PARTS if parts.keys() == set(_RAGPULSE_PARTS) else parts:
            given = parts[name]
            ids = as_ids(given if isinstance(given, list) else [] if given is None else [given])
            self._ids.extend(ids)
            self._parts.extend([self._part_numbers.setdefault(name, len(self._part_numbers))] * len(ids))
        self._requests.append((arrival_s, input_tokens, output_tokens))
        self._counts.append(len(self._ids) - before)
        check_size(len(self._requests), len(self._ids))

    def add_length(self, record: dict[str, Any]) -> None:
        (piece,) = as_ids([value for name, value in record.items() if name != "token_length"])
        tokens = tokens_field(record, "token_length")
        if self._stated_tokens.setdefault(piece, tokens) != tokens:
            raise InvalidArgumentError(f"an earlier line gives this id {self._stated_tokens[piece]} tokens")

    def move_to(self, builder: TraceBuilder, block_tokens: int) -> None:
        """Each full block is named after all the pieces up to its last token."""
        counts, ids, parts = np.asarray(self._counts), np.asarray(self._ids), np.asarray(self._parts)
        owners = np.repeat(np.arange(len(counts)), counts)
        stated_totals = np.array([input_tokens for _, input_tokens, _ in self._requests])
        lengths = self._lengths(owners, stated_totals)
        totals = np.where(stated_totals > 0, stated_totals, np.bincount(owners, lengths, len(counts)).astype(np.int64))
        check_size(len(counts), int((totals // block_tokens).sum()))
        scopes = np.zeros(len(counts), np.uint64)
        names = prefix_hashes(ids, counts, scopes) ^ prefix_hashes(
            parts.astype(np.uint64), counts, scopes + np.uint64(1)
        )
        stop = 0
        for (arrival_s, _, output_tokens), count, tokens in zip(self._requests, counts, totals.tolist(), strict=True):
            start, stop = stop, stop + count
            block_ends = np.arange(block_tokens, tokens + 1 if count else 0, block_tokens)
            # The last piece takes whatever the others leave of the prompt's length.
            places = np.searchsorted(np.cumsum(lengths[start:stop][:-1]), block_ends)
            builder.add(arrival_s, tokens, output_tokens, as_array(names[start:stop][places]))

    def _lengths(self, owners: Counts, totals: Counts) -> Counts:
        """Of every use of a piece. Those that no file states are fitted to the prompts' lengths."""
        lengths = np.array([self._stated_tokens.get(piece, -1) for piece in self._ids], dtype=np.int64)
        if not (is_unknown := lengths < 0).any():
            return lengths
        if not totals[owners[is_unknown]].all():
            raise InvalidArgumentError("ids that are grouped by part need input_length, or files with their lengths")
        _log.warning(
            "the lengths of the prompts' pieces are estimated from input_length; for an exact hit rate, also name "
            "the files that give each id's token_length, or their folder"
        )
        rests = np.maximum(totals - np.bincount(owners[~is_unknown], lengths[~is_unknown], len(totals)), 1)
        owners, parts = owners[is_unknown], np.asarray(self._parts)[is_unknown]
        _, id_numbers = np.unique(np.asarray(self._ids)[is_unknown], return_inverse=True)
        _, pieces = np.unique(id_numbers * len(self._part_numbers) + parts, return_inverse=True)
        # Totals cannot tell apart two parts that each prompt has once. The last is taken for a short question.
        guesses = np.where(parts == len(self._part_numbers) - 1, _QUESTION_SHARE, 1.0)
        by_part = _fitted(guesses, parts, owners, rests)
        # A piece that is used once would soak up its request's whole error, so those of one part share a length.
        pieces = np.where(np.bincount(pieces)[pieces] > 1, pieces + len(self._part_numbers), parts)
        lengths[is_unknown] = _fitted(by_part, pieces, owners, rests).round()
        return lengths


def _fitted(lengths: Floats, classes: Counts, owners: Counts, totals: Floats) -> Floats:
    """Scales the lengths of each class alike, until each request's sum comes near its total."""
    uses = np.bincount(classes)[classes]
    for _ in range(_FITTING_ROUNDS):
        shortfalls = totals[owners] / np.bincount(owners, lengths)[owners]
        lengths = lengths * np.bincount(classes, shortfalls)[classes] / uses
    return lengths
