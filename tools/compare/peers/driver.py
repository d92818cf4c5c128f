"""What the drivers of all peers share. Each runs in the peer's own environment, and imports nothing of UCM's."""

import ctypes
import mmap
import select
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

_START_S = 120
_PR_SET_PDEATHSIG = 1


class Driver:
    """A peer gets the easiest case: each block is one run of memory, in huge pages, and blocks are in order."""

    def __init__(self, home: Path, folder: Path, blocks: int, block_bytes: int, options: dict[str, Any]) -> None:
        self.home, self.folder, self.options = home, folder, options
        self.count, self.block_bytes, self.total_bytes = blocks, block_bytes, blocks * block_bytes
        memory = mmap.mmap(-1, self.total_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.blocks = np.frombuffer(memory, np.uint8).reshape(blocks, block_bytes)
        self.words = self.blocks.view(np.uint64)
        noise = np.random.default_rng(0).integers(2**63, size=block_bytes // 8, dtype=np.uint64)
        np.multiply.outer(2 * np.arange(blocks, dtype=np.uint64) + 1, noise, out=self.words)
        self.addresses = (self.blocks.ctypes.data + np.arange(blocks) * block_bytes).tolist()

    def start(self) -> None:
        raise NotImplementedError

    def save(self, call: slice) -> None:
        raise NotImplementedError

    def load(self, call: slice) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """Waits for what `save` left running."""

    def zero(self) -> None:
        self.blocks[:] = 0

    def fingerprint(self) -> list[int]:
        return list(self.words.sum(axis=1).tolist())

    def serve(self, port: int, *command: object) -> None:
        """Starts a server that ends with this process, and waits until it listens."""
        server = subprocess.Popen(
            [*map(str, command)],
            cwd=self.folder,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        deadline = time.monotonic() + _START_S
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    return
            time.sleep(0.1)
        raise RuntimeError(f"{command[0]} did not start")


class NativeClientDriver(Driver):
    """For LMCache's C++ clients, which move bytes straight to and from the caller's memory."""

    client: Any
    keys: list[str]

    def save(self, call: slice) -> None:
        self.client.submit_batch_set(self.keys[call], [block.data for block in self.blocks[call]])
        self._await_call()

    def load(self, call: slice) -> None:
        self.client.submit_batch_get(self.keys[call], [block.data for block in self.blocks[call]])
        self._await_call()

    def _await_call(self) -> None:
        while not (ended := self.client.drain_completions()):
            if not any(select.select([self.client.event_fd()], [], [], _START_S)):
                raise TimeoutError("a call did not end")
        _, has_succeeded, error, _ = ended[0]
        if not has_succeeded:
            raise RuntimeError(error)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])
