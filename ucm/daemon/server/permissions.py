"""Who may open the daemon's Unix sockets: the settings socket_group and socket_mode."""

import contextlib
import grp
import logging
import os
import stat
from pathlib import Path

from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import Settings
from ucm.daemon.protocol.address import MAX_SOCKET_PATH_BYTES, Address

_log = logging.getLogger(__name__)

FAST_SUFFIX = ".fast"

_SAME_GROUP = -1  # for chown


class Permissions:
    def __init__(self, settings: Settings, address: Address) -> None:
        self._is_chosen = bool(settings.socket_group or settings.socket_mode)
        self._group_id = _own_group_id(settings.socket_group) if settings.socket_group else _SAME_GROUP
        self._mode = int(settings.socket_mode or ("660" if settings.socket_group else "600"), 8)
        # Connecting takes the right to write to the socket, and to search its folder.
        self._search_bits = (self._mode & (stat.S_IWGRP | stat.S_IWOTH)) >> 1
        if self._is_chosen and not address.path:
            raise InvalidArgumentError(f"socket_group and socket_mode are for a Unix socket, and {address} is none")
        if settings.socket_group and not self._mode & stat.S_IWGRP:
            raise InvalidArgumentError(f"socket_mode {settings.socket_mode} keeps socket_group out; 660 lets it in")
        if self._search_bits and len(os.fsencode(address.path + FAST_SUFFIX)) > MAX_SOCKET_PATH_BYTES:
            most_bytes = MAX_SOCKET_PATH_BYTES - len(FAST_SUFFIX)
            raise InvalidArgumentError(f"the path of a socket for other users may have {most_bytes} bytes: {address}")

    def make_folder(self, path: Path) -> None:
        """Folders that exist stay as they are."""
        for folder in reversed([each for each in (path, *path.parents) if not each.exists()]):
            folder.mkdir(0o700, exist_ok=True)
            if self._search_bits:
                os.chown(folder, -1, self._group_id)
                folder.chmod(0o700 | self._search_bits)

    def apply(self, socket_paths: list[str]) -> None:
        if not self._is_chosen:
            return
        for path in (path for path in socket_paths if not path.startswith("@")):
            os.chown(path, -1, self._group_id)
            os.chmod(path, self._mode)
        self._warn_if_shut_out(socket_paths[0])

    def _warn_if_shut_out(self, socket_path: str) -> None:
        """Only a warning, since an access list may let them in."""
        folder, group_id = os.stat(os.path.dirname(socket_path)), os.stat(socket_path).st_gid
        is_for_group = not self._search_bits & stat.S_IXOTH and folder.st_gid == group_id
        if self._search_bits and not folder.st_mode & (stat.S_IXGRP if is_for_group else stat.S_IXOTH):
            _log.warning(
                "the folder of %s has the group %d and the mode %o, which keep the socket's other users out",
                *(socket_path, folder.st_gid, stat.S_IMODE(folder.st_mode)),
            )


def _own_group_id(group: str) -> int:
    """A number needs no entry in /etc/group, which a container often lacks."""
    group_id = int(group) if group.isdecimal() and len(group) < 11 and int(group) < 2**32 - 1 else None
    with contextlib.suppress(KeyError):
        group_id = grp.getgrnam(group).gr_gid
    if group_id is None:
        raise InvalidArgumentError(f"socket_group: this host has no group {group!r}")
    if os.geteuid() != 0 and group_id not in (os.getegid(), *os.getgroups()):
        raise InvalidArgumentError(f"socket_group: the daemon's user is not a member of {group!r}")
    return group_id
