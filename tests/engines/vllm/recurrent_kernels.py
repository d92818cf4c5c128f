"""torch in place of the kernels of recurrent layers, a token at a time. vLLM still decides where each state lies."""

import itertools

import torch
from torch.nn.functional import normalize, silu, softplus
from vllm import _custom_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba import mamba_mixer2
from vllm.model_executor.layers.mamba.ops import ssd_combined
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.model_executor.models.qwen3_next import Qwen3NextForCausalLM
from vllm.utils.torch_utils import _resolve_layer_name

from tests.engines.vllm import cpu_kernels


def spans(bounds):
    return list(itertools.starmap(range, itertools.pairwise(bounds.tolist())))


def convolve_one(tokens, windows, weight, bias, activation, pages, *_):
    """`windows` is [pages, channels, earlier tokens]."""
    pages = pages.flatten().long()
    seen = torch.cat([windows[pages], tokens[..., None]], -1)
    windows[pages] = seen[..., 1:]
    mixed = (seen * weight).sum(-1) + (0 if bias is None else bias)
    return silu(mixed) if activation else mixed


def advance(state, token, step, rate, write, read, skip):
    """Changes one sequence's [heads, width, memory] in place. `write` and `read` are shared by groups of heads."""
    write, read = (each.repeat_interleave(len(state) // len(each), 0) for each in (write, read))
    state.mul_(torch.exp(step[..., None] * rate)).add_(torch.einsum("hw,hm->hwm", step * token, write))
    return torch.einsum("hwm,hm->hw", state, read) + skip * token


def mamba_decode(states, tokens, steps, rate, write, read, skip, gate, bias, _, sources, targets, __, out, *___):
    targets = sources if targets is None else targets
    for row, (source, target) in enumerate(zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=True)):
        states[target] = states[source]
        mixed = advance(states[target], tokens[row], softplus(steps[row] + bias), rate, write[row], read[row], skip)
        out[row] = mixed if gate is None else mixed * silu(gate[row])


def mamba_decode_with_one_head(states, *others):
    """Mamba 1 gives no axis for heads."""
    if states.ndim == 4:
        return mamba_decode(states, *others)
    tokens, steps, rate, write, read, skip, gate, bias, flag, sources, targets, null, out = others[:13]
    states, tokens, steps, write, read, gate, out = (
        each.unsqueeze(1) for each in (states, tokens, steps, write, read, gate, out)
    )
    return mamba_decode(states, tokens, steps, rate, write, read, skip, gate, bias, flag, sources, targets, null, out)


def mamba1_prefill(tokens, steps, rate, write, read, skip, gate, bias, _, bounds, pages, has_state, states, *__):
    """Tokens are the last axis, and the result takes the gate's place."""
    for span, page, goes_on in zip(spans(bounds), pages.flatten().tolist(), has_state.tolist(), strict=True):
        if not goes_on:
            states[page] = 0
        for n in span:
            step = softplus(steps[:, n] + bias)[None]
            mixed = advance(states[page, None], tokens[None, :, n], step, rate, write[..., n], read[..., n], skip)
            gate[:, n] = mixed[0] * silu(gate[:, n])


def mamba2_prefill(tokens, steps, rate, write, read, _, out, *, cu_seqlens, initial_states, **given):
    """Gives each sequence's last state, or each chunk's."""
    steps, skip, state_after = softplus(steps + given["dt_bias"]), given["D"].view(-1, 1), {}
    ends = given["cu_chunk_seqlens"] if given["return_intermediate_states"] else cu_seqlens
    for row, span in enumerate(spans(cu_seqlens)):
        state = torch.zeros(*tokens.shape[1:], write.shape[-1])
        if initial_states is not None:
            state += initial_states[row]
        for n in span:
            out[n] = advance(state, tokens[n], steps[n, :, None], rate[:, None, None], write[n], read[n], skip)
            state_after[n + 1] = state.clone()
    return torch.stack([state_after[end] for end in ends[1:].tolist()])


def keep_mamba2_checkpoints(checkpoints, chunks, inputs, windows, chunk_states, states, bounds, *, state_len):
    ends = bounds[:-1] + checkpoints.checkpoint_offsets
    for row in checkpoints.checkpoint_offsets.nonzero().flatten():
        page = checkpoints.state_indices[row]
        states[page] = chunk_states[chunks[row]]
        windows[page, :, :state_len] = inputs[:, : ends[row]][:, -state_len:]


def gated_delta(packed, strengths, decays, out, name):
    """The whole core of a Qwen3-Next layer: a short convolution, and then the delta rule."""
    context = get_forward_context()
    if not context.attn_metadata:
        return
    layer = context.no_compile_layers[_resolve_layer_name(name)]
    batch, (windows, states) = context.attn_metadata[layer.prefix], layer.kv_cache
    windows = windows if gdn_attention.is_conv_state_dim_first() else windows.mT
    decays = torch.exp(-layer.A_log.exp() * softplus(decays + layer.dt_bias))
    for row, span in enumerate(spans(batch.non_spec_query_start_loc)):
        page = batch.non_spec_state_indices_tensor[row]
        if row >= batch.num_decodes and not batch.has_initial_state[row]:
            windows[page], states[page] = 0, 0
        state = states[page]  # [heads, value, key]
        for n in span:
            mixed = convolve_one(packed[n, None], windows, layer.conv1d.weight[:, 0], layer.conv1d.bias, True, page)
            query, key, value = (each[0, 0] for each in layer.rearrange_mixed_qkv(mixed))
            query, key = (
                normalize(each, dim=-1).repeat_interleave(len(value) // len(each), 0) for each in (query, key)
            )
            state *= decays[n, :, None, None]
            error = (value - torch.einsum("hvk,hk->hv", state, key)) * strengths[n, :, None].sigmoid()
            state += torch.einsum("hv,hk->hvk", error, key)
            out[n] = torch.einsum("hvk,hk->hv", state, query) / query.shape[-1] ** 0.5


class Worker(cpu_kernels.Worker):
    def scramble(self):
        for layer in self.vllm_config.compilation_config.static_forward_context.values():
            cache = getattr(layer, "kv_cache", [])
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                tensor.fill_(3)


causal_conv1d.causal_conv1d_update_cpu_vec = convolve_one
_custom_ops.selective_state_update_cpu = mamba_decode_with_one_head
_custom_ops.selective_scan_fwd = mamba1_prefill
ssd_combined._mamba_chunk_scan_combined_fwd = mamba2_prefill
mamba_mixer2.store_prefill_checkpoint = keep_mamba2_checkpoints
gdn_attention.register_cpu_gdn_attention_ops()
torch.ops.vllm.cpu_gdn_attention_core = gated_delta
Qwen3NextForCausalLM.set_moe_parameters = lambda _: None  # so that it may have no experts, whose kernels need a GPU
