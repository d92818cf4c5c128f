"""A line plot as inline SVG. Text takes the page's colour and font."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Literal

COLORS = ("#2b7bd6", "#e07b22", "#1f9e78", "#a263c9", "#d1495b")
GREY = "#8a929c"

_WIDTH, _HEIGHT = 480, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 66, 34, 10, 44
_LEGEND_ROW = 20
_CHARACTER_WIDTH = 7.4  # a generous mean at the font's size
_MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    title: str
    label: Callable[[float], str] = "{:g}".format
    log_base: int = 0  # 0 is a linear axis, which includes zero


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[tuple[float, float]]
    style: Literal["solid", "dashed", "sampled", "marks"] = "solid"  # "sampled" has a dot on each point
    color: str | None = None


def line_plot(title: str, x_axis: Axis, y_axis: Axis, lines: Sequence[Line]) -> str:
    """Points that an axis cannot show are left out, and so are lines with no point."""
    shown = [(line, [(x, y) for x, y in line.points if _fits(x_axis, x) and _fits(y_axis, y)]) for line in lines]
    shown = [(line, points) for line, points in shown if points]
    x_scale = _Scale(x_axis, [x for _, points in shown for x, _ in points], _LEFT, _WIDTH - _RIGHT)
    y_scale = _Scale(y_axis, [y for _, points in shown for _, y in points], _HEIGHT - _BOTTOM, _TOP)
    parts = _frame(x_scale, y_scale)
    legend_x, legend_y = float(_LEFT), _HEIGHT + 10
    for number, (line, points) in enumerate(shown):
        color, width = line.color or COLORS[number % len(COLORS)], 38 + _CHARACTER_WIDTH * len(line.name)
        hints = [f"{line.name}: {x_axis.label(x)}, {y_axis.label(y)}" for x, y in points]
        parts += _drawn(line, color, [(x_scale.place(x), y_scale.place(y)) for x, y in points], hints)
        if legend_x + width > _WIDTH and legend_x > _LEFT:
            legend_x, legend_y = _LEFT, legend_y + _LEGEND_ROW
        sample = [(legend_x + offset, float(legend_y)) for offset in ([9] if line.style == "marks" else [0, 18])]
        parts += [*_drawn(line, color, sample, []), _text(legend_x + 24, legend_y + 4, line.name, "start")]
        legend_x += width
    return (
        f'<svg viewBox="0 0 {_WIDTH} {legend_y + 12}" role="img" aria-label="{escape(title)}" font-size="12" '
        f'fill="currentColor">{"".join(parts)}</svg>'
    )


def _fits(axis: Axis, value: float) -> bool:
    return math.isfinite(value) and (value > 0 or not axis.log_base)


class _Scale:
    def __init__(self, axis: Axis, values: list[float], start: float, end: float) -> None:
        self.axis, self._start, self._end = axis, start, end
        positions = [self._position(value) for value in values] or [0.0]
        if axis.log_base:
            self._low = float(math.floor(min(positions)))
            self._high = max(float(math.ceil(max(positions))), self._low + 1)
            step = math.ceil((self._high - self._low) / (_MOST_TICKS - 1))
            self.ticks = [float(axis.log_base) ** power for power in range(int(self._low), int(self._high) + 1, step)]
        else:
            low, high = min(0.0, *positions), max(0.0, *positions)
            gap = _round_gap((high - low) or 1)
            first, last = math.floor(low / gap), math.ceil(high / gap - 1e-9)
            self.ticks = [gap * count for count in range(first, max(last, first + 1) + 1)]
            self._low, self._high = self.ticks[0], self.ticks[-1]

    def _position(self, value: float) -> float:
        return round(math.log(value, self.axis.log_base), 9) if self.axis.log_base else value

    def place(self, value: float) -> float:
        return self._start + (self._end - self._start) * (self._position(value) - self._low) / (self._high - self._low)


def _round_gap(span: float) -> float:
    unit = 10.0 ** math.floor(math.log10(span / _MOST_TICKS))
    return next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= _MOST_TICKS)


def _frame(x_scale: _Scale, y_scale: _Scale) -> list[str]:
    parts, grid, floor = [], "", _HEIGHT - _BOTTOM
    for tick in y_scale.ticks:
        grid += f"M{_LEFT} {y_scale.place(tick):.1f}H{_WIDTH - _RIGHT}"
        parts.append(_text(_LEFT - 6, y_scale.place(tick) + 4, y_scale.axis.label(tick), "end"))
    for tick in x_scale.ticks:
        grid += f"M{x_scale.place(tick):.1f} {_TOP}V{floor}"
        parts.append(_text(x_scale.place(tick), floor + 17, x_scale.axis.label(tick)))
    return [
        f'<path d="{grid}" stroke="currentColor" stroke-opacity=".12"/>',
        '<g opacity=".7">',
        *parts,
        _text((_LEFT + _WIDTH - _RIGHT) / 2, floor + 35, x_scale.axis.title),
        f'<g transform="rotate(-90)">{_text(-(_TOP + floor) / 2, 11, y_scale.axis.title)}</g></g>',
    ]


def _drawn(line: Line, color: str, places: list[tuple[float, float]], hints: list[str]) -> list[str]:
    parts = []
    if line.style != "marks":
        stroke = 'stroke-width="1.5" stroke-dasharray="5 4"' if line.style == "dashed" else 'stroke-width="2"'
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{escape(color)}" {stroke}/>')
    if line.style == "marks" or (hints and (line.style == "sampled" or len(places) == 1)):
        radius = 5.5 if line.style == "marks" else 3
        for (x, y), hint in zip(places, hints or [line.name], strict=True):
            shape = f'cx="{x:.1f}" cy="{y:.1f}" r="{radius}" fill="{escape(color)}"'
            parts.append(f"<circle {shape}><title>{escape(hint)}</title></circle>")
    return parts


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
