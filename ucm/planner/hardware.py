"""What the planner assumes of a machine and its prices: from presets, TOML files, `ucm bench --json` and flags."""

import json
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ucm.base import checks
from ucm.base.errors import InvalidArgumentError
from ucm.base.settings import parse_delay, parse_seconds
from ucm.base.sizes import GIB, MIB, parse_size
from ucm.base.text_files import read_text, read_toml
from ucm.planner.accelerators import find_accelerator
from ucm.planner.amounts import parse_amount, parse_rate, parse_share
from ucm.planner.numbers import parse_count

MAX_REPLICAS = 1024
ROUTINGS = ("prefix-aware", "round-robin")

_Parser = Callable[[str, Any], object]
_positive = partial(parse_amount, low=1e-3)
_replicas = partial(parse_count, low=1, high=MAX_REPLICAS)


class PrefillTime(NamedTuple):
    """Of a prompt that had the engine to itself."""

    cached_tokens: int
    new_tokens: int
    seconds: float  # to its first token

    def __str__(self) -> str:
        return f"{self.cached_tokens}+{self.new_tokens}={self.seconds:g}".removeprefix("0+")


def _accelerator(name: str, value: object) -> str:
    return find_accelerator(checks.text(name, value)).name


def _routing(name: str, value: object) -> str:
    return checks.one_of(name, checks.text(name, value).strip().lower().replace("_", "-"), ROUTINGS)


def _prefill_times(name: str, value: object) -> tuple[PrefillTime, ...]:
    """From "1=15ms, 512=0.2, 1024+256=0.15", or from a TOML table. Tokens before a plus sign were cached."""
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        pairs = [pair.partition("=")[::2] for pair in checks.text(name, value).split(",") if pair.strip()]
    example = "such as '1=15ms, 512=0.2, 4096=1.9'"
    times = []
    for lengths, seconds in pairs:
        if seconds == "":
            raise InvalidArgumentError(f"{name} must pair prompts' lengths with times, {example}, not {value!r:.60}")
        cached, _, new = lengths.rpartition("+")
        times.append(
            PrefillTime(parse_count(name, cached or 0), parse_count(name, new, 1), parse_seconds(name, seconds))
        )
    cold = sorted(time for time in times if time.new_tokens > 1 and not time.cached_tokens)
    if not (cold and cold[0].new_tokens < cold[-1].new_tokens and cold[0].seconds < cold[-1].seconds):
        raise InvalidArgumentError(f"{name} needs two lengths over 1, of which the longer takes longer, {example}")
    return tuple(sorted(times))


def _timing(parse: _Parser, meaning: str) -> dict[str, object]:
    return {"parse": parse, "meaning": meaning, "for_plans": False}


def _buying(parse: _Parser, meaning: str) -> dict[str, object]:
    return {"parse": parse, "meaning": meaning, "for_plans": True}


@dataclass(frozen=True)
class Hardware:
    """The defaults are round figures for a server, not quotes. `Deployment` works out those that are None."""

    accelerator: str = field(default="h100", metadata=_timing(_accelerator, "The GPU or other accelerator."))
    tp: int | None = field(
        default=None, metadata=_timing(partial(parse_count, low=1, high=1024), "GPUs that share the model.")
    )
    replicas: int | None = field(default=None, metadata=_timing(_replicas, "Engines that serve the trace."))
    replicas_per_host: int | None = field(
        default=None, metadata=_timing(_replicas, "Replicas that share a host's memory and drives.")
    )
    routing: str = field(default=ROUTINGS[0], metadata=_timing(_routing, f"{' or '.join(ROUTINGS).capitalize()}."))
    step_tokens: int = field(
        default=8192, metadata=_timing(partial(parse_count, low=16, high=1 << 24), "Most tokens in an engine's step.")
    )
    max_running_requests: int = field(
        default=256, metadata=_timing(partial(parse_count, low=1, high=1 << 24), "Most requests in an engine's step.")
    )
    compute_efficiency: float = field(
        default=0.5, metadata=_timing(partial(parse_share, low=1e-4), "Share of peak FLOP/s that prefill reaches.")
    )
    prefill_tokens_per_s: float | None = field(
        default=None, metadata=_timing(_positive, "Prefill speed; if given, it replaces the count of FLOPs.")
    )
    prefill_times: tuple[PrefillTime, ...] | None = field(
        default=None,
        metadata=_timing(_prefill_times, "Measured first tokens of lone prompts, as '1=15ms, 512=0.2, ...'."),
    )
    memory_bytes_per_s: int | None = field(
        default=None, metadata=_timing(parse_rate, "Reading weights and KV in a replica's GPUs.")
    )
    overhead_s: float | None = field(
        default=None, metadata=_timing(parse_delay, "Fixed time of every request, outside the engine.")
    )
    host_read_bytes_per_s: int | None = field(
        default=None, metadata=_timing(parse_rate, "Loading from host memory, at most the GPUs' links.")
    )
    host_latency_s: float = field(default=0.0005, metadata=_timing(parse_delay, "Fixed time of a load from host."))
    disk_read_bytes_per_s: int = field(
        default=12 * 10**9, metadata=_timing(parse_rate, "Loading from all of a host's drives.")
    )
    disk_write_bytes_per_s: int = field(
        default=6 * 10**9, metadata=_timing(parse_rate, "Saving to all of a host's drives.")
    )
    disk_latency_s: float = field(default=0.002, metadata=_timing(parse_delay, "Fixed time of a load from disk."))
    remote_read_bytes_per_s: int = field(
        default=10 * 10**9, metadata=_timing(parse_rate, "Loading from the remote, for all hosts together.")
    )
    remote_write_bytes_per_s: int = field(
        default=10 * 10**9, metadata=_timing(parse_rate, "Saving to the remote, for all hosts together.")
    )
    remote_latency_s: float = field(
        default=0.005, metadata=_timing(parse_delay, "Fixed time of a load from the remote.")
    )
    max_gpu_size: int | None = field(default=None, metadata=_buying(parse_size, "A replica's GPU memory for KV."))
    max_host_size: int = field(default=1024 * GIB, metadata=_buying(parse_size, "Most memory for KV in a host."))
    max_disk_size: int = field(default=28 * 1024 * GIB, metadata=_buying(parse_size, "Most NVMe space in a host."))
    max_remote_size: int = field(
        default=0, metadata=_buying(parse_size, "Most space in a remote that all hosts share.")
    )
    gpu_price_per_hour: float = field(default=2.5, metadata=_buying(parse_amount, "Rent of one GPU."))
    host_price_per_gib: float = field(default=8.0, metadata=_buying(parse_amount, "Purchase price of host memory."))
    disk_price_per_gib: float = field(default=0.2, metadata=_buying(parse_amount, "Purchase price of NVMe."))
    remote_price_per_gib: float = field(default=8.0, metadata=_buying(parse_amount, "Purchase price of the remote."))
    service_years: float = field(default=5.0, metadata=_buying(_positive, "Purchases are spread over this time."))
    drive_writes_per_day: float = field(
        default=3.0, metadata=_buying(_positive, "The drives' rated endurance (DWPD), over five years.")
    )
    write_amplification: float = field(
        default=1.1, metadata=_buying(partial(parse_amount, low=1), "Bytes that reach a drive for each byte saved.")
    )


_GEN4_DRIVES = {"disk_read_bytes_per_s": "6GB/s", "disk_write_bytes_per_s": "3GB/s"}
PRESETS: dict[str, dict[str, object]] = {
    "h100-server": {"accelerator": "h100", "gpu_price_per_hour": 2.5},
    "h200-server": {"accelerator": "h200", "gpu_price_per_hour": 3.5, "max_host_size": "2TiB"},
    "b200-server": {"accelerator": "b200", "gpu_price_per_hour": 5.5, "max_host_size": "2TiB"},
    "mi300x-server": {"accelerator": "mi300x", "gpu_price_per_hour": 2.5, "max_host_size": "2TiB"},
    "a100-server": {"accelerator": "a100", "gpu_price_per_hour": 1.5, **_GEN4_DRIVES},
    "ascend-910b-server": {"accelerator": "ascend-910b", "gpu_price_per_hour": 1.5, **_GEN4_DRIVES},
    "l40s-server": {"accelerator": "l40s", "gpu_price_per_hour": 1.0, "max_host_size": "512GiB", **_GEN4_DRIVES},
    "workstation": {
        "accelerator": "rtx-4090",
        "replicas_per_host": 1,
        "gpu_price_per_hour": 0.4,
        "max_host_size": "96GiB",
        "max_disk_size": "4TB",
        "host_price_per_gib": 4,
        "disk_price_per_gib": 0.1,
        "drive_writes_per_day": 0.3,
        **_GEN4_DRIVES,
    },
}

# How the names of `ucm bench`'s figures start, what each one sets, and its unit.
_BENCH_FIGURES = (
    ("Load from host memory", "host_read_bytes_per_s", 1e9),
    ("Load one block from host memory", "host_latency_s", 1e-3),
    ("Load from disk", "disk_read_bytes_per_s", 1e9),
    ("Save to disk", "disk_write_bytes_per_s", 1e9),
    ("Load one block from disk", "disk_latency_s", 1e-3),
)


def read_hardware(sources: Sequence[str], flags: Mapping[str, object]) -> tuple[Hardware, dict[str, str]]:
    """Later sources win, and flags over all of them. Also gives where each value that is no default came from."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, given in [*((source, _read_source(source)) for source in sources), ("flag", _parsed(flags))]:
        values |= given
        origins |= dict.fromkeys(given, origin)
    return Hardware(**values), origins


def _read_source(source: str) -> dict[str, Any]:
    path = Path(source)
    if source.lower() in PRESETS or not (path.exists() or path.suffix):
        return _parsed(PRESETS[checks.one_of("hardware preset", source.lower(), PRESETS)])
    text = read_text(path, limit_bytes=MIB)
    if not text.lstrip().startswith("{"):
        return read_toml(path, _parsed)
    try:
        measured = _bench_values(json.loads(text)["figures"])
    except json.JSONDecodeError as error:
        raise InvalidArgumentError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from error
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidArgumentError(f"{path} is not the output of `ucm bench --json`") from error
    if not measured:
        raise InvalidArgumentError(f"{path} has no figure for a tier; run `ucm bench host disk --json`")
    return measured


def _bench_values(figures: list[dict[str, Any]]) -> dict[str, Any]:
    """The benchmark tries several block sizes; this takes their median."""
    values = {}
    for start, name, unit in _BENCH_FIGURES:
        if found := [float(figure["value"]) for figure in figures if figure["name"].startswith(start)]:
            values[name] = statistics.median(found) * unit
    return _parsed(values)


def _parsed(given: Mapping[str, object]) -> dict[str, Any]:
    parsers = {assumption.name: assumption.metadata["parse"] for assumption in fields(Hardware)}
    for name in given:
        checks.one_of("assumption", name, parsers)
    return {name: parsers[name](name, value) for name, value in given.items() if value is not None}
