"""`ucm simulate`."""

from dataclasses import asdict
from typing import Any

import click

from ucm.base.sizes import format_size
from ucm.cli.options import json_flag
from ucm.cli.replay_flags import Setup, read_setup, replay_flags, show
from ucm.planner import simulation, tables
from ucm.planner.notes import simulation_notes
from ucm.planner.numbers import parse_count
from ucm.planner.tiers import TIERS, Replays, Tier
from ucm.report.terminal import print_json, progress


@click.command()
@click.option("--capacity-blocks", metavar="N", help="One tier, in host memory, of this many of the trace's blocks.")
@click.option("--gpu-size", metavar="SIZE", help="Size of the tier in GPU memory.")
@click.option("--host-size", metavar="SIZE", help="Size of the tier in host memory.")
@click.option("--disk-size", metavar="SIZE", help="Space on disk, of which 85% holds live blocks.")
@click.option("--config", metavar="FILE", help="Take sizes and policies from this settings file.")
@replay_flags(for_plans=False)
@json_flag
def simulate(capacity_blocks: str | None, as_json: bool, **flags: Any) -> None:
    """Replay a trace through tiers, with the store's own policies. With no size, nothing is ever evicted.

    TRACE is a file or a folder in the format of Mooncake, Bailian or WEKA, or the store's own recording.
    """
    capacity = None if capacity_blocks is None else parse_count("--capacity-blocks", capacity_blocks)
    if capacity is not None and any(flags[f"{name}_size"] is not None for name in TIERS):
        raise click.UsageError("give either --capacity-blocks or the tiers' sizes")
    setup = read_setup(flags)
    with progress("Replaying") as advance, Replays(setup.deployment.trace, advance) as replays:
        result = simulation.simulate(setup.deployment, replays, _tiers(setup, replays, capacity))
    notes = simulation_notes(setup.deployment, replays, result)
    if flags["model"] is None:
        notes.insert(0, "No --model was given, so bytes and times are those of the assumed one.")
    if as_json:
        print_json(asdict(result) | setup.as_json() | {"notes": notes})
        return
    ratios = f"{result.block_hit_ratio:.1%} of blocks hit; {result.unlimited_block_hit_ratio:.1%} would with no limit."
    details = tables.tier_table, tables.block_table, tables.spread_table, tables.latency_table
    show([setup.lines, [ratios], *(table(result) for table in details), [f"- {note}" for note in notes]])


def _tiers(setup: Setup, replays: Replays, capacity_blocks: int | None) -> list[Tier]:
    rules = setup.settings.rules(setup.deployment)
    sizes = {name: getattr(setup.settings, f"{name}_size") for name in TIERS}
    if capacity_blocks is not None or all(size is None for size in sizes.values()):
        blocks = replays.footprint_blocks if capacity_blocks is None else capacity_blocks
        tiers = [rules["host"].of_blocks(blocks)]
    else:
        tiers = [rules[name].of_size(size) for name, size in sizes.items() if size]
    if setup.settings.disk_write_budget and not any(tier.name == "disk" for tier in tiers):
        raise click.UsageError("--disk-write-budget needs --disk-size")
    for tier in tiers:
        if tier.size_bytes and not tier.cache.capacity_blocks:
            block = format_size(setup.deployment.block_bytes)
            raise click.UsageError(f"{tier.name}_size of {format_size(tier.size_bytes)} holds no block of {block}")
    return [tier for tier in tiers if tier.cache.capacity_blocks]
