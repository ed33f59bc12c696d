"""Pairing the cells and metrics of two sides, and listing what has no partner."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from benchfleet.analysis.cells import Cell, Series, group_cells, shortfall
from benchfleet.analysis.compared import GPU_COUNT, GPU_MODEL, Compared
from benchfleet.analysis.differences import WORKLOAD, differences_between
from benchfleet.analysis.failures import CellJobs, Rise, failure_findings, has_failed, has_lost_more
from benchfleet.analysis.findings import Finding, Verdict
from benchfleet_proto.record import JobRecord
from benchfleet_proto.samples import cell_identity
from benchfleet_proto.spec import Params
from benchfleet_proto.units import MIB

MEMORY_FLOOR_BYTES = 32 * MIB
"""A step's peak memory is never below the keeper's size, which drifts by several percent from one sweep to the next."""
DETAILS = {"hyperfine": ("min", "max", "user", "system"), "pytest-benchmark": ("min", "max")}
"""Figures that these tools print beside a case's mean. They vary too much for a few launches to bound them."""

Role = Literal["main", "aside", "detail"]
"""When a large loss must be ruled out for a metric to pass: always, only if it moved that far, or never."""


@dataclass(frozen=True)
class Pair:
    """A metric with values on both sides, in one unit."""

    finding: Finding
    base: Series
    new: Series
    role: Role
    place_matters: bool
    """Whether the GPU or node could explain a change. False for sizes, and if hardware is what is compared."""
    unlike: str
    """`GPU_MODEL`, `GPU_COUNT` or `WORKLOAD` if the sides differ in that by accident, or else ""."""


@dataclass
class Matcher:
    metrics: set[str] | None
    """The metrics that the user chose, which all gate. None compares every metric."""
    by: str | None = None
    pairs: list[Pair] = field(default_factory=list)
    gaps: list[Finding] = field(default_factory=list)
    differences: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    cells: int = 0

    @property
    def confounders(self) -> tuple[str, ...]:
        """The differences that put a comparison in doubt. With `by`, another workload is what is compared."""
        return (GPU_MODEL, GPU_COUNT) if self.by else (GPU_MODEL, GPU_COUNT, WORKLOAD)

    def add(self, base: list[JobRecord], new: list[JobRecord], extra: Params) -> None:
        """Match the cells of two sides. `extra` is put before the parameters of each finding."""
        # Two sweeps match whatever they are called. Names count only where a side has several.
        by_name = any(len({record.name for record in side}) > 1 for side in (base, new))
        sides: dict[Hashable, tuple[list[Cell], list[Cell]]] = {}
        for position, records in enumerate((base, new)):
            for cell in group_cells(records, pool=True):
                key = (cell.name if by_name else None, cell_identity(cell.params))
                sides.setdefault(key, ([], []))[position].append(cell)
        jobs = []
        for before, after in sides.values():
            shown = (after or before)[0]
            name = shown.name if by_name else (new or base)[0].name
            blank = Finding(verdict="untested", name=name, params=extra | shown.params)
            jobs.append(CellJobs(replace(blank, hardware=_hardware_text(after)), _jobs_in(before), _jobs_in(after)))
            self._add_cell(before, after, blank)
        self.gaps += failure_findings(jobs, extra)

    def shared_launches(self) -> int:
        """How many launches are on both sides. Their values must agree too, since two clusters reuse the same ids."""
        agrees: dict[Hashable, bool] = {}
        for pair in self.pairs:
            before = dict(zip(map(_launch_key, pair.base.records), pair.base.values, strict=True))
            for key, value in zip(map(_launch_key, pair.new.records), pair.new.values, strict=True):
                if key in before:
                    agrees[key] = agrees.get(key, True) and math.isclose(before[key], value, rel_tol=1e-12)
        return sum(agrees.values())

    def _add_cell(self, before: list[Cell], after: list[Cell], blank: Finding) -> None:
        def gap(verdict: Verdict, cells: list[Cell], detail: str) -> None:
            self.gaps.append(replace(blank, verdict=verdict, hardware=_hardware_text(cells), detail=detail))

        old, new = ([cell for cell in side if cell.launches] for side in (before, after))
        old_jobs, new_jobs = _jobs_in(before), _jobs_in(after)
        if not new and not any(map(has_failed, new_jobs)):
            gap("missing", after or before, shortfall(new_jobs) or "it was not run")
        if new and not old:
            gap("unmatched", new, f"in the baseline, {shortfall(old_jobs)}" if old_jobs else "not in the baseline")
        if not (old and new):
            return
        for base_cell, new_cell in _by_hardware(old, new):
            if base_cell and new_cell:
                self._add_metrics(base_cell, new_cell, blank)
            elif base_cell:
                gap("missing", [base_cell], "it did not succeed on this hardware")
            elif new_cell:
                gap("unmatched", [new_cell], "the baseline has no run on this hardware")

    def _add_metrics(self, base: Cell, new: Cell, blank: Finding) -> None:
        compared = Compared(self.by, base, new)
        differences = list(differences_between(base, new, compared))
        self.differences.update(differences)
        self.cells += 1
        was, now = str(base.hardware), str(new.hardware)
        hardware = f"{was} → {now}" if was and now and was != now else now or was
        blank = replace(blank, hardware=hardware, differs=[what for what, _, _ in differences])
        unlike = next((what for what in self.confounders if what in blank.differs), "")
        matched = self._matched_series(base, new)
        has_own = any(series.is_own for series, _ in matched) or bool(base.partial_metrics or new.partial_metrics)
        gating = {series for _, series in matched if self.metrics is not None or series.is_own or not has_own}
        has_direction = any(series.better for series in gating)
        if not gating and self.metrics is None:
            self.gaps.append(_with_nothing_to_compare(blank, base, new))
        printed = {series.base_key for series in new.series.values()}
        for before, after in matched:
            finding = _about(blank, before, after, gates=after in gating)
            if before.values and after.values:
                role = "main" if self.metrics is not None else _role(after, has_direction)
                place_matters = not compared.hardware and after.base_key.unit != "B"
                self.pairs.append(Pair(finding, before, after, role, place_matters, unlike))
            if finding.gates and (gap := _lacking_samples(finding, base, new, after.base_key in printed)):
                self.gaps.append(gap)

    def _matched_series(self, base: Cell, new: Cell) -> list[tuple[Series, Series]]:
        """Pair up each metric of either side, in the baseline's scale. A side that lacks one gets an empty series."""
        before, after = (
            {one.base_key: one for one in cell.series.values() if self.metrics is None or one.key.name in self.metrics}
            for cell in (base, new)
        )
        matched = []
        for key, series in (after | before).items():
            empty = Series(series.key, series.better, series.tool)
            matched.append((before.get(key, empty), after.get(key, empty).in_unit(series.key.unit)))
        return [sides for sides in matched if self.metrics is not None or not _is_floor(*sides)]


def _about(blank: Finding, before: Series, after: Series, gates: bool) -> Finding:
    """Start the finding for a metric. The new side decides which way is better, as older releases guessed wrongly."""
    is_overruled = bool(before.values and after.values) and before.better not in (None, after.better)
    return replace(
        blank,
        gates=gates,
        metric=after.key.name,
        step=after.key.step,
        labels=dict(after.key.labels),
        unit=after.key.unit,
        better=after.better,
        base_n=len(before.values),
        new_n=len(after.values),
        detail=f"the baseline took {before.better} to be better" if is_overruled else "",
    )


def _role(series: Series, cell_has_direction: bool) -> Role:
    if series.key.name.rpartition(".")[2] in DETAILS.get(series.tool or "", ()):
        return "detail"
    return "aside" if series.better is None and cell_has_direction else "main"


def _with_nothing_to_compare(blank: Finding, base: Cell, new: Cell) -> Finding:
    if base.partial_metrics and new.partial_metrics:
        return replace(blank, verdict="still_failing", gates=False, detail="its metrics are partial on both sides")
    if new.partial_metrics:
        return replace(blank, verdict="missing", detail="its metrics are partial")
    if base.partial_metrics:
        return replace(blank, verdict="unmatched", detail="in the baseline, its metrics are partial")
    return replace(blank, detail="it has no metrics")


def _lacking_samples(finding: Finding, base: Cell, new: Cell, was_printed: bool) -> Finding | None:
    if not finding.base_n:
        if finding.new_n:
            return replace(finding, verdict="unmatched", detail="the baseline has no such value")
        return replace(finding, detail="it is NaN")
    if not finding.new_n:
        is_partial = finding.metric in new.partial_metrics
        detail = "it is now partial" if is_partial else "it is now NaN" if was_printed else "the metric is gone"
        return replace(finding, verdict="missing", detail=detail)
    before, after = len(base.launches), len(new.launches)
    lost = Rise(before - finding.base_n, before, after - finding.new_n, after)
    return (
        replace(finding, verdict="missing", detail=f"launches with no sample: {lost}") if has_lost_more(lost) else None
    )


def _is_floor(*sides: Series) -> bool:
    is_memory = sides[0].key.name == "peak_memory" and not sides[0].is_own
    return is_memory and all(value < MEMORY_FLOOR_BYTES for series in sides for value in series.values)


def _launch_key(launch: JobRecord) -> Hashable:
    return launch.id, launch.name, launch.ended_at


def _jobs_in(cells: list[Cell]) -> list[JobRecord]:
    return [record for cell in cells for record in cell.records]


def _hardware_text(cells: list[Cell]) -> str:
    return ", ".join(str(cell.hardware) for cell in cells)


def _by_hardware(old: list[Cell], new: list[Cell]) -> Iterator[tuple[Cell | None, Cell | None]]:
    if len(old) == len(new) == 1:
        yield old[0], new[0]
        return
    partners = {cell.hardware: cell for cell in new}
    yield from [(cell, partners.pop(cell.hardware, None)) for cell in old]
    yield from ((None, cell) for cell in partners.values())
