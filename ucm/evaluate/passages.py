"""Real prose: the language reference that ships with Python."""

import functools
import itertools
import random
import re
from collections.abc import Callable

from ucm.base.errors import InvalidArgumentError
from ucm.evaluate.cases import Passage

_CHARACTERS_PER_TOKEN = 5.5  # more than any tokenizer averages on this text, so a passage fills its window
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z])")


def reference_passages(seed: int, count: int, window_tokens: int) -> list[Passage]:
    """No two of them overlap."""
    text, size = "\n\n".join(_paragraphs()), int(window_tokens * _CHARACTERS_PER_TOKEN)
    starts = list(range(0, len(text) - size + 1, size))
    if count > len(starts):
        raise InvalidArgumentError(
            f"the built-in text holds {len(starts)} passages of {window_tokens:,} tokens, not {count}; "
            "ask for fewer or shorter ones, or give --data"
        )
    random.Random(seed).shuffle(starts)
    return [Passage(text[start : start + size]) for start in starts[:count]]


def reference_sentences(rng: random.Random, tokens: int, count_tokens: Callable[[str], int]) -> list[str]:
    """A run of them from a random place, with no code and no headings."""
    prose = (each for each in _paragraphs() if each[0].isupper() and each.endswith(".") and ">>>" not in each)
    known = [sentence for paragraph in prose for sentence in _SENTENCE_END.split(paragraph)]
    sentences = []
    for sentence in itertools.islice(itertools.cycle(known), rng.randrange(len(known)), None):
        if tokens <= 0:
            break
        sentences.append(sentence)
        tokens -= count_tokens(" " + sentence)
    return sentences


@functools.cache
def _paragraphs() -> list[str]:
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InvalidArgumentError("this Python comes without its help texts; give --data") from error
    # Topics repeat each other, and a repeated paragraph would be copied and not predicted.
    paragraphs = dict.fromkeys(" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    return list(filter(None, paragraphs))
