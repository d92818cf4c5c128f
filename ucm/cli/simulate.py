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
from ucm.planner.replays import Replays
from ucm.planner.tiers import TIERS, Tier
from ucm.planner.trial import Split, Trials, fewest
from ucm.report.terminal import print_json, progress


@click.command()
@click.option("--capacity-blocks", metavar="N", help="One tier, in host memory, of this many of the trace's blocks.")
@click.option("--gpu-size", metavar="SIZE", help="Each replica's room for KV in GPU memory.")
@click.option("--host-size", metavar="SIZE", help="Size of each host's tier in memory.")
@click.option("--disk-size", metavar="SIZE", help="Each host's space on disk, of which up to 85% holds live blocks.")
@click.option("--remote-size", metavar="SIZE", help="Size of a remote that all hosts share.")
@click.option("--config", metavar="FILE", help="Take sizes and policies from this settings file.")
@replay_flags(for_plans=False)
@json_flag
def simulate(capacity_blocks: str | None, as_json: bool, **flags: Any) -> None:
    """Replay a trace through replicas and tiers, with queues and the store's own policies.

    With no size, nothing is ever evicted. With no --replicas, it takes as many as keep up, on one host.
    """
    capacity = None if capacity_blocks is None else parse_count("--capacity-blocks", capacity_blocks)
    if capacity is not None and any(flags[f"{name}_size"] is not None for name in TIERS):
        raise click.UsageError("give either --capacity-blocks or the tiers' sizes")
    setup = read_setup(flags)
    with progress("Replaying") as advance, Replays(setup.deployment.traffic, advance) as replays:
        trials = Trials(setup.deployment, replays)
        result = simulation.simulate(trials, _split(trials, _tiers(setup, capacity)))
    notes = simulation_notes(setup.deployment, result)
    if flags["model"] is None:
        notes.insert(0, "No --model was given, so bytes and times are those of the assumed one.")
    if as_json:
        print_json(asdict(result) | setup.as_json() | {"notes": notes})
        return
    ratios = f"{result.block_hit_ratio:.1%} of blocks hit; {result.unlimited_block_hit_ratio:.1%} would with no limit."
    if result.useful_block_hit_ratio < result.block_hit_ratio:
        ratios += f" Only {result.useful_block_hit_ratio:.1%} hit and come sooner than if they were computed."
    details = tables.tier_table, tables.block_table, tables.spread_table, tables.latency_table
    show([setup.lines(result.fleet), [ratios], *(table(result) for table in details), [f"- {note}" for note in notes]])


def _split(trials: Trials, tiers: list[Tier]) -> Split:
    split, most = Split(1, tuple(tiers)), trials.deployment.replicas_per_host
    if replicas := trials.deployment.hardware.replicas:
        return split.on(replicas)
    enough = fewest(lambda count: trials.keeps_up(split.on(count).as_lru()), trials.replicas_for_work(split), most)
    return split.on(enough or most)


def _tiers(setup: Setup, capacity_blocks: int | None) -> list[Tier]:
    rules = setup.settings.rules(setup.deployment)
    sizes = {name: getattr(setup.settings, f"{name}_size") for name in TIERS}
    if capacity_blocks is not None or all(size is None for size in sizes.values()):
        blocks = setup.deployment.traffic.in_store.footprint_blocks if capacity_blocks is None else capacity_blocks
        tiers = [rules["host"].of_blocks(blocks)]
    else:
        tiers = [rules[name].of_size(size) for name, size in sizes.items() if size]
    if setup.settings.disk_write_budget and not any(tier.name == "disk" for tier in tiers):
        raise click.UsageError("--disk-write-budget needs --disk-size")
    for tier in tiers:
        if tier.size_bytes and not tier.cache.capacity_blocks:
            block = format_size(rules[tier.name].block_bytes)
            raise click.UsageError(f"{tier.name}_size of {format_size(tier.size_bytes)} holds no block of {block}")
    return [tier for tier in tiers if tier.cache.capacity_blocks]
