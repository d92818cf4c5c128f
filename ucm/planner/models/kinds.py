"""Which layers attend to everything, which to a window, and which keep a recurrent state instead."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.planner.models import pooling
from ucm.planner.models.config import MAX_LAYERS, Config
from ucm.planner.numbers import parse_count


class Kind(Enum):
    FULL = "full"
    SLIDING = "sliding"
    CHUNKED = "chunked"
    RECURRENT = "recurrent"
    HYBRID = "recurrent full"
    HYBRID_SLIDING = "recurrent sliding"
    MLP = "mlp"
    MOE = "moe"

    @property
    def attention(self) -> str | None:
        return next((word for word in self.value.split() if word in ("full", "sliding", "chunked")), None)

    @property
    def recurrent(self) -> bool:
        return "recurrent" in self.value


FULL, SLIDING, CHUNKED, RECURRENT = Kind.FULL, Kind.SLIDING, Kind.CHUNKED, Kind.RECURRENT

_NAMES = {
    FULL: "full_attention attention full global "
    # An indexer picks the tokens to attend to, but all are kept.
    "indexed_attention deepseek_sparse_attention qwen_sparse_attention minimax_m3_sparse",
    SLIDING: "sliding_attention sliding local",
    CHUNKED: "chunked_attention",
    RECURRENT: "linear_attention mamba conv recurrent",
    Kind.HYBRID: "hybrid",
    Kind.HYBRID_SLIDING: "hybrid_sliding",
    Kind.MLP: "mlp",
    Kind.MOE: "moe",
}
_BY_NAME = {name: kind for kind, names in _NAMES.items() for name in names.split()}

# Fields with an entry for each layer.
_LISTS: dict[str, Mapping[str, Kind]] = {
    "layer_types": _BY_NAME,
    "hybrid_override_pattern": {"M": RECURRENT, "*": FULL, "-": Kind.MLP, "E": Kind.MOE},
    "attention_layers": _BY_NAME,
    "attn_type_list": {"0": RECURRENT, "1": FULL},
    "hybrid_layer_pattern": {"0": FULL, "1": SLIDING},
}

# Fields that list some layers: the kind of those, and of the rest.
_SELECTIONS = {
    "attn_layer_indices": (FULL, RECURRENT),
    "full_attn_idxs": (FULL, RECURRENT),
    "local_layer_ids": (Kind.HYBRID_SLIDING, Kind.HYBRID),
    "sliding_window_layers": (SLIDING, FULL),
}

# Fields by which each n-th layer is full: the kind of the rest.
_INTERVALS = {"full_attention_interval": RECURRENT, "layer_group_size": RECURRENT, "sliding_window_pattern": SLIDING}

# Patterns that only the class knows, as functions of a layer's index and the number of layers.
_IMPLIED: dict[str, Callable[[int, int], Kind]] = {
    "gemma2 vaultgemma gpt_oss": lambda i, n: FULL if i % 2 else SLIDING,
    "gpt_neo": lambda i, n: SLIDING if i % 2 else FULL,
    "olmo3 dory": lambda i, n: FULL if i % 4 == 3 else SLIDING,
    "gemma3n_text kolibri1 kolibri1_1": lambda i, n: FULL if i % 5 == 4 else SLIDING,
    "gemma4_text gemma4_unified_text beam": lambda i, n: FULL if i % 6 == 5 or i == n - 1 else SLIDING,
    "cwm granite_swa granitemoe_swa": lambda i, n: SLIDING if i % 4 else FULL,
    "muse_glimmer_text muse_spark_text": lambda i, n: SLIDING if (n - 1 - i) % 4 else FULL,
    "mimo_v2_flash": lambda i, n: FULL if i == 0 or i % 6 == 5 else SLIDING,
    "dots3_note_text": lambda i, n: FULL if i == 0 or i % 4 == 1 else SLIDING,
    "flint": lambda i, n: FULL if i in (0, n - 1) or i % 4 == 1 else SLIDING,
    "laguna mellum step3p5 cohere_compass_text": lambda i, n: FULL,
    "minimax": lambda i, n: RECURRENT if i % 2 else FULL,
    "kimi_linear": lambda i, n: RECURRENT if i == 0 or i % 4 else FULL,
    "glm5_next_text": lambda i, n: FULL if i % 4 == 3 else RECURRENT,
    "olmo_hybrid": lambda i, n: FULL if i % 4 == 3 or i == n - 1 < 3 else RECURRENT,
    "lara_mini": lambda i, n: (RECURRENT, SLIDING, RECURRENT, FULL, SLIDING)[i % 5],
    "lfm3": lambda i, n: (SLIDING, RECURRENT, FULL, RECURRENT)[i % 4] if i else RECURRENT,
    "inkling_text inkling2_text inkling2_loop_text": lambda i, n: Kind.HYBRID if i % 6 == 5 else Kind.HYBRID_SLIDING,
    "falcon_h1 zaya": lambda i, n: Kind.HYBRID,
    "mamba mamba2 falcon_mamba rwkv xlstm bamba granitemoehybrid": lambda i, n: RECURRENT,
}

# Their classes have a pattern that fits one size of the model only.
_MUST_BE_LISTED = ("nemotron_h", "zamba2", "lfm2_moe")


def layer_kinds(config: Config) -> list[Kind]:
    if config.model_type == pooling.MODEL_TYPE:
        return [SLIDING] * _depth(config)
    # Every rule is tried, so that the fields of those that lose count as understood.
    found = [rule(config) for rule in (_listed, _selected, _special, _implied, _periodic, _by_window)]
    if not any(found):
        raise UnsupportedModelError("it does not say which layers have a window")
    return next(filter(None, found))


def _depth(config: Config) -> int:
    if config.model_type == "longcat_flash":  # its num_hidden_layers counts the two halves of each layer
        return parse_count("num_layers", config.get("num_layers"), 1, MAX_LAYERS)
    listed = config.get("layer_types") or config.get("hybrid_override_pattern")
    if isinstance(listed, list | str) and (config.model_type == "nemotron_h" or not config.get("num_hidden_layers")):
        return parse_count("the number of layers", len(listed), 1, MAX_LAYERS)
    name = "num_blocks" if config.model_type == "xlstm" and config.get("num_blocks") else "num_hidden_layers"
    return parse_count(name, config.count(name), 1, MAX_LAYERS)


def _named(field: str, names: Iterable[Any], meanings: Mapping[str, Kind]) -> list[Kind]:
    try:
        return [meanings[str(name).strip()] for name in names]
    except KeyError as error:
        raise UnsupportedModelError(f"{field} has a kind of layer that is not known: {error!s:.60}") from None


def _repeated(kinds: list[Kind], depth: int) -> list[Kind]:
    return [kinds[i % len(kinds)] for i in range(depth)]


def _listed(config: Config) -> list[Kind] | None:
    depth = _depth(config)
    for name in [name for name in _LISTS if config.get(name) is not None]:
        spelling, value = config.find(name)
        is_pattern = name == "hybrid_override_pattern" and isinstance(value, str)
        kinds = _named(spelling, value if is_pattern else config.items(name) or [], _LISTS[name])
        if len(kinds) not in (depth, depth + config.optional("num_nextn_predict_layers")):
            raise InvalidArgumentError(f"{spelling} has {len(kinds)} entries for {depth} layers")
        return kinds[:depth]
    if config.model_type in _MUST_BE_LISTED:
        raise UnsupportedModelError("layer_types is missing")
    return None


def _selected(config: Config) -> list[Kind] | None:
    layers = range(_depth(config))
    if (from_one := config.section("linear_attn_config").numbers("full_attn_layers")) is not None:
        return [FULL if i + 1 in from_one else RECURRENT for i in layers]
    for name, (chosen, rest) in _SELECTIONS.items():
        if (indexes := config.numbers(name)) is not None and config.model_type != "falcon_h1":
            return [chosen if i in indexes else rest for i in layers]
    return None


def _special(config: Config) -> list[Kind] | None:
    depth = _depth(config)
    layers = range(depth)
    if period := config.optional("attn_layer_period"):
        offset = config.optional("attn_layer_offset")
        if config.model_type == "zamba":
            return [Kind.HYBRID if i == 2 or (i > 2 and (i - 3) % period == offset) else RECURRENT for i in layers]
        return [FULL if i % period == offset else RECURRENT for i in layers]
    if config.model_type == "recurrent_gemma" and (names := config.items("block_types")):
        return _repeated(_named("block_types", names, {"recurrent": RECURRENT, "attention": SLIDING}), depth)
    if config.model_type == "gpt_neo" and config.get("attention_types") and not config.get("attention_layers"):
        raise UnsupportedModelError("attention_layers is missing")
    if config.model_type == "modernbert-decoder":
        return [SLIDING if i % config.count("sliding_window_pattern") else FULL for i in layers]
    if config.model_type == "cohere2_moe":
        dense = min(depth, config.optional("first_k_dense_replace"))
        prefix = _every(config.count("prefix_dense_sliding_window_pattern"), SLIDING, dense)
        return prefix + _every(config.count("sliding_window_pattern"), SLIDING, depth - dense)
    return None


def _implied(config: Config) -> list[Kind] | None:
    depth = _depth(config)
    rule = next((rule for model_types, rule in _IMPLIED.items() if config.model_type in model_types.split()), None)
    return None if rule is None else [rule(i, depth) for i in range(depth)]


def _every(period: int, others: Kind, depth: int) -> list[Kind]:
    return [others if (i + 1) % period else FULL for i in range(depth)]


def _periodic(config: Config) -> list[Kind] | None:
    for name, others in _INTERVALS.items():
        value = config.get(name)
        if others is SLIDING and value and not _has_window(config):
            continue
        if isinstance(value, str) and value.isalpha():
            return _repeated(_named(name, value, {"L": others, "G": FULL}), _depth(config))
        if period := config.optional(name):
            return _every(period, others, _depth(config))
    return None


def _has_window(config: Config) -> bool:
    window = config.get("sliding_window")
    if config.get("use_sliding_window") is not None and not config.flag("use_sliding_window"):
        return False
    return bool(window if isinstance(window, list) else config.optional("sliding_window"))


def rope_layers(config: Config) -> list[int]:
    """1 for each layer that has RoPE, despite the field's name. Empty if the config does not tell layers apart."""
    interval = config.optional("no_rope_layer_interval")
    periodic = [int((i + 1) % interval > 0) for i in range(_depth(config))] if interval else []
    return config.numbers("no_rope_layers") or periodic


def _by_window(config: Config) -> list[Kind] | None:
    depth = _depth(config)
    layers, first_sliding = range(depth), config.optional("max_window_layers")
    uses_rope = rope_layers(config)
    if len(uses_rope) >= depth and config.optional("attention_chunk_size"):
        return [CHUNKED if uses_rope[i] else FULL for i in layers]
    if not _has_window(config):
        return None if config.optional("attention_chunk_size") else [FULL] * depth
    if config.get("cache_implementation") == "hybrid" and not config.defaults:
        return None
    if isinstance(windows := config.get("sliding_window"), list):
        return _repeated([SLIDING if window else FULL for window in windows], depth)
    if config.model_type == "smollm3" and len(uses_rope) >= depth:
        return [FULL if uses_rope[i] else SLIDING for i in layers]
    if config.model_type == "qwen2_moe":
        return [SLIDING if i % 2 == 0 and i < first_sliding else FULL for i in layers]
    if config.defaults and "max_window_layers" not in config.defaults:  # its class ignores the field
        first_sliding = 0
    return [SLIDING if i >= first_sliding else FULL for i in layers]
