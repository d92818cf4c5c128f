"""WEKA's format: a conversation's requests, with those of each sub-agent nested in the request that starts it."""

from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.fields import ids_field, required, seconds_field, tokens_field

MAX_NESTING = 32

_ROUNDING_S = 0.002  # times are saved to the millisecond


class Turn(NamedTuple):
    arrival_s: float
    input_tokens: int
    output_tokens: int
    ids: "array[int]"


class _Entry(NamedTuple):
    outer_times_s: tuple[float, ...]  # of the entries that hold it
    time_s: float
    turn: Turn | None  # None for one that only holds others


def turns_of(conversation: dict[str, Any]) -> Iterator[Turn]:
    """A sub-agent's times count either from its own start or from the conversation's.

    Only in the first case can a request seem to come before its sub-agent starts. The first one then has a time of 0.
    """
    entries = list(_entries(conversation, (), ()))
    is_relative = any(outer and time_s < outer[-1] - _ROUNDING_S for outer, time_s, _ in entries)
    for outer_times_s, time_s, turn in entries:
        if turn:
            yield turn._replace(arrival_s=sum(outer_times_s) + time_s) if is_relative else turn


def _entries(parent: dict[str, Any], outer_times_s: tuple[float, ...], place: tuple[int, ...]) -> Iterator[_Entry]:
    requests = required(parent, "requests")
    if not isinstance(requests, list) or not all(isinstance(request, dict) for request in requests):
        raise InvalidArgumentError("requests must be a list of JSON objects")
    if len(place) > MAX_NESTING:
        raise InvalidArgumentError(f"requests are nested more than {MAX_NESTING} deep")
    for number, request in enumerate(requests, start=1):
        try:
            time_s, turn = seconds_field(request, "t"), None
            if "hash_ids" in request or "requests" not in request:
                turn = Turn(time_s, tokens_field(request, "in"), tokens_field(request, "out"), ids_field(request))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"request {'.'.join(map(str, (*place, number)))}: {error}") from error
        yield _Entry(outer_times_s, time_s, turn)
        if request.get("requests") is not None:
            yield from _entries(request, (*outer_times_s, time_s), (*place, number))
