"""Huawei's UCM: its Posix store. Its memory stage needs a GPU."""

import os
import sys
import time
import types

import numpy as np
from driver import Driver


class Posix(Driver):
    def start(self) -> None:
        sys.modules["torch"] = types.SimpleNamespace(Tensor=object)  # only its annotations name torch
        from ucm.store.pipeline.connector import UcmPipelineStore

        sizes = dict.fromkeys(["tensor_size", "shard_size", "block_size"], self.block_bytes)
        config = {"store_pipeline": "Posix", "storage_backends": [str(self.folder)], "io_direct": True}
        config |= {"unique_id": str(os.getpid()), **sizes, **self.options}
        self._worker, self._scheduler = (UcmPipelineStore(config | {"device_id": device}) for device in (0, -1))
        self._pointers = np.array(self.addresses, np.uint64)[:, None]

    def save(self, call: slice) -> None:
        if not call.start:
            self._keys = [os.urandom(16) for _ in range(self.count)]
        self._worker.wait(self._worker.dump_data(*self._arguments(call)))

    def load(self, call: slice) -> None:
        self._worker.wait(self._worker.load_data(*self._arguments(call)))

    def settle(self) -> None:
        for _ in range(10_000):  # it renames its files after `wait` has returned
            if all(self._scheduler.lookup(self._keys)):
                break
            time.sleep(0.002)
        os.sync()

    def _arguments(self, call: slice) -> tuple[list[bytes], list[int], np.ndarray]:
        return self._keys[call], [0] * len(self._keys[call]), self._pointers[call]
