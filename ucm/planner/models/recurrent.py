"""Layers that keep a state of fixed size in place of KV: Mamba, linear attention and short convolutions."""

from dataclasses import dataclass

from ucm.planner.models.config import Config
from ucm.planner.models.shape import State


@dataclass(frozen=True)
class Mixer:
    state: State
    parameters: int

    @property
    def state_bytes(self) -> int:
        """The recurrent part sums over the whole sequence, so it is commonly kept in float32."""
        return 2 * self.state.conv_elements + 4 * self.state.recurrent_elements


def read_mixer(view: Config) -> Mixer | None:
    """None for a design that is not known. That leaves the size of the attention KV exact."""
    hidden = view.optional("hidden_size")
    if view.model_type in ("rwkv", "xlstm"):
        return None
    if view.optional("linear_num_value_heads") and view.optional("linear_key_head_dim"):
        return _gated_delta_net(view, hidden)
    if view.optional("mamba_d_state"):
        return _mamba(view, hidden)
    if kernel := view.optional("conv_L_cache"):
        return Mixer(State(hidden * (kernel - 1), 0), 4 * hidden * hidden)
    if kernel := view.optional("conv1d_width"):
        width = view.optional("lru_width") or hidden
        return Mixer(State(width * (kernel - 1), width), 3 * hidden * width)
    if view.model_type == "minimax" or view.get("attn_type_list"):
        heads = view.count("num_attention_heads")
        head_dim = view.optional("head_dim") or hidden // heads
        return Mixer(State(0, heads * head_dim**2), 5 * hidden * heads * head_dim)
    return _delta_attention(view, hidden)


def _gated_delta_net(view: Config, hidden: int) -> Mixer:
    key_dim, value_heads = view.count("linear_key_head_dim"), view.count("linear_num_value_heads")
    keys, values = view.count("linear_num_key_heads") * key_dim, value_heads * view.count("linear_value_head_dim")
    columns = view.count("linear_conv_kernel_dim") - 1
    state = State((2 * keys + values) * columns, key_dim * values, view.get("mamba_ssm_dtype") == "float32")
    return Mixer(state, hidden * (2 * keys + 3 * values + 2 * value_heads))


def _mamba(view: Config, hidden: int) -> Mixer | None:
    state, kernel = view.count("mamba_d_state"), view.optional("mamba_d_conv")
    by_heads = view.optional("mamba_num_heads") * view.optional("mamba_head_dim")
    width = view.optional("mamba_d_ssm") or by_heads or view.optional("mamba_expand") * hidden
    if not (width and kernel):
        return None
    groups = view.optional("mamba_n_groups")
    selective = 2 * groups * state  # only Mamba-2 convolves B and C
    projections = hidden * selective if selective else width * (2 * state + hidden // 8)
    is_float32 = view.model_type == "nemotron_h" and view.get("mamba_ssm_cache_dtype") in (None, "float32")
    kept = State((width + selective) * (kernel - 1), width * state, is_float32, groups, 2 * state * (kernel - 1))
    return Mixer(kept, 3 * hidden * width + projections)


def _delta_attention(view: Config, hidden: int) -> Mixer | None:
    section = view.section("linear_attn_config")
    heads = section.optional("num_heads") or view.optional("linear_num_heads")
    head_dim = section.optional("head_dim") or view.optional("linear_head_dim")
    kernel = section.optional("short_conv_kernel_size") or view.optional("linear_conv_kernel_dim")
    if not (heads and head_dim and kernel):
        return None
    width = heads * head_dim
    state = State(3 * width * (kernel - 1), width * head_dim, is_float32=True)
    return Mixer(state, 4 * hidden * width + 2 * head_dim * (hidden + width))
