"""The driver of an experiment: it asks the policy what to run, submits that, and tells it the results.

It keeps nothing that the cluster does not, so one that is killed is replaced by another.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from benchfleet.client import waiting
from benchfleet.client.channel import LARGE_REQUEST_SECONDS, Channel
from benchfleet.client.sources import Sender
from benchfleet.experiments.budget import Budget
from benchfleet.experiments.policy import Conclusion, Design, Room, Stop
from benchfleet.experiments.trials import Launch, Trial, launch_of, launches_in, unpackable
from benchfleet.source.commits import as_stored, matrix_as_stored
from benchfleet.text import ranges
from benchfleet_proto import api, subjects
from benchfleet_proto.errors import InputError
from benchfleet_proto.experiments import Experiment, LaunchOrder
from benchfleet_proto.job_secrets import secrets_of_job
from benchfleet_proto.masked_records import masked_params
from benchfleet_proto.record import JobRecord
from benchfleet_proto.samples import Pairs, cell_identity
from benchfleet_proto.spec import Commit, JobSpec, Params
from benchfleet_proto.substitution import substitute
from benchfleet_proto.workspaces import revision_of

MAX_PENDING_TRIALS = 256
MAY_DIFFER_ON_RESUME = ("commits", "priority", "queue_timeout", "max_attempts", "max_parallel", "repeat", "precision")


@dataclass
class Watch:
    """How a caller follows an experiment, and ends it early."""

    on_progress: Callable[[int, int, str], None] = lambda experiment, launches, known: None
    """It is told the experiment's id, the launches spent, and what is known so far."""
    interrupt: asyncio.Event = field(default_factory=asyncio.Event)
    """Set it to cancel the pending launches, and get the answer so far."""


class Driver:
    def __init__(self, channel: Channel, sender: Sender, notice: Callable[[str], None], watch: Watch | None) -> None:
        self._channel, self._sender, self._notice, self._watch = channel, sender, notice, watch or Watch()
        self._launches: dict[int, Launch] = {}
        self._jobs_of_trials: dict[int, list[int]] = {}
        self._unpackable: list[Trial] = []
        self._asked_room_for: set[int] = set()
        self._changed = asyncio.Event()
        self._repeats: Counter[Pairs] = Counter()
        self._digests: dict[str, str] = {}
        self._said: set[str] = set()

    async def begin(
        self, request: api.Submit, design: Design, resume: bool, start_cluster: Callable[[], Awaitable[None]]
    ) -> None:
        """Open a new experiment, or take up the latest of the job's name."""
        if (source := request.spec.source) and matrix_as_stored(source, request.spec.matrix) != request.spec.matrix:
            raise InputError(
                "source: a URL in the matrix holds a login, which would be stored; use a credential helper"
            )
        opening = await asyncio.to_thread(design.open, request.spec, self._sender.packed.repositories)
        self._source, self._sample, self._owner = opening.spec.source, opening.sample, request.origin.owner
        spec = replace(opening.spec, source=self._source and as_stored(self._source))
        experiment = Experiment(kind=design.kind, question=design.question, plan=opening.plan)
        found = []
        if resume:
            await start_cluster()
            query = api.FindExperiment(name=spec.name, kind=design.kind, owner=self._owner)
            if not (found := await self._channel.call(query, list[api.ExperimentView], LARGE_REQUEST_SECONDS)):
                self._notice(f"nothing to resume: you have no {design.kind} experiment named {spec.name!r}")
        if found:
            self._view = found[0]
            _check_sameness(self._view, experiment, replace(request, spec=spec))
        else:
            commits = await self._sender.pack(self._source, opening.pinned) if self._source else {}
            await start_cluster()
            order = api.OpenExperiment(
                key=request.key,
                spec=replace(spec, commits=commits),
                origin=request.origin,
                experiment=experiment,
                sample=opening.sample,
            )
            self._view = await self._channel.call(order, api.ExperimentView, LARGE_REQUEST_SECONDS)
        self._spec = replace(spec, commits=self._view.spec.commits)
        self._policy = design.policy(self._view.experiment, self._spec)
        await self._fetch(self._view.jobs)

    async def run(self, budget: Budget) -> Conclusion:
        self._budget, self._began, self._spent_before = budget, time.monotonic(), launches_in(self._trials())
        try:
            stop = await self._drive(budget.launches or self._policy.default_budget, time.monotonic() + budget.seconds)
        except InputError:
            await self._cancel_pending()
            raise
        # Taken first, so that a launch which ends during the cancel cannot change what was decided.
        answer = self._policy.answer(self._trials(), stop)
        await self._cancel_pending()
        outcomes = Counter(launch.record.state for launch in self._launches.values() if launch.record)
        await self._channel.call(api.EndExperiment(experiment=self._view.id, outcomes=outcomes), bool, math.inf)
        return Conclusion(experiment=self._view.id, launches=launches_in(self._trials()), stop=stop, answer=answer)

    async def _drive(self, most: int, deadline: float) -> Stop:
        told, cancelled_before = None, self._count_cancelled()
        async with self._channel.listening(f"{subjects.RESULTS}.>", lambda _: self._changed.set()):
            while True:
                self._changed.clear()
                await self._fetch(ranges.ranges_of(self._pending()))
                trials = self._trials()
                if told != (told := (launches_in(trials), self._policy.progress(trials))):
                    self._watch.on_progress(self._view.id, *told)
                if self._policy.is_answered(trials):
                    return "finished"
                if self._watch.interrupt.is_set() or self._count_cancelled() > cancelled_before:
                    return "interrupted"
                if time.monotonic() >= deadline:
                    return "budget"
                if stop := await self._submit_more(trials, most):
                    return stop
                await self._pause(min(waiting.POLL_SECONDS, deadline - time.monotonic()))

    async def _submit_more(self, trials: list[Trial], most: int) -> Stop | None:
        """Fill the free GPUs. Returns why the experiment is over, if nothing is pending and nothing can be added."""
        pending = [trial for trial in trials if trial.is_pending]
        unfinished = [one for trial in pending for one in trial.launches if one.state == "pending"]
        left = most - launches_in(trials) - sum(not launch.attempts for launch in unfinished)
        free = await self._free_room()
        if free.most_gpus is not None and await self._give_up_unsatisfiable():
            return None
        # Until some cell is known to fit the fleet, the others wait for nodes to join, and must hold nothing up.
        live = [t for t in pending if not any(one.state == "pending" and one.is_unsatisfiable for one in t.launches)]
        queued = sum(not any(one.record and one.record.state == "running" for one in t.launches) for t in live)
        most_at_once = free.max_parallel or self._spec.max_parallel or MAX_PENDING_TRIALS
        places = min(free.jobs - queued, most_at_once - len(live))
        if (live and places <= 0) or (pending and left <= 0) or len(pending) >= MAX_PENDING_TRIALS:
            return None
        done, seconds = launches_in(trials) - self._spent_before, time.monotonic() - self._began
        in_time = done * (self._budget.seconds / seconds - 1) - len(unfinished) if done > 0 else math.inf
        is_given = self._budget.launches is not None
        room = Room(max(places, 1), max(free.nodes, 1), max(left, 0), in_time, is_given, free.most_gpus)
        wanted = await asyncio.to_thread(self._policy.next_trials, trials, room)
        # Each pending launch may yet use all its attempts, and the budget must hold even then.
        sure = most - launches_in(trials) - sum(self._spec.max_attempts - launch.attempts for launch in unfinished)
        submitted = 0
        for cells in wanted[: room.trials]:
            attempts = min(self._spec.max_attempts, sure // len(cells))
            if attempts < (self._spec.max_attempts if pending or submitted else 1):
                break
            await self._submit(cells, attempts)
            sure, submitted = sure - attempts * len(cells), submitted + 1
        if pending or submitted:
            return None
        return "budget" if wanted or left <= 0 else "finished"

    async def _free_room(self) -> api.Room:
        """The room for the sample cell. If no known node could run that, a launch's cell that one could replaces it."""

        async def ask(cell: Params) -> api.Room:
            return await self._channel.call(api.AskRoom(experiment=self._view.id, params=cell), api.Room, math.inf)

        if (free := await ask(self._sample)).most_gpus is None:
            for job in sorted(self._launches.keys() - self._asked_room_for):
                self._asked_room_for.add(job)
                if (other := await ask(cell := self._launches[job].params)).most_gpus is not None:
                    self._sample = cell
                    return other
        return free

    async def _give_up_unsatisfiable(self) -> bool:
        """Fail the launches that no known node could run, or the answer would never come. True if there were any."""
        if not (jobs := ranges.ranges_of(job for job in self._pending() if self._launches[job].is_unsatisfiable)):
            return False
        await self._channel.call(api.GiveUpLaunches(experiment=self._view.id, ranges=jobs), list[api.IdRange], math.inf)
        self._changed.set()
        return True

    async def _send_commits(self, cells: list[Params]) -> dict[str, Commit] | None:
        """Upload the cells' commits. None if one that the policy chose cannot be packed, which it is then told."""
        commits: dict[str, Commit] = {}
        for cell in cells if self._source else ():
            assert self._source
            try:
                own = await self._sender.pack(self._source, [cell], self._spec.commits)
                commits |= await self._sender.send_commits(own)
            except InputError as error:
                if revision_of(as_stored(self._source), cell) in self._spec.commits:
                    raise
                self._say(f"stepping around a commit: {error}")
                self._unpackable.append(unpackable(masked_params(cell, secrets_of_job(self._spec, cell))))
                self._changed.set()
                return None
        return commits

    async def _submit(self, cells: list[Params], max_attempts: int) -> None:
        if (commits := await self._send_commits(cells)) is None:
            return
        await self._sender.send_files(self._spec.shipped)
        repeats, launches = Counter[Pairs](), []
        for cell in cells:
            repeats[key := cell_identity(masked_params(cell, secrets_of_job(self._spec, cell)))] += 1
            launches.append(LaunchOrder(self._repeats[key] + repeats[key], cell))
        request = api.SubmitTrial(
            key=f"@{self._view.id}:{len(self._jobs_of_trials)}",
            experiment=self._view.id,
            launches=launches,
            commits=commits,
            digests=self._digests,
            max_attempts=max_attempts,
        )
        receipt = await self._channel.call(request, api.Receipt, math.inf)
        for text in [f"warning: no known node can run this: {miss}" for miss in receipt.warnings] + receipt.notes:
            self._say(text)
        await self._fetch([(receipt.ids[0], receipt.ids[-1])])
        if receipt.warnings:
            self._changed.set()

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._notice(text)

    async def _fetch(self, jobs: list[api.IdRange]) -> None:
        missing = set(ranges.ids_in(jobs))
        async for record in waiting.records(self._channel, jobs, math.inf):
            missing.remove(record.id)
            self._note(record)
        if missing:
            raise waiting.lost_with_the_store(min(missing))

    def _note(self, record: JobRecord) -> None:
        if record.trial is None:
            return
        if record.id not in self._launches:
            self._jobs_of_trials.setdefault(record.trial, []).append(record.id)
            self._repeats[cell_identity(record.params)] += 1
        self._launches[record.id] = launch_of(record)
        if record.reason and record.reason.code in ("unavailable", "paused"):
            self._say(f"a launch waits: {record.reason.text}")
        if self._spec.image and (digest := record.environment.get("image_digest")):
            self._digests.setdefault(substitute(self._spec.image, record.params), str(digest))

    def _trials(self) -> list[Trial]:
        stored = [Trial(tuple(map(self._launches.__getitem__, jobs))) for jobs in self._jobs_of_trials.values()]
        return stored + self._unpackable

    def _count_cancelled(self) -> int:
        return sum(launch.state == "cancelled" for launch in self._launches.values())

    def _pending(self) -> list[int]:
        return [job for job, launch in self._launches.items() if launch.state == "pending"]

    async def _cancel_pending(self) -> None:
        if jobs := ranges.ranges_of(self._pending()):
            await self._channel.call(
                api.Cancel(ranges=jobs, owner=self._owner), list[api.IdRange], LARGE_REQUEST_SECONDS
            )
            async for record in waiting.as_finished(self._channel, jobs, None):
                self._note(record)

    async def _pause(self, seconds: float) -> None:
        waits = [asyncio.ensure_future(event.wait()) for event in (self._changed, self._watch.interrupt)]
        try:
            await asyncio.wait(waits, timeout=max(seconds, 0), return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()


def _check_sameness(old: api.ExperimentView, experiment: Experiment, new: api.Submit) -> None:
    """Refuse to add launches of another job, or for another question, to those that are stored."""

    def facts(spec: JobSpec, question: dict[str, object], shell: dict[str, str]) -> dict[str, object]:
        fields = msgspec.structs.asdict(spec) | {"files": [(file.path, file.sha256) for file in spec.shipped]}
        kept = {key: value for key, value in fields.items() if key not in (*MAY_DIFFER_ON_RESUME, "shipped")}
        return kept | shell | {f"--{key}": value for key, value in question.items()}

    was = facts(old.spec, old.experiment.question, old.origin.behaviour_env)
    now = facts(new.spec, experiment.question, new.origin.behaviour_env)
    for key in was | now:
        if len({msgspec.json.encode(side.get(key), order="deterministic") for side in (was, now)}) > 1:
            raise InputError(f"cannot resume @{old.id}, since {key} has changed; leave out --resume to start anew")
