"""A plan as a settings file for `ucm serve`."""

import textwrap
from collections.abc import Sequence

import tomli_w

from ucm.base.sizes import GIB, MIB
from ucm.planner.plan import Plan
from ucm.planner.tier_settings import TierSettings, round_speed
from ucm.planner.verdict import verdict


def settings_text(plan: Plan, settings: TierSettings, disk_paths: Sequence[str], prefill_tokens_per_s: float) -> str:
    """With all the settings that the replays ran under."""
    comments = [f"Written by `ucm plan`. {verdict(plan)}"]
    if plan.gpu_size:
        comments.append(
            f"The plan counts on {_size(plan.gpu_size)} of GPU memory. That is the engine's own prefix cache, "
            "so it is not set here: `ucm serve` takes no gpu_size."
        )
    if plan.simulation.fleet.hosts > 1:
        comments.append(f"These are the settings of each of {plan.simulation.fleet.hosts} hosts.")
    if plan.remote_size:
        comments.append(
            f"The plan counts on a remote of {_size(plan.remote_size)} that evicts by LRU. Add its URL as `remote`."
        )
    if not (plan.host_size or plan.disk_size or plan.remote_size):
        comments.append("The plan needs no host or disk tier, so there is nothing for `ucm serve` to run.")
    values: dict[str, object] = {"policy": settings.policy}
    if plan.host_size:
        values |= {"host_size": _size(plan.host_size), "host_policy": settings.host_policy}
    if plan.disk_size:
        values |= {
            "disk_path": list(disk_paths),
            "disk_size": _size(plan.disk_size),
            "disk_policy": settings.disk_policy,
        }
        values["disk_write_budget"] = settings.disk_write_budget and _size(settings.disk_write_budget)
    if settings.ttft_target_s:
        values |= {"ttft_target_s": settings.ttft_target_s, "prefill_tokens_per_s": round_speed(prefill_tokens_per_s)}
    heading = "".join(f"# {line}\n" for comment in comments for line in textwrap.wrap(comment, 86))
    return heading + tomli_w.dumps({name: value for name, value in values.items() if value})


def _size(size_bytes: int) -> str:
    """Exact, so that the store gets the very size that was replayed."""
    for unit, name in ((1024 * GIB, "TiB"), (GIB, "GiB"), (MIB, "MiB")):
        if size_bytes % unit == 0:
            return f"{size_bytes // unit}{name}"
    return f"{size_bytes}B"
