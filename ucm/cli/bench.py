"""`ucm bench`."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import click

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.base.sizes import MIB, format_size, parse_size
from ucm.bench.figures import Figure, Job, PartUnavailableError
from ucm.cli.options import json_flag, model_flags, scratch_folder, setting_flags
from ucm.connectors import models
from ucm.report.terminal import print_json, print_table, printable, progress
from ucm.storage_backends.memory import available_bytes

_PARTS = ("host", "disk", "gpu", "contention", "lookup", "memory", "daemon", "model", "sparse-layer", "sparse-model")
_SIZE_MULTIPLE_BYTES = 8 * MIB
_COPIES_IN_MEMORY = 4  # the pages, the arena, and both sides of memcpy


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS), metavar="[PART]...")
@click.option("--size", default="1GiB", help="Bytes to move in each trial.")
@click.option("--rounds", default=3, type=click.IntRange(1, 1000), help="Each figure is a median over these.")
@model_flags
@click.option("--context-tokens", default=4096, type=click.IntRange(16, 1 << 20))
@click.option("--question-tokens", default=32, type=click.IntRange(1, 1 << 20))
@json_flag
@setting_flags
def bench(settings: Settings, parts: tuple[str, ...], size: str, as_json: bool, **choices: Any) -> None:
    """Measure this machine, each figure beside its limit.

    PART is host, disk, gpu, contention, lookup, memory, daemon, model, sparse-layer or sparse-model.
    It works in a scratch folder inside each --disk-path, or in ~/.cache/ucm, and sets the tiers' sizes itself.
    """
    total_bytes = _checked_size(size)
    models.check_device(choices["device"])
    figures: list[Figure] = []
    skipped: dict[str, str] = {}
    with contextlib.ExitStack() as scratch:
        folders = [scratch.enter_context(scratch_folder(path)) / "store" for path in settings.disk_path or [None]]
        job = Job(settings, folders, total_bytes, **choices)
        for part, (measure, count) in _measures().items():
            if part in (parts or _PARTS):
                try:
                    with progress(f"Measuring: {part}", count) as advance:
                        for figure in measure(job):
                            figures.append(figure)
                            advance(1)
                except (models.ModelUnavailableError, PartUnavailableError) as error:
                    if parts:
                        raise
                    skipped[part] = str(error)
    _report(figures, skipped, as_json)


def _measures() -> dict[str, tuple[Callable[[Job], Iterator[Figure]], int | None]]:
    """Each part, and its number of figures if they come one by one."""
    from ucm.bench import contention, daemon, first_token, footprint, gpu, lookup, sparse, transfers

    return {
        "host": (transfers.host, 7),
        "disk": (transfers.disk, 8),
        "gpu": (gpu.gpu, 6),
        "contention": (contention.contention, 6),
        "lookup": (lookup.lookup, None),
        "memory": (footprint.memory, 2),
        "daemon": (daemon.daemon, 8),
        "model": (first_token.model, None),
        "sparse-layer": (sparse.layer, None),
        "sparse-model": (sparse.model, None),
    }


def _checked_size(size: str) -> int:
    total_bytes = parse_size("--size", size) // _SIZE_MULTIPLE_BYTES * _SIZE_MULTIPLE_BYTES
    most_bytes = available_bytes() // _COPIES_IN_MEMORY
    if not 0 < total_bytes <= most_bytes:
        sizes = f"{format_size(_SIZE_MULTIPLE_BYTES)} to {format_size(most_bytes)}"
        raise InvalidArgumentError(f"--size must be from {sizes}, a quarter of the free memory, not {size}")
    return total_bytes


def _report(figures: list[Figure], skipped: dict[str, str], as_json: bool) -> None:
    if as_json:
        machine = {"platform": platform.platform(), "cores": len(os.sched_getaffinity(0))}
        listed = [asdict(f) | {"ratio": f.ratio, "meets_target": f.meets_target} for f in figures]
        print_json({"machine": machine, "figures": listed, "skipped": skipped})
        return
    print_table(["Figure", "UCM", "Beside", "Ratio", "Target"], map(_row, figures))
    for part, reason in skipped.items():
        click.echo(f"Skipped {part}: {printable(reason)}")


def _row(figure: Figure) -> list[str]:
    def amount(value: float) -> str:
        return f"{value:,.0f} {figure.unit}" if value >= 100 else f"{value:.3g} {figure.unit}"

    if figure.baseline is None:
        return [figure.name, amount(figure.value), "", "", ""]
    target = f">= {figure.at_least:g}" if figure.at_least else f"<= {figure.at_most or 0:g}"
    verdict = {True: f"{target}, met", False: f"{target}, MISSED", None: ""}[figure.meets_target]
    beside = f"{amount(figure.baseline)}, {figure.baseline_name}"
    return [figure.name, amount(figure.value), beside, f"{figure.ratio:.2f}", verdict]
