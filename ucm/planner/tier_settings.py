"""The settings of the store that a replay depends on, under the store's own names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

from ucm.base import checks
from ucm.base.settings import Settings, parse_seconds
from ucm.base.sizes import parse_size
from ucm.base.text_files import read_toml
from ucm.planner.amounts import parse_amount
from ucm.planner.deployment import Deployment
from ucm.planner.replay import policy_named
from ucm.planner.tiers import TIERS, TierRules


@dataclass(frozen=True)
class TierSettings:
    gpu_size: int | None = None
    host_size: int | None = None
    disk_size: int | None = None
    remote_size: int | None = None
    policy: str = "auto"
    gpu_policy: str | None = None
    host_policy: str | None = None
    disk_policy: str | None = None
    disk_write_budget: int = 0
    ttft_target_s: float | None = None
    prefill_tokens_per_s: float | None = None

    def rules(self, deployment: Deployment) -> dict[str, TierRules]:
        target_tokens = round((self.ttft_target_s or 0) * round_speed(deployment.prefill_tokens_per_s))
        return {
            name: TierRules(
                name,
                deployment.gpu_block_bytes if name == "gpu" else deployment.block_bytes,
                "lru" if name == "remote" else getattr(self, f"{name}_policy") or self.policy,
                target_tokens,
                self.disk_write_budget if name == "disk" else 0,
            )
            for name in TIERS
        }


def round_speed(tokens_per_s: float) -> float:
    """As a settings file states it, so that the store derives the same threshold as the replay."""
    return float(f"{tokens_per_s:.5g}")


def _policy(name: str, value: object) -> str:
    return policy_named(checks.text(name, value))


_PARSERS: dict[str, Callable[[str, Any], object]] = {
    **{f"{tier}_size": parse_size for tier in TIERS},
    **{f"{tier}_policy": _policy for tier in TIERS if tier != "remote"},
    "policy": _policy,
    "disk_write_budget": parse_size,
    "ttft_target_s": parse_seconds,
    "prefill_tokens_per_s": partial(parse_amount, low=1e-3),
}


def read_tier_settings(flags: Mapping[str, object], config: str | None = None) -> TierSettings:
    """Flags win over the file. Its other settings are of no use to a replay, and are only checked for their names."""
    values = read_toml(Path(config), _parsed) if config else {}
    return TierSettings(**values | _parsed(flags))


def _parsed(given: Mapping[str, object]) -> dict[str, Any]:
    for name in given:
        checks.one_of("setting", name, dict.fromkeys([*_PARSERS, *(setting.name for setting in fields(Settings))]))
    return {name: parse(name, given[name]) for name, parse in _PARSERS.items() if given.get(name) is not None}
