"""`ucm eval`."""

import itertools
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ucm.base.settings import Settings
from ucm.base.sizes import parse_size
from ucm.cli.options import json_flag, model_flags
from ucm.cli.replay_flags import show
from ucm.connectors import models
from ucm.evaluate import dialogs, look_alikes, picture, report
from ucm.evaluate.contenders import CONTROL, compressing, reusing, sparse
from ucm.evaluate.data_file import read_cases
from ucm.evaluate.prompts import Encoder
from ucm.evaluate.run import checked_trials, run_trials
from ucm.evaluate.summary import differences, summarize
from ucm.evaluate.tasks import KINDS, TASKS, Shape, generated_cases
from ucm.planner.amounts import parse_share
from ucm.report.table import Table
from ucm.report.terminal import print_json, printable
from ucm.store.store import Store

_DEFAULT_CASES = 25
_DEFAULT_CONTEXT_TOKENS, _CONTEXT_TOKENS = 1100, {"documents": 2000}
_EXIT_INTERRUPTED = 130
_TOKENS = click.IntRange(1, 1 << 20)
# Where a flag has an effect: on generated cases, and on those of --data.
_TASKS_BY_FLAG = {
    "kinds": ([*KINDS], []),
    "turns": (["dialog"], []),
    "styles": (["documents"], []),
    "context_tokens": (["needle", "documents", "perplexity"], ["perplexity"]),
    "scored_tokens": (["perplexity"], ["perplexity"]),
}


@click.command("eval")
@click.argument("task", type=click.Choice(TASKS))
@click.option(
    "--compress", multiple=True, metavar="SETTING", help='Such as "keydiff,ratio=0.5". It may be given several times.'
)
@click.option("--ratios", metavar="R,R...", help="Run each method that has no ratio or cap at each of these.")
@click.option(
    "--sparse", multiple=True, metavar="SETTING", help='Such as "gsa,keep=0.25". It may be given several times.'
)
@click.option("--keeps", metavar="K,K...", help="Run each --sparse that has no keep at each of these.")
@click.option(
    "--reuse", multiple=True, metavar="SETTING", help='Such as "adaptive,recompute=0.3". It may be given several times.'
)
@click.option(
    "--recomputes", metavar="R,R...", help="Run each --reuse that takes a share, and has none, at each of these."
)
@click.option("--data", type=click.Path(path_type=Path, readable=False), metavar="FILE", help="Cases as JSON Lines.")
@click.option(
    "--cases",
    type=click.IntRange(1, 100_000),
    show_default=f"{_DEFAULT_CASES}, or all of --data",
    help="Texts or dialogs.",
)
@click.option("--seed", default=0, help="Of the generated cases.")
@click.option(
    "--context-tokens",
    type=_TOKENS,
    show_default="1100, or 2000 for documents",
    help="Of a case, or before the scored tokens.",
)
@click.option("--scored-tokens", default=256, type=_TOKENS, help="Of each window, for perplexity.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    type=click.Choice([*itertools.chain(*KINDS.values())]),
    show_default="all",
    help="Of the dialogs or documents.",
)
@click.option(
    "--prose",
    "styles",
    multiple=True,
    default=["generated"],
    type=click.Choice([*look_alikes.PROSES]),
    help="Of the documents. It may be given several times.",
)
@click.option(
    "--turns", default=8, type=click.IntRange(dialogs.MIN_TURNS, dialogs.MAX_TURNS), help="In each half of a dialog."
)
@click.option("--adapted-share", default="50%", metavar="RATIO", help="Of the control's answers, to count as adapted.")
@click.option("--max-new-tokens", default=32, type=_TOKENS, help="Of a reply that is still undecided.")
@click.option("--store-size", default="1GiB", metavar="SIZE", help="Host memory for contexts between their questions.")
@click.option("--plot", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="A .html or .svg file.")
@model_flags
@json_flag
def evaluate(task: str, data: Path | None, plot: Path | None, model: str, as_json: bool, **flags: Any) -> None:
    """Measure quality against cost for each --compress, --sparse or --reuse setting, beside the exact control.

    Ctrl-C reports the cases that are finished.
    """
    _check_flags(task, data)
    if plot:
        _check_plot(plot, data)
    ratios, keeps, recomputes = (
        [parse_share(f"--{name}", each) for each in flags[name].split(",")] if flags[name] else []
        for name in ("ratios", "keeps", "recomputes")
    )
    adapted_share = parse_share("--adapted-share", flags["adapted_share"])
    # Loads always, so that a run does not depend on what the store has timed.
    settings = Settings(host_size=parse_size("--store-size", flags["store_size"]), load_when="always")
    cases = dict(itertools.islice(read_cases(data, task).items(), flags["cases"])) if data else {}
    contenders = [CONTROL, *compressing(flags["compress"], ratios), *sparse(flags["sparse"], keeps)]
    contenders += reusing(flags["reuse"], recomputes)

    with Store(settings) as store:
        tokenizer = models.load_tokenizer(model)
        sizes = flags["context_tokens"] or _CONTEXT_TOKENS.get(task, _DEFAULT_CONTEXT_TOKENS), flags["scored_tokens"]
        if not data:
            kinds = flags["kinds"] or KINDS.get(task, ())
            shape = Shape(
                flags["cases"] or _DEFAULT_CASES, flags["seed"], *sizes, kinds, flags["turns"], flags["styles"]
            )
            cases = generated_cases(task, shape, lambda text: len(tokenizer.tokenize(text)))
        loaded = models.load_model(model, flags["device"], flags["dtype"])
        trials = checked_trials(cases, Encoder(tokenizer, *sizes, models.most_tokens(loaded)), flags["max_new_tokens"])
        outcomes = run_trials(trials, contenders, loaded, tokenizer, store, flags["max_new_tokens"])

    trials = trials[: len(outcomes[0])]
    figures, facts = summarize(contenders, trials, outcomes, adapted_share), report.workload(trials)
    source = f"from {data}" if data else f"generated from seed {flags['seed']}"
    setup = report.setup_lines(task, f"{model} ({flags['dtype']}, {flags['device']})", source, facts)
    tables = report.tables(task, figures)
    if as_json:
        about = {"task": task, "model": model, "dtype": flags["dtype"], "device": flags["device"], "source": source}
        pairs = [] if task == "perplexity" else differences(figures)
        print_json(about | facts | {"settings": [*map(asdict, figures)], "differences": [*map(asdict, pairs)]})
    else:
        titled: list[list[list[str] | Table]] = [[[table.title], table] for table in tables[1:]]
        show([setup, tables[0], *itertools.chain.from_iterable(titled)])
    if plot:  # last, so that a full disk does not cost the figures
        is_svg = plot.suffix.lower() == ".svg"
        text = picture.svg_file(task, figures) if is_svg else picture.html_page(task, figures, setup, tables)
        plot.write_text(text, encoding="utf-8")
    if len(trials) < len(cases):
        sys.exit(_EXIT_INTERRUPTED)


def _check_flags(task: str, data: Path | None) -> None:
    context = click.get_current_context()
    for flag in context.command.params:
        is_given = flag.name and context.get_parameter_source(flag.name) is ParameterSource.COMMANDLINE
        if is_given and flag.name in _TASKS_BY_FLAG and task not in _TASKS_BY_FLAG[flag.name][bool(data)]:
            raise click.UsageError(f"{flag.opts[0]} does not apply to {task}{' with --data' if data else ''}")
    if foreign := [kind for kind in context.params["kinds"] if kind not in KINDS[task]]:
        raise click.UsageError(f"--kind {foreign[0]} does not apply to {task}")


def _check_plot(plot: Path, data: Path | None) -> None:
    if plot.suffix.lower() not in (".html", ".htm", ".svg"):
        raise click.UsageError("--plot must end in .html or .svg")
    if data and os.path.realpath(plot) == os.path.realpath(data):
        raise click.UsageError("--plot would overwrite --data")
    if not (plot.parent.is_dir() and os.access(plot.parent, os.W_OK)):
        raise click.UsageError(f"{printable(str(plot.parent))} is not a folder that can be written")
