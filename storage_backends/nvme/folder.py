"""A store's folder: whose it is, and who holds it."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path

from ucm import _native
from ucm.base import forking
from ucm.base.cipher import Cipher
from ucm.base.errors import FolderError
from ucm.base.sizes import SECTOR_BYTES
from ucm.storage_backends.memory import Mapping
from ucm.storage_backends.nvme.format import FORMAT_VERSION, Identity, decode_identity
from ucm.storage_backends.nvme.lives import LIVES_NAME, NEW_LIVES_NAME
from ucm.storage_backends.nvme.notes import NEW_NOTES_NAME, NOTES_NAME
from ucm.storage_backends.nvme.region import is_region_name, regions_in
from ucm.storage_backends.nvme.scan import read_buffered

IDENTITY_NAME = "ucm-store.id"
INDEX_NAME = "ucm-index.mdb"
RECIPES_NAME, NEW_RECIPES_NAME = "ucm-engines.json", "ucm-engines.new"
ADDRESS_NAME = "ucm-daemon.address"  # it counts only while its daemon holds a lock on it

_IDENTITY = re.compile(rb"(ucm-store (\d{1,9}) ([0-9a-f]{32})) ([0-9a-f]{8})\n")
_KEY_LINE = re.compile(rb"(key ([0-9a-f]{16})) ([0-9a-f]{8})\n")
_OWN_NAMES = {IDENTITY_NAME, INDEX_NAME, ADDRESS_NAME, LIVES_NAME, NEW_LIVES_NAME, NOTES_NAME, NEW_NOTES_NAME}
_OWN_NAMES |= {RECIPES_NAME, NEW_RECIPES_NAME}
_NOT_CONTENT = {"lost+found"}  # the root of a fresh ext4 drive counts as empty


class Folder:
    """A folder that this process holds. The lock is on the directory itself, so no lock file can go stale."""

    def __init__(self, path: Path, cipher: Cipher | None) -> None:
        self.path = path
        self.cipher = cipher
        self.key_id = cipher.key_id if cipher else None
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            identity = identify(path) or Identity(FORMAT_VERSION, secrets.token_bytes(16))
            check_keys(path, cipher)
        except BaseException:
            os.close(self._descriptor)
            raise
        self.store_id = identity.store_id
        forking.keep_from_children(self._descriptor)

    def write_identity(self) -> None:
        identity = Identity(FORMAT_VERSION, self.store_id, self.key_id)
        if _read_identity(self.path) != identity:
            lines = [b"ucm-store %d %s" % (identity.version, identity.store_id.hex().encode())]
            if identity.key_id:
                lines.append(b"key %s" % identity.key_id.encode())
            with open(self.path / IDENTITY_NAME, "wb", opener=_owner_only) as file:
                file.writelines(b"%s %08x\n" % (line, _native.crc32c(line)) for line in lines)
                file.flush()
                os.fsync(file.fileno())
            self.sync()

    def sync(self) -> None:
        os.fsync(self._descriptor)

    def release(self) -> None:
        forking.forget(self._descriptor)
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a child that is just being started may share it
        os.close(self._descriptor)


def claim(paths: Sequence[Path], cipher: Cipher | None) -> list[Folder]:
    """Holds all the folders, or raises with nothing written to any of them."""
    folders = []
    with contextlib.ExitStack() as undo:
        for path in sorted(paths, key=lambda path: not os.path.lexists(path)):  # create new ones last
            with explained(path):
                folders.append(Folder(path, cipher))
            undo.callback(folders[-1].release)
        for folder in folders:
            with explained(folder.path):
                folder.write_identity()
        undo.pop_all()
    return folders


@contextlib.contextmanager
def explained(path: Path | str) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise FolderError(f"{path} is in use: another process, or another open store, holds its lock") from None
    except (FileExistsError, NotADirectoryError) as error:
        raise FolderError(f"cannot use {path} as a store: it is not a folder") from error
    except OSError as error:
        raise FolderError(f"cannot use {path} as a store: {error.strerror or error}") from error


def identify(path: Path) -> Identity | None:
    """The store's identity, or None if nothing is stored. Raises for a folder that must be left alone."""
    stamps = (decode_identity(read_buffered(region, 0, SECTOR_BYTES)) for region in regions_in(path))
    identity = _read_identity(path) or next(filter(None, stamps), None)
    if identity is None:
        names = set(os.listdir(path)) - _OWN_NAMES - _NOT_CONTENT
        if foreign := sorted(name for name in names if not is_region_name(name)):
            raise FolderError(
                f"{path} is not a UCM store and is not empty (it holds {foreign[0]!r}); choose an empty folder"
            )
    elif identity.version > FORMAT_VERSION:
        raise FolderError(
            f"{path} is in format version {identity.version}, newer than version {FORMAT_VERSION} "
            "that this UCM reads; upgrade UCM or choose another folder"
        )
    return identity


def key_ids_of(path: Path) -> list[str]:
    """Of the keys that the folder needs. There are two or more while a change of key is unfinished."""
    identity = _read_identity(path)
    named = {identity.key_id if identity else None, *(region.key_id for region in regions_in(path))}
    return sorted(key_id for key_id in named if key_id)


def check_keys(path: Path, cipher: Cipher | None) -> None:
    for key_id in key_ids_of(path):
        if not cipher:
            raise FolderError(f"{path} is encrypted, with the key whose id is {key_id}; set encryption_key_file")
        if key_id not in cipher.by_key_id:
            raise FolderError(
                f"{path} is encrypted with another key (id {key_id}) than the one in encryption_key_file "
                f"(id {cipher.key_id}). To change keys, put the old one on the line below the new one"
            )


def is_encrypted(path: Path) -> bool:
    """For a folder that an open store holds. False if this process may not look."""
    try:
        identity = _read_identity(path)
    except OSError:
        return False
    return bool(identity and identity.key_id)


def allows_direct_io(file: Path) -> bool:
    """Some filesystems refuse the flag on open, and others only on the first read."""
    try:
        descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
        try:
            os.preadv(descriptor, [Mapping(SECTOR_BYTES).array.data], 0)
        finally:
            os.close(descriptor)
    except OSError as error:
        return error.errno not in (errno.EINVAL, errno.EOPNOTSUPP)
    return True


def describe_io(direct: bool) -> str:
    return "direct I/O" if direct else "buffered I/O, because the filesystem refuses direct I/O (O_DIRECT)"


def _read_identity(path: Path) -> Identity | None:
    try:
        with (path / IDENTITY_NAME).open("rb") as file:
            text = file.read(SECTOR_BYTES)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOENT):
            return None
        raise
    if not (store := _sound(_IDENTITY.match(text))):
        return None
    key = _sound(_KEY_LINE.match(text, store.end()))
    return Identity(int(store[2]), bytes.fromhex(store[3].decode()), key[2].decode() if key else None)


def _sound(line: re.Match[bytes] | None) -> re.Match[bytes] | None:
    """Its last group is the checksum of its first."""
    return line if line and int(line.groups()[-1], 16) == _native.crc32c(line[1]) else None


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
