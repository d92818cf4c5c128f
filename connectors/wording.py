"""The few texts that UCM itself gives a model, in the tokens of the tokenizer that came with it."""

import functools
import logging
from typing import Any

from ucm.attention.scorers.kvzip import Wording

_log = logging.getLogger(__name__)

# Chunks are stored under these tokens. No chat template is in them, since some have the day's date.
_LEAD_IN = """Here are some notes and documents, which will be needed later on.

The town library opens at nine and closes at five, except on Sundays. Books may be kept for three weeks, and a late \
one costs a small fee. The reading room upstairs has twelve desks, and most of them are taken by noon.

To install the program, unpack the archive and run the setup script. If the folder already exists, the old files are \
replaced. An error is raised when the disk is full, and the settings are then left as they were.

Rivers carry sand and clay from the hills down to the sea. Where the water slows, these settle, and over many years \
they form wide plains on which farmers grow wheat and rice. Floods are common there in spring.

"""
_REPEAT = "\n\nRepeat the previous context exactly."
_GO_ON = "\n\nRepeat the part of the previous context exactly, starting with"


@functools.lru_cache(maxsize=16)
def own_tokenizer(model_name: str, vocabulary: int, revision: str | None = None) -> Any:
    """None if the model came with none that fits it."""
    from transformers import AutoTokenizer

    if not model_name:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(model_name, revision=revision, trust_remote_code=False)
    except Exception:  # the hub, JSON and each tokenizer raise their own kinds
        return None
    # For a folder with only a config, transformers makes one that knows no text.
    is_fit = len(tokenizer) <= vocabulary and tokenizer.encode(_LEAD_IN, add_special_tokens=False)
    return tokenizer if is_fit else None


def lead_in(tokenizer: Any) -> tuple[int, ...]:
    """What a chunk is computed behind. Alone, its first tokens would become attention sinks, and its KV would be that
    of a prompt's first text."""
    if tokenizer is None:
        return ()
    first = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    return (*first, *tokenizer.encode(_LEAD_IN, add_special_tokens=False))


@functools.lru_cache(maxsize=16)
def kvzip_wording(tokenizer: Any) -> Wording:
    if tokenizer is None:
        _log.warning("the model has no tokenizer beside it, so kvzip repeats the context with no instruction")
        return Wording()
    opening, closing, mark = "", "\n", "<the user's text>"
    if tokenizer.chat_template:
        options: dict[str, Any] = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
        rendered = tokenizer.apply_chat_template([{"role": "user", "content": mark}], **options)
        opening, _, closing = str(rendered).partition(mark)
    texts = opening, _REPEAT, _GO_ON, closing
    return Wording(*(tuple(tokenizer.encode(text, add_special_tokens=False)) for text in texts))
