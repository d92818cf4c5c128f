"""What the machine can do with no cache in the way. Each call returns the seconds that it took."""

import functools
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ucm.base.arrays import Bytes, round_up
from ucm.base.sizes import MIB
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.folder import allows_direct_io

# Threads for each drive, and bytes for each request. The limit is the best of these.
_IO_SHAPES = ((4, 4 * MIB), (8, MIB), (16, 2 * MIB))
_FILE_MULTIPLE_BYTES = 4 * MIB


def _in_threads(tasks: list[Callable[[], object]]) -> float:
    started_at = time.perf_counter()
    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
    return time.perf_counter() - started_at


def _fill_randomly(array: Bytes) -> None:
    """Zeros would flatter the limit: some drives, and virtual ones, store them in no time."""
    array.reshape(-1, MIB)[:] = np.random.default_rng(0).integers(0, 256, MIB, np.uint8)


class Memcpy:
    """One long run for each core, in huge pages."""

    name = "memcpy, all cores"

    def __init__(self, size_bytes: int) -> None:
        self._random = np.random.default_rng(0)
        self._mappings = [Mapping(size_bytes), Mapping(size_bytes)]
        for mapping in self._mappings:
            _fill_randomly(mapping.array)

    def __call__(self) -> float:
        parts = (np.array_split(mapping.array, len(os.sched_getaffinity(0))) for mapping in self._mappings)
        return _in_threads([functools.partial(np.copyto, *pair) for pair in zip(*parts, strict=True)])

    def piece_s(self, size_bytes: int) -> float:
        """One run, anywhere, on the calling thread."""
        start = self._random.integers(self._mappings[0].size_bytes // size_bytes) * size_bytes
        target, source = (mapping.array[start : start + size_bytes] for mapping in self._mappings)
        started_at = time.perf_counter()
        np.copyto(target, source)
        return time.perf_counter() - started_at


class GpuCopy:
    """One contiguous copy into GPU memory, from pinned host memory or from the GPU itself."""

    def __init__(self, size_bytes: int, device: str, from_host: bool) -> None:
        import torch

        self.name = "one pinned copy" if from_host else "one copy on the GPU"
        self._target = torch.zeros(size_bytes, dtype=torch.uint8, device=device)
        self._source = self._target.cpu().pin_memory() if from_host else self._target.clone()
        self._synchronize = functools.partial(torch.cuda.synchronize, device)

    def __call__(self) -> float:
        self._synchronize()
        started_at = time.perf_counter()
        self._target.copy_(self._source, non_blocking=True)
        self._synchronize()
        return time.perf_counter() - started_at


class BareSocket:
    """One loopback connection between two threads, from one long run of memory into another, with no checksum."""

    name = "a bare socket"

    def __init__(self, size_bytes: int) -> None:
        self._source, self._target = Mapping(size_bytes), Mapping(size_bytes)
        for mapping in (self._source, self._target):
            _fill_randomly(mapping.array)

    def __call__(self) -> float:
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as sender,
            listener.accept()[0] as receiver,
        ):

            def receive() -> None:
                rest = self._target.array.data
                while len(rest):
                    rest = rest[receiver.recv_into(rest, len(rest), socket.MSG_WAITALL) :]

            return _in_threads([functools.partial(sender.sendall, self._source.array.data), receive])


class RawFiles:
    """One preallocated file on each drive, read and written in order, from huge pages, with no checksum."""

    def __init__(self, folders: list[Path], size_bytes: int) -> None:
        self._paths = [folder.with_name("raw") for folder in folders]
        self._file_bytes = round_up(size_bytes // len(folders), _FILE_MULTIPLE_BYTES)
        self._scale = size_bytes / (self._file_bytes * len(folders))
        most_bytes = max(threads * request_bytes for threads, request_bytes in _IO_SHAPES)
        self._buffer = Mapping(most_bytes * len(folders)).array
        _fill_randomly(self._buffer)

    def writes(self) -> list[Callable[[], float]]:
        """Into a new file, and over an old one."""
        new = [functools.partial(self._write, *shape) for shape in _IO_SHAPES]
        return [*new, functools.partial(self._transfer, os.pwritev, *_IO_SHAPES[0])]

    def reads(self) -> list[Callable[[], float]]:
        """Of the files that the last write left."""
        return [functools.partial(self._transfer, os.preadv, *shape) for shape in _IO_SHAPES]

    def delete(self) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)
        os.sync()  # or the filesystem would free the space during the next trial

    def _write(self, threads: int, request_bytes: int) -> float:
        self.delete()
        for path in self._paths:
            with path.open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, self._file_bytes)
        return self._transfer(os.pwritev, threads, request_bytes)

    def _transfer(self, call: Callable[..., int], threads: int, request_bytes: int) -> float:
        def share(number: int) -> None:
            drive, turn = divmod(number, threads)
            buffer = self._buffer[number * request_bytes : (number + 1) * request_bytes].data
            for offset in range(turn * request_bytes, self._file_bytes, threads * request_bytes):
                call(descriptors[drive], [buffer], offset)

        forget_cached(self._paths)
        descriptors = [os.open(path, os.O_RDWR | os.O_DIRECT * allows_direct_io(path)) for path in self._paths]
        try:
            seconds = _in_threads([functools.partial(share, n) for n in range(threads * len(descriptors))])
            if call is os.pwritev:
                seconds += _in_threads([functools.partial(os.fdatasync, each) for each in descriptors])
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return seconds * self._scale


def forget_cached(paths: list[Path]) -> None:
    """Makes reads cold, also where the filesystem refuses direct I/O."""
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
