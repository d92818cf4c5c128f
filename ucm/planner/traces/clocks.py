"""When a request arrived, from a date or from a number whose unit has to be told."""

import re
from array import array
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.fields import as_number

UNITS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

_STEMS = ("timestamp", "time", "ts", "arrival_time", "arrival", "start_time", "starttime", "request_time", "created_at")
TIME_FIELDS: dict[str, str | None] = dict.fromkeys((*_STEMS, "@timestamp", "created", "datetime", "date"))
TIME_FIELDS |= {f"{stem}_{unit}": unit for stem in _STEMS for unit in UNITS_PER_SECOND}

_UNIX_S = 1e9, 3e9  # the years 2001 to 2065. The span is so narrow that it fits one unit at most.
_MAX_TIME = 1e19
_LONGEST_S = 400 * 86_400  # of a trace whose unit is only assumed
_SHORTEST_MEAN_GAP_S = 0.005  # likewise
_UTC_AS_A_WORD = re.compile(r"\s*(UTC|GMT|z)$")
_NAME_THE_UNIT = f"give --time-unit, as one of {', '.join(UNITS_PER_SECOND)}"


class Clock:
    """Of one file. Its first number settles the unit, and whether times count from 1970."""

    def __init__(self, given_unit: str | None) -> None:
        self._given_unit = given_unit
        self._unix_unit: str | None = None
        self._assumed_unit: str | None = None
        self._counts_from_start = False
        self._assumed_s = array("d")
        self._has_fractions = False

    def seconds(self, name: str, value: object, usual_unit: str | None) -> float:
        """`name` is one of `TIME_FIELDS`. `usual_unit` is the format's, if it has one."""
        if (time := as_number(value)) is None:
            return _date_s(name, value)
        if not abs(time) < _MAX_TIME:
            raise _not_a_time(name, value)
        if unit := self._given_unit or TIME_FIELDS[name]:
            return time / UNITS_PER_SECOND[unit]
        if not (self._unix_unit or self._counts_from_start):
            self._unix_unit = _unix_unit(time)
            self._counts_from_start = self._unix_unit is None
        if self._unix_unit:
            if _unix_unit(time) != self._unix_unit:
                raise InvalidArgumentError(
                    f"{name} is {value!r:.60}, but the earlier ones are Unix times in {self._unix_unit}; "
                    f"correct it, or {_NAME_THE_UNIT}"
                )
            return time / UNITS_PER_SECOND[self._unix_unit]
        if usual_unit is None:
            if time:
                raise InvalidArgumentError(f"{name} is {value!r:.60}, and its unit is ambiguous; {_NAME_THE_UNIT}")
            return 0.0
        self._assumed_unit = usual_unit
        self._has_fractions |= not time.is_integer()
        self._assumed_s.append(time / UNITS_PER_SECOND[usual_unit])
        return self._assumed_s[-1]

    def doubt(self) -> str | None:
        """Once the file is read: why the format's usual unit may be wrong. It raises if that is all but sure."""
        duration_s = max(self._assumed_s, default=0) - min(self._assumed_s, default=0)
        is_hurried = 0 < duration_s < _SHORTEST_MEAN_GAP_S * (len(self._assumed_s) - 1)
        if not (is_hurried or duration_s > _LONGEST_S):
            return None
        span = f"{duration_s:.3g} s" if is_hurried else f"{duration_s / 86_400:,.0f} days"
        doubt = (
            f"the unit of its times is ambiguous: in {self._assumed_unit}, as this format has them, "
            f"{len(self._assumed_s):,} requests take {span}; {_NAME_THE_UNIT}"
        )
        if not is_hurried or (self._has_fractions and self._assumed_unit == "ms"):
            raise InvalidArgumentError(doubt)
        return doubt


def time_field(record: Mapping[str, Any]) -> str | None:
    return next((name for name in TIME_FIELDS if record.get(name) is not None), None)


def _unix_unit(time: float) -> str | None:
    earliest_s, latest_s = _UNIX_S
    return next((unit for unit, count in UNITS_PER_SECOND.items() if earliest_s <= time / count < latest_s), None)


def _date_s(name: str, value: object) -> float:
    """One with no zone is read as UTC, so that the result does not depend on where it is read."""
    try:
        date = datetime.fromisoformat(_UTC_AS_A_WORD.sub("Z", str(value)[:100].strip().replace("/", "-")))
        return (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise _not_a_time(name, value) from None


def _not_a_time(name: str, value: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name} must be a number such as 12.5 or an ISO date such as 2025-01-31T09:30:00Z, not {value!r:.60}"
    )
