"""LMCache: its memory tier, its native disk connector, and its daemon."""

import ctypes
import itertools
import os

import torch
from driver import Driver, NativeClientDriver, free_port

_CHUNK_TOKENS, _PAGE_TOKENS = 256, 16
_GIB = 1 << 30


class Memory(Driver):
    """A memcpy for each block stands where a GPU would copy."""

    def start(self) -> None:
        from lmcache.v1.config import LMCacheEngineConfig
        from lmcache.v1.metadata import LMCacheMetadata
        from lmcache.v1.storage_backend.local_cpu_backend import LocalCPUBackend
        from lmcache.v1.token_database import ChunkedTokenDatabase

        width = self.block_bytes // (4 * _CHUNK_TOKENS)
        config = LMCacheEngineConfig.from_defaults(max_local_cpu_size=self.total_bytes / _GIB + 0.1)
        shape = 1, 2, _CHUNK_TOKENS, 1, width
        metadata = LMCacheMetadata("model", 1, 1, 0, 0, torch.bfloat16, shape, chunk_size=_CHUNK_TOKENS)
        chunks = ChunkedTokenDatabase(config, metadata).process_tokens([*range(self.count * _CHUNK_TOKENS)])
        self._keys = [key for *_, key in chunks]
        self._backend = LocalCPUBackend(config, metadata, "cpu")
        self._shape = torch.Size([2, 1, _CHUNK_TOKENS, width])

    def save(self, call: slice) -> None:
        from lmcache.v1.memory_management import MemoryFormat

        keys = self._keys[call]
        chunks = self._backend.batched_allocate(self._shape, torch.bfloat16, len(keys), MemoryFormat.KV_2LTD)
        for chunk, address in zip(chunks, self.addresses[call], strict=True):
            ctypes.memmove(chunk.data_ptr, address, self.block_bytes)
        self._backend.batched_submit_put_task(keys, chunks)
        for chunk in chunks:
            chunk.ref_count_down()

    def load(self, call: slice) -> None:
        chunks = self._backend.batched_get_blocking(self._keys[call])
        for chunk, address in zip(chunks, self.addresses[call], strict=True):
            ctypes.memmove(address, chunk.data_ptr, self.block_bytes)
            chunk.ref_count_down()


class Disk(NativeClientDriver):
    def start(self) -> None:
        from lmcache.lmcache_fs import LMCacheFSClient

        self.client = LMCacheFSClient(str(self.folder), self.options["threads"], "", True, 0)  # with O_DIRECT

    def save(self, call: slice) -> None:
        if not call.start:
            self.keys = [f"model@00000000@0@{os.urandom(32).hex()}" for _ in range(self.count)]
        super().save(call)

    def settle(self) -> None:
        os.sync()


class Daemon(Driver):
    """`lmcache server`, with the mock engine of its own benchmark. That has paged tensors, of at most 32 layers."""

    def start(self) -> None:
        from lmcache.cli.commands.bench.server_bench import client, config, helpers

        port, http_port, mode = free_port(), free_port(), self.options["transfer"]
        flags = {"host": "127.0.0.1", "port": port, "http-host": "127.0.0.1", "http-port": http_port}
        flags |= {"prometheus-port": free_port(), "chunk-size": _CHUNK_TOKENS, "eviction-policy": "LRU"}
        flags |= {"l1-size-gb": 1.5 * self.total_bytes / _GIB + 0.1, "supported-transfer-mode": mode}
        flags |= {"shm-name": f"compare{os.getpid()}"} if mode == "engine_driven" else {}
        command = self.home / "venv/bin/lmcache", "server", "--disable-observability", "--no-l1-use-lazy"
        self.serve(http_port, *command, *(f"--{name}={value}" for name, value in flags.items()))
        self._chunk_pages, layers = _CHUNK_TOKENS // _PAGE_TOKENS, min(32, self.block_bytes >> 15)
        width, pages = self.block_bytes // (4 * layers * _CHUNK_TOKENS), self.count * self._chunk_pages + 1
        shape = f"(2,{pages},{_PAGE_TOKENS},1,{width}):float16:{layers}"
        bench = config.BenchConfig(f"tcp://127.0.0.1:{port}", "", "cpu", mode, 1, False, 1, shape, 0, _PAGE_TOKENS)
        self._client = client.ServerBenchClient(bench, lambda _: None)
        self._client.start()
        self._request_type, self._helpers, self._numbers = client.RequestContext, helpers, itertools.count()
        # Page 0 is the engine's null page.
        self._layers = [each.view(torch.uint8)[:, 1:] for each in self._client._workers[0].kv_caches.values()]
        for layer, noise in zip(self._layers, torch.from_numpy(self.blocks).view(layers, -1), strict=True):
            layer.copy_(noise.view(layer.shape))

    def save(self, call: slice) -> None:
        request = self._request(call)
        if not self._client.store(request, 0, request.num_full_tokens).succeeded:
            raise RuntimeError("a save failed")
        self._client.end_session(request)

    def load(self, call: slice) -> None:
        """It must look up first. Its benchmark would sleep between polls, so this polls by itself."""
        request, connection = self._request(call), self._client._req_client
        key = self._helpers._make_key(request.token_ids, request.request_id, 0, request.num_full_tokens, world_size=1)
        self._helpers._send_lookup(connection, key, tp_size=1)
        self._helpers._poll_prefetch_status(connection, request.request_id, 100_000, 0)
        self._client.retrieve(request, 0, request.num_full_tokens)
        self._client.end_session(request)

    def zero(self) -> None:
        for layer in self._layers:
            layer.zero_()

    def fingerprint(self) -> list[int]:
        return [total for each in self._layers for total in each.view(torch.int64).sum((0, 2, 3, 4)).tolist()]

    def _request(self, call: slice) -> object:
        chunks, tokens = call.stop - call.start, tuple(range(call.start * _CHUNK_TOKENS, call.stop * _CHUNK_TOKENS))
        pages = 1 + call.start * self._chunk_pages, chunks * self._chunk_pages
        return self._request_type(0, str(next(self._numbers)), "", tokens, len(tokens), chunks, _CHUNK_TOKENS, *pages)
