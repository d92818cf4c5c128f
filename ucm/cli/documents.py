"""Reads the documents that a command is given: text files, and folders of them."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.base.sizes import MIB
from ucm.base.text_files import read_text
from ucm.report.terminal import printable

_log = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 16 * MIB

_MAX_FILES = 100_000


class Document(NamedTuple):
    path: Path  # absolute, so that it names the document from any folder
    text: str  # with Unix line ends, and no white space at either end


def read_documents(paths: Iterable[Path]) -> Iterator[Document]:
    """One at a time, folders in the order of their names and without hidden entries.

    A file that was named must hold text. One that was found in a folder is otherwise skipped with a warning.
    """
    for path, was_named in _files(paths):
        try:
            if not (text := read_text(path, MAX_DOCUMENT_BYTES).strip()):
                raise InvalidArgumentError(f"{path} is empty")
        except InvalidArgumentError as error:
            if was_named:
                raise
            _log.warning("skipped: %s", printable(str(error)))
        else:
            yield Document(path, text)


def absolute(path: Path) -> Path:
    """The name of a document, which need not exist any more."""
    return Path(os.path.abspath(path))


def _files(paths: Iterable[Path]) -> list[tuple[Path, bool]]:
    files: dict[Path, bool] = {}
    for path in map(absolute, paths):
        if not path.is_dir():
            if not path.exists():
                raise InvalidArgumentError(f"{path} does not exist")
            files[path] = True
        elif found := _files_under(path):
            files = files | dict.fromkeys(found, False) | files
        else:
            raise InvalidArgumentError(f"{path} holds no files")
    return list(files.items())


def _files_under(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise InvalidArgumentError(f"cannot read {error.filename}: {error.strerror}") from error

    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        shown = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        found += filter(Path.is_file, shown)  # reading a pipe would wait for ever
        if len(found) > _MAX_FILES:
            raise InvalidArgumentError(f"{folder} holds more than {_MAX_FILES:,} files")
    return found
