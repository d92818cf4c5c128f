"""A plan as one HTML page, with no script and nothing to fetch. All text passes through `escape`."""

from collections.abc import Sequence
from html import escape

from ucm.planner import tables
from ucm.planner.charts import Chart
from ucm.planner.plan import Plan
from ucm.report.table import Table

_STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1c2330; --soft: #5a6472; --rule: #e1e4e9; }
@media screen and (prefers-color-scheme: dark) {
  :root { --page: #14171c; --card: #1d2229; --ink: #e6e9ee; --soft: #a0a9b5; --rule: #323943; }
}
* { box-sizing: border-box; }
body { margin: 0; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif; }
main { max-width: 1080px; margin: auto; padding: 28px 16px; display: grid; gap: 16px; }
main > *, .pairs > * { min-width: 0; }
h1 { margin: 0 0 4px; font-size: 26px; }
h2 { margin: 0 0 6px; font-size: 16px; }
p, ul { margin: 0; overflow-wrap: anywhere; }
ul { padding-left: 20px; }
li + li { margin-top: 4px; }
section { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; padding: 14px 18px;
  overflow-x: auto; break-inside: avoid; }
.soft, th { color: var(--soft); font-size: 13px; }
.verdict { font-size: 19px; border-left: 5px solid #1f9e78; }
.verdict.missed { border-left-color: #d1495b; }
.figures { display: grid; gap: 16px; grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); }
.figures b { display: block; font-size: 26px; }
.pairs { display: grid; gap: 16px; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); }
.stack { display: grid; gap: 16px; }
svg { display: block; width: 100%; margin-top: 8px; }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 5px 0 5px 14px; text-align: right; white-space: nowrap; }
td { border-top: 1px solid var(--rule); }
tr > :first-child { padding-left: 0; text-align: left; white-space: normal; }
.prose th, .prose td { text-align: left; }
.prose td:nth-child(n + 3) { white-space: normal; color: var(--soft); }
pre, .prose td:first-child { margin: 0; font: 13px/1.6 ui-monospace, monospace; }
"""


def html_report(
    plan: Plan, setup: Sequence[str], charts: Sequence[Chart], notes: Sequence[str], assumptions: Table, settings: str
) -> str:
    result = plan.simulation
    figures = [
        f"<section>{_soft(name)}<b>{escape(value)}</b>{_soft(remark)}</section>"
        for name, value, remark in tables.headline_table(plan).rows
    ]
    plots = [_section(chart.title, _soft(chart.caption) + chart.svg) for chart in charts]
    # Two short tables fill the place beside the last plot.
    stack = f'<div class="stack">{_table(tables.break_even_table(plan))}{_table(tables.latency_table(result))}</div>'
    panels = [*plots, stack, _table(tables.block_table(result)), _table(tables.spread_table(result))]
    limits = "".join(f"<li>{escape(note)}</li>" for note in notes)
    parts = [
        f"<header><h1>KV cache plan</h1>{''.join(map(_soft, setup))}</header>",
        f'<section class="verdict{"" if plan.target_met else " missed"}">{escape(tables.verdict(plan))}</section>',
        f'<div class="figures">{"".join(figures)}</div>',
        _table(tables.tier_table(result, plan.monthly_cost_by_tier)) if result.tiers else "",
        _section("Before you buy", f"<ul>{limits}</ul>"),
        f'<div class="pairs">{"".join(panels)}</div>',
        _section("Settings for ucm serve", f"<pre>{escape(settings)}</pre>"),
        _table(assumptions, "prose"),
    ]
    body = "\n".join(parts)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        f"<title>KV cache plan</title><style>{_STYLE}</style></head>\n<body><main>\n{body}\n</main></body></html>\n"
    )


def _soft(text: str) -> str:
    return f'<p class="soft">{escape(text)}</p>'


def _section(title: str, markup: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{markup}</section>"


def _table(table: Table, style: str = "numbers") -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in table.headings)
    rows = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in row) + "</tr>" for row in table.rows)
    return _section(table.title, f'<table class="{style}"><tr>{head}</tr>{rows}</table>')
