"""Reading `endpoint`'s own results as job records, so that `compare` and `results` take them with no cluster."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchfleet.endpoint.datasets.files import BadRow, JsonValues, read_pieces
from benchfleet.endpoint.output.saved import summaries_under
from benchfleet.endpoint.output.text import metrics_of
from benchfleet.endpoint.records import Level
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord

_START_OF_A_LEVEL = re.compile(r'\s*\{\s*"version":\s*\d+,\s*"name":\s*"[^"]*",\s*"concurrency"')


def holds_levels(path: Path) -> bool:
    """Whether this is a folder, or a file that starts as a summary.json and `endpoint --json` do."""
    with contextlib.suppress(OSError, BadRow, InputError):
        return path.is_dir() or (path.is_file() and bool(_START_OF_A_LEVEL.match(next(read_pieces(path)))))
    return False


def read_as_jobs(path: Path) -> list[JobRecord]:
    """A job for each run in a folder or a file. Runs of one name are repeats."""
    runs: dict[object, list[Level]] = {}
    seen: Counter[object] = Counter()
    for file in sorted(summaries_under(path)) if path.is_dir() else [path]:
        for level in _levels_in(file):
            # Runs that were appended to one file may have the same seed, but no run has a level twice.
            run = file.parent.parent, level.name, level.settings.seed, level.settings.workload
            seen[run, level.label] += 1
            if level.complete:
                runs.setdefault((run, seen[run, level.label]), []).append(level)
    if not runs:
        raise InputError(f"{path} holds no finished level of `benchfleet endpoint`; for jobs, name a file of --json")
    return [_as_job(number, levels) for number, levels in enumerate(runs.values(), start=1)]


def _levels_in(file: Path) -> Iterator[Level]:
    line = 1
    try:
        for line, value in JsonValues(read_pieces(file), in_array=False):  # noqa: B007
            yield msgspec.convert(value, Level)
    except BadRow as error:
        raise InputError(f"{file}, line {error.line or line}: {error}") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{file}, line {line}: not a level of `benchfleet endpoint` ({error})") from None


def _as_job(number: int, levels: list[Level]) -> JobRecord:
    name, digest = levels[0].name, levels[0].settings.workload
    levels = sorted(levels, key=lambda level: level.load)
    return JobRecord(
        id=number,
        submission=0,
        name=name,
        owner="",
        state="succeeded" if any(level.succeeded for level in levels) else "failed",
        ended_at=max(level.started_at for level in levels),
        metrics=[metric for level in levels if level.succeeded for metric in metrics_of(level)],
        environment={f"workload.{name}": digest} if digest else {},
    )
