"""An SGLang plugin: torch in place of the two kernels behind LFM2's recurrent layers."""

import itertools
import sys

import sgl_kernel
import torch


def _advance(inputs, state, weight, bias):
    """For one sequence, as [channels, tokens]."""
    seen = torch.cat([state, inputs.to(state.dtype)], 1)
    state.copy_(seen[:, -state.shape[1] :])
    return torch.nn.functional.conv1d(seen.to(weight.dtype), weight[:, None], bias, groups=len(weight))


def _prefill(x, weight, bias, query_start_loc, cache_indices, has_initial_state, conv_states, activation):
    outputs = []
    for number, (start, stop) in enumerate(itertools.pairwise(query_start_loc.tolist())):
        state = conv_states[cache_indices[number]]
        if has_initial_state is None or not has_initial_state[number]:
            state.zero_()
        outputs.append(_advance(x[:, start:stop], state, weight, bias))
    return torch.cat(outputs, 1)


def _decode(x, conv_states, weight, bias, activation, conv_state_indices):
    pairs = zip(x, conv_state_indices.tolist(), strict=True)
    return torch.stack([_advance(token[:, None], conv_states[slot], weight, bias)[:, 0] for token, slot in pairs])


def install():
    from sglang.srt.layers.attention.mamba import causal_conv1d

    causal_conv1d.causal_conv1d_fn, causal_conv1d.causal_conv1d_update = _prefill, _decode
    # SGLang imports the kernels of all recurrent models together.
    sys.modules["sgl_kernel.mamba"] = sgl_kernel
    for name in ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu"):
        setattr(torch.ops.sgl_kernel, name, getattr(sgl_kernel, name))
