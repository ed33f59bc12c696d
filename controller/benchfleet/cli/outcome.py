"""How `run` and `wait` end: results, failures by cause, and the exit status."""

from collections import Counter
from collections.abc import Sequence

from benchfleet import ranges
from benchfleet.job_text import failure_of, headline, params_text
from benchfleet.terminal import print_json, say
from benchfleet_proto.record import JobRecord

MAX_TABLE_ROWS = 200
MAX_RANGES_SHOWN = 8


def report(records: Sequence[JobRecord], as_json: bool) -> int:
    if as_json:
        for record in records:
            print_json(record)
    if len(records) == 1:
        _report_one(records[0])
    else:
        if not as_json:
            _print_results(records)
        _report_failures(records)
        states = Counter(record.state for record in records)
        say(f"{len(records)} jobs: " + ", ".join(f"{count} {state}" for state, count in states.most_common()))
    return int(any(record.state != "succeeded" for record in records))


def _report_one(record: JobRecord) -> None:
    for warning in record.warnings:
        say(f"job {record.id}  warning: {warning}")
    separator = "   " if record.state == "succeeded" else ": "
    say(f"job {record.id}  {record.state}{separator}{headline(record)}".rstrip())
    _advise(record)
    if failure_of(record) and record.reason:
        say(f"  not retried: {record.reason.text}")


def _advise(record: JobRecord) -> None:
    if diagnosis := failure_of(record):
        for line in diagnosis.advice.splitlines():
            say(f"  {line}")


def _print_results(records: Sequence[JobRecord]) -> None:
    from benchfleet.analysis import results_view
    from benchfleet.analysis.cells import group_cells, is_resumed

    cells = group_cells(records, pool=is_resumed(list(records)))
    if not any(cell.series for cell in cells):
        return
    entries = results_view.entries_of(cells[:MAX_TABLE_ROWS])
    table = results_view.results_table(entries, results_view.page_width())
    if len(table.rows) > MAX_TABLE_ROWS or len(cells) > MAX_TABLE_ROWS:
        del table.rows[MAX_TABLE_ROWS:]
        submissions = list(dict.fromkeys(f"@{record.submission}" for record in records))[:MAX_RANGES_SHOWN]
        table.notes.append(f"the first {MAX_TABLE_ROWS} rows; `benchfleet results {' '.join(submissions)}` has all")
    table.notes += results_view.straggler_lines(cells)
    print(table.text(), flush=True)


def _report_failures(records: Sequence[JobRecord]) -> None:
    by_cause: dict[str, list[JobRecord]] = {}
    for record in records:
        if record.state == "failed":
            diagnosis = failure_of(record)
            cause = diagnosis.category if diagnosis else record.reason.code if record.reason else ""
            by_cause.setdefault(cause, []).append(record)
    for cause, failed in sorted(by_cause.items(), key=lambda item: -len(item[1])):
        ids = ranges.ranges_of(record.id for record in failed)
        more = ",..." if len(ids) > MAX_RANGES_SHOWN else ""
        say(f"{len(failed)} failed with {cause}: job {ranges.format_ranges(ids[:MAX_RANGES_SHOWN])}{more}")
        first = failed[0]
        say(f"  job {first.id} {params_text(first.params)}".rstrip() + f": {headline(first)}")
        _advise(first)
