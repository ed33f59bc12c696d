"""Pairing the cells and metrics of two sides, and listing what has no partner."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from benchfleet.analysis.cells import Cell, MetricKey, Series, group_cells, shortfall, text_pairs
from benchfleet.analysis.conditions import differences_between
from benchfleet.analysis.findings import Finding, Verdict
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import Params
from benchfleet_proto.units import MIB

MEMORY_FLOOR_BYTES = 32 * MIB
"""A step's peak memory is never below the keeper's size, which drifts by several percent from one sweep to the next."""


@dataclass(frozen=True)
class Pair:
    """A metric with values on both sides, in one unit."""

    finding: Finding
    base: list[float]
    new: list[float]
    is_only_evidence: bool
    """Its cell has no metric with a direction."""


@dataclass
class Matcher:
    metrics: set[str] | None
    """If given, just these are compared, and they all gate."""
    pairs: list[Pair] = field(default_factory=list)
    gaps: list[Finding] = field(default_factory=list)
    differences: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    cells: int = 0

    def add(self, base: list[JobRecord], new: list[JobRecord], extra: Params) -> None:
        """`extra` is put before the parameters of each finding."""
        # Two sweeps match whatever they are called. Names count only where a side has several.
        by_name = any(len({record.name for record in side}) > 1 for side in (base, new))
        sides: dict[Hashable, tuple[list[Cell], list[Cell]]] = {}
        for position, records in enumerate((base, new)):
            for cell in group_cells(records, pool=True):
                key = (cell.name if by_name else None, text_pairs(cell.params))
                sides.setdefault(key, ([], []))[position].append(cell)
        for before, after in sides.values():
            shown = (after or before)[0]
            name = shown.name if by_name else (new or base)[0].name
            self._add_cell(before, after, Finding(verdict="untested", name=name, params=extra | shown.params))

    def _add_cell(self, before: list[Cell], after: list[Cell], blank: Finding) -> None:
        def gap(verdict: Verdict, cells: list[Cell], detail: str) -> None:
            hardware = ", ".join(str(cell.hardware) for cell in cells)
            gates = verdict != "still_failing"
            self.gaps.append(replace(blank, verdict=verdict, gates=gates, hardware=hardware, detail=detail))

        old, new = ([cell for cell in side if cell.in_state("succeeded")] for side in (before, after))
        old_jobs, new_jobs = ([record for cell in side for record in cell.records] for side in (before, after))
        had_failed, has_failed = (any(job.state == "failed" for job in jobs) for jobs in (old_jobs, new_jobs))
        if has_failed:
            is_new = not had_failed or (bool(old) and not new)
            gap("newly_failing" if is_new else "still_failing", after, f"{shortfall(new_jobs)} of {len(new_jobs)}")
        elif not new:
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
        differences = list(differences_between(base, new))
        self.differences.update(differences)
        self.cells += 1
        was, now = str(base.hardware), str(new.hardware)
        hardware = f"{was} → {now}" if was and now and was != now else now or was
        blank = replace(blank, hardware=hardware, differs=[what for what, _, _ in differences])
        before, after = self._chosen(base), self._chosen(new)
        every = after | before
        if self.metrics is None:
            every = {key: series for key, series in every.items() if not _is_floor(series, after.get(key, series))}
        has_own = any(series.is_own for series in every.values())
        gating = {key for key, series in every.items() if self.metrics is not None or series.is_own or not has_own}
        has_direction = any((after.get(key) or before[key]).better or every[key].better for key in gating)
        if not every and self.metrics is None:
            self.gaps.append(replace(blank, detail="it has no metrics"))
        for key, series in every.items():
            old_values, new_values = (_values_in(series.key.unit, side.get(key)) for side in (before, after))
            finding = replace(
                blank,
                gates=key in gating,
                metric=key.name,
                step=key.step,
                labels=dict(key.labels),
                unit=series.key.unit,
                better=after.get(key, series).better or series.better,
                base_n=len(old_values),
                new_n=len(new_values),
            )
            if old_values and new_values:
                self.pairs.append(Pair(finding, old_values, new_values, self.metrics is not None or not has_direction))
            elif finding.gates and old_values:
                detail = "it is now NaN" if key in after else "the metric is gone"
                self.gaps.append(replace(finding, verdict="missing", detail=detail))
            elif finding.gates and new_values:
                self.gaps.append(replace(finding, verdict="unmatched", detail="the baseline has no such value"))
            elif finding.gates:
                self.gaps.append(replace(finding, detail="it is NaN"))

    def _chosen(self, cell: Cell) -> dict[MetricKey, Series]:
        # Late, as that package loads the parsers' heavy libraries.
        from benchfleet.metrics.values import SECONDS_IN

        chosen = [series for key, series in cell.series.items() if self.metrics is None or key.name in self.metrics]
        # Some tools pick the unit of a time to suit its size.
        timeless = {one.key._replace(unit="s") if one.key.unit in SECONDS_IN else one.key: one for one in chosen}
        return timeless if len(timeless) == len(chosen) else {series.key: series for series in chosen}


def _is_floor(*sides: Series) -> bool:
    is_memory = sides[0].key.name == "peak_memory" and not sides[0].is_own
    return is_memory and all(value < MEMORY_FLOOR_BYTES for series in sides for value in series.values)


def _values_in(unit: str, series: Series | None) -> list[float]:
    if series is None or series.key.unit == unit:
        return series.values if series else []
    from benchfleet.metrics.values import SECONDS_IN

    return [value * SECONDS_IN[series.key.unit] / SECONDS_IN[unit] for value in series.values]


def _by_hardware(old: list[Cell], new: list[Cell]) -> Iterator[tuple[Cell | None, Cell | None]]:
    if len(old) == len(new) == 1:
        yield old[0], new[0]
        return
    partners = {cell.hardware: cell for cell in new}
    yield from [(cell, partners.pop(cell.hardware, None)) for cell in old]
    yield from ((None, cell) for cell in partners.values())
