"""The `ucm` command. Subcommands import torch only when they run, so the others start at once."""

import io
import logging
import sys

import click

from ucm.base.errors import UCMError
from ucm.base.version import VERSION
from ucm.cli.bench import bench
from ucm.cli.configure import configure
from ucm.cli.demo import demo
from ucm.cli.doctor import doctor
from ucm.cli.draft import draft
from ucm.cli.evaluate import evaluate
from ucm.cli.explain import explain
from ucm.cli.generate import generate
from ucm.cli.plan import plan
from ucm.cli.serve import serve
from ucm.cli.simulate import simulate
from ucm.cli.size import size
from ucm.cli.upkeep import check, clear, stat
from ucm.cli.warm import warm
from ucm.report.terminal import printable

_EXIT_ERROR = 2  # as for a wrong flag; 1 is a finding, such as damage


@click.group(
    commands=[
        demo,
        generate,
        warm,
        draft,
        evaluate,
        serve,
        configure,
        stat,
        explain,
        check,
        clear,
        doctor,
        bench,
        size,
        simulate,
        plan,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(VERSION, prog_name="ucm")
def ucm() -> None:
    """A tiered KV cache for LLM inference."""


def main() -> None:
    logging.basicConfig(format="%(levelname)s: %(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or an answer may not fit the locale
    try:
        ucm(prog_name="ucm")
    except (UCMError, OSError) as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(_EXIT_ERROR)
