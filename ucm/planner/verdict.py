"""A plan's advice, in a few sentences."""

from ucm.base.sizes import format_size
from ucm.planner.amounts import format_amount, format_money, format_seconds
from ucm.planner.plan import Plan
from ucm.planner.target import Target

_TIER_WORDS = {"host": "host memory", "disk": "NVMe", "remote": "shared remote"}


def verdict(plan: Plan) -> str:
    return " ".join(filter(None, [_advice(plan), _missed_target(plan)]))


def is_good_news(plan: Plan) -> bool:
    """Whether the target is met, with no purchase that costs more than it saves."""
    keeps_up = plan.simulation.busy_shares["gpu"] <= 1
    return plan.target_met and keeps_up and (not _tiers(plan) or plan.monthly_net_saving > 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_months(months: float) -> str:
    return f"{format_amount(round(months, 1))} months" if months >= 2 else counted(max(1, round(months * 30.4)), "day")


def _advice(plan: Plan) -> str:
    tiers, gpus, before = _tiers(plan), counted(plan.simulation.fleet.gpus, "GPU"), plan.baseline
    p90, p90_before = (format_seconds(each.ttft_s["p90"]) for each in (plan.simulation, before))
    price = f"{format_money(plan.purchase_price)}, or {format_money(plan.monthly_cost)} a month"
    if plan.simulation.busy_shares["gpu"] > 1:
        return (
            f"Buy nothing yet: the trace is too much for {gpus}{f', even with {tiers}' if tiers else ''}. "
            "Raise --replicas, or leave it out."
        )
    if not tiers:
        why = "no tier would save more than it costs" if plan.target_met else "no tier helps"
        return f"Buy nothing: {why}. On {gpus}, the P90 first token takes {p90}."
    if plan.payback_months is not None:
        return (
            f"Save {counted(plan.gpus_saved, 'GPU')} and {format_money(plan.monthly_net_saving)} a month with {tiers}, "
            f"which costs {format_money(plan.purchase_price)} and pays for itself in "
            f"{format_months(plan.payback_months)}. The P90 first token takes {p90} on {gpus}, "
            f"against {p90_before} on {before.fleet.gpus:,} without."
        )
    if plan.advice == "buy":
        return (
            f"Buy {tiers} for its latency, which the same money in GPUs would not give. "
            f"It costs {price}, and saves no GPU. "
            f"The P90 first token takes {p90} on {gpus}, against {p90_before} on {before.fleet.gpus:,} without."
        )
    saved = f"{format_money(plan.monthly_gpu_saving)} a month in GPUs" if plan.gpus_saved else "no GPU"
    aim = f"To get {_described(plan.target, plan.target)}" if plan.target_met else "To come near the target"
    return (
        f"Buy nothing: the cache does not pay. {aim} would take {tiers} for {price}, and save {saved}. "
        f"The P90 first token would take {p90} on {gpus}, against {p90_before} on {before.fleet.gpus:,} without."
    )


def _missed_target(plan: Plan) -> str:
    if plan.target_met:
        return ""
    return (
        f"The target of {_described(plan.target, plan.target)} is out of reach. "
        f"The best reachable is {_described(plan.best_reachable, plan.target)}, "
        f"with {counted(plan.simulation.fleet.replicas, 'replica')}."
    )


def _tiers(plan: Plan) -> str:
    parts = [
        f"{f'{tier.copies} x ' * (tier.copies > 1)}{format_size(tier.size_bytes)} of {_TIER_WORDS[name]}"
        for name, tier in plan.simulation.tiers.items()
        if name != "gpu"
    ]
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def _described(figures: Target, asked: Target) -> str:
    parts = []
    if asked.block_hit_ratio is not None:
        parts.append(f"{figures.block_hit_ratio:.1%} of blocks hit")
    if asked.ttft_p90_s is not None:
        parts.append(f"a P90 TTFT of {format_seconds(figures.ttft_p90_s or 0)}")
    return " and ".join(parts)
