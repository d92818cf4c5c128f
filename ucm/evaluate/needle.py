"""Numbers hidden in prose."""

import random
from collections.abc import Callable

from ucm.evaluate.cases import Question, Reading

_NEEDLES = 4
_SENTENCES_PER_PARAGRAPH = 6

_OWNERS = "lighthouse bakery observatory library windmill museum stadium vineyard airport castle theater hospital"
_WORDS = {
    "place": "harbor, orchard, quarry, market, valley, meadow, canal, village, forest, station, marsh, bridge, island, "
    "workshop, square, hillside, foundry, pasture, estuary, courtyard",
    "things": "barrels, lanterns, ropes, baskets, ladders, maps, tiles, blankets, anchors, kettles, benches, crates, "
    "wheels, nets, shovels, bells, candles, planks, saddles, jars",
    "folk": "farmers, sailors, weavers, surveyors, masons, traders, shepherds, printers, carpenters, travelers, "
    "gardeners, miners, potters, ferrymen",
    "animals": "herons, foxes, otters, swallows, goats, beetles, owls, deer, geese, hares, bees, crows",
    "quality": "heavy, narrow, faded, sturdy, crooked, polished, damp, plain, costly, fragile, dusty, borrowed",
    "did": "repaired, counted, sold, carried, painted, sorted, stacked, inspected, traded, cleaned, hid, ordered",
    "when": "at dawn, in late autumn, after the flood, before the harvest, every spring, during the long frost, "
    "on market days, toward evening, in dry summers, once the snow had gone",
    "weather": "fog, rain, hail, a cold wind, thunder, sleet, a heat wave, drizzle",
    "stuff": "copper, oak, clay, wool, slate, iron, leather, willow, glass, linen",
}
_SENTENCES = (
    "{when}, the {folk} {did} their {quality} {things} near the {place}.",
    "Nobody remembers why the {things} of the {place} were made of {stuff}.",
    "The road to the {place} is {quality}, and {weather} often closes it {when}.",
    "{animals} gather around the {place} {when}, although the {folk} try to keep them away.",
    "When {weather} came over the {place}, work stopped and the {things} were left outside.",
    "Most {folk} prefer {stuff}, because it lasts longer and is easy to mend.",
    "An old letter describes how {quality} {things} were handed down from the {folk}.",
    "Visitors who walk past the {place} may notice {animals} among the {things}.",
    "The price of {stuff} rose {when}, so the {folk} {did} fewer {things}.",
    "It took the {folk} a whole season to agree on who should look after the {place}.",
    "A {quality} wall of {stuff} shelters the {place} from {weather}.",
    "Some say that {animals} were common here long before the {folk} arrived.",
)


def needle_case(rng: random.Random, context_tokens: int, count_tokens: Callable[[str], int]) -> Reading:
    needles, questions = zip(*map(secret_number, *owners_and_numbers(rng)), strict=True)
    sentences = filler(rng, context_tokens - count_tokens(" ".join(needles)), count_tokens)
    # One needle in each quarter, so that keeping only one end of the text cannot score by luck.
    places = [int((quarter + rng.random()) * len(sentences) / _NEEDLES) for quarter in range(_NEEDLES)]
    for place, needle in reversed(list(zip(places, needles, strict=True))):
        sentences.insert(place, needle)
    return Reading((prose(sentences),), questions)


def owners_and_numbers(rng: random.Random) -> tuple[list[str], list[str]]:
    return rng.sample(_OWNERS.split(), _NEEDLES), [*map(str, rng.sample(range(10_000, 100_000), _NEEDLES))]


def secret_number(owner: str, number: str) -> tuple[str, Question]:
    opening = f"The secret number of the {owner} is"
    question = Question(f"What is the secret number of the {owner}?", (number,), opening, answer_leads=True)
    return f"{opening} {number}.", question


def filler(rng: random.Random, tokens: int, count_tokens: Callable[[str], int]) -> list[str]:
    sentences = []
    while tokens > 0:
        sentences.append(_sentence(rng))
        tokens -= count_tokens(" " + sentences[-1])
    return sentences


def prose(sentences: list[str]) -> str:
    starts = range(0, len(sentences), _SENTENCES_PER_PARAGRAPH)
    return "\n".join(" ".join(sentences[start : start + _SENTENCES_PER_PARAGRAPH]) for start in starts)


def _sentence(rng: random.Random) -> str:
    text = rng.choice(_SENTENCES).format(**{slot: rng.choice(words.split(", ")) for slot, words in _WORDS.items()})
    return text[0].upper() + text[1:]
