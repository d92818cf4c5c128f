"""Checks the tokens that `generate` keeps from the model, because a cache already holds their KV."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationMixin

from ucm.base.errors import InvalidArgumentError

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")  # processors mark text with 0


def check_text_only(arguments: Mapping[str, Any]) -> None:
    for name in TOKEN_TYPES:
        if (types := arguments.get(name)) is not None and types.any():
            raise InvalidArgumentError(f"{name} must be all zeros: the cache's keys cover no media or other types")


def check_skipped_tokens(held_ids: torch.Tensor, paddings: list[int]) -> None:
    """From within a pass. No hook and no cache is ever shown them, so they are read from the running call."""
    generate = inspect.unwrap(GenerationMixin.generate).__code__
    call = next((frame.f_locals for frame, _ in traceback.walk_stack(None) if frame.f_code is generate), {})
    check_text_only(call.get("model_kwargs", {}))
    given, mask = call.get("input_ids"), call.get("model_kwargs", {}).get("attention_mask")
    if given is None or (mask is not None and mask.shape != given.shape):  # the caller gave only the new tokens
        return
    skipped = given[:, : held_ids.shape[1]].cpu()
    is_real = torch.arange(held_ids.shape[1]) >= torch.tensor(paddings)[:, None]
    if skipped.shape != held_ids.shape or ((skipped != held_ids) & is_real).any():
        raise InvalidArgumentError("input_ids differ from those that the cache was made with")
