"""Documents that look alike, each with one fact."""

import random
from collections.abc import Callable

from ucm.cli.evaluate.cases import Question, Reading
from ucm.cli.evaluate.needle import filler, owners_and_numbers, prose, secret_number

KINDS = ("look-alike", "two-documents")


def documents_case(rng: random.Random, kind: str, context_tokens: int, count_tokens: Callable[[str], int]) -> Reading:
    owners, numbers = owners_and_numbers(rng)
    facts, questions = zip(*map(secret_number, owners, numbers), strict=True)
    if kind == "two-documents":
        questions = tuple(_about_both(owners, numbers, first, first - 1) for first in range(len(owners)))
    documents = []
    for fact in facts:
        sentences = filler(rng, context_tokens // len(facts) - count_tokens(fact), count_tokens)
        sentences.insert(rng.randint(0, len(sentences)), fact)
        documents.append(prose(sentences))
    rng.shuffle(documents)
    return Reading(tuple(documents), questions, kind)


def _about_both(owners: list[str], numbers: list[str], first: int, second: int) -> Question:
    both = f"the secret numbers of the {owners[first]} and the {owners[second]}"
    return Question(f"What are {both}?", (f"{numbers[first]} and {numbers[second]}",), f"{both.capitalize()} are", True)
