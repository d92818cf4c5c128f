"""`ucm plan`."""

import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from ucm.cli.options import json_flag
from ucm.cli.replay_flags import read_setup, replay_flags, show
from ucm.planner import tables
from ucm.planner.amounts import parse_share
from ucm.planner.charts import plan_charts
from ucm.planner.html_report import html_report
from ucm.planner.notes import plan_notes, simulation_notes
from ucm.planner.plan import Planner
from ucm.planner.replays import Replays
from ucm.planner.settings_file import settings_text
from ucm.planner.target import Target
from ucm.planner.trial import Trials
from ucm.planner.verdict import verdict
from ucm.report.terminal import print_json, printable, progress

_OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


@click.command()
@click.option("--hit-rate-target", metavar="RATIO", help="The share of blocks to hit usefully, such as 0.3 or 30%.")
@click.option("--report-file", type=_OUTPUT, default="ucm-plan.html", help="Where to write the HTML report.")
@click.option("--settings-file", type=_OUTPUT, default="ucm-plan.toml", help="Where to write settings for `ucm serve`.")
@click.option(
    "--disk-path", multiple=True, metavar="FOLDER", default=["~/.cache/ucm/store"], help="For those settings."
)
@replay_flags(for_plans=True)
@json_flag
def plan(hit_rate_target: str | None, report_file: Path, settings_file: Path, as_json: bool, **flags: Any) -> None:
    """Say which tiers to buy, if any, and how many GPUs and dollars they save at the same latency.

    With --hit-rate-target, --ttft-target-s or both, it finds the cheapest way to meet that. The exit status is 1 if
    the target is out of reach; the plan is then for the best reachable figure.
    """
    hit_ratio = None if hit_rate_target is None else parse_share("--hit-rate-target", hit_rate_target)
    _check_outputs([report_file, settings_file], [*flags["traces"], *flags["hardware"], flags["model"]])
    setup = read_setup(flags)
    deployment = setup.deployment
    # The GPU tier is the engine's own prefix cache, and engines evict by LRU.
    settings = replace(setup.settings, gpu_policy=setup.settings.gpu_policy or "lru")
    rules = settings.rules(deployment)
    if any(tier.policy == "optimum" for tier in rules.values()):
        raise click.UsageError("the optimum knows the future, so no store can run it; see it with `ucm simulate`")

    with progress("Replaying") as advance, Replays(deployment.traffic, advance) as replays:
        trials = Trials(deployment, replays)
        made, chosen, baseline = Planner(trials, rules).plan(Target(hit_ratio, settings.ttft_target_s))
        charts = plan_charts(trials, made, chosen, baseline)
    lines = setup.lines(made.simulation.fleet)
    notes = [*plan_notes(deployment, made), *simulation_notes(deployment, made.simulation)]
    if hit_ratio is None and settings.ttft_target_s is None:
        notes.insert(0, "No target was given, so the plan keeps the P90 first token of a fleet with nothing bought.")
    notes = list(map(printable, notes))
    assumptions = tables.assumption_table(deployment, {name: printable(at) for name, at in setup.origins.items()})
    folders = [path if path.startswith("~") else os.path.abspath(path) for path in flags["disk_path"]]
    toml = settings_text(made, settings, folders, deployment.prefill_tokens_per_s)
    _write(settings_file, toml)
    _write(report_file, html_report(made, lines, charts, notes, assumptions, toml))

    if as_json:
        files = {"report_file": str(report_file), "settings_file": str(settings_file)}
        print_json(asdict(made) | setup.as_json() | files | {"notes": notes})
    else:
        show(
            [
                [verdict(made)],
                tables.headline_table(made),
                lines,
                tables.comparison_table(made),
                tables.tier_table(made.simulation, made.monthly_cost_by_tier),
                tables.break_even_table(made),
                [f"- {note}" for note in notes],
                [f"The plots and all assumptions: {report_file}", f"The settings: ucm serve --config {settings_file}"],
            ]
        )
    sys.exit(0 if made.target_met else 1)


def _check_outputs(outputs: list[Path], inputs: list[str]) -> None:
    """Before the replays, which take a while."""
    taken = {os.path.realpath(path) for path in inputs}
    for path in outputs:
        if os.path.realpath(path) in taken:
            raise click.UsageError(f"{printable(str(path))} would be overwritten; give each file a name of its own")
        taken.add(os.path.realpath(path))
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise click.UsageError(f"{printable(str(path.parent))} is not a folder that can be written")


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="replace")
