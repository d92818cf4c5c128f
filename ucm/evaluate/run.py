"""Checks the cases against the model, then runs every setting on each."""

import sys
import time
from collections.abc import Sequence
from typing import Any

import click

from ucm.base.errors import InvalidArgumentError
from ucm.evaluate.cases import Case
from ucm.evaluate.contenders import Contender
from ucm.evaluate.measure import Outcome, measure
from ucm.evaluate.prompts import Encoder, Trial
from ucm.report.terminal import progress
from ucm.store.store import Store


def checked_trials(cases: dict[str, Case], encoder: Encoder, max_new_tokens: int) -> list[Trial]:
    limit = encoder.limit_tokens
    trials = []
    for place, case in cases.items():
        try:
            trials.append(encoder.trial(case))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{place}: {error}") from error
        tokens = max(probe.tokens + (max_new_tokens if probe.question else 0) for probe in trials[-1].probes)
        if tokens > limit:
            raise InvalidArgumentError(f"{place}: it needs {tokens:,} tokens, and the model takes {limit:,}")
    return trials


def run_trials(
    trials: Sequence[Trial],
    contenders: Sequence[Contender],
    model: Any,
    tokenizer: Any,
    store: Store,
    max_new_tokens: int,
) -> list[list[Outcome]]:
    """For each contender, its outcome of each trial. After Ctrl-C, of the trials that all had finished."""
    from ucm.connectors.hf import Runner

    plain = Runner(model, store)
    # All are made first, so that a setting that this model cannot take is refused before any work.
    runners = [plain.with_options(**each.runner_options) if each.runner_options else plain for each in contenders]
    finished: list[list[Outcome]] = []
    started_at = time.monotonic()
    try:
        with progress("Evaluating", len(trials) * len(runners)) as advance:
            # Trial by trial, so that the store needs room for one context only.
            for trial in trials:
                outcomes = []
                for outcome in measure(runners, trial, tokenizer, max_new_tokens):
                    outcomes.append(outcome)
                    advance(1)
                finished.append(outcomes)
                if not sys.stderr.isatty():
                    elapsed_s = time.monotonic() - started_at
                    click.echo(f"{len(finished)} of {len(trials)} cases after {elapsed_s:.0f} s", err=True)
    except KeyboardInterrupt:
        if not finished:
            raise
        click.echo(f"Interrupted after {len(finished)} of {len(trials)} cases.", err=True)
    return [list(outcomes) for outcomes in zip(*finished, strict=True)]
