"""The plots, under the file names that Dynamo's benchmark gives them."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchfleet.charts import png
from benchfleet.charts.axes import LARGEST
from benchfleet.charts.chart import Chart, Line, Point
from benchfleet.endpoint.output import text
from benchfleet.endpoint.output.saved import Runs
from benchfleet.endpoint.output.store import writing
from benchfleet.endpoint.records import Level
from benchfleet.plumbing.overwriting import may_write
from benchfleet.text.terminal import printable
from benchfleet.text.wording import counted, first_few

MAX_RUNS_DRAWN = 40
MAX_RUNS_WITH_LABELS = 6
MAX_LABEL_CHARACTERS = 60
MAX_LEVELS_NAMED = 3
LOG_SCALE_RATIO = 50
SUMMARY = "SUMMARY.txt"

_OUR_SUMMARY = re.compile(re.escape(text.UNITS.encode()))

Reading = Callable[[Level], float | None]


def _in_flight(level: Level) -> float:
    return level.concurrency or level.mean_in_flight


@dataclass(frozen=True)
class _Plot:
    file: str
    title: str
    y_label: str
    y: Reading
    x_label: str = "Concurrency"
    x: Reading = _in_flight


_PLOTS = (
    _Plot("avg_time_to_first_token_vs_concurrency", "Time to first token", "Mean (ms)", lambda at: at.ttft_ms.mean),
    _Plot("avg_inter_token_latency_vs_concurrency", "Inter-token latency", "Mean (ms)", lambda at: at.itl_ms.mean),
    _Plot("p50_inter_token_latency_vs_concurrency", "Inter-token latency", "Median (ms)", lambda at: at.itl_ms.p50),
    _Plot("request_throughput_vs_concurrency", "Throughput", "Requests a second", lambda at: at.requests_per_s),
    _Plot(
        "efficiency_tok_s_gpu_vs_user",
        "Throughput per GPU against speed per user",
        "Output tokens a second per GPU",
        lambda at: at.output_tokens_per_s_per_gpu,
        "Output tokens a second per user",
        lambda at: at.output_tokens_per_s_per_user.mean,
    ),
)


def draw(runs: Runs, folder: Path, note: Callable[[str], None]) -> Path:
    """Write the plots, and return their folder. It is `folder`, unless that holds another program's files."""
    drawn = dict(itertools.islice(runs.items(), MAX_RUNS_DRAWN))
    if len(drawn) < len(runs):
        note(f"warning: the plots show the first {len(drawn)} of {len(runs)} runs; choose some with --plot-only")
    if len({_workload(levels[0]) for levels in runs.values()}) > 1:
        note("warning: the plotted runs differ in model or lengths; SUMMARY.txt has each one's")
    with writing(folder):
        others = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
        if not _is_ours(folder):
            note(f"{folder} holds files of these names that benchfleet did not write, and is left as it is")
            folder = next(filter(_is_ours, others))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SUMMARY).write_text("\n".join(_summary(runs)) + "\n", encoding="utf-8")
        for plot in _PLOTS:
            png.write_png(_chart(plot, drawn), folder / f"{plot.file}.png")
    return folder


def _is_ours(folder: Path) -> bool:
    plots = [path for plot in _PLOTS if (path := folder / f"{plot.file}.png").exists()]
    if plots and not (folder / SUMMARY).exists():
        return False
    return may_write(folder / SUMMARY, _OUR_SUMMARY) and all(may_write(path, png.SIGNATURE) for path in plots)


def frontier(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The points that no other beats on both axes, from left to right."""
    best: list[tuple[float, float]] = []
    for point in sorted(points, reverse=True):
        if not best or point[1] > best[-1][1]:
            best.append(point)
    return best[::-1]


def _chart(plot: _Plot, runs: Runs) -> Chart:
    lines = [_line(plot, runs, name, colour) for colour, name in enumerate(runs)]
    points = [(point.x, point.y) for line in lines for point in line.points if point]
    levels = [level for run in runs.values() for level in run]
    workloads = {_workload(run[0]) for run in runs.values()}
    subtitle = workloads.pop()[: 2 * MAX_LABEL_CHARACTERS] if len(workloads) == 1 else "models or lengths differ"
    empty = "No answer gave this figure; see SUMMARY.txt"
    chart = Chart(plot.title, subtitle, plot.x_label, lines, y_title=plot.y_label, if_empty=empty)
    if plot.x is not _in_flight:
        if len(best := frontier(points)) > 1:
            lines.append(Line("frontier", 0, [Point(x, y) for x, y in best], "band", has_dots=False))
        return chart
    loads = sorted((bool(level.rate), _in_flight(level)) for level in levels)
    labels = {x: f"{x:.0f}" if x >= 100 else f"{x:.2g}" for _, x in loads}
    x_title = plot.x_label + " (at a rate: the mean requests in flight)" * any(by_rate for by_rate, _ in loads)
    return replace(chart, x_title=x_title, x_labels=labels, log_x=True, log_y_ratio=LOG_SCALE_RATIO)


def _line(plot: _Plot, runs: Runs, name: str, colour: int) -> Line:
    """One run's line. It breaks at a level whose figure is withheld, and the legend names that level."""
    levels = runs[name]
    points = [_point(plot, level, has_note=len(runs) <= MAX_RUNS_WITH_LABELS) for level in levels]
    gpus, by_rate = levels[0].settings.gpus, bool(levels[0].rate)
    size = f", {counted(gpus, 'GPU')}" * any(other[0].settings.gpus != gpus for other in runs.values())
    label = printable(name)[:MAX_LABEL_CHARACTERS] + size + ", by rate" * by_rate
    if missing := [level.label for level, point in zip(levels, points, strict=True) if not point]:
        label += f"\n(no figure at {first_few(missing, MAX_LEVELS_NAMED)})" if any(points) else "\n(no figure)"
    return Line(label, colour, points, "dashed" if by_rate else "solid")


def _point(plot: _Plot, level: Level, has_note: bool) -> Point | None:
    x, y = plot.x(level), plot.y(level)
    if x is None or y is None or not (0 < x < LARGEST and abs(y) < LARGEST):
        return None
    remarks = [level.label] if level.rate or plot.x is not _in_flight else []
    remarks += [f"{level.failed} failed"] if level.failed else []
    return Point(x, y, note=", ".join(remarks) * has_note)


def _workload(level: Level) -> str:
    return printable(f"{level.settings.model}, {level.settings.isl} tokens in, {level.settings.osl} out")


def _summary(runs: Runs) -> Iterator[str]:
    yield text.UNITS
    for name, levels in runs.items():
        first = levels[0]
        yield ""
        yield printable(f"{name}: {_workload(first)}, GPUs: {first.settings.gpus}, {first.started_at}")
        yield text.header(first)
        yield from map(text.row, levels)
        yield from (printable(f"warning: {at.label}: {warning}") for at in levels for warning in at.warnings)
