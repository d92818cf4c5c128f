"""torch in place of the few kernels that vLLM's official wheel has only for GPUs. All the rest is vLLM's own.

The cache is addressed as on a GPU, [blocks, heads, tokens, K + V] with any strides, so every layout can be tested.
"""

import itertools

import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm import __version__, _custom_ops
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker.block_table import ComputeSlotMappingKernel
from vllm.v1.worker.cpu_worker import CPUWorker


def map_slots(starts, positions, block_table, slots, block_tokens):
    rows = torch.repeat_interleave(starts.diff().long())
    own = positions[: len(rows)]
    slots[: len(rows)] = block_table[rows, own // block_tokens] * block_tokens + own % block_tokens


def launch_map_slots(self, requests, tokens, most_tokens, starts, positions, table, stride, slots, block_tokens, *_):
    map_slots(starts, positions, table, slots, block_tokens)


def write_cache(self, layer, keys, values, cache, slots):
    real = slots >= 0
    blocks, places = slots[real] // cache.shape[2], slots[real] % cache.shape[2]
    cache[blocks, :, places] = torch.cat([keys, values], -1)[: len(slots)][real]


def attend(self, layer, queries, keys, values, cache, batch, output, **_):
    starts = batch.query_start_loc.tolist() if batch else []
    for row, (start, stop) in enumerate(itertools.pairwise(starts)):
        length = int(batch.seq_lens[row])
        first_query = length - (stop - start)
        # Blocks before a window are not the request's any more, and may hold anything.
        first = max(0, first_query - self.sliding_window + 1) if self.sliding_window > 0 else 0
        seen = torch.arange(first, length)
        entries = cache[batch.block_table[row, seen // cache.shape[2]], :, seen % cache.shape[2]].transpose(0, 1)
        behind = torch.arange(first_query, length)[:, None] - seen
        visible = (behind >= 0) & (behind < (self.sliding_window if self.sliding_window > 0 else length))
        own = queries[start:stop].transpose(0, 1)[None]
        mixed = scaled_dot_product_attention(
            own, *entries[None].chunk(2, -1), visible, scale=self.scale, enable_gqa=True
        )
        output[start:stop] = mixed[0].transpose(0, 1)
    return output


def decode_latent(output, queries, cache, scale, block_table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latents = cache[block_table[row].long()].flatten(0, -2)[:length]
        output[row] = (queries[row] @ latents.T * scale).softmax(-1) @ latents[:, : output.shape[-1]]


def draft_spans(ends):
    return enumerate(itertools.pairwise([0, *ends.tolist()]))


def accept(output, drafted, is_accepted, in_their_place, bonus):
    """One request's draft up to its first rejected token, and then one token of the model's own."""
    count = int(is_accepted.long().cumprod(0).sum())
    output[:count] = drafted[:count]
    output[count] = in_their_place[count] if count < len(drafted) else bonus


def accept_greedily(output, ends, drafted, likeliest, bonus, is_greedy, most_tokens):
    for row, (start, stop) in draft_spans(ends):
        if is_greedy is None or is_greedy[row]:
            own = slice(start, stop)
            accept(output[row], drafted[own], drafted[own] == likeliest[own], likeliest[own], bonus.flatten()[row])


def accept_randomly(output, ends, drafted, _, probabilities, bonus, recovered, uniform, is_greedy, *__):
    is_accepted = probabilities.gather(1, drafted[:, None])[:, 0] >= uniform
    for row, (start, stop) in draft_spans(ends):
        if not is_greedy[row]:
            own = slice(start, stop)
            accept(output[row], drafted[own], is_accepted[own], recovered[own], bonus.flatten()[row])


def sample_others(output, ends, drafted, _, probabilities, inverse_noise, *__):
    for row, (start, stop) in draft_spans(ends):
        others = probabilities[start:stop].scatter(1, drafted[start:stop, None], 0)
        output[start:stop] = (others * inverse_noise[row]).argmax(-1)


class Worker(CPUWorker):
    """For `worker_cls`, so that every rank imports this module."""

    def compile_or_warm_up_model(self):
        """Later pipeline stages get their input buffers in a warm-up pass, which an eager CPU engine leaves out."""
        if self.parallel_config.pipeline_parallel_size > 1:
            self.model_runner._dummy_run(1)
        return super().compile_or_warm_up_model()

    def scramble(self):
        for tensor in self.model_runner.kv_caches:
            tensor.fill_(3)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).flatten()
torch.ops._C.compute_slot_mapping_kernel_impl = map_slots
torch.ops._C.rejection_greedy_sample_kernel_impl = accept_greedily
torch.ops._C.rejection_random_sample_kernel_impl = accept_randomly
torch.ops._C.sample_recovered_tokens_kernel_impl = sample_others
_custom_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
_custom_ops.mla_decode_kvcache_cpu = decode_latent
cpu_attn.CPUAttentionBackend.supported_kv_cache_layouts = classmethod(lambda _: None)
cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = write_cache
cpu_attn.CPUAttentionBackendImpl.forward = attend
if __version__.startswith("0.32"):  # its CPU version of this kernel takes other arguments than it is given
    ComputeSlotMappingKernel.__call__ = launch_map_slots
