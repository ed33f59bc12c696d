"""The geometry of line charts, in the units of the SVG that the template draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from benchfleet.analysis.tables import clipped

WIDTH, HEIGHT = 400, 240
LEFT, RIGHT, TOP, BOTTOM = 50, 380, 10, 200
MIN_TICK_GAP = 42
LOG_SPAN = 16
"""An axis whose largest value is this many times its smallest, and that grows by factors, is logarithmic."""
LOG_SPAN_OF_VALUES = 300
LARGEST, SMALLEST = 1e200, 1e-200


class Point(NamedTuple):
    x: float
    y: float
    low: float
    high: float
    tip: str = ""


class Line(NamedTuple):
    name: str
    colour: int
    points: list[Point]
    dashed: bool = False


class Tick(NamedTuple):
    at: float
    text: str


@dataclass(frozen=True)
class Plot:
    title: str
    subtitle: str
    x_title: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: list[Line]
    marks: bool
    """Whether each point has a dot and an error bar."""


def line_plot(title: str, subtitle: str, x_title: str, lines: list[Line], names: dict[float, str] | None) -> Plot:
    """`names` are the texts of a sweep's values. With none, x is continuous and starts at 0."""
    points = [point for line in lines for point in line.points]
    xs = sorted({point.x for point in points})
    if names is None:
        x_values = round_ticks(0, xs[-1])
        to_x = _scale(x_values[0], x_values[-1], LEFT, RIGHT, False)
        x_ticks = [Tick(to_x(value), tick_text(value)) for value in x_values]
    else:
        is_log = xs[0] > 0 and xs[-1] >= LOG_SPAN * xs[0] and xs[len(xs) // 2] < xs[-1] / 3
        to_x = _scale(xs[0], xs[-1], LEFT + 14, RIGHT - 6, is_log)
        x_ticks = _spaced([Tick(to_x(value), clipped(names[value], 9)) for value in xs])
    low, high = min(point.low for point in points), max(point.high for point in points)
    is_log = names is not None and low > SMALLEST and high >= LOG_SPAN_OF_VALUES * low
    y_values = _decades(low, high) if is_log else round_ticks(min(low, 0), max(high, 0))
    to_y = _scale(y_values[0], y_values[-1], BOTTOM, TOP, is_log)
    placed = [
        line._replace(points=[Point(to_x(p.x), to_y(p.y), to_y(p.low), to_y(p.high), p.tip) for p in line.points])
        for line in lines
    ]
    y_ticks = [Tick(to_y(value), tick_text(value)) for value in y_values]
    subtitle = " · ".join(filter(None, [subtitle, "logarithmic" * is_log]))
    return Plot(title, subtitle, x_title, x_ticks, y_ticks, placed, marks=names is not None)


def round_ticks(low: float, high: float) -> list[float]:
    """Up to about six round values that enclose the range."""
    high = high if high - low > SMALLEST else low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5.001 >= high - low)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def tick_text(value: float) -> str:
    for suffix, scale in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if scale <= abs(value) < 1e15:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:.4g}"


def _decades(low: float, high: float) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    step = math.ceil((last - first) / 6)
    return [10.0**power for power in range(first, last + step, step)]


def _scale(low: float, high: float, start: float, end: float, is_log: bool) -> Callable[[float], float]:
    warp: Callable[[float], float] = math.log if is_log else float
    origin, span = warp(low), warp(high) - warp(low)
    return lambda value: round(start + (end - start) * ((warp(value) - origin) / span if span else 0.5), 1)


def _spaced(ticks: Sequence[Tick]) -> list[Tick]:
    kept: list[Tick] = []
    for tick in ticks:
        if not kept or tick.at - kept[-1].at >= min(MIN_TICK_GAP, 4 * len(tick.text + kept[-1].text) + 8):
            kept.append(tick)
    return kept
