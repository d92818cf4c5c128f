"""Rows of text, for both the terminal and a page."""

from collections.abc import Sequence
from typing import NamedTuple


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
