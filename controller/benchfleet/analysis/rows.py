"""The lines of `results --json`. They hold enough of each job to serve as a baseline."""

from collections.abc import Hashable, Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from benchfleet.analysis.cells import Cell, Series, partial_names
from benchfleet.analysis.conditions import disturbances_of
from benchfleet.analysis.retries import BLANK_ATTEMPT, Retry, count_retried, retries_of, retry_causes
from benchfleet.analysis.stragglers import find_stragglers
from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.record import Diagnosis, JobRecord, JobState, Metric, NodeShare, Reason
from benchfleet_proto.samples import cell_identity
from benchfleet_proto.spec import Params

MAX_PARTIAL_NAMES = 8
"""Every row of a cell repeats these names, so without a bound the output would grow quadratically."""


class Run(Struct, frozen=True, kw_only=True, omit_defaults=True):
    job: int
    state: JobState
    value: float | None = None
    repeat: int = 1
    submitted_at: str | None = None
    ended_at: str | None = None
    trial: int | None = None
    imported_from: str | None = None
    nodes: list[NodeShare] = []
    environment: dict[str, object] = {}
    """The parts of the job's environment that differ from the row's."""
    disturbances: list[Reason] = []
    diagnosis: Diagnosis | None = None
    free: bool = False
    """True if the host was at fault for the job's last attempt."""
    reason: Reason | None = None
    retries: list[Retry] = []
    partial: list[str] = []
    """The first few of the launch's metrics that are marked `partial`."""


class Row(Struct, frozen=True, kw_only=True):
    """One metric of one cell. A cell with no results has one row, with no `metric`."""

    version: int = FORMAT_VERSION
    name: str
    submission: int | None = None
    params: Params = {}
    gpu_model: str | None = None
    simulated: bool = False
    metric: str | None = None
    step: str | None = None
    labels: dict[str, str] = {}
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    tool: str | None = None
    n: int = 0
    median: float | None = None
    mean: float | None = None
    stdev: float | None = None
    min: float | None = None
    max: float | None = None
    launches: int = 0
    """How many jobs succeeded. It is more than `n` if some gave no sample of this metric."""
    retried: int = 0
    """How many of the launches needed a retry."""
    retry_causes: dict[str, int] = {}
    disturbances: dict[str, int] = {}
    straggler: str | None = None
    environment: dict[str, object] = {}
    runs: list[Run]


def rows_of(cells: list[Cell]) -> Iterator[Row]:
    behind = {
        (cell, None if straggler.failure else straggler.series.key): str(straggler)
        for straggler in find_stragglers(cells)
        for cell in straggler.pairs or [straggler.cell]
    }
    for cell in cells:
        shared = _shared_environment(cell.launches)
        blank = Row(
            name=cell.name,
            submission=cell.submission,
            params=cell.params,
            gpu_model=cell.hardware.model,
            simulated=cell.hardware.simulated,
            launches=len(cell.launches),
            retried=count_retried(cell.launches),
            retry_causes=dict(retry_causes(cell.launches)),
            disturbances=dict(disturbances_of(cell.launches)),
            environment=shared,
            runs=[_run(record, shared) for record in cell.records],
        )
        if not cell.series:
            yield replace(blank, straggler=behind.get((cell, None)))
        for series in cell.series.values():
            yield replace(_with_series(blank, cell, series), straggler=behind.get((cell, series.key)))


def records_of(rows: Iterable[Row]) -> list[JobRecord]:
    """Rebuild the jobs behind the rows. They lack telemetry and steps, and earlier attempts keep only a cause."""
    records: dict[Hashable, JobRecord] = {}
    for row in rows:
        for position, run in enumerate(row.runs):
            key = (row.name, row.submission, cell_identity(row.params), run.job, run.ended_at, position)
            if key not in records:
                records[key] = _record(row, run)
            if row.metric is not None and run.state == "succeeded":
                records[key].metrics.append(
                    Metric(
                        name=row.metric,
                        value=run.value,
                        unit=row.unit,
                        better=row.better,
                        labels=row.labels,
                        tool=row.tool,
                        step=row.step,
                    )
                )
    return list(records.values())


def _with_series(blank: Row, cell: Cell, series: Series) -> Row:
    values = {id(record): value for record, value in zip(series.records, series.values, strict=True)}
    return replace(
        blank,
        metric=series.key.name,
        step=series.key.step,
        labels=dict(series.key.labels),
        unit=series.key.unit,
        better=series.better,
        tool=series.tool,
        n=len(series.values),
        median=series.median,
        mean=series.mean,
        stdev=series.stdev,
        min=min(series.values, default=None),
        max=max(series.values, default=None),
        runs=[replace(run, value=values.get(id(job))) for run, job in zip(blank.runs, cell.records, strict=True)],
    )


def _shared_environment(records: list[JobRecord]) -> dict[str, object]:
    first = records[0].environment if records else {}
    return {key: value for key, value in first.items() if all(job.environment.get(key) == value for job in records)}


def _run(record: JobRecord, shared: dict[str, object]) -> Run:
    last = record.attempts[-1] if record.attempts else BLANK_ATTEMPT
    return Run(
        job=record.id,
        state=record.state,
        repeat=record.repeat,
        submitted_at=record.submitted_at,
        ended_at=record.ended_at,
        trial=record.trial,
        imported_from=record.imported_from,
        nodes=last.nodes,
        environment={key: value for key, value in record.environment.items() if shared.get(key) != value},
        disturbances=last.disturbances,
        free=last.free,
        diagnosis=last.diagnosis,
        reason=record.reason,
        retries=retries_of(record),
        partial=partial_names(record)[:MAX_PARTIAL_NAMES] if record.state == "succeeded" else [],
    )


def _record(row: Row, run: Run) -> JobRecord:
    last = replace(
        BLANK_ATTEMPT, nodes=run.nodes, diagnosis=run.diagnosis, disturbances=run.disturbances, free=run.free
    )
    return JobRecord(
        id=run.job,
        submission=row.submission or 0,
        name=row.name,
        owner="",
        state=run.state,
        params=row.params,
        repeat=run.repeat,
        submitted_at=run.submitted_at,
        ended_at=run.ended_at,
        trial=run.trial,
        imported_from=run.imported_from,
        reason=run.reason,
        attempts=[*(retry.as_attempt() for retry in run.retries), last],
        metrics=[Metric(name=name, value=None, partial=True) for name in run.partial],
        environment=row.environment | run.environment,
    )
