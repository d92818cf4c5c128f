"""Finds one salt's index files. Their names are hashes of the salt and a tokenizer, so two kinds of mark lead to them.

Beside each file lies an empty one that names its owner, for an engine that hears of an erasure. And the user's cache
lists each folder with its tokenizer, for `ucm clear` when no engine runs.
"""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from ucm.base.errors import FolderError
from ucm.base.keys import digest_of, label_bytes
from ucm.base.owners import named_owner
from ucm.base.settings import cache_home
from ucm.speculation.index_file import IndexFile

_log = logging.getLogger(__name__)

_WAIT_S = 60.0


def identity_of(vocabulary: bytes, salt: str | bytes | None) -> bytes:
    return digest_of(b"drafts", vocabulary, label_bytes("salt", salt))


def list_folder(folder: Path, vocabulary: bytes) -> None:
    entry = _listing() / digest_of(bytes(folder), vocabulary).hex()[:32]
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not entry.exists():
            entry.write_text(json.dumps([str(folder), vocabulary.hex()]))
    except OSError as error:
        _log.warning("`ucm clear --salt` will find the drafts in %s only with --drafts: %s", folder, error)


def erase_owner(folder: Path, owner: int) -> int:
    """Returns how many files there were."""
    return _delete(IndexFile.all_of(folder, owner))


def erase_salt(salt: str | bytes, other_folders: Iterable[Path] = ()) -> int:
    """In these folders, and in all that this user has drafted with."""
    owner, listed = named_owner(salt), list(_listed_folders())
    files = [IndexFile(folder, identity_of(vocabulary, salt), owner) for folder, vocabulary in listed]
    for folder in {*other_folders, *(folder for folder, _ in listed)}:
        files += IndexFile.all_of(folder, owner)
    return _delete(files)


def _delete(files: Iterable[IndexFile]) -> int:
    """A folder that fails does not spare the others."""
    deleted, reasons = 0, {}
    for file in files:
        try:
            if file.path.parent.is_dir():
                with file.locked(_WAIT_S):
                    deleted += file.delete()
        except OSError as error:
            reasons[file.path.parent] = f"cannot erase the drafts in {file.path.parent}: {error.strerror or error}"
    if reasons:
        raise FolderError("; ".join(reasons.values()))
    return deleted


def _listed_folders() -> Iterator[tuple[Path, bytes]]:
    for entry in _listing().glob("*"):
        with contextlib.suppress(ValueError):  # another process is writing it
            folder, vocabulary = json.loads(entry.read_text())
            yield Path(folder), bytes.fromhex(vocabulary)


def _listing() -> Path:
    return cache_home() / "draft-folders"
