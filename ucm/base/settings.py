"""The store's settings. Each has one name, as keyword, TOML key, UCM_ variable and flag."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.policy_names import POLICY_NAMES, parse_policy
from ucm.base.sizes import MIB, parse_size
from ucm.base.text_files import read_toml

MAX_DRIVES = 64
MAX_TIMEOUT_S = 86_400
MAX_TTL_S = 10**9
MAX_POLICY_RULES = 1024

_USUAL_MODES = (0o600, 0o660, 0o666, 0o700, 0o770, 0o777)
_MOST_SHARE = 0.75  # a disk needs the rest to reclaim its regions

# The settings that are lists, and what separates their items in a variable. None is white space.
LISTS = {"disk_path": os.pathsep, "remote": None, "tenant_policy": None, "model_policy": None}
POLICY_SETTINGS = (
    *("policy", "gpu_policy", "host_policy", "disk_policy", "tenant_policy", "model_policy"),
    *("ttft_target_s", "prefill_tokens_per_s"),
)
CHANGEABLE = (*POLICY_SETTINGS, "host_size", "disk_size", "disk_write_budget")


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


def parse_seconds(name: str, value: Any, most: int = MAX_TIMEOUT_S, may_be_zero: bool = False) -> float:
    text = value.strip().lower() if isinstance(value, str) else ""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        seconds = float(text[:-2]) / 1000 if text.endswith("ms") else float(text.removesuffix("s") or value)
        if not isinstance(value, bool) and 0 <= seconds <= most and (seconds or may_be_zero):
            return seconds
    bounds = f"{'from 0' if may_be_zero else 'above 0 and'} up to {most}"
    raise InvalidArgumentError(f"{name} must be seconds, {bounds}, such as 0.5 or 500ms, not {value!r:.60}")


parse_delay = partial(parse_seconds, may_be_zero=True)


def _word(name: str, value: object, choices: tuple[str, ...]) -> str:
    return checks.one_of(name, value.strip().lower() if isinstance(value, str) else value, choices)


def _rate(name: str, value: Any) -> float:
    try:
        if not isinstance(value, bool) and 0 <= float(value) <= 1e12:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgumentError(f"{name} must be a number from 0 up, not {value!r}")


def _share(name: str, value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) <= _MOST_SHARE:
            return float(value)
    raise InvalidArgumentError(f"{name} must be a number from 0 to {_MOST_SHARE}, such as 0.25, not {value!r:.60}")


def _policy_or_none(name: str, value: object) -> str:
    return "" if value == "" else parse_policy(name, value)


def _policy_rules(name: str, value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        value = [f"{who}={policy}" for who, policy in value.items()]
    texts = [checks.text(name, rule) for rule in (value if isinstance(value, list | tuple) else [value])]
    rules = [text.rpartition("=") for text in texts if text.strip()]
    if len(rules) > MAX_POLICY_RULES or not all(who.strip() and "\n" not in who for who, _, _ in rules):
        raise InvalidArgumentError(f"{name} must be up to {MAX_POLICY_RULES} of NAME=POLICY, not {value!r:.200}")
    return tuple(f"{who.strip()}={parse_policy(name, policy)}" for who, _, policy in rules)


def _urls(name: str, value: Any) -> tuple[str, ...]:
    return tuple(_text(name, url) for url in (value if isinstance(value, list | tuple) else [value]))


def _text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise InvalidArgumentError(f"{name} must be text")  # the value may be a secret
    return str(value).strip()


def _key_file(name: str, value: object) -> str:
    """Absolute, since a daemon leaves its starter's folder. What names no file may be a key, and stays as it is."""
    path = os.path.expanduser(_text(name, value))
    return os.path.abspath(path) if os.path.exists(path) else path


def _mode(name: str, value: object) -> str:
    """Octal digits, as chmod takes them. TOML's 0o660 and a bare 660 are both numbers, and both are understood."""
    digits = str(value).strip().removeprefix("0o")
    if isinstance(value, int) and value in _USUAL_MODES:  # no other, or a bare 440 would open the socket as 670
        digits = f"{value:o}"
    if digits and not re.fullmatch(r"0?[67][0-7][0-7]", digits):
        raise InvalidArgumentError(f"{name} must be octal and let the owner read and write, as 660, not {value!r:.60}")
    return digits[-3:]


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
        default="auto", metadata=_about(parse_policy, f"What a full tier evicts: {', '.join(POLICY_NAMES)}.")
    )
    gpu_policy: str = field(default="", metadata=_about(_policy_or_none, "The GPU pool's own policy."))
    host_policy: str = field(default="", metadata=_about(_policy_or_none, "The host tier's own policy."))
    disk_policy: str = field(default="", metadata=_about(_policy_or_none, "The disk tier's own policy."))
    tenant_policy: tuple[str, ...] = field(default=(), metadata=_about(_policy_rules, "TENANT=POLICY, in all tiers."))
    model_policy: tuple[str, ...] = field(default=(), metadata=_about(_policy_rules, "MODEL=POLICY, in all tiers."))
    ttft_target_s: float = field(default=0, metadata=_about(parse_delay, "The TTFT that t-lru aims at."))
    prefill_tokens_per_s: float = field(default=0, metadata=_about(_rate, "The engine's speed, for ttft_target_s."))
    disk_write_budget: int = field(default=0, metadata=_about(parse_size, "Bytes a day for all drives together."))
    hint_share: float = field(
        default=0.25, metadata=_about(_share, "The part of a tier that requests' pins and prefetches may take.")
    )
    trace_file: str = field(default="", metadata=_about(_text, "Records lookups here, for `ucm simulate`."))
    lookahead_layers: int = field(
        default=8, metadata=_about(partial(_count, low=0, high=256), "Layers in flight beyond a load's oldest one.")
    )
    load_when: str = field(
        default="faster",
        metadata=_about(partial(_word, choices=("faster", "always")), "Load a hit if it is faster, or always."),
    )
    load_timeout_s: float = field(
        default=10.0, metadata=_about(parse_seconds, "A load that stalls this long becomes a miss.")
    )
    save_timeout_s: float = field(
        default=10.0, metadata=_about(parse_seconds, "A save that finds no room for this long is dropped.")
    )
    gds: str = field(
        default="auto",
        metadata=_about(partial(_word, choices=("auto", "on", "off")), "GPUDirect Storage: auto, on or off."),
    )
    encryption_key_file: str = field(
        default="", metadata=_about(_key_file, "Encrypts blocks on disks and remotes with the key in this file.")
    )
    remote: tuple[str, ...] = field(
        default=(), repr=False, metadata=_about(_urls, "URL of a tier that hosts share: valkey, mooncake, s3 or file.")
    )
    remote_ttl_s: float = field(
        default=7 * 86_400.0,
        metadata=_about(partial(parse_seconds, most=MAX_TTL_S), "How long Valkey or a shared folder keeps a block."),
    )
    network_timeout_s: float = field(
        default=1.5, metadata=_about(parse_seconds, "A daemon or remote that is silent this long is skipped.")
    )
    listen: str = field(default="", metadata=_about(_text, "The daemon's address: unix:///PATH or HOST:PORT."))
    socket_group: str = field(default="", metadata=_about(_text, "The group of the daemon's Unix socket."))
    socket_mode: str = field(default="", metadata=_about(_mode, "That socket's mode, such as 660."))
    bulk_port: int = field(
        default=0, metadata=_about(partial(_count, low=0, high=65535), "The daemon's port for KV bytes over TCP.")
    )
    idle_exit_s: float = field(
        default=0, metadata=_about(parse_delay, "The daemon ends this long after its last client.")
    )
    metrics_listen: str = field(default="", metadata=_about(_text, "HOST:PORT for the daemon's Prometheus metrics."))
    log_format: str = field(
        default="text", metadata=_about(partial(_word, choices=("text", "json")), "The daemon's log: text or json.")
    )
    tenants_file: str = field(default="", metadata=_about(_text, "TOML file of the daemon's tenants and tokens."))
    token: str = field(default="", repr=False, metadata=_about(_text, "A client's token."))
    tls_cert_file: str = field(default="", metadata=_about(_text, "This side's certificate, in PEM."))
    tls_key_file: str = field(default="", metadata=_about(_text, "That certificate's private key, in PEM."))
    tls_ca_file: str = field(default="", metadata=_about(_text, "Who must have signed the other side's certificate."))
    transport: str = field(
        default="auto",
        metadata=_about(
            partial(_word, choices=("auto", "stream")), "A client's path: auto, or stream to share no memory."
        ),
    )


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ucm"


def read_settings(keywords: Mapping[str, object], config: str | os.PathLike[str] | None = None) -> Settings:
    """Keywords win over UCM_ variables, and those over the TOML file. A keyword of None is not given."""
    values: dict[str, Any] = {}
    if config := config or os.environ.get("UCM_CONFIG"):
        values |= read_toml(Path(config), _parsed)
    for setting in fields(Settings):
        variable = f"UCM_{setting.name.upper()}"
        if keywords.get(setting.name) is None and (text := os.environ.get(variable)):
            value = text.split(LISTS[setting.name]) if setting.name in LISTS else text
            values[setting.name] = setting.metadata["parse"](variable, value)
    return Settings(**values | _parsed(keywords))


def parse_changes(given: Mapping[str, object]) -> dict[str, Any]:
    """For an open store."""
    changes = _parsed(given)
    for name in changes.keys() - CHANGEABLE:
        raise InvalidArgumentError(f"{name} cannot change while the store is open; these can: {', '.join(CHANGEABLE)}")
    return changes


def check_target(settings: Settings) -> None:
    if settings.ttft_target_s and not settings.prefill_tokens_per_s:
        raise InvalidArgumentError("ttft_target_s needs prefill_tokens_per_s, to know how much may be computed in it")


def _parsed(given: Mapping[str, object]) -> dict[str, Any]:
    parsers = {setting.name: setting.metadata["parse"] for setting in fields(Settings)}
    for name in given:
        checks.one_of("setting", name, parsers)
    return {name: parsers[name](name, value) for name, value in given.items() if value is not None}
