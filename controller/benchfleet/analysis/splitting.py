"""Rewriting records so that they match: without ignored keys, or as the sides of a comparison within one sweep."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from benchfleet.analysis.dimensions import distinguishing, keys_of, no_such
from benchfleet.analysis.filters import is_value
from benchfleet.job_text import is_field, table_names
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord, Metric
from benchfleet_proto.spec import param_text


def known_keys(records: Sequence[JobRecord]) -> list[str]:
    labels = keys_of(metric.labels for record in records for metric in record.metrics)
    return [*keys_of(record.params for record in records), *labels]


def without(records: Iterable[JobRecord], params: Collection[str], labels: Collection[str]) -> list[JobRecord]:
    def stripped(metric: Metric) -> Metric:
        return replace(metric, labels={key: value for key, value in metric.labels.items() if key not in labels})

    return [
        replace(
            record,
            params={key: value for key, value in record.params.items() if key not in params},
            metrics=list(map(stripped, record.metrics)),
        )
        for record in records
    ]


def split(records: list[JobRecord], by: str, base: str) -> tuple[list[JobRecord], dict[str, list[JobRecord]]]:
    """The baseline, and the records for each other value of `by`: a parameter, a label, or `step`."""
    if any(by in record.params for record in records):
        sides = _by_param(records, by)
    elif by in known_keys(records) or by == "step":
        sides = _by_label(records, by)
    else:
        raise no_such("parameter or label", by, known_keys(records))
    chosen = [base] if base in sides else [value for value in sides if is_value(value, [base])]
    if len(chosen) != 1:
        raise no_such(f"single {by} that is", base, sides)
    baseline = sides.pop(chosen[0])
    if not sides:
        raise InputError(f"every job has {by}={chosen[0]}, so there is nothing to compare it with")
    return baseline, sides


def _by_param(records: list[JobRecord], by: str) -> dict[str, list[JobRecord]]:
    rows = [{key: param_text(value) for key, value in record.params.items()} for record in records]
    keys, tables = keys_of(rows), table_names(pair for row in rows for pair in row.items())
    free = distinguishing(rows, sorted(keys, key=lambda key: (key != by, is_field(key, tables))))
    # A table's fields, and what `set` adds, change with the parameter, and would keep every cell from matching.
    following = [key for key in keys if key not in free and distinguishing(rows, [key])]
    sides: dict[str, list[JobRecord]] = {}
    for row, record in zip(rows, without(records, {by, *following}, _job_wide_labels(records)), strict=True):
        dropped = {f"parameter {key}": row.get(key) or "none" for key in following if not is_field(key, tables & {by})}
        if by in row:
            sides.setdefault(row[by], []).append(replace(record, environment=record.environment | dropped))
    return sides


def _job_wide_labels(records: list[JobRecord]) -> set[str]:
    """Labels that differ between jobs, but never tell a job's rows apart: tools echo parameters, by other names."""
    inner: set[str] = set()
    across: dict[str, list[dict[str, str]]] = {}
    for record in records:
        by_name: dict[str, list[dict[str, str]]] = {}
        for metric in record.metrics:
            by_name.setdefault(metric.name, []).append(metric.labels)
            across.setdefault(metric.name, []).append(metric.labels)
        inner.update(key for rows in by_name.values() if len(rows) > 1 for key in _varying(rows))
    return {key for rows in across.values() for key in _varying(rows)} - inner


def _varying(rows: list[dict[str, str]]) -> list[str]:
    return [key for key in keys_of(rows) if any(row.get(key) != rows[0].get(key) for row in rows)]


def _by_label(records: list[JobRecord], by: str) -> dict[str, list[JobRecord]]:
    is_step = by not in known_keys(records)
    sides: dict[str, list[JobRecord]] = {}
    succeeded = [record for record in records if record.state == "succeeded"]
    has_own = any(metric.is_own for record in succeeded for metric in record.metrics)
    for record in succeeded:
        parts: dict[str, list[Metric]] = {}
        for metric in record.metrics:
            if (value := metric.step if is_step else metric.labels.get(by)) is not None:
                parts.setdefault(value, []).append(replace(metric, step=None) if is_step else metric)
        for value, metrics in parts.items():
            # Steps that only prepare or clean up are not candidates.
            if not has_own or any(metric.is_own for metric in metrics):
                sides.setdefault(value, []).extend(without([replace(record, metrics=metrics)], (), [by]))
    others = [record for record in records if record.state != "succeeded"]
    return {value: members + others for value, members in sides.items()}
