"""Generates the cases of each task from a seed. More cases leave the earlier ones as they were."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass

from ucm.evaluate import dialogs, look_alikes
from ucm.evaluate.cases import Case
from ucm.evaluate.needle import needle_case
from ucm.evaluate.passages import reference_passages

TASKS = ("needle", "perplexity", "dialog", "documents")
KINDS = {"dialog": dialogs.KINDS, "documents": look_alikes.KINDS}


@dataclass(frozen=True)
class Shape:
    cases: int
    seed: int
    context_tokens: int
    scored_tokens: int
    kinds: tuple[str, ...]
    turns: int
    styles: tuple[str, ...] = ("generated",)


def generated_cases(task: str, shape: Shape, count_tokens: Callable[[str], int]) -> dict[str, Case]:
    """By the name that an error gives each."""
    rngs = [random.Random(f"{shape.seed}/{number}") for number in range(shape.cases)]
    cases: list[Case] = []
    kinds = itertools.cycle(shape.kinds)
    if task == "needle":
        cases += [needle_case(rng, shape.context_tokens, count_tokens) for rng in rngs]
    elif task == "dialog":
        cases += [dialogs.dialog_case(rng, next(kinds), shape.turns) for rng in rngs]
    elif task == "documents":
        for rng, (style, kind) in zip(rngs, itertools.cycle(itertools.product(shape.styles, shape.kinds))):
            cases.append(look_alikes.documents_case(rng, kind, shape.context_tokens, count_tokens, style))
    else:
        cases += reference_passages(shape.seed, shape.cases, shape.context_tokens + shape.scored_tokens + 1)
    return {f"case {number}": case for number, case in enumerate(cases, 1)}
