"""Several charts under one title, laid out as the marks of a picture that stands alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from benchfleet.charts.chart import CHARACTER_PIXELS, LEFT, Chart, Mark, fitted, marks_of
from benchfleet.charts.rows import Rows, row_marks

WIDTH, MARGIN = 920, 16
CHART_HEIGHT, LONE_CHART_HEIGHT = 220, 340
LINE_PIXELS = 17


class Picture(NamedTuple):
    title: str
    width: int
    height: int
    marks: list[Mark]


def picture_of(title: str, caption: str, panels: Sequence[Chart | Rows], is_stacked: bool = False) -> Picture:
    """Line charts stand two abreast unless they are stacked, and charts of rows below them."""
    whole = WIDTH - 2 * MARGIN
    marks = list(_moved(_heading(title, caption if panels else "there is nothing to draw", whole), MARGIN, 8))
    top = max(mark.path[0][1] for mark in marks) + LINE_PIXELS
    charts = [panel for panel in panels if isinstance(panel, Chart)]
    abreast = 1 if is_stacked else 2
    width, height = (whole, LONE_CHART_HEIGHT) if len(charts) == 1 else (whole / abreast, CHART_HEIGHT)
    for first in range(0, len(charts), abreast):
        pair = charts[first : first + abreast]
        heads = [[*_heading(one.title, one.caption, width - LEFT), *_legend(one, width - LEFT)] for one in pair]
        below = max(mark.path[0][1] for head in heads for mark in head) + 6
        for column, (chart, head) in enumerate(zip(pair, heads, strict=True)):
            marks += _moved(head, MARGIN + column * width + LEFT, top)
            marks += _moved(marks_of(chart, width, height), MARGIN + column * width, top + below)
        top += below + height + 8
    for rows in (panel for panel in panels if isinstance(panel, Rows)):
        head = list(_heading(rows.title, rows.caption, whole))
        below = max((mark.path[0][1] + 8 for mark in head), default=0)
        marks += [*_moved(head, MARGIN, top), *_moved(row_marks(rows, whole), MARGIN, top + below)]
        top += below + rows.height
    return Picture(title, WIDTH, round(top) + 4, [mark for mark in marks if mark.text or mark.kind != "text"])


def _heading(title: str, caption: str, width: float) -> Iterator[Mark]:
    if title:
        yield Mark("heading", [(0, LINE_PIXELS)], text=fitted(title, width * 0.75), anchor="start")
    if caption:
        yield Mark("text", [(0, 2 * LINE_PIXELS)], text=fitted(caption, width), anchor="start")


def _legend(chart: Chart, width: float) -> Iterator[Mark]:
    x, y = 0.0, (3 if chart.caption else 2) * LINE_PIXELS
    for line in (line for line in chart.lines if line.name):
        name = fitted(line.name, width - 40)
        if x + (room := 36 + len(name) * CHARACTER_PIXELS) > width:
            x, y = 0, y + LINE_PIXELS
        yield (
            Mark("dot", [(x + 8, y - 4)], line)
            if line.has_dots
            else Mark(line.style, [(x, y - 4), (x + 16, y - 4)], line)
        )
        yield Mark("text", [(x + 21, y)], text=name, anchor="start")
        x += room


def _moved(marks: Iterable[Mark], right: float, down: float) -> Iterator[Mark]:
    return (mark._replace(path=[(x + right, y + down) for x, y in mark.path]) for mark in marks)
