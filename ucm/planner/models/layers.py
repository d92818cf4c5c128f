"""What each layer caches: its heads and their widths, its window, and whether it shares another layer's KV."""

from dataclasses import replace
from typing import Any

from ucm.base.errors import InvalidArgumentError, UnsupportedModelError
from ucm.planner.models import pooling
from ucm.planner.models.config import MAX_LAYERS, Config, as_object
from ucm.planner.models.kinds import Kind, layer_kinds, rope_layers
from ucm.planner.models.recurrent import read_mixer
from ucm.planner.models.shape import Attention, Layer
from ucm.planner.numbers import parse_count

_HEAD_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
_LATENT_FIELDS = ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim")

# With these, an indexer pools its keys or skips layers in ways that differ from model to model.
_INDEX_POOLING = ("index_kpool", "index_compression", "indexer_compress_ratio", "index_topk_pattern")


def layer_views(config: Config) -> list[tuple[Config, Kind]]:
    """The config as each layer sees it."""
    kinds = layer_kinds(config)
    given = as_object("per_layer_config", config.get("per_layer_config"))
    by_index = {parse_count("a key of per_layer_config", key): values for key, values in given.items()}
    views = []
    for index, kind in enumerate(kinds):
        view = replace(config, layer=index)
        if "per_layer_config" not in config.given:
            view = view.overridden(_fields_of_kind(view, kind))
        own = _block_fields(view) | as_object("an entry of per_layer_config", by_index.get(index))
        views.append((view.overridden(own), _own_kind(view, own, kind)))
    return views


def _fields_of_kind(view: Config, kind: Kind) -> dict[str, Any]:
    names = {name: f"{name}_per_layer" for name in _HEAD_FIELDS[:2] if view.get(f"{name}_per_layer")}
    if kind.attention == "sliding":
        names |= {name: f"swa_{name}" for name in _HEAD_FIELDS + _LATENT_FIELDS if view.get(f"swa_{name}")}
        if view.get("num_sliding_attention_heads"):
            names["num_attention_heads"] = "num_sliding_attention_heads"
    elif kind.attention == "full":
        if view.get("global_head_dim"):
            names["head_dim"] = "global_head_dim"
        ignored = view.get("attention_k_eq_v") is not None and not view.flag("attention_k_eq_v")
        if view.get("num_global_key_value_heads") and not ignored:
            names["num_key_value_heads"] = "num_global_key_value_heads"
    fields: dict[str, Any] = {name: view.count(source) for name, source in names.items()}
    if kind.attention == "sliding":
        other = view.section("attention_other_setting")
        fields |= {name: other.count(name) for name in _HEAD_FIELDS if other.get(name)}
    return fields


def _block_fields(view: Config) -> dict[str, Any]:
    """Models pruned by architecture search describe each layer in `block_configs`."""
    blocks = view.items("block_configs")
    if not blocks:
        return {}
    block = Config(view.model_type, as_object("an entry of block_configs", view.entry("block_configs", blocks)))
    if block.get("attention") is None:
        return dict(block.given)
    attention, mlp = block.section("attention"), block.section("ffn")
    if attention.get("mamba") or attention.optional("num_sink_tokens"):
        raise UnsupportedModelError("block_configs has a kind of attention that is not known")
    fields: dict[str, Any] = {"ffn_mult": mlp.get("ffn_mult"), "intermediate_size": mlp.get("intermediate_size")}
    if attention.flag("no_op") or attention.flag("replace_with_linear"):
        return fields | {"skip": ["attention"]}
    kv_heads = attention.optional("num_key_value_heads")
    fields["num_key_value_heads"] = kv_heads or view.count("num_attention_heads") // attention.count("n_heads_in_group")
    return fields | {"sliding_window": attention.get("window_length")}


def _own_kind(view: Config, own: dict[str, Any], kind: Kind) -> Kind:
    if view.layer in (view.numbers("cross_attention_layers") or ()):
        return Kind.MLP  # its KV grows with the images, not with the tokens
    for part in view.overridden(own).items("skip") or ():
        if part in ("attention", "self_attn"):
            return Kind.MLP
        if part != "mlp":
            raise UnsupportedModelError(f"a layer skips a part that is not known: {part!r:.60}")
    if "sliding_window" in own and kind in (Kind.FULL, Kind.SLIDING) and view.get("layer_types") is None:
        return Kind.SLIDING if own["sliding_window"] else Kind.FULL
    return kind


def read_layer(view: Config, kind: Kind, depth: int) -> Layer:
    if view.model_type == pooling.MODEL_TYPE:
        return pooling.read_pooling_layer(view)
    mixer = read_mixer(view) if kind.recurrent else None
    state = mixer.state if mixer else None
    state_bytes = mixer.state_bytes if mixer else None if kind.recurrent else 0
    if kind.attention is None:
        return Layer(state_bytes=state_bytes, state=state)
    passes = parse_count("the number of passes through a layer", _passes(view, depth), 1, MAX_LAYERS)
    caches = 1 if view.get("recurrent_kv_cache_mode") == "last_loop" else passes
    index_elements = _index_elements(view) if kind.attention == "full" else 0
    shares = _shares_kv(view, depth)
    return Layer(_attention(view, kind.attention), passes, 0 if shares else caches, state_bytes, index_elements, state)


def _attention(view: Config, kind: str) -> Attention:
    heads, window = view.count("num_attention_heads"), _window(view, kind)
    kv_heads = _kv_heads(view, heads, kind)
    if (view.get("use_mla") is None or view.flag("use_mla")) and (rank := view.optional("kv_lora_rank")):
        if view.get("qk_rope_head_dim") is None:
            raise UnsupportedModelError("kv_lora_rank needs qk_rope_head_dim")
        rope = view.optional("qk_rope_head_dim")
        key_dim = (view.optional("qk_nope_head_dim") or view.optional("head_dim")) + rope
        if view.model_type == "mistral_large4_text" and not view.entry("no_rope_layers", rope_layers(view)):
            rope = 0  # such a layer expands its whole key from the latent
        view.asked.update(("head_dim", "qk_head_dim"))  # they describe the heads that the latent expands to
        value_dim = view.optional("v_head_dim") or view.optional("hidden_size") // heads
        return Attention(kind, heads, heads, key_dim, value_dim, window, rank + rope)
    if heads % kv_heads:
        raise InvalidArgumentError(f"{heads} attention heads cannot be shared evenly among {kv_heads} KV heads")
    key_dim = view.optional("head_dim")
    if view.model_type in ("zamba", "zamba2"):  # attention reads the embedding as well
        key_dim = view.optional("attention_head_dim") or 2 * view.count("hidden_size") // heads
    if not key_dim:
        key_dim, rest = divmod(view.count("hidden_size"), heads)
        if not key_dim or (rest and not view.defaults):
            raise UnsupportedModelError("head_dim is missing, and hidden_size is no multiple of the number of heads")
    return Attention(kind, heads, kv_heads, key_dim, view.optional("v_head_dim") or key_dim, window)


def _window(view: Config, kind: str) -> int | None:
    if kind != "sliding":
        return view.count("attention_chunk_size") if kind == "chunked" else None
    if isinstance(windows := view.get("sliding_window"), list) and windows:
        return parse_count("sliding_window", windows[(view.layer or 0) % len(windows)], 1)
    if view.model_type == "gpt_neo":
        return view.count("window_size")
    if view.model_type == "modernbert-decoder":
        return max(1, view.count("local_attention") // 2)
    if view.model_type == "mimo_v2_flash" and (earlier := view.optional("sliding_window_size")):
        return earlier + 1  # this field leaves out the query's own token
    return view.count("sliding_window")


def _kv_heads(view: Config, heads: int, kind: str) -> int:
    if view.get("multi_query_attention") is not None:
        groups = view.optional("multi_query_group_num")
        return (groups or 1) if view.flag("multi_query_attention") else heads
    stated = view.count("num_key_value_heads") if view.get("num_key_value_heads") is not None else 0
    # Falcon's files say multi_query in both designs. Only the newer one, first called RefinedWeb, has groups.
    grouped = view.flag("new_decoder_architecture") or view.get("n_head_kv") is not None
    if view.get("multi_query") is not None and not grouped:
        return 1 if view.flag("multi_query") else heads if view.defaults else stated or heads
    if "attn_config" in view.given and view.get("attn_type") == "multiquery_attention":
        return 1
    if view.model_type == "mimo_v2_flash" and kind == "sliding" and not view.get("swa_num_key_value_heads"):
        return 2 * stated
    return stated or heads


def _passes(view: Config, depth: int) -> int:
    index = view.layer or 0
    if view.model_type == "longcat_flash":
        return 2
    if view.model_type == "hrm_text" and not view.optional("num_layers_per_stack"):  # else the depth counts them
        return view.count("H_cycles") * (view.count("L_cycles") + 1)
    if loops := view.optional("loop_num_passes"):
        section = view.section("loop_config")
        start = section.optional("core_start") or view.count("loop_layer_index_start")
        end = section.optional("core_end") or view.count("loop_layer_index_end")
        return (section.optional("num_passes") or loops) if start <= index < end else 1
    if loops := view.optional("n_recurrent_loops"):
        return loops if view.optional("n_input_layers") <= index < depth - view.optional("n_output_layers") else 1
    return view.optional("total_ut_steps") or 1


def _shares_kv(view: Config, depth: int) -> bool:
    index = view.layer or 0
    if view.get("kv_source_layers") is not None:
        return view.optional("kv_source_layers") != index
    if view.model_type == "kolibri1_1":
        raise UnsupportedModelError("kv_source_layers is missing")
    share_factor = view.optional("cla_share_factor")
    if view.flag("use_cla") and share_factor:
        return index % share_factor > 0
    shared_layers = view.optional("num_kv_shared_layers")
    if shared_layers >= depth:
        raise UnsupportedModelError(f"num_kv_shared_layers is {shared_layers}, so no layer has KV of its own")
    return index >= depth - shared_layers


def _index_elements(view: Config) -> int | None:
    width = view.optional("index_head_dim")
    if any(view.get(name) for name in _INDEX_POOLING):
        return None
    if types := view.items("indexer_types"):
        return 0 if view.entry("indexer_types", types) == "shared" else width
    return None if view.optional("index_topk_freq") > 1 or view.get("sparse_attention_config") else width
