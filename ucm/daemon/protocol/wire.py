"""Messages and cells on a plain socket, as proto/ucm/daemon/v1/fast_path.proto describes them."""

import contextlib
import errno
import functools
import os
import socket
import ssl
import struct
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError, Message
from grpc import StatusCode

from ucm import _native
from ucm.base import forking
from ucm.base.arrays import Bytes, Grid, Keys
from ucm.base.family import Family
from ucm.daemon.protocol.messages import MAX_MESSAGE_BYTES, RefusalError, require
from ucm.storage_backends.nvme.cells import Cells, sealed
from ucm.storage_backends.nvme.format import block_tags, cell_bytes, cell_tags
from ucm.transfer.table import CopyTable, one_run

_Message = TypeVar("_Message", bound=Message)

_POLL_S = 0.1
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}  # a dead host shows in 30 s


class Wire:
    """While nothing moves, it asks `keep_waiting`, with the seconds so far, ten times a second."""

    def __init__(self, connected: socket.socket, keep_waiting: Callable[[float], bool]) -> None:
        self.socket = connected
        self.keep_waiting = keep_waiting
        self._scratch: Bytes = np.empty(0, np.uint8)
        self._flags = 0
        forking.keep_from_children(connected.fileno())
        if connected.family != socket.AF_UNIX:
            connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (_KEEPALIVE | {socket.TCP_NODELAY: 1}).items():
                connected.setsockopt(socket.IPPROTO_TCP, option, value)
        if isinstance(connected, ssl.SSLSocket):
            connected.settimeout(_POLL_S)
        else:  # with the kernel's timeouts, one call moves a whole frame and takes the GIL once
            connected.settimeout(None)
            self._flags = socket.MSG_WAITALL
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connected.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", 0, int(_POLL_S * 1e6)))

    def send(self, message: Message) -> None:
        body = message.SerializeToString()
        self._send(memoryview(len(body).to_bytes(4, "little") + body))

    def receive(self, kind: type[_Message], limit_bytes: int = MAX_MESSAGE_BYTES) -> _Message:
        self.receive_into(memoryview(head := bytearray(4)))
        length = int.from_bytes(head, "little")
        require(length <= limit_bytes, f"a message may have {limit_bytes} bytes", StatusCode.RESOURCE_EXHAUSTED)
        self.receive_into(memoryview(body := bytearray(length)))
        try:
            return kind.FromString(bytes(body))
        except DecodeError as error:
            raise RefusalError(StatusCode.INVALID_ARGUMENT, f"not a {kind.__name__} message") from error

    def receive_into(self, buffer: memoryview) -> None:
        self._move(lambda done: self.socket.recv_into(buffer[done:], 0, self._flags), len(buffer))

    def send_cells(self, family: Family, pages: Grid, tags: Grid) -> None:
        size = cell_bytes(family)
        total_bytes = len(pages.by_layer) * len(pages.by_block) * size
        if isinstance(self.socket, ssl.SSLSocket):
            self._send(sealed(self._fit(total_bytes), pages, tags, family).data)
        else:
            self._move(
                functools.partial(_native.send_cells, self.socket.fileno(), pages, tags, family.page_bytes),
                total_bytes,
            )

    def receive_cells(self, buffer: Bytes, family: Family, tags: Grid) -> Cells:
        """One for each tag."""
        size, layers, count = cell_bytes(family), len(tags.by_layer), len(tags.by_block)
        self.receive_into(buffer[: layers * count * size].data)
        addresses = Grid(buffer.ctypes.data + np.arange(layers) * (count * size), np.arange(count) * size)
        return Cells.at(addresses, tags, family)

    def receive_pages(self, family: Family, pages: Grid, tags: Grid) -> bool:
        """False if a cell was damaged."""
        buffer = self._fit(len(pages.by_layer) * len(pages.by_block) * cell_bytes(family))
        cells = self.receive_cells(buffer, family, tags)
        _native.copy(CopyTable(pages, cells.pages, one_run(family.page_bytes), to_pages=True), cells)
        return bool(cells.intact.all())

    def interrupt(self) -> None:
        """From any thread."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        forking.forget(self.socket.fileno())
        self.socket.close()

    def _fit(self, size_bytes: int) -> Bytes:
        if len(self._scratch) < size_bytes:
            self._scratch = np.empty(size_bytes, np.uint8)
        return self._scratch

    def _send(self, data: memoryview) -> None:
        self._move(lambda done: self.socket.send(data[done:]), len(data))

    def _move(self, go_on: Callable[[int], int], total_bytes: int) -> None:
        done, silent_s = 0, 0.0
        while done < total_bytes:
            try:
                if not (moved := go_on(done)):
                    raise ConnectionResetError("the other side closed the connection")
                done, silent_s = done + moved, 0.0
            except (BlockingIOError, TimeoutError) as error:
                silent_s += _POLL_S
                if error.errno == errno.ETIMEDOUT or not self.keep_waiting(silent_s):  # the first is from keepalive
                    raise TimeoutError(f"no answer for {silent_s:.1f} s") from None


def wire_tags(family: Family, sent_keys: Keys) -> Grid:
    return cell_tags(block_tags(sent_keys, 0), np.arange(family.layers))


def is_same_user(connected: socket.socket) -> bool:
    if connected.family != socket.AF_UNIX:
        return False
    _, user_id, _ = struct.unpack("iII", connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user_id == os.geteuid())
