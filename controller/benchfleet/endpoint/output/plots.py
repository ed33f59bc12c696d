"""The plots, under the file names that Dynamo's benchmark gives them."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from benchfleet.charts import png
from benchfleet.charts.axes import LARGEST
from benchfleet.charts.chart import Chart, Line, Point
from benchfleet.charts.files import write_picture
from benchfleet.endpoint.output import text, timeline
from benchfleet.endpoint.output.saved import Runs, read_timeline
from benchfleet.endpoint.output.store import writing
from benchfleet.endpoint.records import Level
from benchfleet.plumbing.overwriting import may_write
from benchfleet.text.terminal import printable
from benchfleet.text.wording import counted, first_few

MAX_RUNS_DRAWN = 40
MAX_RUNS_WITH_LABELS = 6
MAX_LABEL_CHARACTERS = 60
MAX_LEVELS_NAMED = 3
MAX_TIMELINES_DRAWN = 20
LOG_SCALE_RATIO = 50
SUMMARY = "SUMMARY.txt"

_OUR_SUMMARY = re.compile(re.escape(text.UNITS.encode()))
_OUR_TIMELINE = re.compile(rb"\x89PNG.{,100}Matplotlib", re.DOTALL)
_TIMELINE_ENDING = "_over_time.png"

Series = dict[str, list[Level]]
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
    series = {name: run.levels for name, run in runs.items()}
    drawn = dict(itertools.islice(series.items(), MAX_RUNS_DRAWN))
    if len(drawn) < len(runs):
        note(f"warning: the plots show the first {len(drawn)} of {len(runs)} runs; choose some with --plot-only")
    if _differ([levels[0] for levels in series.values()]):
        note("warning: the plotted runs differ in model or workload; SUMMARY.txt has each one's")
    with writing(folder):
        others = (folder.with_name(f"{folder.name}-{number}") for number in itertools.count(2))
        if not _is_ours(folder):
            note(f"{folder} holds files of these names that benchfleet did not write, and is left as it is")
            folder = next(filter(_is_ours, others))
        folder.mkdir(parents=True, exist_ok=True)
        (folder / SUMMARY).write_text("\n".join(_summary(series)) + "\n", encoding="utf-8")
        for plot in _PLOTS:
            png.write_png(_chart(plot, drawn), folder / f"{plot.file}.png")
        _draw_timelines(runs, folder, note)
    return folder


def _draw_timelines(runs: Runs, folder: Path, note: Callable[[str], None]) -> None:
    """Draw the latest replays over time, and take away the pictures of levels that these runs no longer have."""
    stems = {name: re.sub(r"[^\w.-]+", "_", name).strip("_")[:200] for name in runs}
    for path in folder.glob(f"*{_TIMELINE_ENDING}"):
        stem = re.fullmatch(r"(.*)_x[\d.]+", path.name.removesuffix(_TIMELINE_ENDING))
        if stem and stem[1] in stems.values() and may_write(path, _OUR_TIMELINE):
            path.unlink()
    replays = [(name, level) for name, run in runs.items() for level in run.levels if level.speed]
    if len(replays) > MAX_TIMELINES_DRAWN:
        note(f"only the latest {MAX_TIMELINES_DRAWN} replays are drawn over time; choose others with --plot-only")
    for name, level in sorted(replays, key=lambda replay: replay[1].started_at)[-MAX_TIMELINES_DRAWN:]:
        path = folder / f"{stems[name]}_{level.label}{_TIMELINE_ENDING}"
        if not may_write(path, _OUR_TIMELINE):
            note(f"{path} is not benchfleet's, and is left as it is")
        elif moments := read_timeline(runs[name], level, note):
            write_picture(timeline.picture(name, _workload(level), level, moments), path)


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


def _chart(plot: _Plot, runs: Series) -> Chart:
    lines = [_line(plot, runs, name, colour) for colour, name in enumerate(runs)]
    points = [(point.x, point.y) for line in lines for point in line.points if point]
    levels = [level for run in runs.values() for level in run]
    subtitle = "models or workloads differ" if _differ(levels) else _workload(levels[0])[: 2 * MAX_LABEL_CHARACTERS]
    empty = "No answer gave this figure; see SUMMARY.txt"
    chart = Chart(plot.title, subtitle, plot.x_label, lines, y_title=plot.y_label, if_empty=empty)
    if plot.x is not _in_flight:
        if len(best := frontier(points)) > 1:
            lines.append(Line("frontier", 0, [Point(x, y) for x, y in best], "band", has_dots=False))
        return chart
    loads = sorted((not level.concurrency, _in_flight(level)) for level in levels)
    labels = {x: f"{x:.0f}" if x >= 100 else f"{x:.2g}" for _, x in loads}
    x_title = plot.x_label + " (at a rate or speed: the mean requests in flight)" * any(by_rate for by_rate, _ in loads)
    return replace(chart, x_title=x_title, x_labels=labels, log_x=True, log_y_ratio=LOG_SCALE_RATIO)


def _line(plot: _Plot, runs: Series, name: str, colour: int) -> Line:
    """One run's line. It breaks at a level whose figure is withheld, and the legend names that level."""
    levels = runs[name]
    points = [_point(plot, level, has_note=len(runs) <= MAX_RUNS_WITH_LABELS) for level in levels]
    gpus, pace = levels[0].settings.gpus, ", by rate" * bool(levels[0].rate) or ", replayed" * bool(levels[0].speed)
    size = f", {counted(gpus, 'GPU')}" * any(other[0].settings.gpus != gpus for other in runs.values())
    label = printable(name)[:MAX_LABEL_CHARACTERS] + size + pace
    if missing := [level.label for level, point in zip(levels, points, strict=True) if not point]:
        label += f"\n(no figure at {first_few(missing, MAX_LEVELS_NAMED)})" if any(points) else "\n(no figure)"
    return Line(label, colour, points, "dashed" if pace else "solid")


def _point(plot: _Plot, level: Level, has_note: bool) -> Point | None:
    x, y = plot.x(level), plot.y(level)
    if x is None or y is None or not (0 < x < LARGEST and abs(y) < LARGEST):
        return None
    remarks = [level.label] if not level.concurrency or plot.x is not _in_flight else []
    remarks += [f"{level.failed} failed"] if level.failed else []
    if level.server and level.server.cause:
        preempted = level.server.preemptions
        remarks.append(f"{preempted} pre-empted" if preempted else f"queue {level.server.queue.mean or 0:.1f}")
    return Point(x, y, note=", ".join(remarks) * has_note)


def _workload(level: Level) -> str:
    settings = level.settings
    parts = [settings.model, settings.dataset or f"{settings.isl} tokens in", settings.osl and f"{settings.osl} out"]
    parts += [f"{settings.prefixes} × {settings.prefix_tokens} shared"] * bool(settings.prefix_tokens)
    parts += [f"{settings.turns} turns"] * (settings.turns > 1)
    return printable(", ".join(str(part) for part in parts if part))


def _differ(levels: list[Level]) -> bool:
    """Whether the levels had different models or workloads. Older results have no digest, only their lengths."""
    if all(level.settings.workload for level in levels):
        return len({(level.settings.model, level.settings.workload) for level in levels}) > 1
    return len(set(map(_workload, levels))) > 1


def _summary(runs: Series) -> Iterator[str]:
    yield text.UNITS
    for name, levels in runs.items():
        first = levels[0]
        yield ""
        digest = f", workload {first.settings.workload}" * bool(first.settings.workload)
        yield printable(f"{name}: {_workload(first)}{digest}, GPUs: {first.settings.gpus}, {first.started_at}")
        yield text.header(first)
        yield from (row for level in levels for row in text.rows(level))
        yield from (printable(remark) for level in levels for remark in text.remarks(level))
