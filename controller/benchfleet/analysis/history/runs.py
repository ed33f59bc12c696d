"""Sorting jobs into runs, each of which is one night of a history, and putting the runs in order."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from benchfleet.analysis.filters import unix_time
from benchfleet.analysis.retries import with_retries_joined, with_sweeps
from benchfleet.text.wording import natural_order
from benchfleet_proto.record import JobRecord
from benchfleet_proto.samples import cell_identity
from benchfleet_proto.spec import param_text

NIGHT_KEYS = ("date", "day", "night", "nightly")
"""A parameter of imported logs that has one of these names, or whose values are dates, says which night each is of."""
_DATE = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_./]?(0[1-9]|1[0-2])[-_./]?(0[1-9]|[12]\d|3[01])(?!\d)")


@dataclass(eq=False)
class Run:
    """A submission with its retries and resumptions, or the part of one that belongs to one commit or one day."""

    jobs: list[JobRecord]
    at: str | None
    arrival: int = 0
    """Its place in time. The parts of one submission that ran several commits share it."""
    rank: tuple[object, ...] = ()
    """What orders runs of one time."""

    def fact(self, key: str) -> object:
        return next((job.environment[key] for job in self.jobs if key in job.environment), None)

    @property
    def commit(self) -> str | None:
        return str(self.fact("git_commit") or "") or None


def runs_of(records: Iterable[JobRecord]) -> list[Run]:
    """The runs of one name: in the order of their commits where that is known, and otherwise of time."""
    submissions: dict[int, list[JobRecord]] = {}
    for record in with_sweeps(records):
        submissions.setdefault(record.submission, []).append(record)
    runs: list[Run] = []
    for jobs in (part for same_id in submissions.values() for part in _by_cluster(same_id)):
        if jobs[0].imported_from:
            runs += _imported(jobs, is_alone=len(submissions) == 1)
        else:
            at = jobs[0].submitted_at or min(filter(None, (job.ended_at for job in jobs)), default=None)
            runs.append(Run(with_retries_joined(jobs), at))
    times = {run: unix_time(run.at) for run in runs}
    is_timed = None not in times.values()
    runs.sort(key=lambda run: (times[run] if is_timed else 0, run.rank, run.jobs[0].submission))
    runs = _with_resumptions_joined(runs)
    for arrival, run in enumerate(runs):
        run.arrival = arrival
    return _in_commit_order(list(_by_revision(runs)))


def _by_cluster(jobs: list[JobRecord]) -> Iterator[list[JobRecord]]:
    """Split jobs that share a submission's id by chance, as when CI starts a new cluster each night."""
    is_unknown = jobs[0].submission == 0
    if not is_unknown and len({job.id for job in jobs}) == len(jobs):
        yield jobs
        return
    part: dict[Hashable, JobRecord] = {}
    for job in sorted(jobs, key=lambda job: job.submitted_at or job.ended_at or ""):
        key = _launch(job) if is_unknown and job.retry_of is None else job.id
        if key in part:
            yield list(part.values())
            part = {}
        part[key] = job
    yield list(part.values())


def _launch(job: JobRecord) -> Hashable:
    return cell_identity(job.params), job.repeat


def _imported(jobs: list[JobRecord], is_alone: bool) -> list[Run]:
    """Split an import into nights: by a parameter, by a date in the files' paths, or by the day that each was written.

    If all that leaves a whole history as one night, each of a cell's logs is a night, in the order of their names.
    """
    key = _night_key(jobs)
    dates = [_date_in(param_text(job.params[key]) if key else job.imported_from or "") for job in jobs]
    if key:
        marks = [param_text(job.params[key]) for job in jobs]
        jobs = [without_params(job, [key]) for job in jobs]
    elif all(dates) and len(set(dates)) > 1:
        marks = [date or "" for date in dates]
    else:
        marks, dates = [(job.ended_at or "")[:10] for job in jobs], [None] * len(jobs)
        if is_alone and len(set(marks)) == 1:
            jobs = sorted(jobs, key=lambda job: natural_order(job.imported_from or ""))
            seen: Counter[Hashable] = Counter()
            for at, job in enumerate(jobs):
                seen[cell := cell_identity(job.params)] += 1
                marks[at] = str(seen[cell])
    began = min(filter(None, (job.ended_at for job in jobs)), default=None)
    runs: dict[str, Run] = {}
    for job, mark, date in zip(jobs, marks, dates, strict=True):
        when = date or (job.ended_at if _DATE.fullmatch(mark) else began)
        runs.setdefault(mark, Run([], when, rank=natural_order(mark))).jobs.append(job)
    return list(runs.values())


def _night_key(jobs: list[JobRecord]) -> str | None:
    for key in jobs[0].params:
        if all(key in job.params for job in jobs):
            values = {param_text(job.params[key]) for job in jobs}
            if key.lower() in NIGHT_KEYS or all(map(_DATE.match, values)):
                return key
    return None


def _date_in(text: str) -> str | None:
    dates = _DATE.findall(text)
    return "-".join(dates[-1]) if dates else None


def without_params(job: JobRecord, keys: Sequence[str]) -> JobRecord:
    return replace(job, params={key: value for key, value in job.params.items() if key not in keys})


def _with_resumptions_joined(runs: list[Run]) -> list[Run]:
    joined: list[Run] = []
    for run in runs:
        if joined and _resumes(run, joined[-1]):
            again = set(map(_launch, run.jobs))
            joined[-1].jobs = [job for job in joined[-1].jobs if _launch(job) not in again] + run.jobs
        else:
            joined.append(run)
    return joined


def _resumes(run: Run, earlier: Run) -> bool:
    """Whether a run finishes an earlier one: it repeats nothing that succeeded, and takes up what that one left."""
    if run.jobs[0].imported_from or earlier.jobs[0].imported_from:
        return False
    is_whole = all(job.state == "succeeded" for job in earlier.jobs)
    if is_whole and any(job.repeat == 1 for job in run.jobs):
        return False
    done = {_launch(job) for job in earlier.jobs if job.state == "succeeded"}
    launches = set(map(_launch, run.jobs))
    if not done or not done.isdisjoint(launches) or len({run.commit, earlier.commit} - {None}) > 1:
        return False
    return not {cell_identity(job.params) for job in run.jobs}.isdisjoint(
        cell_identity(job.params) for job in earlier.jobs
    )


def _revision_keys(job: JobRecord) -> list[str]:
    """The parameters that choose the job's commit."""
    commit, written = str(job.environment.get("git_commit", "")), str(job.environment.get("git_rev", ""))
    if not commit:
        return []
    return [key for key, value in job.params.items() if f"${{{key}}}" in written or _is_id_of(commit, value)]


def _is_id_of(commit: str, value: object) -> bool:
    return len(str(value)) >= 7 and commit.startswith(str(value))


def _by_revision(runs: list[Run]) -> Iterator[Run]:
    """Take the parameters that choose the commit out of the cells, and make each commit of a submission a run.

    Otherwise `--set rev=$COMMIT` would start a new series each night. Branches that are followed side by side stay
    cells of their own.
    """
    keys = sorted({key for run in runs for job in run.jobs for key in _revision_keys(job)})
    if not keys:
        yield from runs
        return
    parts: list[dict[str, list[JobRecord]]] = [{} for _ in runs]
    for run, by_revision in zip(runs, parts, strict=True):
        for job in run.jobs:
            by_revision.setdefault(" ".join(param_text(job.params.get(key, "")) for key in keys), []).append(job)
    branches = _branches(parts)
    for run, by_revision in zip(runs, parts, strict=True):
        if followed := [job for revision in by_revision if revision in branches for job in by_revision[revision]]:
            yield Run(followed, run.at, run.arrival)
        for revision, jobs in by_revision.items():
            if revision not in branches:
                yield Run([without_params(job, keys) for job in jobs], run.at, run.arrival)


def _branches(parts: list[dict[str, list[JobRecord]]]) -> set[str]:
    """The revisions that are followed side by side: several that move, or the same few in run after run."""
    commits: dict[str, set[str | None]] = {}
    for by_revision in parts:
        for revision, jobs in by_revision.items():
            commits.setdefault(revision, set()).add(Run(jobs, None).commit)
    moving = {revision for revision, seen in commits.items() if len(seen - {None}) > 1}
    together = Counter(frozenset(by_revision) for by_revision in parts if len(by_revision) > 1)
    found = {revision for revisions, count in together.items() if count > 1 for revision in revisions}
    found |= moving if len(moving) > 1 else set()
    return {name for name in found if not any(_is_id_of(commit or "", name) for commit in commits[name])}


def _in_commit_order(runs: list[Run]) -> list[Run]:
    """Sort the runs whose commits have an order among themselves. The others keep their places.

    A commit's depth follows its ancestry whatever the clocks said, but a shallow clone does not know it.
    """
    places = [at for at, run in enumerate(runs) if isinstance(run.fact("git_time"), int)]
    has_depth = all(isinstance(runs[at].fact("git_depth"), int) for at in places)

    def order(run: Run) -> tuple[object, ...]:
        return (run.fact("git_depth") if has_depth else 0), run.fact("git_time")

    for at, run in zip(places, sorted((runs[at] for at in places), key=order), strict=True):
        runs[at] = run
    return runs
