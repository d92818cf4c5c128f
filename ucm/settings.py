"""The store's settings. Each has one name, as keyword, TOML key, UCM_ variable and flag."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from ucm import checks
from ucm.errors import InvalidArgumentError
from ucm.eviction import POLICIES
from ucm.sizes import MIB, parse_size
from ucm.text_files import read_text

MAX_DRIVES = 64
MAX_TIMEOUT_S = 86_400


def _paths(name: str, value: Any) -> tuple[Path, ...]:
    listed = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(path, str | os.PathLike) and str(path) and "\0" not in str(path) for path in listed):
        raise InvalidArgumentError(f"{name} must be a folder or a list of folders, not {value!r}")
    paths = tuple(Path(os.path.expanduser(path)).resolve() for path in listed)
    if len(paths) > MAX_DRIVES:
        raise InvalidArgumentError(f"{name} names {len(paths)} folders; the limit is {MAX_DRIVES}")
    for position, path in enumerate(paths):
        if any(other.is_relative_to(path) for other in paths[:position] + paths[position + 1 :]):
            raise InvalidArgumentError(f"{name} names {path} twice, or a folder inside it too")
    return paths


def _count(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 20:
        value = int(value)
    return checks.whole_number(name, value, low, high)


def _seconds(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 < float(value) <= MAX_TIMEOUT_S:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"{name} must be seconds, above 0 and up to {MAX_TIMEOUT_S}, not {value!r}")


def _word(name: str, value: object, choices: tuple[str, ...]) -> str:
    return checks.one_of(name, value.strip().lower() if isinstance(value, str) else value, choices)


def _about(parse: Callable[[str, Any], object], meaning: str) -> dict[str, object]:
    return {"parse": parse, "meaning": meaning}


@dataclass(frozen=True)
class Settings:
    gpu_size: int = field(default=0, metadata=_about(parse_size, "Size of the pool in GPU memory."))
    host_size: int = field(default=0, metadata=_about(parse_size, "Size of the arena in host memory."))
    disk_path: tuple[Path, ...] = field(
        default=(), metadata=_about(_paths, "The store's folder, or one folder on each drive.")
    )
    disk_size: int = field(default=0, metadata=_about(parse_size, "Space to use, over all folders together."))
    staging_size: int = field(
        default=64 * MIB, metadata=_about(parse_size, "Memory that saves pass through with no host tier.")
    )
    policy: str = field(
        default="lru", metadata=_about(partial(_word, choices=tuple(POLICIES)), "What a full tier evicts.")
    )
    lookahead_layers: int = field(
        default=8, metadata=_about(partial(_count, low=0, high=256), "Layers in flight beyond a load's oldest one.")
    )
    load_timeout_s: float = field(
        default=10.0, metadata=_about(_seconds, "A load that stalls this long becomes a miss.")
    )
    save_timeout_s: float = field(
        default=10.0, metadata=_about(_seconds, "A save that finds no room for this long is dropped.")
    )
    gds: str = field(
        default="auto",
        metadata=_about(partial(_word, choices=("auto", "on", "off")), "GPUDirect Storage: auto, on or off."),
    )


def read_settings(keywords: Mapping[str, object], config: str | os.PathLike[str] | None = None) -> Settings:
    """Keywords win over UCM_ variables, and those over the TOML file. A keyword of None is not given."""
    values: dict[str, Any] = {}
    if config := config or os.environ.get("UCM_CONFIG"):
        values |= _from_file(Path(config))
    for setting in fields(Settings):
        variable = f"UCM_{setting.name.upper()}"
        if keywords.get(setting.name) is None and (text := os.environ.get(variable)):
            value = text.split(os.pathsep) if setting.name == "disk_path" else text
            values[setting.name] = setting.metadata["parse"](variable, value)
    return Settings(**values | _parsed(keywords))


def _parsed(given: Mapping[str, object]) -> dict[str, Any]:
    parsers = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}
    for name in given:
        checks.one_of("setting", name, parsers)
    return {name: parsers[name](name, value) for name, value in given.items() if value is not None}


def _from_file(path: Path) -> dict[str, Any]:
    text = read_text(path, limit_bytes=MIB)
    try:
        return _parsed(tomllib.loads(text))
    except RecursionError as error:
        raise InvalidArgumentError(f"{path}: values are nested too deeply") from error
    except ValueError as error:
        raise InvalidArgumentError(f"{path}: {error}") from error
