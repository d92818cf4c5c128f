"""Mooncake Store. Its master always runs in a process of its own."""

from pathlib import Path

import mooncake
from driver import Driver, free_port
from mooncake.store import MooncakeDistributedStore

_PROGRAMS = Path(mooncake.__file__).parent
_MIB = 1 << 20


class Local(Driver):
    """The memory is this process's, so bytes move by memcpy."""

    def start(self) -> None:
        port = free_port()
        flags = "--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"
        self.serve(port, _PROGRAMS / "mooncake_master", *flags, f"--metrics_port={free_port()}")
        master, self._store = f"127.0.0.1:{port}", MooncakeDistributedStore()
        own_bytes = self._lend(master, self.total_bytes * 5 // 4 + 64 * _MIB)
        _expect(not self._store.setup("127.0.0.1", "P2PHANDSHAKE", own_bytes, 16 * _MIB, "tcp", "", master))
        _expect(not self._store.register_buffer(self.addresses[0], self.total_bytes))
        self._columns = [f"block-{n}" for n in range(self.count)], self.addresses, [self.block_bytes] * self.count

    def save(self, call: slice) -> None:
        _expect(not any(self._store.batch_put_from(*(column[call] for column in self._columns))))

    def load(self, call: slice) -> None:
        _expect(min(self._store.batch_get_into(*(column[call] for column in self._columns))) > 0)

    def _lend(self, master: str, size_bytes: int) -> int:
        """Returns the bytes that this process must lend."""
        return size_bytes


class Tcp(Local):
    """The memory is another process's."""

    def _lend(self, master: str, size_bytes: int) -> int:
        port = free_port()
        flags = "--host=127.0.0.1", f"--port={port}", "--protocol=tcp", "--metadata_server=P2PHANDSHAKE"
        size = f"--global_segment_size={size_bytes // _MIB} MB"
        self.serve(port, _PROGRAMS / "mooncake_client", *flags, size, f"--master_server_address={master}")
        return 0


def _expect(has_succeeded: bool) -> None:
    if not has_succeeded:
        raise RuntimeError("Mooncake refused a call")
