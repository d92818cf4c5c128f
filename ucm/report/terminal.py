"""Results go to standard output and progress to standard error. Users' text is never read as markup."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

_PIPE_COLUMNS = 1000  # a table that goes to a file is not wrapped


def printable(text: str, keep: str = "") -> str:
    """Control characters are shown as escapes, so that a name cannot drive the terminal."""
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def print_json(report: object) -> None:
    click.echo(json.dumps(report, indent=2))


def print_table(headings: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(headings), show_edge=False, pad_edge=False)
    listed = [[Text(printable(str(cell))) for cell in row] for row in rows]
    for heading in headings or [""] * len(listed[0]):
        table.add_column(heading, overflow="fold")
    for row in listed:
        table.add_row(*row)
    Console(width=None if Console().is_terminal else _PIPE_COLUMNS).print(table)


@contextlib.contextmanager
def progress(doing: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields the function that advances the bar. With no terminal, there is no bar."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=2,  # drawing takes the GIL, which a benchmark would notice
        redirect_stdout=False,
    ) as bar:
        yield functools.partial(bar.advance, bar.add_task(printable(doing), total=total))
