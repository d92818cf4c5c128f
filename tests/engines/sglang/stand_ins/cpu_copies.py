"""An SGLang plugin: torch in place of the kernels that copy between device and host. All the rest is SGLang's own."""

import torch


def _do_nothing(*_):
    pass


def _allocate_unpinned(dims, dtype, device, pin_memory, allocator, **_):
    return allocator.allocate(dims, dtype=dtype, device=device)


def _copy_by_layer(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target.index_copy_(0, dst_indices, source[src_indices])


def _copy_to_host(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    """From [tokens, ...] for each layer of K and then of V, to [pages, layers, page_size, ...] for K and for V."""
    rows = torch.stack([layer[src_indices] for layer in src_ptrs], 1).chunk(len(dst_ptrs), 1)
    for target, own in zip(dst_ptrs, rows, strict=True):
        target[dst_indices // page_size, :, dst_indices % page_size] = own


def _copy_to_device(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        target.index_copy_(0, dst_indices, source[:, layer_id][src_indices // page_size, src_indices % page_size])


def install():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.mem_cache.pool_host import base, common, mha

    torch.ops.sgl_kernel.init_cpu_threads_env = torch.ops.sgl_kernel.initialize = _do_nothing
    torch.cpu.Stream.synchronize = _do_nothing
    parallel_state.is_shm_available = lambda *_: False
    common.ALLOC_MEMORY_FUNCS["cpu"] = _allocate_unpinned
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0  # it would refuse the smallest pool unless 10 GiB more are free
    base.HostKVCache.pin_memory = property(lambda _: False, _do_nothing)
    mha.transfer_kv_direct = _copy_by_layer
    mha.transfer_kv_all_layer_direct_lf_pf = _copy_to_host
    mha.transfer_kv_per_layer_direct_pf_lf = _copy_to_device
