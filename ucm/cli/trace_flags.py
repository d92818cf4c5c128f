"""The flags that say which requests to replay: trace files, or a generated workload."""

from collections.abc import Mapping
from typing import Any

import click

from ucm.planner.amounts import parse_amount
from ucm.planner.numbers import parse_count
from ucm.planner.traces import WORKLOADS, Trace, generate, read_trace
from ucm.planner.traces.clocks import UNITS_PER_SECOND
from ucm.planner.traces.trace import MAX_BLOCK_TOKENS, MAX_REQUESTS
from ucm.planner.traces.workloads import DEFAULT_BLOCK_TOKENS

_DEFAULT_REQUESTS = 5000

TRACE_FLAGS = [
    click.argument("traces", nargs=-1, metavar="[TRACE]..."),
    click.option("--tokenizer", metavar="MODEL", help="A folder or hub name, for a log of text.  [default: --model]"),
    click.option(
        "--time-unit",
        type=click.Choice(list(UNITS_PER_SECOND), False),
        help="Of a trace's times, where they do not tell it.",
    ),
    click.option("--workload", type=click.Choice(list(WORKLOADS), False), help="Generate traffic, with no trace."),
    click.option("--requests", metavar="N", help=f"Requests to generate.  [default: {_DEFAULT_REQUESTS}]"),
    click.option(
        "--requests-per-s", metavar="N", help="Their pace, or that of a log with no times.  [default: 2; 1 for agents]"
    ),
    click.option("--seed", metavar="N", help="Of the generated traffic.  [default: 0]"),
    click.option("--block-tokens", metavar="N", help="Block size of a workload, or of a trace that states none."),
]


def trace_name(flags: Mapping[str, Any]) -> str:
    return f"generated {flags['workload']} workload" if flags["workload"] else ", ".join(flags["traces"])


def trace_from(flags: Mapping[str, Any]) -> Trace:
    """`flags` has those of `TRACE_FLAGS`, and `model`."""
    if bool(flags["traces"]) == bool(flags["workload"]):
        raise click.UsageError("give either a trace, as files or a folder, or --workload")
    block_tokens = None
    if flags["block_tokens"] is not None:
        block_tokens = parse_count("--block-tokens", flags["block_tokens"], 1, MAX_BLOCK_TOKENS)
    rate = None if flags["requests_per_s"] is None else parse_amount("--requests-per-s", flags["requests_per_s"])
    if flags["traces"]:
        if flags["requests"] is not None or flags["seed"] is not None:
            raise click.UsageError("--requests and --seed are for --workload")
        tokenizer = flags["tokenizer"] or flags["model"]
        return read_trace(
            flags["traces"], block_tokens, tokenizer=tokenizer, time_unit=flags["time_unit"], requests_per_s=rate
        )
    if flags["tokenizer"] or flags["time_unit"]:
        raise click.UsageError("--tokenizer and --time-unit are for a trace")
    return generate(
        flags["workload"],
        parse_count("--requests", flags["requests"] or _DEFAULT_REQUESTS, 1, MAX_REQUESTS),
        parse_count("--seed", flags["seed"] or 0),
        requests_per_s=rate,
        block_tokens=block_tokens or DEFAULT_BLOCK_TOKENS,
    )
