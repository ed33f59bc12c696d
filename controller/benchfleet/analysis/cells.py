"""Grouping jobs into cells, and a cell's metrics into series. One launch gives one sample."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from benchfleet_proto.record import BUILTIN_TOOL, FINAL_STATES, JobRecord, Metric, NodeShare
from benchfleet_proto.spec import Params, param_text
from benchfleet_proto.subjects import IMPORTED_NODE

Pairs = tuple[tuple[str, str], ...]


class Hardware(NamedTuple):
    model: str | None = None
    gpus: int | None = None
    """None where the record does not say where it ran."""
    simulated: bool = False

    def __str__(self) -> str:
        count = f"{self.gpus} × " if (self.gpus or 0) > 1 else ""
        return "no GPU" if self.gpus == 0 else count + self.kind

    @property
    def kind(self) -> str:
        """Without the count. Empty if unknown."""
        model = self.model or {None: "", 0: "no GPU"}.get(self.gpus, "GPU")
        return f"{model} (simulated)" if self.simulated and "simulated" not in model.lower() else model


class MetricKey(NamedTuple):
    name: str
    step: str | None
    labels: Pairs
    unit: str


@dataclass(eq=False)
class Series:
    """One metric of one cell."""

    key: MetricKey
    better: Literal["higher", "lower"] | None
    tool: str | None
    values: list[float] = field(default_factory=list)
    """One for each launch. It is empty if every launch gave NaN."""
    records: list[JobRecord] = field(default_factory=list)
    """The launches that gave `values`."""

    @property
    def is_own(self) -> bool:
        return self.tool != BUILTIN_TOOL

    @property
    def median(self) -> float | None:
        return statistics.median(self.values) if self.values else None

    @property
    def mean(self) -> float | None:
        return sum(value / len(self.values) for value in self.values) if self.values else None

    @property
    def stdev(self) -> float | None:
        """Between launches. What a tool says of its own repetitions understates the noise, and is not used."""
        return mean_and_stdev(self.values)[1] if len(self.values) > 1 else None

    @property
    def spread(self) -> float | None:
        """The standard deviation as a share of the mean."""
        stdev, mean = self.stdev, self.mean
        return stdev / abs(mean) if stdev is not None and mean else None


@dataclass(eq=False)
class Cell:
    """Jobs that repeat one another: one name, the same parameters, like hardware."""

    name: str
    submission: int | None
    """None where several submissions are pooled."""
    params: Params
    hardware: Hardware
    records: list[JobRecord] = field(default_factory=list)
    series: dict[MetricKey, Series] = field(default_factory=dict)

    @property
    def main_series(self) -> list[Series]:
        """The job's own metrics, or else its wall time and memory."""
        return [series for series in self.series.values() if series.is_own] or list(self.series.values())

    def in_state(self, state: str) -> list[JobRecord]:
        return [record for record in self.records if record.state == state]


def group_cells(records: Iterable[JobRecord], *, pool: bool = False) -> list[Cell]:
    """In the order of their first jobs. Submissions stay apart unless `pool` is set; GPU models always do."""
    records = list(records)
    submissions = {record.id: record.submission for record in records}
    siblings: dict[tuple[str, int | None, Pairs], list[JobRecord]] = {}
    for record in records:
        if record.retry_of is not None:
            submissions[record.id] = submissions.get(record.retry_of, record.submission)
    for record in _without_superseded(records):
        submission = record.submission if record.retry_of is None else submissions[record.id]
        siblings.setdefault((record.name, None if pool else submission, text_pairs(record.params)), []).append(record)

    cells: list[Cell] = []
    for (name, submitted, _), members in siblings.items():
        by_hardware: dict[Hardware, Cell] = {}
        # A job that never ran has no hardware, and is counted with its siblings.
        for record in sorted(members, key=_never_ran):
            hardware = next(iter(by_hardware)) if by_hardware and _never_ran(record) else _hardware_of(record)
            if hardware not in by_hardware:
                by_hardware[hardware] = Cell(name, submitted, record.params, hardware)
            _add(by_hardware[hardware], record)
        cells += by_hardware.values()
    return cells


def is_resumed(records: list[JobRecord]) -> bool:
    """Whether they are one sweep that took several submissions: no repeat of any cell is there twice."""
    if len({record.submission for record in records}) < 2 or len({record.name for record in records}) > 1:
        return False
    current = [record for record in _without_superseded(records) if record.retry_of is None]
    return len({(text_pairs(record.params), record.repeat) for record in current}) == len(current)


def _without_superseded(records: list[JobRecord]) -> list[JobRecord]:
    """A job that did not succeed gives way to its `retry`."""
    retried = {record.retry_of for record in records}
    return [record for record in records if record.state == "succeeded" or record.id not in retried]


def text_pairs(params: Params) -> Pairs:
    return tuple(sorted((key, param_text(value)) for key, value in params.items()))


def shares_of(record: JobRecord) -> list[NodeShare]:
    """Where its last attempt ran. That is unknown for an imported log."""
    return [share for last in record.attempts[-1:] for share in last.nodes if share.node != IMPORTED_NODE]


def _hardware_of(record: JobRecord) -> Hardware:
    shares = shares_of(record)
    model = " + ".join(sorted({share.gpu_model for share in shares if share.gpu_model}))
    count = sum(len(share.gpus) for share in shares)
    model = model or str(record.environment.get("gpu_model") or "")
    known = count if count or (shares and not model) else None
    return Hardware(model or None, known, any(share.simulated and share.gpus for share in shares))


def cause_of(record: JobRecord) -> str:
    diagnosis = record.attempts[-1].diagnosis if record.attempts else None
    return diagnosis.category if diagnosis else record.reason.code if record.reason else "unknown"


def shortfall(records: Iterable[JobRecord]) -> str:
    """The jobs that gave no sample, such as `2 failed (gpu_oom), 1 unfinished`."""
    others = [record for record in records if record.state != "succeeded"]
    states = Counter(record.state if record.state in FINAL_STATES else "unfinished" for record in others)
    causes = ", ".join(dict.fromkeys(cause_of(record) for record in others if record.state == "failed"))
    return ", ".join(f"{count} {state}" + f" ({causes})" * (state == "failed") for state, count in states.items())


def mean_and_stdev(values: list[float]) -> tuple[float, float]:
    """Equal values give exactly 0, and huge ones do not overflow."""
    first, count = values[0], len(values)
    mean = first + sum(value / count - first / count for value in values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)


def _never_ran(record: JobRecord) -> bool:
    return record.state != "succeeded" and not (record.attempts and record.attempts[-1].nodes)


def _add(cell: Cell, record: JobRecord) -> None:
    cell.records.append(record)
    if record.state != "succeeded":
        return
    readings: dict[MetricKey, list[float]] = {}
    has_total = any(metric.step is None and not metric.is_own for metric in record.metrics)
    for metric in record.metrics:
        if not metric.partial:
            key = _key(metric, has_total)
            if key not in cell.series:
                cell.series[key] = Series(key, metric.better, metric.tool)
            if metric.value is not None and math.isfinite(metric.value):
                readings.setdefault(key, []).append(metric.value)
    for key, values in readings.items():
        cell.series[key].values.append(values[0] if len(values) == 1 else statistics.median(values))
        cell.series[key].records.append(record)


def _key(metric: Metric, has_total: bool) -> MetricKey:
    # A lone command's step is `main`, and an imported log has none: they must match.
    plain = metric.step == "main" and (metric.is_own or not has_total)
    return MetricKey(metric.name, None if plain else metric.step, tuple(sorted(metric.labels.items())), metric.unit)
