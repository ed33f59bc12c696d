"""A replay over time: its load, its TTFT and the server's queue, as figures and as a picture."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence

from benchfleet.charts.chart import BLUE, GREEN, RED, Chart, Line, Point
from benchfleet.charts.picture import Picture, picture_of
from benchfleet.endpoint.load.watching import Gauges
from benchfleet.endpoint.records import Level, Moment, Request

FEWEST_SLICES, MOST_SLICES = 20, 120
REQUESTS_A_SLICE = 5
LOG_SCALE_RATIO = 50


def moments(requests: Sequence[Request], gauges: Sequence[Gauges], start: float) -> list[Moment]:
    """Cut a level into equal slices. `start` is its start on the clock of the gauges."""
    count = min(max(len(requests) // REQUESTS_A_SLICE, FEWEST_SLICES), MOST_SLICES)
    width = max(max(request.end_s for request in requests), 1e-3) / count

    def slice_of(seconds: float) -> int:
        return min(max(math.floor(seconds / width), 0), count - 1)

    due: list[list[Request]] = [[] for _ in range(count)]
    read: list[list[Gauges]] = [[] for _ in range(count)]
    busy = [0.0] * count
    for request in requests:
        due[slice_of(request.start_s)].append(request)
        for at in range(slice_of(request.start_s), slice_of(request.end_s) + 1):
            busy[at] += min(request.end_s, (at + 1) * width) - max(request.start_s, at * width)
    for reading in gauges:
        read[slice_of(reading.at - start)].append(reading)
    return [
        Moment(
            start_s=round(at * width, 6),
            end_s=round((at + 1) * width, 6),
            arrivals_per_s=round(len(due[at]) / width, 6),
            in_flight=round(busy[at] / width, 6),
            failed=sum(request.error is not None for request in due[at]),
            ttft_p50_ms=_of(statistics.median, (request.ttft_ms for request in due[at])),
            ttft_max_ms=_of(max, (request.ttft_ms for request in due[at])),
            queue=_of(statistics.fmean, (reading.queue for reading in read[at])),
            running=_of(statistics.fmean, (reading.running for reading in read[at])),
            kv_cache_share=_of(max, (reading.kv_cache_share for reading in read[at])),
        )
        for at in range(count)
    ]


def _of(statistic: Callable[[list[float]], float], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(statistic(known), 6) if known else None


def picture(name: str, caption: str, level: Level, timeline: Sequence[Moment]) -> Picture:
    def line(title: str, colour: int, read: Callable[[Moment], float | None], has_dots: bool = False) -> Line:
        """A line with dots breaks where nothing happened. One without is sampled, and joins its readings."""
        points = [None if (y := read(at)) is None else Point((at.start_s + at.end_s) / 2, y) for at in timeline]
        known = [point for point in points if point]
        return Line(title, colour, points if has_dots else known, has_dots=has_dots or len(known) == 1)

    def chart(title: str, *lines: Line, note: str = "", if_empty: str = "", log_y_ratio: float = math.inf) -> Chart:
        shown = [line for line in lines if any(line.points)]
        end = timeline[-1].end_s
        return Chart(title, note, "Seconds", shown, x_end=end, if_empty=if_empty, log_y_ratio=log_y_ratio)

    failures = [(at.start_s + at.end_s) / 2 for at in timeline if at.failed]
    no_queue = (
        "The server's metrics gave no queue"
        if level.settings.server_metrics
        else "--server-metrics adds the server's own"
    )
    charts = [
        chart("Load: requests due a second", line("", BLUE, lambda at: at.arrivals_per_s)),
        chart(
            "Time to first token (ms), by when a request was due",
            line("slowest", RED, lambda at: at.ttft_max_ms, has_dots=True)._replace(failed_at=failures),
            line("median", BLUE, lambda at: at.ttft_p50_ms, has_dots=True),
            note="a cross marks failed requests" * bool(failures),
            if_empty="No answer gave this figure",
            log_y_ratio=LOG_SCALE_RATIO,
        ),
        chart(
            "Queue: requests",
            line("in flight, as the client saw", BLUE, lambda at: at.in_flight),
            line("waiting in the server", RED, lambda at: at.queue),
            line("running in the server", GREEN, lambda at: at.running),
            note=no_queue * all(at.queue is None for at in timeline),
        ),
    ]
    cache = line("", GREEN, lambda at: at.kv_cache_share and at.kv_cache_share * 100)
    charts += [chart("KV cache in use (%)", cache)] if cache.points else []
    return picture_of(f"{name} at {level.load:g}× speed", caption, charts, is_stacked=True)
