"""Real prose for perplexity: the language reference that ships with Python."""

import random

from ucm.base.errors import InvalidArgumentError
from ucm.evaluate.cases import Passage

_CHARACTERS_PER_TOKEN = 5.5  # more than any tokenizer averages on this text, so a passage fills its window


def reference_passages(seed: int, count: int, window_tokens: int) -> list[Passage]:
    """No two of them overlap."""
    try:
        from pydoc_data.topics import topics
    except ImportError as error:
        raise InvalidArgumentError("this Python comes without its help texts; give --data") from error
    # Topics repeat each other, and a repeated paragraph would be copied and not predicted.
    paragraphs = dict.fromkeys(" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    text, size = "\n\n".join(filter(None, paragraphs)), int(window_tokens * _CHARACTERS_PER_TOKEN)
    starts = list(range(0, len(text) - size + 1, size))
    if count > len(starts):
        raise InvalidArgumentError(
            f"the built-in text holds {len(starts)} passages of {window_tokens:,} tokens, not {count}; "
            "ask for fewer or shorter ones, or give --data"
        )
    random.Random(seed).shuffle(starts)
    return [Passage(text[start : start + size]) for start in starts[:count]]
