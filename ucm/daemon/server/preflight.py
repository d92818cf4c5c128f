"""What a daemon checks before its predecessor ends or its store opens, so that a wrong setting changes nothing."""

import contextlib
import os
import stat
from pathlib import Path

from ucm.base.cipher import read_cipher
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings, check_target
from ucm.daemon.protocol.address import Address, parse_address
from ucm.daemon.protocol.loopback import listening_inodes
from ucm.daemon.server import sockets
from ucm.daemon.server.succession import Predecessor, arena_bytes_of
from ucm.storage_backends.nvme import folder
from ucm.store.disk.disk import check_encryption
from ucm.store.local.budgets import check_disk_room, check_memory, check_sizes
from ucm.store.recorder import Recorder
from ucm.store.remote.source import open_remotes


def check_settings(settings: Settings, predecessor: Predecessor | None) -> None:
    if settings.gpu_size:
        raise InvalidArgumentError("gpu_size is a client's setting: give it to ucm.connect()")
    if settings.metrics_listen and parse_address("metrics_listen", settings.metrics_listen).path:
        raise InvalidArgumentError("metrics_listen must be HOST:PORT")
    check_sizes(settings)
    check_memory(settings, arena_bytes_of(predecessor) if predecessor else 0)
    check_disk_room(settings)
    check_target(settings)
    if settings.disk_size:
        for path in filter(Path.is_dir, settings.disk_path):
            with folder.explained(path):
                folder.identify(path)
        check_encryption(settings)
    for remote in open_remotes(settings).values():
        remote.close()


def check_places(settings: Settings, address: Address, predecessor: Predecessor | None) -> None:
    """Tries each port and file that the daemon will take, unless the predecessor has it now."""
    if not predecessor:
        _try_ports(settings, address, [])
        return
    try:
        held = _open_files_of(predecessor.pid)
    except OSError:  # it has ended, or has more rights than this process
        return
    _try_ports(settings, address, held)
    if settings.trace_file and not _is_among(Path(settings.trace_file).expanduser(), held):
        Recorder(settings.trace_file).close(settings.save_timeout_s)
    if settings.disk_size:
        new = [path for path in settings.disk_path if not _is_among(path, held)]
        for each in folder.claim(new, read_cipher(settings.encryption_key_file)):
            each.release()


def _try_ports(settings: Settings, address: Address, held: list[os.stat_result]) -> None:
    """gRPC would also not say why it cannot bind."""
    wanted = [] if address.path else [address, address._replace(port=settings.bulk_port)]
    if settings.metrics_listen:
        wanted.append(parse_address("metrics_listen", settings.metrics_listen))
    held_sockets = {file.st_ino for file in held if stat.S_ISSOCK(file.st_mode)}
    with contextlib.ExitStack() as listeners:
        for each in wanted:
            if not held_sockets or held_sockets.isdisjoint(listening_inodes(each.port)):
                listeners.enter_context(sockets.tcp_listener(each))


def _open_files_of(pid: int) -> list[os.stat_result]:
    files = []
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # it has just been closed
            files.append(descriptor.stat())
    return files


def _is_among(path: Path, files: list[os.stat_result]) -> bool:
    return os.path.exists(path) and any(os.path.samestat(path.stat(), file) for file in files)
