"""The figures as tables and lines of text, for the terminal and the page alike."""

import statistics
from collections.abc import Callable, Sequence

from ucm.base.sizes import format_size
from ucm.evaluate.intervals import MIN_CASES, Estimate
from ucm.evaluate.prompts import Trial
from ucm.evaluate.summary import Figures
from ucm.report.table import Table

_TEST_NAMES = {True: "query-agnostic", False: "query-aware", None: "-"}
_MEASURES = {
    "captured_attention": ("Captured attention", "{:.1%}"),
    "ttft_s": ("First token", "{:.3f} s"),
    "computed_share": ("Token-layers computed", "{:.1%}"),
    "divergence": ("Divergence", "{:.3f}"),
}


def workload(trials: Sequence[Trial]) -> dict[str, int]:
    probes = [probe for trial in trials for probe in trial.probes]
    facts = {"cases": len(trials), "mean_prompt_tokens": round(statistics.fmean(probe.tokens for probe in probes))}
    if not probes[0].question:
        return facts | {"scored_tokens": sum(len(probe.parts[-1]) - 1 for probe in probes)}
    distances = [probe.tokens_back for probe in probes if probe.tokens_back is not None]
    return (
        facts
        | {"questions": len(probes)}
        | ({"median_tokens_back": statistics.median_low(distances)} if distances else {})
    )


def setup_lines(task: str, model: str, source: str, facts: dict[str, int]) -> list[str]:
    counts = "; ".join(f"{name.replace('_', ' ')}: {count:,}" for name, count in facts.items())
    spread = "In brackets: 95% intervals over cases."
    if facts["cases"] < MIN_CASES:
        spread = f"Intervals need at least {MIN_CASES} cases."
    return [f"{task.capitalize()} on {model}, {source}.", f"{counts.capitalize()}. {spread}"]


def tables(task: str, figures: Sequence[Figures]) -> list[Table]:
    kinds = figures[0].kinds
    found = [_main_table(task, figures)]
    if names := [name for name in _MEASURES if any(name in row.measures for row in figures)]:
        rows = [
            [
                row.name,
                *(_MEASURES[name][1].format(row.measures[name]) if name in row.measures else "-" for name in names),
            ]
            for row in figures
            if row.measures
        ]
        found.append(Table("Further measures", ["Setting", *(_MEASURES[name][0] for name in names)], rows))
    if len(kinds) > 1:
        rows = [[row.name, *(_shown(row.kinds[kind].accuracy, _percent) for kind in kinds)] for row in figures]
        found.append(Table("Right answers by kind", ["Setting", *(kind or "other" for kind in kinds)], rows))
    return found + [_turn_table(kind, figures) for kind in kinds if kinds[kind].by_turns_since_shift]


def _main_table(task: str, figures: Sequence[Figures]) -> Table:
    is_perplexity = task == "perplexity"
    qualities = ["Perplexity", "Rise over control"] if is_perplexity else ["Right answers", "Share of control's"]
    rows = [
        [
            row.name,
            _shown(row.quality, "{:,.2f}".format if is_perplexity else _percent),
            _shown(row.share_of_control, _rise if is_perplexity else _percent),
            format_size(row.kv_bytes),
            f"{row.bytes_share_of_control:.1%}",
            _TEST_NAMES[row.query_agnostic],
        ]
        for row in figures
    ]
    return Table("Quality and bytes", ["Setting", *qualities, "KV held", "Share of bytes", "Test"], rows)


def _turn_table(kind: str, figures: Sequence[Figures]) -> Table:
    rows = []
    for row in figures:
        own = row.kinds[kind]
        tallies = [f"{tally.right}/{tally.asked}" for tally in own.by_turns_since_shift.values()]
        rows.append([row.name, *tallies, f"turn {own.adapted_at_turn}" if own.adapted_at_turn else "not reached"])
    turns = map(str, figures[0].kinds[kind].by_turns_since_shift)
    title = "Right answers by turns since the shift" + (f": {kind}" if kind else "")
    return Table(title, ["Setting", *turns, "Adapted at"], rows)


def _shown(estimate: Estimate | None, show: Callable[[float], str]) -> str:
    if estimate is None:
        return "-"
    if estimate.low is None or estimate.high is None:
        return show(estimate.value)
    return f"{show(estimate.value)} [{show(estimate.low)}, {show(estimate.high)}]"


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _rise(share: float) -> str:
    return f"{share - 1:+.2%}"
