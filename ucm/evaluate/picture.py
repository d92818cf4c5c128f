"""Quality against cost as an SVG file or one HTML page, with no script and nothing to fetch."""

from collections.abc import Callable, Sequence

from ucm.base.sizes import GIB, KIB, MIB
from ucm.evaluate.summary import Figures
from ucm.report.page import render_page
from ucm.report.plot import COLORS, GREY, Axis, Line, line_plot
from ucm.report.table import Table
from ucm.report.terminal import printable

_Side = tuple[Axis, Callable[[Figures], float | None]]

_COLORS = (*COLORS, "#8c6d31", "#17b0c4", "#e377c2", "#9aa81c", "#393b79")
_LEGEND_CHARACTERS = 58  # what fits across the plot
_SVG_STYLE = "color:#1c2330;background:#fff;font-family:system-ui,sans-serif"


def svg_file(task: str, figures: Sequence[Figures]) -> str:
    """The plots stand side by side."""
    plots, width, height = [], 0, 0
    for plot in _plots(task, figures):
        own_width, own_height = map(int, plot.split('"')[1].split()[2:])  # from its viewBox
        plots.append(plot.replace("<svg ", f'<svg x="{width}" width="{own_width}" height="{own_height}" ', 1))
        width, height = width + own_width, max(height, own_height)
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" style="{_SVG_STYLE}" viewBox="0 0 {width} {height}">'
    return f"{opening}{''.join(plots)}</svg>"


def html_page(task: str, figures: Sequence[Figures], setup: Sequence[str], tables: Sequence[Table]) -> str:
    return render_page("quality.html", "Quality against cost", setup=setup, plots=_plots(task, figures), tables=tables)


def _plots(task: str, figures: Sequence[Figures]) -> list[str]:
    most_bytes = max(row.kv_bytes for row in figures)
    unit_bytes, unit = (GIB, "GiB") if most_bytes >= GIB else (MIB, "MiB") if most_bytes >= MIB else (KIB, "KiB")

    def height(row: Figures) -> float:
        # Perplexities differ by too little to see on an axis that starts at zero.
        return row.quality.value / figures[0].quality.value - 1 if task == "perplexity" else row.quality.value

    quality = Axis("Rise in perplexity" if task == "perplexity" else "Right answers", _percent), height
    held = Axis(f"KV held ({unit})", "{:.4g}".format), lambda row: row.kv_bytes / unit_bytes
    keep = Axis("Blocks read", _percent), lambda row: row.keep
    captured = Axis("Captured attention", _percent), lambda row: row.measures.get("captured_attention")
    ttft = Axis("First token (s)", "{:.3g}".format), lambda row: row.measures.get("ttft_s")
    divergence = Axis("Divergence (nats)", "{:.3g}".format), lambda row: row.measures.get("divergence")
    pairs: list[tuple[_Side, _Side]] = [(keep, quality), (keep, captured), (ttft, quality), (ttft, divergence)]
    if "ttft_s" not in figures[0].measures or any(row.kv_bytes < most_bytes for row in figures):
        pairs.insert(0, (held, quality))
    return [plot for across, up in pairs if (plot := _plot(figures, across, up))]


def _plot(figures: Sequence[Figures], across: _Side, up: _Side) -> str | None:
    """None if no setting has both figures."""
    families: dict[str, list[tuple[float, float]]] = {row.family: [] for row in figures}
    for row in figures:
        if (x := across[1](row)) is not None and (y := up[1](row)) is not None:
            families[row.family].append((x, y))
    control, *others = families
    lines = [Line(control, families[control], "marks", GREY)]
    for number, name in enumerate(others):
        points, color = sorted(families[name]), _COLORS[number % len(_COLORS)]
        lines.append(Line(_legend(name), points, "sampled" if len(points) > 1 else "marks", color))
    title = f"{up[0].title} against {across[0].title}"
    return line_plot(title, across[0], up[0], lines) if any(families.values()) else None


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _legend(name: str) -> str:
    """Settings of one method differ at their ends, so the middle gives way."""
    name, half = printable(name), _LEGEND_CHARACTERS // 2
    return name if len(name) <= _LEGEND_CHARACTERS else f"{name[: half - 1]}…{name[-half:]}"
