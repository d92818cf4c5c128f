"""An SGLang plugin. The `torch_native` backend reads a sliding window's pool at the slots of the full pool, where
the backends for GPUs translate them. So here the pool is handed over in that order."""


def _by_full_slots(read):
    def reordered(pool, layer):
        _, is_window = pool.layers_mapping[layer]
        return read(pool, layer)[pool.full_to_swa_index_mapping] if is_window else read(pool, layer)

    return reordered


def install():
    from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool

    SWAKVPool.get_key_buffer = _by_full_slots(SWAKVPool.get_key_buffer)
    SWAKVPool.get_value_buffer = _by_full_slots(SWAKVPool.get_value_buffer)
