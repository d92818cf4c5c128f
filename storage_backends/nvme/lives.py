"""A folder's log of times to live. docs/disk-format.md draws its records."""

import os
from collections.abc import Collection
from pathlib import Path

import numpy as np

from ucm import _native
from ucm.base.sizes import KIB
from ucm.storage_backends.nvme.format import CRC_BYTES

LIVES_NAME = "ucm-lives.log"
NEW_LIVES_NAME = "ucm-lives.new"

# A record is for one copy of a block. No place is used twice, so a block that is saved anew has no old record.
LIFE = np.dtype(
    [
        ("key", "<u8", 4),
        ("generation", "<u8"),
        ("sector", "<u4"),  # of the segment
        ("life_s", "<f4"),
        ("ends_at", "<f8"),  # Unix time
        ("crc", "<u4"),
    ]
)

_COPY_BYTES = LIFE.fields["life_s"][1]  # type: ignore[index]  # the fields that name the copy
_LEAST_GROWTH_BYTES = 8 * KIB


class LifeLog:
    """The file exists only once a block has had a time to live. A copy's last record counts."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / LIVES_NAME
        self._new_path = folder / NEW_LIVES_NAME
        self._file_bytes = 0
        self._compact_bytes = 0
        self._is_synced = True

    @property
    def most_bytes(self) -> int:
        """With the second file that `compact` needs."""
        return 2 * self._file_bytes

    @property
    def has_doubled(self) -> bool:
        return self._file_bytes > 2 * self._compact_bytes + _LEAST_GROWTH_BYTES

    def recover(self, generations: Collection[int]) -> np.ndarray:
        """The records that count, for these regions."""
        self._new_path.unlink(missing_ok=True)
        if not self._path.exists():
            return np.zeros(0, LIFE)
        records = self._read(generations)
        self._file_bytes = self._path.stat().st_size // LIFE.itemsize * LIFE.itemsize  # a torn end is written over
        self._compact_bytes = records.nbytes
        self._is_synced = False
        return records

    def append(self, records: np.ndarray) -> None:
        records["crc"] = _crcs(records)
        self._is_synced = False
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(self._file_bytes)
            file.write(records.tobytes())
        self._file_bytes += records.nbytes

    def compact(self, generations: Collection[int]) -> None:
        """Keeps the records of erased blocks while their region lasts, since an old index may still list those."""
        records = self._read(generations)
        with open(os.open(self._new_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(records.tobytes())
            file.flush()
            os.fdatasync(file.fileno())
        self._new_path.replace(self._path)
        self._file_bytes = self._compact_bytes = records.nbytes

    def sync(self) -> None:
        """The caller syncs the folder."""
        if not self._is_synced:
            with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                os.fdatasync(file.fileno())
            self._is_synced = True

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file_bytes = self._compact_bytes = 0
        self._is_synced = True

    def _read(self, generations: Collection[int]) -> np.ndarray:
        data = self._path.read_bytes()
        records = np.frombuffer(data, LIFE, len(data) // LIFE.itemsize)
        is_wanted = np.isin(records["generation"], np.array(list(generations), np.uint64))
        newest_first = records[is_wanted & (records["crc"] == _crcs(records))][::-1].copy()
        copies = _leading_bytes(newest_first, _COPY_BYTES).view(f"V{_COPY_BYTES}").ravel()
        newest: np.ndarray = newest_first[np.unique(copies, return_index=True)[1]]
        return newest


def _crcs(records: np.ndarray) -> np.ndarray:
    crcs, covered_bytes = np.empty(len(records), np.uint32), LIFE.itemsize - CRC_BYTES
    if len(records):
        _native.crc32c_rows(_leading_bytes(records, covered_bytes), covered_bytes, crcs)
    return crcs


def _leading_bytes(records: np.ndarray, count: int) -> np.ndarray:
    return records.view(np.uint8).reshape(-1, LIFE.itemsize)[:, :count].copy()
