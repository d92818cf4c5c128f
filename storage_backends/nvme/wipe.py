"""Takes bytes out of a file, and leaves those beside them as they are."""

import ctypes
import errno
import os
from collections.abc import Iterator

import numpy as np

from ucm.base.arrays import Int64s
from ucm.base.sizes import MIB

_KEEP_SIZE, _PUNCH_HOLE = 0x01, 0x02
_ZEROS_BYTES = MIB

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def wipe(descriptor: int, spans: Int64s) -> None:
    """Each span, a start and a stop, then reads as zeros. The descriptor must be for buffered I/O."""
    for start, stop in _joined(np.minimum(spans, os.fstat(descriptor).st_size)):
        if not _punch_hole(descriptor, start, stop):
            while start < stop:
                start += os.pwrite(descriptor, bytes(min(_ZEROS_BYTES, stop - start)), start)


def _joined(spans: Int64s) -> Iterator[tuple[int, int]]:
    """In order, with those that touch as one."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    if len(spans):
        spans = spans[np.argsort(spans[:, 0])]
        starts, stops = spans[:, 0], np.maximum.accumulate(spans[:, 1])
        is_apart = starts[1:] > stops[:-1]
        yield from zip(starts[np.r_[True, is_apart]].tolist(), stops[np.r_[is_apart, True]].tolist(), strict=True)


def _punch_hole(descriptor: int, start: int, stop: int) -> bool:
    """It costs the same for any length. False if the filesystem has no holes."""
    if _fallocate(descriptor, _PUNCH_HOLE | _KEEP_SIZE, start, stop - start) == 0:
        return True
    number = ctypes.get_errno()
    if number not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINTR, errno.ENOSPC):
        raise OSError(number, os.strerror(number))
    return False
