"""Documents that look alike, each with one fact, in a shuffled order."""

import random
from collections.abc import Callable

from ucm.evaluate.cases import Question, Reading
from ucm.evaluate.needle import filler, owners_and_numbers, prose, secret_number
from ucm.evaluate.passages import reference_sentences

KINDS = ("look-alike", "two-documents")
PROSES = {"generated": filler, "reference": reference_sentences}

_VALUES = {
    "password": ["mango", "velvet", "tulip", "falcon", "pepper", "violin", "comet", "walnut"],
    "secret number": [*map(str, range(1000, 10_000))],
    "home town": ["Lisbon", "Oslo", "Cairo", "Dublin", "Madrid", "Vienna", "Boston", "Sydney"],
    "favorite color": ["purple", "orange", "yellow", "green", "pink", "blue"],
}

_Facts = tuple[tuple[str, ...], tuple[Question, ...]]


def documents_case(
    rng: random.Random, kind: str, context_tokens: int, count_tokens: Callable[[str], int], style: str = "generated"
) -> Reading:
    facts, questions = _of_one_form(rng) if kind == "look-alike" else _asked_in_pairs(rng)
    documents = []
    for fact in facts:
        sentences = PROSES[style](rng, context_tokens // len(facts) - count_tokens(fact), count_tokens)
        sentences.insert(rng.randint(0, len(sentences)), fact)
        documents.append(prose(sentences))
    rng.shuffle(documents)
    return Reading(tuple(documents), questions, kind)


def _of_one_form(rng: random.Random) -> _Facts:
    facts, questions = zip(*map(secret_number, *owners_and_numbers(rng)), strict=True)
    return facts, questions


def _asked_in_pairs(rng: random.Random) -> _Facts:
    values = {name: rng.choice(_VALUES[name]) for name in rng.sample([*_VALUES], len(_VALUES))}
    names = [*values]
    questions = (
        Question(
            f"What are the {first} and the {second} of the captain?",
            (values[first], values[second]),
            f"The {first} of the captain is",
            needs_all=True,
        )
        for first, second in zip(names, [*names[1:], names[0]], strict=True)
    )
    return tuple(f"The {name} of the captain is {value}." for name, value in values.items()), tuple(questions)
