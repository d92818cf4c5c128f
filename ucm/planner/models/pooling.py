"""DeepSeek-V4's layers. Each keeps a short window, and most also one entry for each run of earlier tokens."""

from ucm.base.errors import InvalidArgumentError
from ucm.planner.models.config import Config
from ucm.planner.models.shape import Attention, Layer

MODEL_TYPE = "deepseek_v4"

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_USUAL_RATIOS = {"sliding_attention": 0, _SPARSE: 4, _HEAVY: 128}


def read_pooling_layer(view: Config) -> Layer:
    """An entry is one vector, which serves every head as both key and value."""
    heads, width = view.count("num_attention_heads"), view.count("head_dim")
    window = Attention("sliding", heads, 1, width, width, view.count("sliding_window"), latent_dim=width)
    layer_type = _layer_type(view)
    if not _USUAL_RATIOS[layer_type]:
        return Layer(window)
    pool_tokens = view.section("compress_rates").optional(layer_type) or _USUAL_RATIOS[layer_type]
    index_elements = view.count("index_head_dim") if layer_type == _SPARSE else 0
    pooled = Attention(
        *("pooled", heads, 1, width, width),
        latent_dim=width,
        pool_tokens=pool_tokens,
        picked_entries=view.count("index_topk") if index_elements else 0,
        index_channels=view.count("index_n_heads") * index_elements,
    )
    return Layer(window, index_elements=index_elements, pooled=pooled)


def _layer_type(view: Config) -> str:
    if names := view.items("layer_types"):
        name = view.entry("layer_types", names)
        if not isinstance(name, str) or name not in _USUAL_RATIOS:
            raise InvalidArgumentError(f"layer_types has a kind of layer that is not known: {name!r:.60}")
        return name
    if view.get("compress_ratios"):
        by_ratio = {ratio: name for name, ratio in _USUAL_RATIOS.items()}
        if (ratio := view.optional("compress_ratios")) not in by_ratio:
            raise InvalidArgumentError(f"compress_ratios must hold 0, 4 or 128, not {ratio}")
        return by_ratio[ratio]
    index = view.layer or 0
    return _SPARSE if index > 2 and index % 2 else _HEAVY
