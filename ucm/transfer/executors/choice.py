"""Chooses an accelerator's executor. A few pages must make the round trip before any of an engine's do."""

import importlib.util
import logging

import numpy as np
import torch

from ucm.base.arrays import Grid
from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import KIB
from ucm.storage_backends.memory import Mapping
from ucm.transfer.executors.files import FilesExecutor
from ucm.transfer.executors.gds import Gds
from ucm.transfer.executors.portable import PortableDevice, is_cuda
from ucm.transfer.executors.streams import StreamExecutor
from ucm.transfer.table import CopyTable, one_run

_log = logging.getLogger(__name__)

_TRIAL_PAGE_SIZES_BYTES = (64 * KIB, 4 * KIB)  # one for DMA, and one for the kernel
_TRIAL_PAGE_IDS = np.array([2, 0, 3, 1])


def why_no_accelerator() -> str | None:
    return (
        None
        if torch.accelerator.is_available()
        else f"torch {torch.__version__} finds no CUDA device or other accelerator"
    )


def current_accelerator() -> str:
    if reason := why_no_accelerator():
        raise InvalidArgumentError(f"gpu_size is set, but {reason}")
    return f"{torch.accelerator.current_accelerator()}:{torch.accelerator.current_device_index()}"


class AcceleratorExecutor(StreamExecutor):
    def __init__(self, name: str, files: FilesExecutor, gds_setting: str) -> None:
        self.accelerator = open_device(name)
        super().__init__(self.accelerator, files, Gds(self.accelerator, gds_setting))

    def describe(self) -> str:
        assert self.gds is not None
        return f"{self.accelerator.describe()}; disk loads go {self.gds.describe()}"


def open_device(name: str) -> PortableDevice:
    if not (why := _why_not_cuda(name)):
        for uses_dma in (True, False):
            try:
                from ucm.transfer.executors.cuda import CudaDevice

                return _tried(CudaDevice(name, uses_dma))
            except Exception as error:  # cupy, Triton and the driver each raise their own kinds
                why = why or f"the CUDA executor failed its trial: {_summary(error)}"
                _log.warning(
                    "%s failed a trial copy %s batched DMA: %s", name, "with" if uses_dma else "without", error
                )
    assert why is not None
    level = logging.WARNING if is_cuda(name) else logging.INFO
    _log.log(level, "%s copies by torch alone, because %s", name, why)
    try:
        return _tried(PortableDevice(name, why))
    except Exception as error:
        raise InvalidArgumentError(f"cannot use {name}: it failed a trial copy: {_summary(error)}") from error


def _why_not_cuda(name: str) -> str | None:
    if not is_cuda(name):
        return "it is not a CUDA device"
    for package in ("cupy", "triton"):
        if not importlib.util.find_spec(package):
            return f"{package} is missing: install UCM with its cuda12 or cuda13 extra"
    return None


def _tried(device: PortableDevice) -> PortableDevice:
    """Loads scattered pages and saves them again. torch's own copy says whether they were in the right places."""
    with device.in_use():
        stream = device.new_stream()
        for page_bytes in _TRIAL_PAGE_SIZES_BYTES:
            count = len(_TRIAL_PAGE_IDS)
            host = Mapping(2 * count * page_bytes)
            device.pin(host)
            sent, returned = host.array.reshape(2, count, page_bytes)
            sent[:] = np.random.default_rng(page_bytes).integers(256, size=sent.shape, dtype=np.uint8)
            tensor = torch.zeros(count, page_bytes, dtype=torch.uint8, device=device.device)
            pages = Grid(np.array([tensor.data_ptr()]), _TRIAL_PAGE_IDS * page_bytes)
            stream.wait(device.fence())
            try:
                for blocks, to_pages in ((sent, True), (returned, False)):
                    packed = Grid(np.array([blocks.ctypes.data]), np.arange(count) * page_bytes)
                    stream.copy(CopyTable(pages, packed, one_run(page_bytes), to_pages, [tensor]))
            finally:
                stream.record().synchronize()
            if not (np.array_equal(tensor.cpu().numpy()[_TRIAL_PAGE_IDS], sent) and np.array_equal(returned, sent)):
                raise RuntimeError(f"pages of {page_bytes} bytes came back changed")
    return device


def _summary(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
