"""A CUDA runtime for machines that have none: host memory, and streams that run late and in a seeded random order.

It stands in for torch's streams and events, cupy's runtime, the driver's batched copy and Triton's launch, and the
executors that ship run on top of it. Only declared waits order its streams. So code that leaves one out copies the
wrong bytes, as it would on a GPU.
"""

import contextlib
import ctypes
import functools
import importlib.machinery
import random
import sys
import threading
import types
import weakref
from collections import Counter

import torch

from ucm import _native
from ucm.storage_backends.memory import Mapping
from ucm.transfer import tensors
from ucm.transfer.executors import choice, dma, kernels, portable

_SIZES = ctypes.POINTER(ctypes.c_size_t)
_BATCH_ARGUMENTS = _SIZES, _SIZES, _SIZES, ctypes.c_size_t, ctypes.POINTER(ctypes.c_int), _SIZES, ctypes.c_size_t
_INVALID_VALUE, _ALREADY_REGISTERED, _IN_ANY_ORDER, _RELAXED = 1, 712, 3, 2
_NEED_NO_DATA = {"__get__", "__len__", "data_ptr", "empty", "from_numpy", "pin_memory", "to", "untyped_storage"}


class CudaError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


class Event:
    def __init__(self, blocking=False):
        self.stream, self.place = None, 0

    def query(self):
        return self.stream.finished >= self.place

    def synchronize(self):
        self.stream.gpu.run_until(self.query)


class Stream:
    def __init__(self, gpu):
        self.gpu, self.cuda_stream = gpu, len(gpu.streams) + 1
        self.queued, self.finished = [], 0
        self.tensors = []  # as torch's allocator, it reuses none before the work that was queued with it

    def launch(self, work, after=None):
        with self.gpu.lock:
            self.queued.append((work, after, self.tensors))

    def wait_event(self, event):
        self.launch(lambda: None, after=event)

    def record_event(self, event=None):
        event = event or Event()
        event.stream, event.place = self, len(self.queued)
        return event

    def is_runnable(self):
        if self.finished == len(self.queued):
            return False
        after = self.queued[self.finished][1]
        return after is None or after.query()


class _OnStream(torch.overrides.TorchFunctionMode):
    """torch's own operations cannot be put off, so each waits for its turn on the stream."""

    def __init__(self, stream):
        super().__init__()
        self._stream = stream

    def __torch_function__(self, function, kinds, arguments=(), named=None):
        name, named = function.__name__, {k: v for k, v in (named or {}).items() if k != "pin_memory"}
        if name not in _NEED_NO_DATA and any(map(torch.is_tensor, torch.utils._pytree.tree_leaves(arguments))):
            self._stream.record_event().synchronize()
        result = arguments[0].clone() if name == "pin_memory" else function(*arguments, **named)
        self._stream.tensors.append(result)
        return result


class SimulatedGpu:
    name = "cuda:0"
    tensor_device = "cpu"
    Event = Event
    CUDARuntimeError = CudaError

    def __init__(self, seed, has_cupy=True, driver_version=13000):
        self.lock = threading.RLock()
        self.streams, self.registered, self.used = [], {}, Counter()
        self.before_register = self.spoil_copy = None
        self.faults = []  # what a GPU would have crashed on
        self._has_cupy, self._driver_version = has_cupy, driver_version
        self._random = random.Random(seed)
        self._host = weakref.WeakSet()
        self._own = threading.local()
        self._is_running = threading.Event()
        self._is_running.set()
        self.engine_stream = self.Stream()

    def install(self, patch):
        """From now on, every attached tensor counts as one on this GPU."""
        check_pages, make_mapping = tensors.check_pages, Mapping.__init__
        cupy = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("cupy", None))
        cupy.cuda = types.SimpleNamespace(runtime=self)
        patch.setitem(sys.modules, "cupy", cupy if self._has_cupy else None)
        patch.setattr(torch, "get_device_module", lambda device: self)
        patch.setattr(portable, "torch_device", lambda name: torch.device("cpu"))
        patch.setattr(choice, "why_no_accelerator", lambda: None)
        patch.setattr(choice, "current_accelerator", lambda: self.name)
        patch.setattr(dma, "load_driver", functools.cache(self._driver))
        patch.setattr(kernels, "copy_kernel", {(kernels.COPY_PROGRAMS,): self._launch_copy_kernel})
        patch.setattr(kernels, "check_cells", lambda cells, device: _native.check_cells(cells))
        patch.setattr(tensors, "check_pages", lambda *given: (check_pages(*given)[0], self.name))
        patch.setattr(Mapping, "__init__", lambda each, *given: make_mapping(each, *given) or self._host.add(each))
        return self

    # For the tests.

    def run_late(self, kernel):
        """Queues the engine's work, behind something slow."""
        for work in [*[lambda: None] * 20, kernel]:
            self.engine_stream.launch(work)

    def run_now(self, kernel):
        self.engine_stream.launch(kernel)

    def finish_engine(self):
        self.engine_stream.record_event().synchronize()

    @contextlib.contextmanager
    def paused(self):
        """Nothing runs, so whoever waits for the GPU meanwhile hangs."""
        self._is_running.clear()
        try:
            yield
        finally:
            self._is_running.set()

    def run_until(self, is_done):
        while not is_done():
            assert self._is_running.wait(30), "the host waited for a GPU that was paused"
            with self.lock, torch._C.DisableTorchFunction():
                if runnable := [stream for stream in self.streams if stream.is_runnable()]:
                    stream = self._random.choice(runnable)
                    work = stream.queued[stream.finished][0]
                    work()
                    stream.queued[stream.finished] = None
                    stream.finished += 1

    # As torch.cuda.

    def Stream(self, device=None, priority=0):
        with self.lock:
            self.streams.append(stream := Stream(self))
        return stream

    def current_stream(self, device):
        return getattr(self._own, "stream", None) or self.engine_stream

    @contextlib.contextmanager
    def stream(self, stream):
        self._own.stream, stream.tensors = stream, []
        try:
            with _OnStream(stream):
                yield
        finally:
            self._own.stream, stream.tensors = None, []

    def device(self, device):
        return contextlib.nullcontext()

    # As cupy.cuda.runtime.

    def deviceGetAttribute(self, attribute, device):
        return 1

    def hostRegister(self, address, size_bytes, flags):
        if self.before_register:
            self.before_register(size_bytes)
        if getattr(self._own, "capture_mode", 0) != _RELAXED:
            self.faults.append("a registration would spoil a graph that the engine is capturing")
        if self._registration_of(address):
            raise CudaError(_ALREADY_REGISTERED)
        self.registered[address] = size_bytes

    def hostUnregister(self, address):
        del self.registered[address]

    def _driver(self):
        def batch(to, source, sizes, count, attributes, first_pieces, attribute_count, *rest):
            if not (stream := rest[-1]) or attribute_count != 1 or first_pieces[0]:
                return _INVALID_VALUE
            pieces = [*zip(to[:count], source[:count], sizes[:count], strict=True)]
            for piece in pieces:
                for address in filter(self._is_host, piece[:2]):
                    if address + piece[2] - 1 not in (self._registration_of(address) or ()):
                        return _INVALID_VALUE
            self._random.shuffle(pieces)
            if attributes[0] == _IN_ANY_ORDER:  # the source may be read before the stream gets there
                pieces = [(target, ctypes.string_at(start, size), size) for target, start, size in pieces]
            self.used["DMA pieces"] += count
            self.streams[stream - 1].launch(lambda: self._move(pieces))
            return 0

        def exchange_capture_mode(mode):
            mode[0], self._own.capture_mode = getattr(self._own, "capture_mode", 0), mode[0]
            return 0

        exchange = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))(exchange_capture_mode)
        calls = {"cuThreadExchangeStreamCaptureMode": exchange}
        if self._driver_version >= 12080:
            calls["cuMemcpyBatchAsync"] = ctypes.CFUNCTYPE(ctypes.c_int, *_BATCH_ARGUMENTS, _SIZES, ctypes.c_void_p)(
                batch
            )
        if self._driver_version >= 13000:
            calls["cuMemcpyBatchAsync_v2"] = ctypes.CFUNCTYPE(ctypes.c_int, *_BATCH_ARGUMENTS, ctypes.c_void_p)(batch)
        untyped = ctypes.CFUNCTYPE(ctypes.c_int)  # as a library's functions are
        return types.SimpleNamespace(kept=calls, **{name: ctypes.cast(call, untyped) for name, call in calls.items()})

    def _launch_copy_kernel(self, table, count, runs, run_words, to_pages, WORD_BYTES, **shape):
        """tests/transfer/test_kernels.py runs the kernel itself, which is too slow for whole stores."""

        def run():
            numbers, size = table.tolist(), run_words * WORD_BYTES
            pages, packed, offsets = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
            if any(self._is_host(address) and not self._registration_of(address) for address in packed):
                self.faults.append("a kernel reached memory that is not registered")
            pairs = [
                (page + offset, start + run * size)
                for page, start in zip(pages, packed, strict=True)
                for run, offset in enumerate(offsets)
            ]
            self._move([(*(pair if to_pages else pair[::-1]), size) for pair in pairs])

        if count:
            self.used["kernels"] += 1
        self.current_stream(None).launch(run)

    def _move(self, pieces):
        for piece in pieces[1:] if self.spoil_copy else pieces:
            ctypes.memmove(*piece)

    def _is_host(self, address):
        return any(0 <= address - each.address < each.size_bytes for each in list(self._host))

    def _registration_of(self, address):
        ranges = (range(start, start + size) for start, size in list(self.registered.items()))
        return next((each for each in ranges if address in each), None)


class RealGpu:
    """The same controls for the tests, on hardware."""

    name = "cuda:0"
    tensor_device = "cuda"
    faults = ()

    def __init__(self, patch, has_cupy=True):
        if not has_cupy:
            patch.setitem(sys.modules, "cupy", None)

    def run_late(self, kernel):
        torch.cuda._sleep(50_000_000)
        kernel()

    def run_now(self, kernel):
        kernel()

    def finish_engine(self):
        torch.cuda.current_stream().synchronize()
