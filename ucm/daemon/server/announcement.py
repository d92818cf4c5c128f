"""Leaves the daemon's address in its folders, for engines and commands that know only those."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ucm.daemon.protocol.address import Address
from ucm.daemon.protocol.finding import announced_address, mark
from ucm.daemon.server.sockets import AddressInUseError
from ucm.storage_backends.nvme.folder import ADDRESS_NAME, explained

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def announcing(address: Address, folders: Sequence[Path]) -> Iterator[Callable[[], None]]:
    """Around the store's whole life. Only once the store holds the folders may the result be called, to write there.

    Opening may take minutes, so until then the folders bear a mark, which needs no file.
    """
    for folder in folders:
        if holder := announced_address([folder]):
            raise AddressInUseError(f"{folder} is in use by the daemon at {holder}")
    with contextlib.ExitStack() as descriptors:
        for folder in folders:
            with explained(folder):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                descriptors.callback(os.close, descriptor)
                mark(descriptor)

        def announce() -> None:
            for folder in folders:
                try:
                    _write(address, folder / ADDRESS_NAME, descriptors)
                except OSError as error:  # a full drive still gives hits
                    _log.warning("the daemon cannot be found by its folder %s: %s", folder, error.strerror)

        yield announce


def _write(address: Address, path: Path, descriptors: contextlib.ExitStack) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600)
    descriptors.callback(os.close, descriptor)
    os.write(descriptor, os.fsencode(f"{address}\n"))
    fcntl.flock(descriptor, fcntl.LOCK_EX)  # a reader may have it for a moment
