"""A stand-in for an inference engine: pages whose right contents follow from the key alone."""

import dataclasses

import numpy as np
import torch

import ucm

SPEC = ucm.KVSpec("test", layers=4, kv_heads=2, head_dim=32, dtype="float16", block_tokens=16)  # 16 KiB a block


def spec_with(**changes):
    return dataclasses.replace(SPEC, **changes)


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


class Engine:
    def __init__(self, store, spec=SPEC, pages=64, device="cpu", make_layer=None):
        self.spec = spec
        self.pages = []
        for layer in range(spec.layers):
            shape = (pages, *spec.page_shape(layer))
            dtype = getattr(torch, next(g.dtype for g in spec.page_groups if layer in g.layers))
            self.pages.append(
                make_layer(layer, shape, dtype) if make_layer else torch.zeros(shape, dtype=dtype, device=device)
            )
        self.kv = store.attach(spec, self.pages)
        self._random = np.random.default_rng(0)

    def keys(self, blocks, salt=None):
        return self.spec.keys(range(blocks * self.spec.block_tokens), None if salt is None else str(salt))

    def page_ids(self, count):
        return self._random.permutation(len(self.pages[0]))[:count].tolist()

    def right_page(self, key, layer):
        page = self.pages[layer][0]
        data = np.random.default_rng([int.from_bytes(key[:8]), layer]).bytes(page.numel() * page.itemsize)
        return torch.frombuffer(bytearray(data), dtype=page.dtype).view(page.shape)

    def compute(self, keys, page_ids, layers=None):
        for layer in range(self.spec.layers) if layers is None else layers:
            for key, page_id in zip(keys, page_ids, strict=True):
                self.pages[layer][page_id].copy_(self.right_page(key, layer))

    def scramble(self):
        for layer in self.pages:
            layer.fill_(1)

    def holds(self, keys, page_ids, layers=None):
        return all(
            torch.equal(as_bytes(self.pages[layer][page_id]), as_bytes(self.right_page(key, layer)))
            for layer in (range(self.spec.layers) if layers is None else layers)
            for key, page_id in zip(keys, page_ids, strict=False)
        )

    def save(self, keys, **options):
        page_ids = self.page_ids(len(keys))
        self.compute(keys, page_ids)
        return self.kv.save(keys, page_ids, **options).wait()

    def load(self, keys):
        """How many blocks load. Fails the test if any of them has a wrong byte."""
        self.scramble()
        page_ids = self.page_ids(len(keys))
        count = self.kv.load(keys, page_ids).wait()
        assert self.holds(keys[:count], page_ids)
        return count

    def lost(self, keys):
        """The positions of the blocks that do not load, each tried alone."""
        return [position for position, key in enumerate(keys) if not self.load([key])]
