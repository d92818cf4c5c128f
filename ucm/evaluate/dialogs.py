"""Scripted conversations whose topic changes. Both sides are given, so every setting reads the same tokens.

Each turn states one fact, and the next turn opens by referring to it. It is asked about one turn after that:
always equally far back, so a change in accuracy from turn to turn is the setting's and not the task's.
"""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

from ucm.evaluate import topics
from ucm.evaluate.cases import Dialog, Question, Turn
from ucm.evaluate.topics import Topic

KINDS = ("shift", "drift", "mixed", "return")
MIN_TURNS, MAX_TURNS = 4, 24  # for each half of a dialog; a topic has things for two halves

_ASKED_AFTER_TURNS = 2
_ADVICE_SENTENCES = 3  # puts the last mention some 160 tokens back, beyond the recent half of a cap of 256


@dataclass(frozen=True)
class _Fact:
    opening: str  # "the tent comes from"
    value: str
    asked_as: str

    def __str__(self) -> str:
        return f"{self.opening} {self.value}"

    def question(self) -> Question:
        return Question(self.asked_as, (self.value,), self.opening.capitalize(), answer_leads=True)


def dialog_case(rng: random.Random, kind: str, half_turns: int) -> Dialog:
    chosen = rng.sample(topics.TOPICS, 3)
    order, shift_at = _schedule(rng, kind, half_turns, chosen)
    facts = list(_facts(rng, order))
    early = rng.sample(facts[:half_turns], half_turns)
    turns = []
    for number, topic in enumerate(order):
        source = number - _ASKED_AFTER_TURNS
        if kind == "return":
            asked = [early.pop()] if number >= shift_at else []
        else:
            is_asked = source >= half_turns and (kind == "mixed" or order[source] is chosen[1])
            asked = [facts[source]] if is_asked else []
        user = [rng.choice(topics.RECALLS).format(facts[number - 1])] if number else []
        if not number or topic is not order[number - 1]:
            user.append(rng.choice(topics.CHANGES).format(topic.name))
        user += [rng.choice(topics.STATEMENTS).format(facts[number]), rng.choice(topic.requests)]
        reply = [rng.choice(topics.RECEIPTS).format(facts[number]), *rng.sample(topic.advice, _ADVICE_SENTENCES)]
        questions = tuple(fact.question() for fact in asked)
        turns.append(Turn(" ".join(user), " ".join(reply), questions, shifts=number == shift_at and kind != "mixed"))
    return Dialog(tuple(turns), kind)


def _schedule(rng: random.Random, kind: str, half_turns: int, chosen: list[Topic]) -> tuple[list[Topic], int]:
    """The topic of each turn, and the turn at which the last change begins."""
    old, new, _ = chosen
    if kind == "mixed":
        return [rng.choice(chosen) for _ in range(2 * half_turns)], half_turns
    if kind == "return":
        away_turns = half_turns // 2
        return [old] * half_turns + [new] * away_turns + [old] * (half_turns - away_turns), half_turns + away_turns
    if kind == "drift":
        later = [new if rng.random() < (turn + 1) / half_turns else old for turn in range(1, half_turns)]
        return [old] * half_turns + [new, *later], half_turns
    return [old] * half_turns + [new] * half_turns, half_turns


def _facts(rng: random.Random, order: list[Topic]) -> Iterator[_Fact]:
    things = {topic: _things(rng, topic) for topic in dict.fromkeys(order)}
    values = {trait: itertools.cycle(rng.sample(trait.values, len(trait.values))) for trait in topics.TRAITS}
    traits = itertools.cycle(rng.sample(topics.TRAITS, len(topics.TRAITS)))
    for topic, trait in zip(order, traits, strict=False):
        thing = next(things[topic])
        yield _Fact(f"the {thing} {trait.verb}", next(values[trait]), trait.question.format(thing))


def _things(rng: random.Random, topic: Topic) -> Iterator[str]:
    names = rng.sample(topic.things, len(topic.things))
    return (qualifier + name for qualifier in ("", "spare ", "rented ", "smaller ") for name in names)
