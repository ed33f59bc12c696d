"""The client for asyncio."""

import asyncio
import os
import shlex
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from msgspec.structs import replace

from benchfleet.client import team, waiting
from benchfleet.client.channel import LARGE_REQUEST_SECONDS, NO_ANSWER_SECONDS, list_jobs
from benchfleet.client.fleet_client import FleetClient
from benchfleet.client.following import Follower, Happening
from benchfleet.client.origin import current_origin
from benchfleet.client.selectors import Selector, ids_of, selector_words
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.changes import Change, Changed
from benchfleet_proto.deletions import DeletionPlan
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import JobSpec, Scalar
from benchfleet_proto.text import as_text
from benchfleet_proto.usage import Grouping, Usage

if TYPE_CHECKING:
    from benchfleet.analysis.history import History, Query
    from benchfleet.check.report import Report
    from benchfleet.client.artifacts import SavedArtifact
    from benchfleet.client.experimenting import Watch
    from benchfleet.client.importing import ImportSummary
    from benchfleet.client.reparsing import ReparseSummary
    from benchfleet.experiments.policy import Conclusion, Design
    from benchfleet.jobfile import JobSource

Rerun = Mapping[str, Scalar | Sequence[Scalar]]
"""Names the cells in which each key has its value, or one of its values."""


class AsyncClient(FleetClient):
    """A client of a cluster. With no server named here or in BENCHFLEET_SERVER, `submit` starts and uses a local one.

    Errors are `InputError` and `UnreachableError`. `notice` is told what a person would want to know while waiting.
    """

    async def submit(
        self, /, job: "JobSource | JobSpec", *, resume: bool = False, rerun: Rerun | None = None, **options: object
    ) -> api.Receipt:
        """Queue a job file (a path), its content (a dict) or a command (a list). Returns once the jobs are stored.

        `options` override the file: any of its top-level or `resources` keys, and `set`. With `resume`, earlier jobs
        of the same name and definition stand for their cells. `rerun` resumes too, but runs the cells that it names.
        """
        request = await self._with_source(await self._request(job, options, resume, rerun), job, options)
        await self._start_local_cluster()
        if request.spec.files:
            from benchfleet.client.shipping import upload

            await upload(self._channel, request.spec.shipped, _folder_of(job))
        return await self._submit(request)

    async def preview(
        self, /, job: "JobSource | JobSpec", *, resume: bool = False, rerun: Rerun | None = None, **options: object
    ) -> list[JobRecord]:
        """The new jobs that `submit` would make, with id 0. Only `each`, a node's glob and resuming need a cluster."""
        from benchfleet.client.preview import preview_records

        request = replace(await self._request(job, options, resume, rerun), dry_run=True)
        request = await self._with_source(request, job, options)
        receipt = api.Receipt(submission=0, count=0)
        if request.resume or request.spec.resources.each:
            await self._start_local_cluster()
            receipt = await self._submit(request)
        return preview_records(request.spec, request.origin, receipt.pins, receipt.skipped)

    async def run(
        self, /, job: "JobSource | JobSpec", *, resume: bool = False, rerun: Rerun | None = None, **options: object
    ) -> list[JobRecord]:
        """Submit jobs, wait for them to end, and return their final records."""
        return await self.wait(await self.submit(job, resume=resume, rerun=rerun, **options))

    async def ab(
        self,
        /,
        job: "JobSource | JobSpec",
        *,
        by: str | None = None,
        base: Scalar | None = None,
        metric: str | Sequence[str] = (),
        threshold: float | None = None,
        ignore: str | Sequence[str] = (),
        seed: int | None = None,
        budget: int | str | None = None,
        resume: bool = False,
        watch: "Watch | None" = None,
        **options: object,
    ) -> "Conclusion":
        """Run pairs until each other value of `by` is shown to be worse than `base`, better or the same.

        `threshold` is a share, by default 0.02. `options` are those of `submit`. The findings are in `answer.lines`.
        """
        from benchfleet.experiments.ab.design import AbDesign

        design = AbDesign(by, base, metric, threshold, ignore, seed)
        return await self._experiment(job, design, options, budget, resume, watch)

    async def bisect(
        self,
        /,
        job: "JobSource | JobSpec",
        *,
        good: str,
        bad: str,
        metric: str | Sequence[str] = (),
        threshold: float | None = None,
        budget: int | str | None = None,
        resume: bool = False,
        watch: "Watch | None" = None,
        **options: object,
    ) -> "Conclusion":
        """Find the commit between `good` and `bad` that changed a metric, or made the job fail. 0.02 is 2%."""
        from benchfleet.experiments.bisect.design import Bisection, with_defaults

        design = Bisection(good, bad, metric, threshold)
        return await self._experiment(job, design, with_defaults(job, options), budget, resume, watch)

    async def tune(
        self,
        /,
        job: "JobSource | JobSpec",
        *,
        metric: str,
        require: str | Sequence[str] = (),
        better: str | None = None,
        seed: int = 0,
        budget: int | str | None = None,
        resume: bool = False,
        watch: "Watch | None" = None,
        **options: object,
    ) -> "Conclusion":
        """Search the job's matrix for the cell with the best `metric`, of those that meet `require`: `p99_ttft<500`."""
        from benchfleet.experiments.tune.design import Tuning

        return await self._experiment(job, Tuning(metric, require, better, seed), options, budget, resume, watch)

    async def check(
        self,
        on: str | Sequence[str] = (),
        *,
        on_drained: bool = False,
        drain: bool = False,
        accept: bool = False,
        wait: float | str = 60,
        python: str | None = None,
        image: str | None = None,
        setup: str | None = None,
        env: Mapping[str, str] = {},
    ) -> "Report":
        """Test the hardware of the nodes that `on` names, or of all. The options are like the command's flags."""
        from benchfleet.client.checking import Checker, patience_of

        options = {"on_drained": on_drained, "image": image, "setup": setup}
        variables = {**env, "CHECK_PYTHON": python} if python else env
        checker = Checker(
            self._channel, self.owner, self._notice, self.submit, self.drain, options, variables, patience_of(wait)
        )
        await self._start_local_cluster()
        return await checker.run(await self.nodes(), [on] if isinstance(on, str) else on, drain, accept)

    async def import_logs(self, folder: str | Path, *, name: str, pattern: str | Sequence[str]) -> "ImportSummary":
        """Make a finished job of each log whose name matches a pattern such as `{model}__fa{fa}.log`."""
        from benchfleet.client.importing import Importer

        importer = await asyncio.to_thread(Importer, folder, name, [pattern] if isinstance(pattern, str) else pattern)
        await self._start_local_cluster()
        return await importer.send(self._channel, self.owner)

    async def reparse(
        self,
        selector: Selector,
        job_file: str | Path | Mapping[str, object] | None = None,
        *,
        dry_run: bool = False,
        on_job: Callable[[api.Reparsing], None] = lambda job: None,
    ) -> "ReparseSummary":
        """Read finished jobs' logs again, with today's parsers and the `[metrics]` of a job file or a dict."""
        from benchfleet.client.reparsing import patterns_in, reparse

        patterns = None if job_file is None else patterns_in(job_file)
        wanted = await self._resolve((selector,), own_names_only=not dry_run)
        return await reparse(self._channel, wanted, patterns, dry_run, on_job)

    async def history(self, name: str, **query: "Unpack[Query]") -> "History":
        """What moved over the submissions of a name. Its `gate` holds the latest of them to the accepted levels.

        `query` takes `metrics`, `params`, `since`, `ignore` and `threshold`, which are like the command's flags.
        """
        return await self._history([name], [], query, None)

    async def accept(self, name: str, note: str = "", **query: "Unpack[Query]") -> "History":
        """Accept the present level of each series that `history` would return, and return that history."""
        return await self._history([name], [], query, note)

    async def artifacts(
        self, *selectors: Selector, folder: str | Path = "artifacts", attempt: int | None = None
    ) -> "list[SavedArtifact]":
        """Save each job's artifacts under `folder/ID`: by default those of its last attempt that has ended."""
        from benchfleet.client.artifacts import chosen_attempt, save_artifacts
        from benchfleet.text.job_text import kept_text

        saved: list[SavedArtifact] = []
        found = False
        async for record in waiting.records(self._channel, await self.resolve(*selectors), NO_ANSWER_SECONDS):
            if chosen := chosen_attempt(record, attempt):
                found = True
                saved += await save_artifacts(self._channel, record, chosen, Path(folder).expanduser())
                for kept in (kept for kept in chosen.kept if kept.uncollected):
                    self._notice(f"job {record.id} left {kept_text(kept)}")
        if attempt is not None and not found:
            raise InputError(f"no attempt {attempt} has ended there; `benchfleet show` lists a job's attempts")
        return saved

    async def wait(self, *selectors: Selector, timeout: float | None = None) -> list[JobRecord]:
        """Wait for jobs, through any restarts, and return their final records by id. May raise `TimeoutError`."""
        async with asyncio.timeout(timeout):
            return sorted([record async for record in self.as_finished(*selectors)], key=lambda record: record.id)

    async def as_finished(
        self, *selectors: Selector, on_progress: Callable[[api.Progress], None] | None = None
    ) -> AsyncIterator[JobRecord]:
        async for record in waiting.as_finished(
            self._channel, await self.resolve(*selectors, latest_only=True), on_progress
        ):
            yield record

    async def resolve(self, *selectors: Selector, latest_only: bool = False) -> list[api.IdRange]:
        """The ids that the selectors stand for now, as inclusive ranges.

        A name or a submission includes its retries. With `latest_only`, each stands in for the job that it repeats.
        """
        return await self._resolve(selectors, latest_only=latest_only)

    async def jobs(self, *selectors: Selector, recent: int | None = None) -> list[JobRecord]:
        """The records of the selected jobs as they stand. With no selector: every job, or the latest `recent`."""
        return [record async for record in self.iter_jobs(*selectors, recent=recent)]

    async def iter_jobs(
        self, *selectors: Selector, recent: int | None = None, name: str | None = None, since: str | None = None
    ) -> AsyncIterator[JobRecord]:
        """Yield what `jobs` returns, fetching one page of records at a time.

        With no selector, `name` gives the finished jobs of every submission of that name, and `since` starts at the
        first job that ended at that timestamp (as records write it) or later.
        """
        if selectors:
            records = waiting.records(self._channel, await self.resolve(*selectors), NO_ANSWER_SECONDS)
        else:
            records = list_jobs(self._channel, api.ListJobs(recent=recent, name=name, since=since))
        async for record in records:
            yield record

    async def show(self, job: Selector) -> JobRecord:
        number = job.id if isinstance(job, JobRecord) else job
        if isinstance(number, int) and 0 < number < 2**53:
            async for record in waiting.records(self._channel, [(number, number)], NO_ANSWER_SECONDS):
                return record
        wanted = await self.resolve(job, latest_only=True)
        if (count := ranges.count(wanted)) != 1:
            raise InputError(f"that names {count} jobs ({ranges.format_ranges(wanted[:5])}); give the id of one")
        async for record in waiting.records(self._channel, wanted, NO_ANSWER_SECONDS):
            return record
        raise waiting.lost_with_the_store(wanted[0][0])

    async def script(self, job: Selector, *, attempt: int | None = None, rank: int = 0) -> str:
        """A shell script that repeats the job's attempt by hand on its node. Secrets are in it only by name."""
        request = api.GetScript(job=(await self.show(job)).id, attempt=attempt, rank=rank)
        return os.fsdecode(await self._channel.call(request, bytes, LARGE_REQUEST_SECONDS))

    async def logs(
        self,
        job: Selector,
        *,
        attempt: int | None = None,
        rank: int = 0,
        step: str | None = None,
        tail: int | None = None,
    ) -> bytes:
        """What the job has printed so far: by default its last attempt, rank 0, every step.

        The step `setup` is the set-up of its workspace.
        """
        return b"".join([data async for data in self.iter_logs(job, attempt=attempt, rank=rank, step=step, tail=tail)])

    async def iter_logs(
        self,
        job: Selector,
        *,
        follow: bool = False,
        attempt: int | None = None,
        rank: int = 0,
        step: str | None = None,
        tail: int | None = None,
    ) -> AsyncIterator[bytes]:
        """Yield the log in pieces. `follow` goes on through retries until the job ends, or until `attempt` does."""
        if rank < 0 or (tail or 0) < 0 or (attempt is not None and attempt < 1):
            raise InputError("attempts count from 1, and rank and tail from 0")
        follower = Follower(self._channel, await self.show(job), rank, step, self._notice)
        pieces = follower.follow(attempt, attempt is not None, tail) if follow else follower.stored(attempt, tail)
        async for piece in pieces:
            if isinstance(piece, bytes) and piece:
                yield piece

    async def follow(self, job: Selector) -> AsyncIterator[Happening]:
        """Yield `Started`, the output as bytes and `Ended` for each attempt, and last the job's final record.

        While the job waits for a set-up, there are `SettingUp` and `SetupOutput` too.
        """
        async for happening in Follower(self._channel, await self.show(job), 0, None, self._notice).follow(
            1, False, None
        ):
            yield happening

    async def cancel(self, *selectors: Selector) -> list[api.IdRange]:
        """Cancel jobs, and return the ids that had not ended. Running ones take a moment to end: `wait` for them."""
        request = api.Cancel(ranges=await self._resolve(selectors, own_names_only=True), owner=self.owner)
        return await self._channel.call(request, list[api.IdRange], LARGE_REQUEST_SECONDS)

    async def pause(self, *selectors: Selector) -> Changed:
        """Keep jobs from starting until `unpause`. Running ones go on, and their retries wait."""
        return await team.change(self._channel, self.owner, selectors, Change(paused=True))

    async def unpause(self, *selectors: Selector) -> Changed:
        return await team.change(self._channel, self.owner, selectors, Change(paused=False))

    async def change(
        self, *selectors: Selector, priority: int | None = None, max_parallel: int | None = None
    ) -> Changed:
        """Give unfinished jobs another priority, or their whole sweep another `max_parallel`."""
        wanted = Change(priority=priority, max_parallel=max_parallel)
        return await team.change(self._channel, self.owner, selectors, wanted)

    async def usage(self, *, since: str | None = None, by: Grouping = "owner") -> list[Usage]:
        """GPU-hours for each owner, name or node, the most first. `since` is an age such as `30d`, or a date."""
        return await team.usage(self._channel, since, by)

    async def plan_deletion(self, *selectors: Selector, logs_only: bool = False) -> DeletionPlan:
        """What `delete` would remove. Raises `InputError` if a job has not ended."""
        from benchfleet.client.deleting import PLAN_PATIENCE_SECONDS

        request = api.PlanDeletion(selectors=list(selector_words(selectors)), owner=self.owner, logs_only=logs_only)
        return await self._channel.call(request, DeletionPlan, PLAN_PATIENCE_SECONDS)

    async def delete(self, what: Selector | DeletionPlan, *more: Selector, logs_only: bool = False) -> DeletionPlan:
        """Delete finished jobs for good, or only their logs and artifacts. It does not ask, and returns what went.

        Given a plan, it deletes what that lists, whatever its selectors have come to stand for since.
        """
        from benchfleet.client.deleting import carry_out

        if not isinstance(what, DeletionPlan):
            what = await self.plan_deletion(what, *more, logs_only=logs_only)
        elif more or logs_only > what.logs_only:
            raise InputError("a plan cannot be changed; give the selectors and `logs_only` to `plan_deletion`")
        await carry_out(self._channel, what, self.owner, self._notice)
        return what

    async def retry(self, job: Selector, *, all: bool = False) -> api.Receipt:
        """Queue finished jobs again, each as a new job of its sweep whose `retry_of` points to it.

        Of several jobs it takes those that did not succeed, unless they are named by id or `all` is set. A job whose
        retry has not ended gets no second one: the receipt has that retry in `reused`.
        """
        words = list(selector_words([job]))
        request = api.Retry(key=os.urandom(16).hex(), selectors=words, owner=self.owner, successes_too=all)
        return await self._channel.call(request, api.Receipt, LARGE_REQUEST_SECONDS)

    async def _resolve(
        self, selectors: tuple[Selector, ...], *, own_names_only: bool = False, latest_only: bool = False
    ) -> list[api.IdRange]:
        if len(selectors) == 1 and isinstance(receipt := selectors[0], api.Receipt):
            return ids_of(receipt)
        request = api.Resolve(
            selectors=list(selector_words(selectors)),
            owner=self.owner,
            own_names_only=own_names_only,
            latest_only=latest_only,
        )
        return await self._channel.call(request, list[api.IdRange])

    async def _request(
        self,
        job: "JobSource | JobSpec",
        options: dict[str, object],
        resume: bool,
        rerun: Rerun | None,
        is_sweep: bool = True,
    ) -> api.Submit:
        from benchfleet.client.loading import load_with_globs

        if isinstance(job, JobSpec) and options:
            raise InputError("options cannot change a JobSpec; pass the job file or a dict instead")
        spec = job if isinstance(job, JobSpec) else await load_with_globs(job, options, self._expand_glob, is_sweep)
        if spec.files:
            from benchfleet.client.shipping import list_files

            notices: list[str] = []
            spec = replace(spec, shipped=await asyncio.to_thread(list_files, spec, _folder_of(job), notices.append))
            for text in notices:
                self._notice(text)
        return api.Submit(
            key=os.urandom(16).hex(),
            spec=spec,
            origin=current_origin(
                self.owner, spec, _folder_of(job) if spec.files else None, self._is_local, self._notice
            ),
            resume=resume or bool(rerun),
            rerun={key: [one] if isinstance(one, Scalar) else list(one) for key, one in (rerun or {}).items()},
        )

    async def _with_source(
        self, request: api.Submit, job: "JobSource | JobSpec", options: Mapping[str, object]
    ) -> api.Submit:
        """Resolve the job's revisions to commits. Unless it is a dry run, upload what the cluster lacks of them."""
        if (source := request.spec.source) is None:
            return request
        from benchfleet.client.sources import Sender
        from benchfleet.source.commits import as_stored, matrix_as_stored
        from benchfleet.text.job_text import flags_of
        from benchfleet_proto.matrix import cells

        with Sender(self._channel, _folder_of(job), self._notice) as sender:
            commits = await sender.pack(source, cells(request.spec.matrix))
            if not request.dry_run:
                await self._start_local_cluster()
                commits = await sender.send_commits(commits)
        spec = replace(request.spec, source=as_stored(source), matrix=matrix_as_stored(source, request.spec.matrix))
        origin = request.origin
        if isinstance(job, str | os.PathLike):
            origin = replace(origin, job_file=as_text(str(job)), job_flags=shlex.join(flags_of(options)) or None)
        return replace(request, spec=replace(spec, commits=commits), origin=origin)

    async def _experiment(
        self,
        job: "JobSource | JobSpec",
        design: "Design",
        options: dict[str, object],
        budget: int | str | None,
        resume: bool,
        watch: "Watch | None",
    ) -> "Conclusion":
        from benchfleet.client.experimenting import Driver
        from benchfleet.client.sources import Sender
        from benchfleet.experiments.budget import Budget

        limit, request = Budget.parse(budget), await self._request(job, options, False, None, design.kind != "tune")
        with Sender(self._channel, _folder_of(job), self._notice) as sender:
            driver = Driver(self._channel, sender, self._notice, watch)
            await driver.begin(request, design, resume, self._start_local_cluster)
            return await driver.run(limit)

    async def _history(self, names: list[str], saved: list[JobRecord], query: "Query", accept: str | None) -> "History":
        from benchfleet.client.history import read_history

        return await read_history(self._channel, self.owner, names, saved, query, accept)

    async def _submit(self, request: api.Submit) -> api.Receipt:
        receipt = await self._channel.call(request, api.Receipt, _patience_for(request))
        for note in receipt.notes:
            self._notice(note)
        return receipt

    async def _expand_glob(self, request: api.Glob) -> list[str]:
        await self._start_local_cluster()
        return await self._channel.call(request, list[str], LARGE_REQUEST_SECONDS)


def _patience_for(request: api.Submit) -> float:
    is_large = request.spec.matrix or request.spec.repeat > 1 or request.resume
    return LARGE_REQUEST_SECONDS if is_large else NO_ANSWER_SECONDS


def _folder_of(job: "JobSource | JobSpec") -> Path:
    from benchfleet.jobfile import job_folder

    return job_folder({} if isinstance(job, JobSpec) else job)
