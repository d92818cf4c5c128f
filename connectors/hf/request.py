"""A call's options, laid over the model's generation config as `generate` lays them."""

import functools
import itertools
import math
import numbers
from typing import Any

import numpy as np
import torch
from transformers import (
    EosTokenCriteria,
    GenerationConfig,
    GenerationMixin,
    MaxLengthCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import label_bytes
from ucm.connectors.hf.generation import Prompt
from ucm.connectors.hf.model import Model
from ucm.connectors.hf.sampling import Rules, Sampler

_DEFAULT_NEW_TOKENS = 64
_MAX_NEW_TOKENS = 1 << 24
_MAX_SEQUENCES = 1 << 12
_GREEDY_BELOW = 1e-6  # dividing by less would overflow

_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p")
_CONFIG_FIELDS = (
    *("do_sample", *_ASK_FOR_SAMPLING, "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "encoder_repetition_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id"),
    *("forced_eos_token_id", "min_length", "min_new_tokens", "exponential_decay_length_penalty", "guidance_scale"),
    *("watermarking_config", "renormalize_logits", "remove_invalid_values", "bos_token_id", "eos_token_id"),
    *("pad_token_id", "stop_strings", "max_time", "num_beams", "num_return_sequences", "length_penalty"),
    "early_stopping",
)
_CALLERS_CODE = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_OWN_OPTIONS = ("generation_config", "tokenizer", "seed", "salt")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# The runner has its own length, cache and drafting.
_OVERRIDDEN: dict[str, Any] = {"use_cache": True} | dict.fromkeys(
    (
        "max_length",
        "cache_implementation",
        "prompt_lookup_num_tokens",
        "assistant_early_exit",
        "use_mtp",
        "stop_strings",
    )
)


class Request:
    def __init__(self, model: Model, max_new_tokens: int | None, options: dict[str, Any]) -> None:
        for name in options:
            checks.one_of("option", name, (*_CONFIG_FIELDS, *_CALLERS_CODE, *_OWN_OPTIONS))
        self._model, self._module = model, model.module
        self._arguments = _arguments(options)
        if max_new_tokens is None:
            max_new_tokens = self._setting("max_new_tokens") or _DEFAULT_NEW_TOKENS
        self.max_new_tokens = checks.whole_number("max_new_tokens", max_new_tokens, 0, _MAX_NEW_TOKENS)
        self.beams = self._count("num_beams")
        self.sequences = self._count("num_return_sequences")
        self.salt = label_bytes("salt", options.get("salt"))
        self.runs_callers_code = any(options.get(name) for name in _CALLERS_CODE)
        seed = options.get("seed")
        self._seed = None if seed is None else checks.whole_number("seed", seed, 0, 2**63 - 1)
        if self.beams > 1 and self._setting("do_sample") and seed is not None:
            raise InvalidArgumentError("beams are drawn by torch's own generator: call torch.manual_seed, with no seed")
        if self.sequences > self.beams and (self.beams > 1 or not self._setting("do_sample")):
            raise InvalidArgumentError(f"{self.sequences} sequences need as many beams, or do_sample=True and no beams")
        if stop_strings := self._setting("stop_strings"):
            self._stop_at(stop_strings, options.get("tokenizer"))
        self._arguments |= _OVERRIDDEN | {"max_new_tokens": max(1, self.max_new_tokens)}

    def samplers(self, prompts: list[Prompt]) -> list[Sampler]:
        """With a seed, what one row draws does not depend on how many tokens the others have made."""
        seeds = [self._seed] * len(prompts)
        if self._seed is not None and len(prompts) > 1:
            seeds = np.random.default_rng(self._seed).integers(2**63, size=len(prompts)).tolist()
        pairs = zip(prompts, seeds, strict=True)
        return [Sampler(functools.partial(self._rules, prompt), seed) for prompt, seed in pairs]

    def generate_arguments(self, prompt: Prompt) -> dict[str, Any]:
        """For the model's own `generate`."""
        ids = torch.tensor([list(itertools.chain(*prompt))], device=self._module.device)
        return self._arguments | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def prepare(self, prompt: Prompt, **changes: Any) -> dict[str, Any]:
        """What `generate` hands to its loop. It checks the settings and builds the processors, and runs no pass."""

        def loop(_: Any, input_ids: torch.Tensor, **prepared: Any) -> dict[str, Any]:
            return prepared | {"input_ids": input_ids}

        arguments = self.generate_arguments(prompt) | changes
        if self._model.takes("position_ids"):  # a model that takes images would note in itself how it worked them out
            arguments["position_ids"] = arguments["attention_mask"].cumsum(1) - 1
        try:
            prepared: Any = GenerationMixin.generate(self._module, custom_generate=loop, **arguments)
        except (TypeError, ValueError) as error:
            raise InvalidArgumentError(f"transformers refuses the generation settings: {error}") from error
        if (mode := prepared["generation_config"].get_generation_mode().value) not in _MODES:
            raise InvalidArgumentError(
                f"the generation config asks for {mode}: give runner.cache() to a model.generate of your own"
            )
        return dict(prepared)

    def _rules(self, prompt: Prompt) -> Rules:
        prepared = self.prepare(prompt, num_return_sequences=1)
        config, given = prepared["generation_config"], self._arguments.get("stopping_criteria") or []
        criteria = StoppingCriteriaList(
            each
            for each in prepared["stopping_criteria"]
            if each in given or not isinstance(each, MaxLengthCriteria | EosTokenCriteria)
        )
        ends = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id).flatten().tolist()
        ids, processors = prepared["input_ids"], prepared["logits_processor"]
        return Rules(ids, self.max_new_tokens, frozenset(ends), bool(config.do_sample), processors, criteria)

    def _setting(self, name: str) -> Any:
        return self._arguments.get(name, getattr(self._module.generation_config, name))

    def _count(self, name: str) -> int:
        count = self._setting(name)
        return 1 if count is None else checks.whole_number(name, count, 1, _MAX_SEQUENCES)

    def _stop_at(self, stop_strings: str | list[str], tokenizer: Any) -> None:
        """`generate` keeps the tokenizer from a loop that is not its own, so the criterion is made here."""
        if tokenizer is None:
            raise InvalidArgumentError("stop_strings need the model's tokenizer: give tokenizer=")
        given = self._arguments.get("stopping_criteria") or []
        criterion = StopStringCriteria(tokenizer, stop_strings)
        self._arguments["stopping_criteria"] = StoppingCriteriaList([*given, criterion])


def _arguments(options: dict[str, Any]) -> dict[str, Any]:
    """The caller's, as `generate` takes them."""
    config = options.get("generation_config") or GenerationConfig()  # type: ignore[no-untyped-call]
    if not isinstance(config, GenerationConfig):
        raise InvalidArgumentError(f"generation_config must be a GenerationConfig, not {type(config).__name__}")
    arguments = {name: value for name, value in vars(config).items() if value is not None and name[0] != "_"}
    arguments.pop("transformers_version", None)
    sampling = ("do_sample", *_ASK_FOR_SAMPLING)
    arguments |= {name: value for name, value in options.items() if name not in (*_OWN_OPTIONS, *sampling)}
    return arguments | _sampling(*map(options.get, sampling))


def _sampling(do_sample: Any, temperature: Any, top_k: Any, top_p: Any) -> dict[str, Any]:
    """Any of the last three asks for sampling, but a temperature of 0 for the likeliest token."""
    given: dict[str, Any] = {}
    if do_sample is not None and not isinstance(do_sample, bool):
        raise InvalidArgumentError(f"do_sample must be True or False, not {do_sample!r}")
    if temperature is not None:
        if not isinstance(temperature, numbers.Real) or not 0 <= float(temperature) < math.inf:
            raise InvalidArgumentError(f"temperature must be a number from 0 up, not {temperature!r}")
        given["temperature"] = float(temperature)
    if top_k is not None:
        given["top_k"] = checks.whole_number("top_k", top_k, 0, 2**31)
    if top_p is not None:
        if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
            raise InvalidArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        given["top_p"] = float(top_p)
    if do_sample is False or given.get("temperature", 1) < _GREEDY_BELOW:
        return {"do_sample": False}
    return given | {"do_sample": True} if given or do_sample else {}
