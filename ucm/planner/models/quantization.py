"""The size of a checkpoint's weights, where its `quantization_config` narrows some modules and leaves others alone."""

import fnmatch
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ucm.base.errors import InvalidArgumentError
from ucm.planner.models.config import Config, as_object

_PLAIN_BITS = 16  # engines load even float32 checkpoints that way
_BITS_BY_METHOD = {"fp8": 8.0, "fbgemm_fp8": 8.0, "mxfp8": 8.25, "mxfp4": 4.25, "nvfp4": 4.5}
_SKIP_LISTS = (
    *("ignore", "ignored_layers", "exclude", "exclude_modules"),
    *("modules_to_not_convert", "llm_int8_skip_modules"),
)
_ROOTS = ("model", "model.language_model", "language_model.model", "backbone")

# A pattern is tried on every module's name, and a regular expression may take time exponential in its repeats.
_MAX_COMPARISONS = 20_000_000
_MAX_REPEATS = 4
_REPEATED_GROUP = re.compile(r"\)[*+{]")


@dataclass(frozen=True)
class Module:
    """A matrix, or the same matrix of every routed expert."""

    names: tuple[str, ...]  # within its layer, as the families of models spell it
    parameters: int
    active_parameters: int
    is_routed: bool = False


def weight_bytes(config: Config, embeddings: int, layers: Sequence[Sequence[Module]]) -> int | None:
    """None for a scheme that is not known."""
    modules = [(index, module) for index, layer in enumerate(layers) for module in layer]
    try:
        quantization = config.section("quantization_config")
        if not quantization.given:
            return _PLAIN_BITS * (embeddings + sum(module.parameters for _, module in modules)) // 8
        group = _only_group(quantization)
        bits = _quantized_bits(quantization, group)
        names = [_full_names(index, module) for index, module in modules]
        is_quantized = _quantized_modules(quantization, group, names)
    except InvalidArgumentError:
        return None
    if not bits:
        return None
    has_fp4_experts = "fp4" in (config.get("expert_dtype"), quantization.get("expert_dtype"))
    routed_bits = _BITS_BY_METHOD["mxfp4"] if has_fp4_experts else bits
    if quantization.get("quant_method") == "mxfp4" and any(module.is_routed for _, module in modules):
        bits = _PLAIN_BITS  # it narrows only the experts
    total_bits: float = _PLAIN_BITS * embeddings
    for (_, module), is_narrow in zip(modules, is_quantized, strict=True):
        narrow_bits = routed_bits if module.is_routed else bits
        total_bits += module.parameters * (narrow_bits if is_narrow else _PLAIN_BITS)
    return int(total_bits) // 8


def _only_group(quantization: Config) -> Config:
    """Of compressed-tensors. Empty where there is none, or there are several."""
    groups = list(quantization.section("config_groups").given.values())
    return Config("", as_object("config_groups", groups[0]) if len(groups) == 1 else {})


def _quantized_bits(quantization: Config, group: Config) -> float:
    """With the scales. 0 for a scheme that is not known."""
    method = str(quantization.get("quant_algo") or quantization.get("quant_method")).lower()
    if method in _BITS_BY_METHOD:
        return _BITS_BY_METHOD[method]
    if method == "bitsandbytes":
        return 4.5 if quantization.flag("load_in_4bit") else 8
    scheme = group.section("weights") if group.given else quantization
    bits, group_size = scheme.optional("bits") or scheme.optional("num_bits"), scheme.optional("group_size")
    scale_bits = 8 if (bits, scheme.get("type")) == (4, "float") else 16
    return bits + (scale_bits / group_size if bits and group_size else 0)


def _full_names(index: int, module: Module) -> list[str]:
    return [f"{root}.layers.{index}.{name}" for root in _ROOTS for name in module.names]


def _quantized_modules(quantization: Config, group: Config, names: list[list[str]]) -> list[bool]:
    skipped = [entry for field in _SKIP_LISTS for entry in quantization.items(field) or []]
    gptq_rules = quantization.section("dynamic").given
    skipped += [f"re:{rule.removeprefix('-:')}" for rule in gptq_rules if rule.startswith("-:")]
    chosen = group.items("targets") or []
    for step in quantization.items("modules_in_block_to_quantize") or []:
        chosen = chosen + (step if isinstance(step, list) else [step])
    is_skipped = _matches(skipped, names)
    is_chosen = _matches(chosen, names) if chosen and "Linear" not in chosen else [True] * len(names)
    return [wanted and not unwanted for wanted, unwanted in zip(is_chosen, is_skipped, strict=True)]


def _matches(entries: list[Any], names: list[list[str]]) -> list[bool]:
    """For each module, whether an entry names it or a module that holds it: outright, by wildcards, or after "re:"."""
    if not entries:
        return [False] * len(names)
    found = {str(entry).strip(".") for entry in entries}
    patterns = [entry for entry in found if entry.startswith("re:") or "*" in entry]
    paths = {path for spellings in names for name in spellings for path in _with_parents(name)}
    if len(patterns) * len(paths) > _MAX_COMPARISONS:
        raise InvalidArgumentError("quantization_config has too many patterns")
    for pattern in patterns:
        found.update(filter(_compiled(pattern).match, paths))
    return [any(not found.isdisjoint(_runs(name)) for name in spellings) for spellings in names]


def _with_parents(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[:end]) for end in range(1, len(words) + 1)]


def _runs(name: str) -> list[str]:
    """Whole words in a row, so that "mlp.gate" does not name "mlp.gate_proj"."""
    words = name.split(".")
    return [".".join(words[start:end]) for end in range(1, len(words) + 1) for start in range(end)]


def _compiled(pattern: str) -> re.Pattern[str]:
    if not pattern.startswith("re:"):
        return re.compile(fnmatch.translate(pattern))
    repeats = max(pattern.count("("), sum(map(pattern.count, "*+?{")))
    if repeats > _MAX_REPEATS or _REPEATED_GROUP.search(pattern):
        raise InvalidArgumentError("quantization_config has a pattern with too many repeats")
    try:
        return re.compile(pattern.removeprefix("re:"))
    except (re.error, OverflowError) as error:
        raise InvalidArgumentError(f"quantization_config has a broken pattern: {error}") from error
