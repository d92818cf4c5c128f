"""Moves bytes within the GPU pool."""

from collections.abc import Callable

from ucm.base.arrays import Int64s
from ucm.base.sizes import MIB
from ucm.transfer.executors.portable import PortableDevice
from ucm.transfer.table import CopyTable

_BUFFER_BYTES = 4 * MIB


class GpuPool:
    """A move may overlap itself, so bytes pass through a buffer behind the pool's end."""

    def __init__(self, device: PortableDevice, size_bytes: int) -> None:
        self._device = device
        self._memory = device.allocate(size_bytes + min(_BUFFER_BYTES, size_bytes))
        self.address = self._memory.address
        self.size_bytes = size_bytes
        self._stream = device.new_stream()

    def move(self, sources: Int64s, targets: Int64s, sizes: Int64s) -> None:
        """Returns when the bytes are there. The stream waits for none of the engine's work."""
        tensor = self._memory.tensor
        pool = tensor[self.address - tensor.data_ptr() :][: self._memory.size_bytes]
        buffer = pool[self.size_bytes :]

        def work(_: Callable[[CopyTable], None]) -> None:
            for source, target, size in zip(sources.tolist(), targets.tolist(), sizes.tolist(), strict=True):
                for start in range(0, size, len(buffer)):
                    length = min(len(buffer), size - start)
                    buffer[:length].copy_(pool[source + start : source + start + length])
                    pool[target + start : target + start + length].copy_(buffer[:length])

        with self._device.in_use():
            self._stream.run(work)
            self._stream.record().synchronize()
