"""Names a model or an adapter by the contents of its files, for engines that keep the weights to themselves."""

import contextlib
import hashlib
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ucm.base.errors import InvalidArgumentError
from ucm.base.keys import digest_of
from ucm.base.settings import cache_home
from ucm.base.sizes import MIB

_WEIGHTS = re.compile(r"(?!optimizer|rng_state|scheduler|training_args).*\.(safetensors|bin|pt|pth|gguf)")
_SETTINGS = re.compile(r"(?!tokenizer|generation)(.*config|params|.*\.index)\.json|(modeling|configuration).*\.py")
_SHA256 = re.compile(r"[0-9a-f]{64}")
_HUB_FOLDER = re.compile(r"/models--([^/]+)/snapshots/[0-9a-f]{40}/?$")
_MARKERS = ("config.json", "adapter_config.json", "params.json")  # a hub's folder has one of these
_LEAST_REMEMBERED_BYTES = 64 * MIB
_MAX_NAME_CHARACTERS = 128
_THREADS = 8


class File(NamedTuple):
    """Equal as long as nobody has written to it."""

    path: Path
    size_bytes: int
    stamp: tuple[int, int, int]


def short_name(model: str) -> str:
    """For listing and clearing. A folder of the hub's cache goes by the hub's name."""
    cached = _HUB_FOLDER.search(model)
    return (cached[1].replace("--", "/") if cached else model.rstrip("/") or model)[-_MAX_NAME_CHARACTERS:]


def locate(model: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The folder or file behind a path, or behind a hub name that the engine has downloaded."""
    if os.path.exists(path := os.path.expanduser(model)):
        return Path(path).absolute()
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):  # not a hub name either
        for marker in _MARKERS:
            for cache in dict.fromkeys([download_dir, None]):
                if isinstance(found := try_to_load_from_cache(model, marker, cache, revision), str):
                    snapshot = Path(found).parent
                    elsewhere = Path(download_dir or "", *snapshot.parts[-3:])  # it may have the weights alone
                    return elsewhere if download_dir and elsewhere.is_dir() else snapshot
    raise _unnamed(model, "it is neither a folder nor in the Hugging Face cache")


def files_of(path: Path) -> tuple[File, ...]:
    try:
        paths = [path] if path.is_file() else sorted(each for each in path.iterdir() if each.is_file())
        if path.is_dir():
            if not any(_WEIGHTS.fullmatch(each.name) for each in paths):
                raise _unnamed(path, "it has no file of weights")
            paths = [each for each in paths if _WEIGHTS.fullmatch(each.name) or _SETTINGS.fullmatch(each.name)]
        stats = [each.stat() for each in paths]
    except OSError as error:
        raise _unnamed(path, error.strerror) from error
    return tuple(
        File(each, stat.st_size, (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
        for each, stat in zip(paths, stats, strict=True)
    )


def digest(files: tuple[File, ...]) -> str:
    with ThreadPoolExecutor(_THREADS) as pool:
        hashes = list(pool.map(_hash_file, files))
    named = (part for file, hashed in zip(files, hashes, strict=True) for part in (file.path.name, hashed))
    return digest_of(*map(os.fsencode, named)).hex()


def digest_of_model(model: str, revision: str | None = None, download_dir: str | None = None) -> str:
    return digest(files_of(locate(model, revision, download_dir)))


def _hash_file(file: File) -> str:
    """A large file is read once, and its hash is then remembered until it changes."""
    real, is_large = file.path.resolve(), file.size_bytes >= _LEAST_REMEMBERED_BYTES
    memo = cache_home() / "hashes" / digest_of(os.fsencode(real), repr(file[1:]).encode()).hex()
    with contextlib.suppress(OSError, ValueError):
        if is_large and _SHA256.fullmatch(known := memo.read_text()):
            return known
    try:
        with real.open("rb") as opened:
            hashed = hashlib.file_digest(opened, "sha256").hexdigest()
    except OSError as error:
        raise _unnamed(file.path, error.strerror) from error
    with contextlib.suppress(OSError):  # a home folder may be read-only
        if is_large:
            memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            memo.write_text(hashed)
    return hashed


def _unnamed(what: object, reason: str | None) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"cannot hash the weights of {what}: {reason}. Give UCM the option `weights`, with any text that changes "
        "whenever they do"
    )
