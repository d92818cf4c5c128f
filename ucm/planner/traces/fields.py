"""The fields of one request in a trace file. Numbers may be saved as text."""

import hashlib
import re
from array import array
from collections.abc import Mapping
from typing import Any

from ucm.base.errors import InvalidArgumentError

INPUT_LENGTH_FIELDS = (
    *("input_length", "input_tokens", "prompt_tokens", "input_len", "prompt_len", "num_prefill_tokens"),
    *("contexttokens", "context_tokens", "request_tokens"),
)
_OUTPUT_LENGTH_FIELDS = (
    *("output_length", "output_tokens", "completion_tokens", "output_len", "num_decode_tokens"),
    *("generatedtokens", "generated_tokens", "response_tokens"),
)
_MAX_TIME = 1e15
_MAX_TOKENS = 1 << 32
_ID_LIMIT = 1 << 64
_IN_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}([,\s]\d{3})+\s*")
_WHOLE = re.compile(r"\s*([+-]?\d{1,100})(?:\.0*)?\s*")


def seconds_field(record: Mapping[str, Any], name: str) -> float:
    time = as_number(required(record, name))
    if time is None or not abs(time) <= _MAX_TIME:
        raise InvalidArgumentError(f"{name} must be a number of up to 15 digits, not {record[name]!r:.60}")
    return time


def tokens_field(record: Mapping[str, Any], name: str, low: int = 0, high: int = _MAX_TOKENS) -> int:
    """0 for one that is missing."""
    if record.get(name) is None:
        return 0
    value = record[name]
    count = as_number(re.sub(r"\D", "", value) if isinstance(value, str) and _IN_THOUSANDS.fullmatch(value) else value)
    if count is None or not low <= count <= high or not count.is_integer():
        raise InvalidArgumentError(f"{name} must be a whole number from {low} to {high}, not {record[name]!r:.60}")
    return int(count)


def input_tokens_field(record: Mapping[str, Any]) -> int:
    return next((tokens_field(record, name) for name in INPUT_LENGTH_FIELDS if name in record), 0)


def output_tokens_field(record: Mapping[str, Any]) -> int:
    return next((tokens_field(record, name) for name in _OUTPUT_LENGTH_FIELDS if name in record), 0)


def has_lengths(record: Mapping[str, Any]) -> bool:
    return any(as_number(record.get(name)) is not None for name in INPUT_LENGTH_FIELDS + _OUTPUT_LENGTH_FIELDS)


def ids_field(record: Mapping[str, Any]) -> "array[int]":
    ids = required(record, "hash_ids")
    if not isinstance(ids, list):
        raise InvalidArgumentError(f"hash_ids must be a list, not {ids!r:.60}")
    return as_ids(ids)


def as_ids(ids: list[Any]) -> "array[int]":
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < _ID_LIMIT:
        return array("Q", ids)
    return array("Q", map(_block_id, ids))


def required(record: Mapping[str, Any], name: str) -> Any:
    if name not in record:
        raise InvalidArgumentError(f"{name} is missing; {fields_here(record)}")
    return record[name]


def fields_here(record: Mapping[str, Any]) -> str:
    filled = (name for name, value in record.items() if value not in (None, ""))
    return f"the fields here are {', '.join(filled) or 'none':.200}"


def as_number(value: Any) -> float | None:
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _block_id(value: object) -> int:
    """7, 7.0 and "7" are one id. Digests and other names are hashed to 64 bits."""
    if isinstance(value, str) and (whole := _WHOLE.fullmatch(value)):
        value = int(whole[1])
    elif isinstance(value, float) and value.is_integer() and abs(value) <= 2**53:  # a larger one has lost digits
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | str) or value == "":
        raise InvalidArgumentError(f"hash_ids must hold whole numbers or names, not {value!r:.60}")
    if isinstance(value, int) and 0 <= value < _ID_LIMIT:
        return value
    return name_id(value)


def name_id(name: str | int) -> int:
    return int.from_bytes(hashlib.blake2b(ascii(name).encode(), digest_size=8).digest())
