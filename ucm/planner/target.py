"""What a plan must reach."""

from dataclasses import dataclass

from ucm.planner.trial import Split, Trials

# The last of the gain takes far more memory than it is worth, so "the best" allows this much less.
_NEAR_BEST = 0.005


@dataclass(frozen=True)
class Target:
    block_hit_ratio: float | None = None  # of useful hits
    ttft_p90_s: float | None = None

    def margin(self, trials: Trials, split: Split) -> float:
        """Negative for a split that misses the target, or whose tiers or links cannot carry their bytes."""
        figures = trials.figures(split)
        margins = [1.0, *(1 - share for name, share in figures.busy_shares.items() if name != "gpu")]
        if self.block_hit_ratio is not None:
            margins.append(figures.useful_block_hit_ratio - self.block_hit_ratio)
        if self.ttft_p90_s is not None:
            margins.append(1 - figures.busy_shares["gpu"])  # or the queues would grow with the trace's length
            p90_s = figures.unqueued_p90_s
            if min(margins) >= 0 and p90_s <= self.ttft_p90_s:  # the queues are slow to work out
                p90_s = trials.p90_s(split)
            margins.append(self.ttft_p90_s / p90_s - 1)
        return min(margins)

    def is_met(self, trials: Trials, split: Split) -> bool:
        return self.margin(trials, split) >= 0

    def within_reach_of(self, best: "Target") -> "Target":
        hit_ratio, ttft_s = self.block_hit_ratio, self.ttft_p90_s
        assert best.block_hit_ratio is not None and best.ttft_p90_s is not None
        if hit_ratio is not None and hit_ratio > best.block_hit_ratio:
            hit_ratio = best.block_hit_ratio * (1 - _NEAR_BEST)
        if ttft_s is not None and ttft_s < best.ttft_p90_s:
            ttft_s = best.ttft_p90_s * (1 + _NEAR_BEST)
        return Target(hit_ratio, ttft_s)
