"""The rows of a CSV or TSV file, as records like those of JSON Lines."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.fields import INPUT_LENGTH_FIELDS
from ucm.planner.traces.prompts import PROMPT_FIELDS

_TELLING_COLUMNS = frozenset({"hash_ids", *PROMPT_FIELDS, *INPUT_LENGTH_FIELDS})
_MOST_LINES_ABOVE_HEADER = 10
_DELIMITERS = ",;\t|"


def table_rows(path: Path, lines: Iterator[tuple[int, str]], limit_characters: int) -> Iterator[tuple[int, Any]]:
    """`lines` start with the first that is not blank. Empty cells are left out."""
    number, delimiter, columns = _header(path, lines)
    csv.field_size_limit(max(limit_characters, csv.field_size_limit()))
    reader = csv.reader((line for _, line in lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    place = number + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(columns) :]):
                raise csv.Error(f"{len(cells)} cells under {len(columns)} columns")
            is_header_again = list(map(_column_name, cells[:1])) == columns[:1] and _column_names(cells) == columns
            record = {name: cell for name, cell in zip(columns, cells, strict=False) if cell.strip(" \t\0\x1a")}
            if record and not is_header_again:
                yield place, record | _ids(record)
            place = number + reader.line_num + 1
    except csv.Error as error:
        raise InvalidArgumentError(f"{path}, line {place}: not valid CSV ({error})") from error


def _header(path: Path, lines: Iterator[tuple[int, str]]) -> tuple[int, str, list[str]]:
    numbers = []
    for number, line in itertools.islice(lines, _MOST_LINES_ABOVE_HEADER + 1):
        numbers.append(number)
        delimiter = max(_DELIMITERS, key=line.count)
        columns = _column_names(line.split(delimiter))
        if not _TELLING_COLUMNS.isdisjoint(columns):
            return number, delimiter, columns
    raise InvalidArgumentError(
        f"{path}, line {numbers[0]}: not valid JSON, nor a table with a column such as hash_ids, messages or prompt"
    )


def _column_names(cells: list[str]) -> list[str]:
    return list(map(_column_name, cells))


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell[:100].strip(" \t\n\xa0\ufeff\"'").lower())


def _ids(record: dict[str, str]) -> dict[str, Any]:
    """A cell has them as JSON, or with commas, semicolons or spaces between."""
    if "hash_ids" not in record:
        return {}
    cell = record["hash_ids"].strip()
    if not cell.startswith("{"):
        return {"hash_ids": re.findall(r"""[^\s,;|\[\]()'"]+""", cell)}
    try:
        return {"hash_ids": json.loads(cell)}
    except (ValueError, RecursionError):
        raise csv.Error("hash_ids holds broken JSON") from None
