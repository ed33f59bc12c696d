"""The tables of `results`, which `run` also prints."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchfleet.analysis import dimensions
from benchfleet.analysis.cells import Cell, Series, shortfall
from benchfleet.analysis.conditions import core_counts, disturbances_of
from benchfleet.analysis.dimensions import HARDWARE, SUBMISSION, Dimension, KeyColumns, Tags
from benchfleet.analysis.pair_blame import Blame
from benchfleet.analysis.retries import count_retried, retry_causes
from benchfleet.analysis.stragglers import Straggler, find_slow_levels, find_stragglers
from benchfleet.analysis.tables import Table, clipped, metric_title, quantity
from benchfleet.text.terminal import terminal_width
from benchfleet.text.wording import counted, first_few
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import param_text

MAX_METRIC_COLUMNS = 12
MAX_PIVOT_COLUMNS = 256
MAX_STRAGGLERS_NAMED = 20
MAX_METRICS_NAMED = 3
PAGE_WIDTH = 160
"""The width of a table when the output is not a terminal."""


class Entry(NamedTuple):
    """One metric of a cell, or a cell that has none."""

    cell: Cell
    series: Series | None
    tags: Tags

    @property
    def title(self) -> str:
        return metric_title(self.series.key.name, self.series.key.step, self.series.key.unit) if self.series else ""


def entries_of(cells: Sequence[Cell], every_metric: bool = False) -> list[Entry]:
    no_series: list[Series | None] = [None]
    return [
        Entry(cell, series, dimensions.tags_of(cell, series))
        for cell in cells
        for series in (cell.series.values() if every_metric else cell.main_series) or no_series
    ]


def page_width() -> int:
    return terminal_width() or PAGE_WIDTH


def results_table(entries: list[Entry], width: int, long: bool = False) -> Table:
    """Tabulate with a row for each cell and a column for each metric or, past `width`, a row for each metric."""
    shown = dimensions.columns([entry.tags for entry in entries])
    # Labels that tell no two metrics of a cell apart only repeat its parameters.
    if len({(entry.cell, entry.title) for entry in entries}) == len(entries):
        shown = [at for at in shown if at.kind != "label"]
    titles = list(dict.fromkeys(entry.title for entry in entries if entry.series))
    if long or len(titles) > MAX_METRIC_COLUMNS:
        return _long(entries, shown)
    wide = _wide(entries, shown, titles)
    # Remarks stand last, so they may wrap.
    if Table(wide.header[:-1], [row[:-1] for row in wide.rows]).width <= width:
        return wide
    return min(wide, _long(entries, shown), key=lambda table: table.width)


def pivot_table(entries: list[Entry], key: str, plain: bool = False) -> Table:
    """Tabulate with a column for each value of `key`. With `plain`, cells are bare medians with every digit."""
    tags = [entry.tags for entry in entries]
    pivot = dimensions.find_dimension(key, tags)
    values = list(dict.fromkeys(row.get(pivot, "") for row in tags))
    if len(values) > MAX_PIVOT_COLUMNS:
        raise InputError(f"{key} has {len(values)} values, and a pivot takes {MAX_PIVOT_COLUMNS}; use --param")
    needed = [at for at in dimensions.axes(tags, pivot) if at != pivot]
    # Hardware that follows from the column is said in its title; otherwise it must have rows of its own.
    in_title = HARDWARE not in dimensions.distinguishing(tags, [pivot, HARDWARE])
    varies = bool(dimensions.distinguishing(tags, [HARDWARE]))
    shown = needed + [HARDWARE] * (HARDWARE not in (*needed, pivot) and (not in_title or (plain and not varies)))
    keys = KeyColumns(tags, shown, whole=plain)
    grid: dict[tuple[str, ...], dict[str, str]] = {}
    for entry in entries:
        if series := entry.series:
            text = ("" if series.median is None else repr(series.median)) if plain else _summary(series)
            grid.setdefault((*keys.of(entry.tags), entry.title), {})[entry.tags.get(pivot, "")] = text
    for entry in entries:
        if not entry.series and not plain:
            own = keys.of(entry.tags)
            rows = [row for at, row in grid.items() if all(a in ("", b) for a, b in zip(own, at, strict=False))]
            for row in rows or [grid.setdefault((*own, ""), {})]:
                row.setdefault(entry.tags.get(pivot, ""), shortfall(entry.cell.records))
    short, hardware = dimensions.short_texts(values), {row.get(pivot, ""): row[HARDWARE] for row in tags}
    marked = in_title and varies and pivot != HARDWARE
    header = [f"{pivot.key}={short[value]}" + f" on {hardware[value]}" * marked for value in values]
    body = [[*at, *(row.get(value, "") for value in values)] for at, row in grid.items()]
    cells = list(dict.fromkeys(entry.cell for entry in entries))
    launches = [launch for cell in cells for launch in cell.launches]
    notes = [f"of {len(launches)} launches: {remarks}"] if (remarks := ", ".join(_launch_remarks(cells))) else []
    return Table([*keys.header, "METRIC", *header], body, _caption(entries), notes)


def csv_rows(entries: list[Entry]) -> Iterator[list[object]]:
    """The CSV's header and rows. Every parameter and label has a column, and numbers keep every digit."""
    fixed = ["gpu_model", "simulated", "metric", "step", "unit", "better", "n", "median", "mean", "stdev", "min", "max"]
    keys = [at for at in dimensions.keys_of(entry.tags for entry in entries) if at.kind != "job"]
    keys.sort(key=lambda at: at.kind == "label")
    fixed += ["failed", "launches", "retried", "retry_causes", "disturbances"]
    yield ["name", "submission", *dimensions.csv_titles(keys, ["name", "submission", *fixed]), *fixed]
    counts = {cell: _csv_counts(cell) for cell in dict.fromkeys(entry.cell for entry in entries)}
    for cell, series, tags in entries:
        numbers: list[object] = [None, None, None, None, 0, None, None, None, None, None]
        if series:
            numbers = [series.key.name, series.key.step, series.key.unit, series.better, len(series.values)]
            numbers += [series.median, series.mean, series.stdev]
            numbers += [min(series.values, default=None), max(series.values, default=None)]
        place = [cell.hardware.model, cell.hardware.simulated]
        yield [cell.name, cell.submission, *map(tags.get, keys), *place, *numbers, *counts[cell]]


def straggler_lines(cells: Sequence[Cell]) -> list[str]:
    """One line for each GPU, node or switch that lags its peers, naming the metric in which it lags most."""
    places: dict[tuple[int | None, str], list[Straggler]] = {}
    for straggler in find_stragglers(cells):
        places.setdefault((straggler.cell.submission, straggler.place), []).append(straggler)
    several = len({cell.submission for cell in cells}) > 1
    lines = []
    for worst, *others in list(places.values())[:MAX_STRAGGLERS_NAMED]:
        key, cell = worst.series.key, worst.cell
        params = [(name, param_text(value)) for name, value in cell.params.items() if name not in ("node", "gpu")]
        what = " ".join([key.name, *(f"{name}={value}" for name, value in [*params, *key.labels])])
        values = f"{quantity(worst.series.median)} against {quantity(worst.peer_median)} {key.unit}".rstrip()
        if worst.pairs:
            values += f", in {counted(len(worst.pairs), 'pair')}" if worst.is_switch else ", with its best partner"
        where = f", on {cell.hardware}" * bool(cell.hardware.gpus) + f", in @{cell.submission}" * several
        more = f"; it is also behind in {len(others)} more" if others else ""
        detail = f", in @{cell.submission}" * several if worst.failure else f" in {clipped(what)} ({values}{where})"
        lines.append(f"straggler: {worst}{detail}{more}")
    rest = len(places) - len(lines)
    lines += [f"and {rest} more stragglers; `results --json` marks them all"] * bool(rest)
    levels = {blame.place: (blame, series) for blame, series in find_slow_levels(cells)}
    return lines + [level_line(blame, series.key.name, series.key.unit) for blame, series in levels.values()]


def level_line(blame: Blame, metric: str, unit: str) -> str:
    values = f"{quantity(blame.value)} against {quantity(blame.usual)} {unit}".rstrip()
    return (
        f"pairs across {blame.place or 'the top of the network'} are {abs(blame.value / blame.usual - 1):.0%} worse in "
        f"{clipped(metric)} than nearer pairs ({values}); the switches there are slow, or oversubscribed by design"
    )


def _csv_counts(cell: Cell) -> list[object]:
    launches = cell.launches
    causes = [", ".join(_each_with_count(counts)) for counts in (retry_causes(launches), disturbances_of(launches))]
    return [len(cell.in_state("failed")), len(launches), count_retried(launches), *causes]


def _wide(entries: list[Entry], shown: list[Dimension], titles: list[str]) -> Table:
    keys = KeyColumns([entry.tags for entry in entries], shown)
    grouped: dict[tuple[Cell, tuple[str, ...]], dict[str, Series]] = {}
    for entry in entries:
        found = grouped.setdefault((entry.cell, keys.of(entry.tags)), {})
        if entry.series:
            found[entry.title] = entry.series
    dated = SUBMISSION in shown
    remarks = {cell: _remarks(cell) for cell in dict.fromkeys(cell for cell, _ in grouped)}
    rows = []
    for (cell, at), found in grouped.items():
        counts = sorted({len(series.values) for series in found.values()} or {0})
        runs = f"{counts[0]}-{counts[-1]}" if len(counts) > 1 else str(counts[0])
        values = [_summary(found[title]) if title in found else "" for title in titles]
        rows.append([*map(clipped, at), _ended(cell) * dated, runs, *values, remarks[cell]])
    return Table([*keys.header, "ENDED", "N", *titles, "NOTES"], rows, _caption(entries))


def _long(entries: list[Entry], shown: list[Dimension]) -> Table:
    keys, dated = KeyColumns([entry.tags for entry in entries], shown), SUBMISSION in shown
    rows, previous = [], None
    for entry in entries:
        numbers = ["0", "", "", "", ""]
        if (series := entry.series) is not None:
            unit, values = series.key.unit, series.values
            ends = [quantity(end(values), unit) if len(values) > 1 else "" for end in (min, max)]
            numbers = [str(len(values)), quantity(series.median, unit), _spread(series), *ends]
        remarks = _remarks(entry.cell) if entry.cell is not previous else ""
        rows.append([*map(clipped, keys.of(entry.tags)), _ended(entry.cell) * dated, entry.title, *numbers, remarks])
        previous = entry.cell
    header = [*keys.header, "ENDED", "METRIC", "N", "MEDIAN", "SPREAD", "MIN", "MAX", "NOTES"]
    return Table(header, rows, _caption(entries))


def _caption(entries: list[Entry]) -> str:
    return dimensions.tags_text(dimensions.constants([entry.tags for entry in entries]))


def _summary(series: Series) -> str:
    return f"{quantity(series.median, series.key.unit)} {_spread(series)}".rstrip()


def _spread(series: Series) -> str:
    return "" if (spread := series.spread) is None else f"±{spread:.1%}"


def _ended(cell: Cell) -> str:
    return max(record.ended_at or "" for record in cell.records)[:16].replace("T", " ")


def _remarks(cell: Cell) -> str:
    return ", ".join(filter(None, [shortfall(cell.records), *_launch_remarks([cell])]))


def _launch_remarks(cells: list[Cell]) -> Iterator[str]:
    """Notes on what the values do not show: retries, lost samples, disturbances and differing core counts."""
    launches = [launch for cell in cells for launch in cell.launches]
    if retried := count_retried(launches):
        yield f"{retried} retried ({', '.join(retry_causes(launches))})"
    lost = Counter[str]()
    for cell in cells:
        lost.update(_lost_samples(cell))
    for count in sorted(set(lost.values()), reverse=True):
        names = [clipped(name) for name, times in lost.items() if times == count]
        yield f"no sample of {first_few(names, MAX_METRICS_NAMED)} in {count}"
    yield from _each_with_count(disturbances_of(launches))
    if unlike := next((counts for cell in cells if len(counts := core_counts(cell.launches)) > 1), None):
        yield f"ran on {' or '.join(sorted(unlike, key=lambda count: (len(count), count)))} cores"


def _lost_samples(cell: Cell) -> Counter[str]:
    """For each metric, how many of the launches gave no sample of it."""
    lost = cell.partial_metrics.copy()
    for series in cell.main_series:
        lost[series.key.name] = max(lost[series.key.name], len(cell.launches) - len(series.values))
    return +lost


def _each_with_count(counts: Counter[str]) -> list[str]:
    return [f"{name} in {count}" for name, count in counts.items()]
