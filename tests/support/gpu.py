"""A GPU for machines that have none: host memory, and streams that run late and in a seeded random order.

Only declared waits order the streams. So code that leaves one out copies the wrong bytes, as it would on a GPU.
"""

import random
import threading

import torch

from ucm import _native
from ucm.storage_backends.memory import Mapping
from ucm.store import view
from ucm.transfer import routes
from ucm.transfer.device import GpuMemory


class SimulatedStream:
    def __init__(self, gpu):
        self._gpu = gpu
        self.queued, self.finished = [], 0

    def launch(self, work, after=None):
        with self._gpu.lock:
            self.queued.append((work, after))

    def wait(self, fence):
        self.launch(lambda: None, after=fence)

    def copy(self, table):
        self._gpu.check_reachable(table.packed.flat())
        self.launch(lambda: _native.copy(table))

    def run(self, work):
        self.launch(lambda: work(_native.copy))

    def synchronize(self):
        with self._gpu.lock:
            while self.finished < len(self.queued):
                self._gpu.run_one()

    def is_runnable(self):
        if self.finished == len(self.queued):
            return False
        after = self.queued[self.finished][1]
        return after is None or after[0].finished >= after[1]


class SimulatedGpu:
    name = "simulated"
    tensor_device = "cpu"

    def __init__(self, seed):
        self.lock = threading.RLock()
        self.pinned, self.allocated = set(), []
        self._random = random.Random(seed)
        self._engine_stream = SimulatedStream(self)
        self._streams = {"engine": self._engine_stream}

    def install(self, monkeypatch):
        """From now on, every attached tensor counts as one on this GPU."""
        check_pages = view.check_pages
        monkeypatch.setattr(routes, "open_gpu", lambda name: self)
        monkeypatch.setattr(view, "check_pages", lambda *given: (check_pages(*given)[0], self.name))
        return self

    def run_late(self, kernel):
        """Queues the engine's work, behind something slow."""
        for work in [*[lambda: None] * 20, kernel]:
            self._engine_stream.launch(work)

    def finish_engine(self):
        self._engine_stream.synchronize()

    def run_one(self):
        stream = self._random.choice([stream for stream in self._streams.values() if stream.is_runnable()])
        stream.queued[stream.finished][0]()
        stream.finished += 1

    def check_reachable(self, addresses):
        ranges = [range(each.address, each.address + each.size_bytes) for each in [*self.pinned, *self.allocated]]
        assert all(any(address in each for each in ranges) for address in addresses.tolist()), "unpinned memory"

    def fence(self):
        return self._engine_stream, len(self._engine_stream.queued)

    def stream(self):
        with self.lock:
            return self._streams.setdefault(threading.get_ident(), SimulatedStream(self))

    def pin(self, mapping):
        self.pinned.add(mapping)

    def allocate(self, size_bytes):
        self.allocated.append(mapping := Mapping(size_bytes))
        return GpuMemory(mapping.address, DeviceArray(mapping))

    def check_cells(self, cells, check):
        self.stream().launch(lambda: _native.check_cells(cells, check))
        self.stream().synchronize()

    def close(self):
        self.pinned.clear()


class DeviceArray:
    def __init__(self, mapping):
        self.__cuda_array_interface__ = {
            "shape": (mapping.size_bytes,),
            "typestr": "|u1",
            "data": (mapping.address, False),
            "version": 3,
        }


class RealGpu:
    """The same controls for the tests, on hardware."""

    tensor_device = "cuda"

    def run_late(self, kernel):
        torch.cuda._sleep(50_000_000)
        kernel()

    def finish_engine(self):
        torch.cuda.current_stream().synchronize()
