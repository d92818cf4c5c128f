"""A plan as one HTML page."""

from collections.abc import Sequence

from ucm.planner import tables, verdict
from ucm.planner.charts import Chart
from ucm.planner.plan import Plan
from ucm.report.page import render_page
from ucm.report.table import Table


def html_report(
    plan: Plan, setup: Sequence[str], charts: Sequence[Chart], notes: Sequence[str], assumptions: Table, settings: str
) -> str:
    parts = {"setup": setup, "charts": charts, "notes": notes, "assumptions": assumptions, "settings": settings}
    return render_page("plan.html", "KV cache plan", plan=plan, tables=tables, verdict=verdict, **parts)
