"""Asking the controller to read jobs' logs again, a page at a time."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from benchfleet.client.channel import Channel
from benchfleet.client.waiting import MAX_RANGES_IN_REQUEST
from benchfleet.jobfile import load_job
from benchfleet.jobfile.formats import read_document
from benchfleet.jobfile.keys import JOB
from benchfleet.jobfile.problems import KeyProblem
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import MetricPattern

PAGE_PATIENCE_SECONDS = 3600.0
"""A page holds at least one job, whose logs may be gigabytes long."""


class ReparseSummary(msgspec.Struct, kw_only=True):
    changed: int = 0
    """How many jobs have other metrics, or another state."""
    unchanged: int = 0
    skipped: int = 0
    """How many could not be read again, and are as they were."""
    notes: dict[str, list[api.IdRange]] = {}
    """What there is to say of some jobs, such as why they were skipped, with their ids."""

    def count(self, job: api.Reparsing) -> None:
        setattr(self, job.outcome, getattr(self, job.outcome) + 1)
        if job.note:
            ids = self.notes.setdefault(f"skipped, as {job.note}" if job.outcome == "skipped" else job.note, [])
            ranges.extend(ids, job.record.id)


def patterns_in(source: str | Path | Mapping[str, object]) -> dict[str, MetricPattern]:
    """A job file's `[metrics]`. It needs no command, and its globs and files need not be there any more."""
    try:
        document = source if isinstance(source, Mapping) else read_document(Path(os.path.expanduser(source)))
        metrics = JOB.read(document, ()).get("metrics") and document["metrics"]  # type: ignore[index]
        return load_job({"command": "true", "metrics": metrics or {}}).metrics
    except (InputError, KeyProblem) as problem:
        raise InputError(str(problem) if isinstance(source, Mapping) else f"{source}: {problem}") from None


async def reparse(
    channel: Channel,
    wanted: list[api.IdRange],
    patterns: dict[str, MetricPattern] | None,
    dry_run: bool,
    on_job: Callable[[api.Reparsing], None],
) -> ReparseSummary:
    summary, after = ReparseSummary(), 0
    for start in range(0, len(wanted), MAX_RANGES_IN_REQUEST):
        part = wanted[start : start + MAX_RANGES_IN_REQUEST]
        while after < part[-1][1]:
            request = api.Reparse(key=os.urandom(16).hex(), ranges=part, after=after, metrics=patterns, dry_run=dry_run)
            page = await channel.call(request, api.ReparsePage, PAGE_PATIENCE_SECONDS)
            for job in page.jobs:
                summary.count(job)
                on_job(job)
            after = page.jobs[-1].record.id if page.jobs else part[-1][1]
    return summary
