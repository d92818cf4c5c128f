"""How bytes reach each device: its streams, and the buffers that disk reads go through."""

import logging
import threading

from ucm.base.errors import InvalidArgumentError
from ucm.storage_backends.nvme.read import Cells, HostReadBuffer, Run
from ucm.transfer import gds
from ucm.transfer.device import CPU, Device, Gpu

_log = logging.getLogger(__name__)


def open_gpu(name: str | None) -> Gpu:
    """The named GPU, or torch's current one."""
    from ucm.transfer import cuda

    return cuda.CudaDevice(name or cuda.current_device_name())


class Route:
    """The way to pages on the CPU: through host buffers, one for each reading thread."""

    def __init__(self, device: Device = CPU) -> None:
        self.device = device
        self._per_thread = threading.local()

    def reads_into_host(self) -> bool:
        return True

    def read(self, run: Run, layers: range) -> Cells:
        """The cells last until this thread's next read."""
        buffer = self.host_buffer(0)
        cells = run.read(layers, buffer)
        self.device.pin(buffer.mapping)  # the read may have made it larger
        return cells

    def host_buffer(self, size_bytes: int) -> HostReadBuffer:
        """The calling thread's own."""
        buffer: HostReadBuffer | None = getattr(self._per_thread, "host", None)
        if buffer is None:
            buffer = self._per_thread.host = HostReadBuffer()
        if size_bytes:
            buffer.fit(size_bytes)
            self.device.pin(buffer.mapping)
        return buffer


class GpuRoute(Route):
    """Reads straight into GPU memory where GPUDirect Storage works, and through pinned host memory elsewhere."""

    def __init__(self, gpu: Gpu, gds_setting: str) -> None:
        super().__init__(gpu)
        self.gpu = gpu
        self._buffers: list[gds.GdsReadBuffer] = []
        if gds_setting == "on" and (reason := gds.why_no_kvikio()):
            raise InvalidArgumentError(f"gds is 'on', but {reason}")
        self._why_no_gds = {"on": None, "off": "gds is 'off'"}.get(gds_setting)
        if gds_setting == "auto":
            self._why_no_gds = gds.why_no_gds()

    def reads_into_host(self) -> bool:
        return bool(self._why_no_gds)

    def is_direct(self) -> bool:
        return not (self._why_no_gds or gds.why_no_gds())

    def describe(self) -> str:
        if self._why_no_gds:
            return f"through pinned host memory, because {self._why_no_gds}"
        if reason := gds.why_no_gds():
            return f"through kvikio, perhaps without DMA, because {reason}"
        return "by GPUDirect Storage"

    def read(self, run: Run, layers: range) -> Cells:
        if self._why_no_gds or not run.region.direct:
            return super().read(run, layers)
        try:
            return run.read(layers, self._gds_buffer())
        except gds.GdsError as error:
            cells = super().read(run, layers)
            if cells.verify().all():  # the file is sound, so the fault is the driver's
                self._why_no_gds = f"kvikio failed: {error}"
                _log.warning("%s now loads %s", self.gpu.name, self.describe())
            return cells

    def close(self) -> None:
        for buffer in self._buffers:
            buffer.close()
        self._buffers.clear()
        self.gpu.close()

    def _gds_buffer(self) -> gds.GdsReadBuffer:
        self.gpu.stream()  # makes this GPU the thread's current one
        if not hasattr(self._per_thread, "gds"):
            self._per_thread.gds = gds.GdsReadBuffer(self.gpu)
            self._buffers.append(self._per_thread.gds)
        buffer: gds.GdsReadBuffer = self._per_thread.gds
        return buffer
