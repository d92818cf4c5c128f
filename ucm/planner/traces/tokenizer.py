"""A model's own tokenizer and chat template. transformers is imported only when a log has text."""

import os
from pathlib import Path
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.planner.traces.prompts import Chat

_HOW_TO_NAME_IT = "give --tokenizer with the model's folder or hub name"
_FEWEST_WORDS = 16  # transformers makes a tokenizer of special tokens alone for a folder that has no vocabulary


class Tokenizer:
    def __init__(self, source: str | None) -> None:
        """`source` is a folder, a file in it, or a name on the hub."""
        if source is None:
            raise InvalidArgumentError(f"this log has its prompts as text, which needs a tokenizer; {_HOW_TO_NAME_IT}")
        try:
            from transformers import AutoTokenizer
        except ImportError as error:
            raise InvalidArgumentError("a log of text needs a tokenizer: pip install 'ucm-kv[hf]'") from error
        path = Path(os.path.expanduser(source))
        location = str(path.parent if path.is_file() else path) if path.exists() else source
        try:
            self._loaded: Any = AutoTokenizer.from_pretrained(location, trust_remote_code=False)
        except Exception as error:  # its classes and its HTTP library raise errors of many types
            reason = " ".join(str(error).split())
            raise InvalidArgumentError(f"{source} gave no tokenizer ({reason:.200}); {_HOW_TO_NAME_IT}") from error
        if len(self._loaded) - len(self._loaded.all_special_ids) < _FEWEST_WORDS:
            raise InvalidArgumentError(f"{source} comes with no tokenizer; {_HOW_TO_NAME_IT}")
        self._source = source
        self._knows_developers = "developer" in str(self._loaded.chat_template)

    def render(self, chat: Chat) -> str:
        from jinja2 import TemplateError

        if not self._loaded.chat_template:
            raise InvalidArgumentError(
                f"the tokenizer of {self._source} has no chat template; give --tokenizer with that of a chat model"
            )
        messages = chat.messages
        if not self._knows_developers:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        options = {"add_generation_prompt": not chat.options.get("continue_final_message")} | chat.options
        # A log's options are variables of the model's template. They may not bring a template of their own.
        options |= {"chat_template": None, "tokenize": False, "return_dict": False}
        try:
            return str(self._loaded.apply_chat_template(messages, **options))
        except Exception as error:  # a template is a program. Only its own complaints are sure to quote no prompt.
            reason = str(error) if type(error) is TemplateError else type(error).__name__
            raise InvalidArgumentError(f"the chat template refuses these messages ({reason:.200})") from None

    def encode(self, texts: list[str], with_special_tokens: bool) -> list[list[int]]:
        """A rendered chat has its special tokens already."""
        if not texts:
            return []
        whole = [text.encode(errors="replace").decode() for text in texts]  # a log may cut a surrogate pair in two
        options = {"return_attention_mask": False, "return_token_type_ids": False, "verbose": False}
        tokens: list[list[int]] = self._loaded(whole, add_special_tokens=with_special_tokens, **options)["input_ids"]
        return tokens
