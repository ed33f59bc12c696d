"""The table that `benchfleet check` ends with."""

from collections import Counter
from collections.abc import Iterable

from benchfleet.analysis.tables import Table, quantity
from benchfleet.check.report import Part, Report
from benchfleet.check.survey import METRICS
from benchfleet.text.wording import counted

MAX_ROWS = 100
"""Past this, the GPUs and links that passed are only counted."""


def report_table(report: Report, every_part: bool) -> Table:
    shown = report.parts
    if len(shown) > MAX_ROWS and not every_part:
        shown = [part for part in shown if part.type == "node" or part.verdict != "ok"]
    notes = list(report.notes)
    if hidden := len(report.parts) - len(shown):
        notes.append(f"{hidden} GPUs and links that passed are not shown; --all shows them")
    if any(part.on_cpu and part.figures for part in report.parts):
        notes.append("where GPUs are simulated or absent, the figures are those of a CPU core, its memory and gloo")
    if drained := [part.name for part in report.parts if part.drained]:
        notes.append(f"drained: {' '.join(drained)}; `benchfleet resume` lifts a drain")
    notes.append(f"{report.verdict}: {_tally(report.parts)}")
    header = ["PART", "KIND", "HARDWARE", *map(str.upper, METRICS), "VS PEERS", "VS LAST", "VERDICT", "WHY"]
    has_figures = any(part.figures for part in shown)
    return Table(header, list(map(_row, shown)), "matmul in TFLOP/s, the others in GB/s" * has_figures, notes)


def _row(part: Part) -> list[str]:
    values = {figure.metric: quantity(float(f"{figure.value:.3g}")) for figure in part.figures}
    peers = _worst(figure.value / figure.peer_median for figure in part.figures if figure.peer_median)
    last = _worst(figure.value / figure.last for figure in part.figures if figure.last)
    figures = [values.get(metric, "") for metric in METRICS]
    return [part.name, part.type, part.hardware, *figures, peers, last, part.verdict, part.reason]


def _worst(ratios: Iterable[float]) -> str:
    least = min(ratios, default=None)
    return "" if least is None else f"{round(100 * (least - 1)):+}%"


def _tally(parts: list[Part]) -> str:
    """Such as `4 nodes (3 ok, 1 slow), 32 GPUs (32 ok)`."""
    kinds: dict[str, Counter[str]] = {}
    for part in parts:
        kinds.setdefault("GPU" if part.type == "gpu" else part.type, Counter())[part.verdict] += 1
    return ", ".join(
        f"{counted(counts.total(), kind)} ({', '.join(f'{count} {word}' for word, count in counts.most_common())})"
        for kind, counts in kinds.items()
    )
