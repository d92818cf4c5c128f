"""Loads a model and its tokenizer for a command."""

import contextlib
import copy
import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ucm.base.errors import InvalidArgumentError

_CUT = "\0"
_CHAT_SWITCHES = ("tools", "documents", "add_generation_prompt", "continue_final_message", "reasoning_effort")
_PIECE_CHARACTERS = 1 << 15  # a tokenizer takes some 200 bytes of memory for each


class ModelUnavailableError(InvalidArgumentError):
    """transformers is missing, or cannot find or read the model."""


def check_device(device: str) -> None:
    import torch

    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # the second is torch's answer when built without CUDA
        raise InvalidArgumentError(f"cannot use the device {device!r}: {_first_line(error)}") from error


def load_model(name: str, device: str, dtype: str) -> Any:
    import torch

    check_device(device)
    with _loading(name) as transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=getattr(torch, dtype), trust_remote_code=False
        )
    config = model.generation_config  # commands are greedy, unless a flag asks for sampling
    config.do_sample, config.num_beams, config.num_return_sequences = False, 1, 1
    return model.to(device).eval()


def load_tokenizer(name: str) -> Any:
    with _loading(name) as transformers:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def load_config(name: str) -> Any:
    with _loading(name) as transformers:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def most_tokens(model: Any) -> int:
    """Of a model, or of its configuration."""
    config = getattr(model, "config", model)
    return getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize


def tokens_in_pieces(tokenizer: Any, text: str) -> Iterator[list[int]]:
    """In little memory. Where two pieces meet, the tokens may differ from those of the whole text."""
    for start in range(0, len(text), _PIECE_CHARACTERS):
        yield tokenizer.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False, verbose=False)


def is_far_past(tokenizer: Any, texts: Iterable[str], limit_tokens: int) -> bool:
    """Whether they have over twice as many tokens. It reads no more of them than it takes to tell."""
    counts = (len(tokens) for text in texts for tokens in tokens_in_pieces(tokenizer, text))
    return any(total > 2 * limit_tokens for total in itertools.accumulate(counts))


def chunk_tokens(tokenizer: Any, text: str) -> list[int]:
    """The same wherever the text stands."""
    return list(tokenizer.encode(text.strip(), add_special_tokens=False, verbose=False))


def chunked_prompt(tokenizer: Any, documents: list[str], question: str, as_chat: bool) -> list[list[int]]:
    """With each document a part of its own."""
    if as_chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": f"{_CUT}\n\n{question.replace(_CUT, '')}"}]
        opening, _, ending = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        ).partition(_CUT)
        head = tokenizer.encode(opening, add_special_tokens=False)
    else:
        head, ending = (
            [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id],
            f"\n\n{question}",
        )
    gap = tokenizer.encode("\n\n", add_special_tokens=False)
    parts = [part for text in documents for part in (gap, chunk_tokens(tokenizer, text))]
    return [head, *parts[1:], tokenizer.encode(ending, add_special_tokens=False)]


def prompt_tokens(tokenizer: Any, text: str, as_chat: bool) -> list[int]:
    if as_chat and tokenizer.chat_template:
        messages = [{"role": "user", "content": text}]
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))
    return list(tokenizer.encode(text))


def chat_text(tokenizer: Any, request: dict[str, Any]) -> str:
    """Of an OpenAI-style request, as a server renders it."""
    switches = {name: request[name] for name in _CHAT_SWITCHES if name in request}
    try:
        options = {"add_generation_prompt": True} | switches | request.get("chat_template_kwargs", {})
        return str(tokenizer.apply_chat_template(list(map(_plain, request["messages"])), tokenize=False, **options))
    except Exception as error:  # a template may raise anything
        raise InvalidArgumentError(f"the chat template cannot take this request: {_first_line(error)}") from error


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """With its text in one piece, and the arguments of its tool calls parsed."""
    message = copy.deepcopy(message)
    if isinstance(parts := message.get("content"), list):
        if any(part.get("type") != "text" for part in parts):
            raise InvalidArgumentError("it has an image or a sound, whose keys only the engine can make")
        message["content"] = "\n".join(part["text"] for part in parts)
    message["content"] = message.get("content") or ""
    for call in message.get("tool_calls") or []:
        if isinstance(arguments := call["function"].get("arguments"), str):
            call["function"]["arguments"] = json.loads(arguments or "{}")
    return message


@contextlib.contextmanager
def _loading(name: str) -> Iterator[Any]:
    try:
        import transformers
    except ImportError as error:
        raise ModelUnavailableError("this command needs transformers: install UCM with its hf extra") from error
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield transformers
    except Exception as error:  # the hub, JSON and safetensors each raise their own kinds
        raise ModelUnavailableError(f"cannot load the model {name!r}: {_first_line(error)}") from error


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
