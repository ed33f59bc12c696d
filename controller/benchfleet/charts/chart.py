"""What a line chart shows, and how it is drawn.

This does not use matplotlib's axes: they take 90 ms a chart, and a report holds up to 348 charts.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, NamedTuple

from benchfleet.charts.axes import SMALLEST, Scale, log_ticks, round_ticks, scale_of, spaced, tick_text

LEFT, RIGHT, TOP, BOTTOM = 50, 20, 10, 40
"""The margins around the plotted area, in pixels."""

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c6d31")
"""Safe for colour blindness."""
BLUE, RED, GREEN, AMBER, GREY = 0, 1, 2, 4, 6
CHARACTER_PIXELS = 6.6
"""A generous width for one character of a label."""

# Where lines meet, their notes take different corners.
_CORNERS = ((6, -6, "start"), (-6, 14, "end"), (6, -17, "start"), (-6, 25, "end"))


class Point(NamedTuple):
    x: float
    y: float
    error_bar: tuple[float, ...] = ()
    """The values at its two ends."""
    tip: str = ""
    """Shown on hover, in formats that allow it."""
    note: str = ""
    """Written beside the point."""


class Line(NamedTuple):
    name: str
    colour: int
    points: Sequence[Point | None]
    """The values to draw. A None leaves a gap in the line."""
    style: Literal["solid", "dashed", "band"] = "solid"
    has_dots: bool = True
    failed_at: Sequence[float] = ()
    """The x values that were tried and gave nothing. Each gets a cross above the axis."""


@dataclass(frozen=True)
class Chart:
    title: str
    subtitle: str
    x_title: str
    lines: list[Line]
    x_labels: dict[float, str] | None = None
    """The values to mark on the x axis, the most important first. Without them, the axis has round ticks from 0."""
    log_x: bool = False
    log_y_ratio: float = math.inf
    """The y axis is logarithmic if its largest value is at least this many times its smallest."""
    y_title: str = ""
    if_empty: str = ""
    """Shown in place of the axes if no line has a point."""
    y_span: tuple[float, float] | None = None
    """Values that the y axis must reach, in place of 0."""
    x_end: float = -math.inf
    """A value that an x axis with round ticks must reach, so that several charts can have the same axis."""

    @cached_property
    def y_range(self) -> tuple[float, float]:
        ys = [y for line in self.lines for point in line.points if point for y in (point.y, *point.error_bar)]
        return min(ys, default=0), max(ys, default=0)

    @property
    def log_y(self) -> bool:
        low, high = self.y_range
        return low > SMALLEST and high >= self.log_y_ratio * low

    @property
    def caption(self) -> str:
        """The line below the title."""
        return " · ".join(filter(None, [self.subtitle, "logarithmic" * self.log_y]))


class Mark(NamedTuple):
    """A stroke along `path`, or a dot or a text at its only position. Positions are pixels from the top left."""

    kind: Literal["solid", "dashed", "band", "bar", "error", "rule", "axis", "guide", "dot", "text", "heading"]
    path: list[tuple[float, float]]
    line: Line | None = None
    text: str = ""
    anchor: str = "middle"


def fitted(text: str, pixels: float) -> str:
    """The text, with its middle left out if it would be wider than `pixels`."""
    half = max(int(pixels / CHARACTER_PIXELS) // 2, 2)
    return text if len(text) <= 2 * half + 1 else f"{text[:half]}…{text[-half:]}"


def marks_of(chart: Chart, width: float, height: float) -> Iterator[Mark]:
    """All but the title, the y title and the legend, which each format sets, as it alone can measure text."""
    if not (xs := {point.x for line in chart.lines for point in line.points if point}):
        yield Mark("text", [(width / 2, height / 2)], text=chart.if_empty)
        return
    xs.update(x for line in chart.lines for x in line.failed_at)
    right, bottom, (low, high) = width - RIGHT, height - BOTTOM, chart.y_range
    if chart.x_labels is None:
        labels = {value: tick_text(value) for value in round_ticks(0, max(*xs, chart.x_end))}
        to_x = scale_of(0, max(labels), LEFT, right)
    else:
        labels = {value: text for value, text in chart.x_labels.items() if value in xs}
        to_x = scale_of(min(xs), max(xs), LEFT + 14, right - 6, chart.log_x)
    for x, text in spaced(labels, to_x).items():
        yield Mark("rule", [(x, TOP), (x, bottom)])
        yield Mark("text", [(x, bottom + 17)], text=text)
    yield Mark("text", [((LEFT + right) / 2, height - 5)], text=chart.x_title)

    least, most = chart.y_span or (0, 0)
    ticks = log_ticks(low, high) if chart.log_y else round_ticks(min(low, least), max(high, most))
    to_y = scale_of(ticks[0], ticks[-1], bottom, TOP, chart.log_y)
    for tick in ticks:
        yield Mark("rule", [(LEFT, to_y(tick)), (right, to_y(tick))])
        yield Mark("text", [(LEFT - 6, to_y(tick) + 4)], text=tick_text(tick), anchor="end")
    for line in chart.lines:
        yield from _marks_of_line(line, to_x, to_y, width)
    crosses: Counter[float] = Counter()
    for line in chart.lines:
        for x in map(to_x, line.failed_at):
            y, crosses[x] = bottom - 7 - 10 * crosses[x], crosses[x] + 1
            yield Mark("error", [(x - 4, y - 4), (x + 4, y + 4), (x, y), (x - 4, y + 4), (x + 4, y - 4)], line)


def _marks_of_line(line: Line, to_x: Scale, to_y: Scale, width: float) -> Iterator[Mark]:
    for _, piece in groupby(line.points, bool):
        if path := [(to_x(point.x), to_y(point.y)) for point in piece if point]:
            yield Mark(line.style, path, line)
    for point in filter(None, line.points if line.has_dots else ()):
        x, y = to_x(point.x), to_y(point.y)
        if len(set(point.error_bar)) > 1:
            low, high = map(to_y, point.error_bar)
            yield Mark("error", [(x - 4, low), (x + 4, low), (x, low), (x, high), (x - 4, high), (x + 4, high)], line)
        yield Mark("dot", [(x, y)], line, f"{line.name} {point.tip}")
        if point.note:
            right, down, anchor = _CORNERS[line.colour % len(_CORNERS)]
            if x + right + 6 * len(point.note) > width:
                right, anchor = -6, "end"
            yield Mark("text", [(x + right, y + down)], line, point.note, anchor)
