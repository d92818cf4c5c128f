"""What `ucm simulate` and `ucm plan` share: the flags for a trace, a model, hardware and policies."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import click

from ucm.base.codec import FORMATS
from ucm.cli.options import Command
from ucm.cli.trace_flags import TRACE_FLAGS, trace_from, trace_name
from ucm.planner.deployment import Deployment, Engine, assumed_model
from ucm.planner.fleet import Fleet
from ucm.planner.hardware import PRESETS, Hardware, read_hardware
from ucm.planner.models import read_model
from ucm.planner.models.shape import KV_DTYPE_BITS, kv_dtype_name
from ucm.planner.numbers import parse_count
from ucm.planner.replay import POLICY_NAMES
from ucm.planner.tables import setup_lines
from ucm.planner.tier_settings import TierSettings, read_tier_settings
from ucm.report.table import Table
from ucm.report.terminal import print_table, printable

_MOST_DRAFT_LAYERS = 64
_METAVARS = {"bytes_per_s": "RATE", "tokens_per_s": "N", "_s": "SECONDS", "_size": "SIZE", "times": "LIST"}
_METAVARS |= {"accelerator": "NAME", "routing": "NAME"}


def replay_flags(for_plans: bool) -> Callable[[Command], Command]:
    flags = [
        *TRACE_FLAGS,
        click.option("--model", metavar="CONFIG", required=for_plans, help="A config.json, a folder or a hub name."),
        click.option("--kv-dtype", default="bf16", metavar="DTYPE", help=f"One of {', '.join(KV_DTYPE_BITS)}."),
        click.option("--codec", type=click.Choice(list(FORMATS), False), help="The connector's lossy codec."),
        click.option(
            "--draft-layers", default="0", metavar="N", help="Of an EAGLE or MTP head, whose KV is stored too."
        ),
        click.option(
            "--answers-return/--no-answers-return",
            default=None,
            help="Whether a chat's prompts repeat its answers token for token.  [default: only in a --workload]",
        ),
        click.option("--policy", metavar="NAME", help=f"One of {', '.join(POLICY_NAMES)}.  [default: auto]"),
        click.option("--gpu-policy", metavar="NAME", help="For the GPU tier." + for_plans * "  [default: lru]"),
        click.option("--host-policy", metavar="NAME", help="For the host tier."),
        click.option("--disk-policy", metavar="NAME", help="For the disk tier."),
        click.option("--disk-write-budget", metavar="SIZE", help="Most bytes to write to disk in a day."),
        click.option("--ttft-target-s", metavar="SECONDS", help="The P90 TTFT to aim for; it also sets t-lru."),
        click.option(
            "--hardware",
            multiple=True,
            metavar="NAME|FILE",
            help=f"A TOML file of the flags below, the output of `ucm bench --json`, or one of {', '.join(PRESETS)}. "
            "May be repeated; later ones win.",
        ),
    ]
    for assumption in fields(Hardware):
        if for_plans or not assumption.metadata["for_plans"]:
            metavar = next((word for end, word in _METAVARS.items() if assumption.name.endswith(end)), "N")
            flag = "--" + assumption.name.replace("_", "-")
            flags.append(click.option(flag, metavar=metavar, help=assumption.metadata["meaning"]))

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


@dataclass(frozen=True)
class Setup:
    trace_name: str
    deployment: Deployment
    settings: TierSettings
    origins: dict[str, str]  # of the assumptions that are no defaults

    def lines(self, fleet: Fleet) -> list[str]:
        return [printable(line) for line in setup_lines(self.deployment, self.trace_name, fleet)]

    def as_json(self) -> dict[str, object]:
        deployment, trace = self.deployment, self.deployment.trace
        facts = ("requests", "duration_s", "block_tokens", "distinct_blocks")
        return {
            "trace": {"name": self.trace_name, **{name: getattr(trace, name) for name in facts}},
            "model": {
                "name": deployment.model.name,
                **asdict(deployment.engine),
                "block_bytes": deployment.block_bytes,
            },
            "assumptions": asdict(deployment.hardware),
        }


def read_setup(flags: Mapping[str, Any]) -> Setup:
    """The trace comes last, so that a slip in a flag shows before a long read."""
    settings = read_tier_settings(
        {field.name: flags.get(field.name) for field in fields(TierSettings)}, flags.get("config")
    )
    given = {field.name: flags.get(field.name) for field in fields(Hardware)}
    hardware, origins = read_hardware(
        flags["hardware"], given | {"prefill_tokens_per_s": settings.prefill_tokens_per_s}
    )
    engine = Engine(
        kv_dtype_name(flags["kv_dtype"]),
        flags["codec"],
        parse_count("--draft-layers", flags["draft_layers"], high=_MOST_DRAFT_LAYERS),
        bool(flags["workload"]) if flags["answers_return"] is None else flags["answers_return"],
    )
    model = assumed_model() if flags["model"] is None else read_model(flags["model"])
    return Setup(trace_name(flags), Deployment(model, engine, hardware, trace_from(flags)), settings, origins)


def show(parts: Iterable[Table | list[str]]) -> None:
    """Tables and runs of lines, with an empty line between them."""
    for number, part in enumerate(part for part in parts if (part.rows if isinstance(part, Table) else part)):
        if number:
            click.echo()
        if isinstance(part, Table):
            print_table(part.headings, part.rows)
        else:
            click.echo("\n".join(map(printable, part)))
