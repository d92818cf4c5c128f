"""Buffers in which bytes wait between their read and their copy."""

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from ucm.base.arrays import round_up
from ucm.storage_backends.nvme.read import BUFFER_BYTES

_PLENTY = 32


class Memory(Protocol):
    @property
    def address(self) -> int: ...

    @property
    def size_bytes(self) -> int: ...


_Buffer = TypeVar("_Buffer", bound=Memory)


class Staging(Generic[_Buffer]):
    """Buffers are kept, since pinning one is slow. Each job may have a few, and more only while `has_plenty`."""

    def __init__(self, allocate: Callable[[int], _Buffer]) -> None:
        self._allocate = allocate
        self._lock = threading.Lock()
        self._free: list[_Buffer] = []
        self._taken = 0

    @property
    def has_plenty(self) -> bool:
        return self._taken < _PLENTY

    def take(self, size_bytes: int) -> _Buffer:
        with self._lock:
            buffer = self._free.pop() if self._free else None
        if buffer is None or buffer.size_bytes < size_bytes:
            buffer = self._allocate(round_up(size_bytes, BUFFER_BYTES))
        with self._lock:
            self._taken += 1
        return buffer

    def give_back(self, buffer: _Buffer) -> None:
        with self._lock:
            self._taken -= 1
            if len(self._free) < _PLENTY:
                self._free.append(buffer)

    def clear(self) -> None:
        with self._lock:
            self._free.clear()
