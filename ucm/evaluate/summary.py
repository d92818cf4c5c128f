"""From the outcomes of all trials to the figures of each setting. The control comes first in every list."""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ucm.evaluate.contenders import Contender
from ucm.evaluate.intervals import Estimate, proportion, ratio
from ucm.evaluate.measure import Outcome
from ucm.evaluate.prompts import Trial


@dataclass(frozen=True)
class Tally:
    right: int
    asked: int


@dataclass(frozen=True)
class KindFigures:
    accuracy: Estimate
    by_turns_since_shift: dict[int, Tally]
    adapted_at_turn: int | None


@dataclass(frozen=True)
class Figures:
    name: str
    family: str
    query_agnostic: bool | None
    quality: Estimate  # accuracy or perplexity
    share_of_control: Estimate | None  # the quality over the control's; None if that answered nothing
    kv_bytes: int  # the mean over cases
    bytes_share_of_control: float
    kinds: dict[str, KindFigures]
    cases: Sequence[Outcome]
    keep: float | None
    measures: dict[str, float]  # means over cases


@dataclass(frozen=True)
class Difference:
    name: str
    minus: str
    accuracy: Estimate


def summarize(
    contenders: Sequence[Contender],
    trials: Sequence[Trial],
    outcomes: Sequence[Sequence[Outcome]],
    adapted_share: float,
) -> list[Figures]:
    figures, control = [], outcomes[0]
    for contender, own in zip(contenders, outcomes, strict=True):
        if trials[0].probes[0].question:
            quality, kinds = _accuracy(own), _kinds(trials, own, control, adapted_share)
            share = ratio(_scores(own), _scores(control)).mapped(_at_least_zero) if any(_scores(control)) else None
        else:
            quality, kinds = ratio(_scores(own), _counts(own)).mapped(_exp), {}
            share = _paired_difference(own, control).mapped(_exp)
        kv_bytes = _mean_bytes(own)
        names = contender.name, contender.family, contender.is_query_agnostic
        sizes = round(kv_bytes), kv_bytes / _mean_bytes(control)
        figures.append(Figures(*names, quality, share, *sizes, kinds, own, contender.keep, _mean_measures(own)))
    return figures


def differences(figures: Sequence[Figures]) -> list[Difference]:
    """Paired by case, which tells two settings apart when their own intervals still overlap."""
    pairs = itertools.combinations(figures[1:], 2)
    return [Difference(one.name, other.name, _paired_difference(one.cases, other.cases)) for one, other in pairs]


def adapted_at_turn(own: dict[int, Tally], control: dict[int, Tally], share: float) -> int | None:
    """The first turn from which every turn has that share of the control's right answers."""
    telling = sorted((turn for turn in control if control[turn].right), reverse=True)
    return min(itertools.takewhile(lambda turn: own[turn].right >= share * control[turn].right, telling), default=None)


def _kinds(
    trials: Sequence[Trial], own: Sequence[Outcome], control: Sequence[Outcome], adapted_share: float
) -> dict[str, KindFigures]:
    kinds = {}
    for kind in dict.fromkeys(trial.kind for trial in trials):
        numbers = [number for number, trial in enumerate(trials) if trial.kind == kind]
        turns, control_turns = (_by_turn([(trials[n], each[n]) for n in numbers]) for each in (own, control))
        adapted = adapted_at_turn(turns, control_turns, adapted_share)
        kinds[kind] = KindFigures(_accuracy([own[number] for number in numbers]), turns, adapted)
    return kinds


def _by_turn(runs: Sequence[tuple[Trial, Outcome]]) -> dict[int, Tally]:
    scores = collections.defaultdict(list)
    for trial, outcome in runs:
        for probe, score in zip(trial.probes, outcome.scores, strict=True):
            if probe.turns_since_shift:
                scores[probe.turns_since_shift].append(score)
    return {turn: Tally(round(sum(scores[turn])), len(scores[turn])) for turn in sorted(scores)}


def _paired_difference(own: Sequence[Outcome], other: Sequence[Outcome]) -> Estimate:
    return ratio([mine - theirs for mine, theirs in zip(_scores(own), _scores(other), strict=True)], _counts(own))


def _accuracy(outcomes: Sequence[Outcome]) -> Estimate:
    return proportion(_scores(outcomes), _counts(outcomes))


def _scores(outcomes: Sequence[Outcome]) -> list[float]:
    return [sum(outcome.scores) for outcome in outcomes]


def _counts(outcomes: Sequence[Outcome]) -> list[int]:
    return [sum(outcome.counts) for outcome in outcomes]


def _mean_bytes(outcomes: Sequence[Outcome]) -> float:
    return statistics.fmean(outcome.kv_bytes for outcome in outcomes)


def _mean_measures(outcomes: Sequence[Outcome]) -> dict[str, float]:
    names = dict.fromkeys(name for outcome in outcomes for name in outcome.measures)
    return {name: statistics.fmean(each.measures[name] for each in outcomes if name in each.measures) for name in names}


def _at_least_zero(value: float) -> float:
    return max(value, 0.0)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # a float overflows soon after
