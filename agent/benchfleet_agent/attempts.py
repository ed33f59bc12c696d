"""All the attempts on this node: starting them once, following them through the keepers, and forgetting them."""

import asyncio
import errno
import os
from collections import OrderedDict
from collections.abc import Awaitable
from typing import Any

import msgspec
import structlog

from benchfleet_agent import stored
from benchfleet_agent.artifacts import Artifacts
from benchfleet_agent.attempt import Attempt, Record, Stage, StartRefused
from benchfleet_agent.by_hand.writer import ScriptWriter
from benchfleet_agent.config import Config
from benchfleet_agent.files import FileCache
from benchfleet_agent.gpus import Monitor
from benchfleet_agent.health import Health
from benchfleet_agent.images.engine import EngineFinder
from benchfleet_agent.keeper import oom, processes
from benchfleet_agent.keeper.protocol import Outcome, Plan
from benchfleet_agent.keeper.spool import NOT_STORED, gap_marker
from benchfleet_agent.keepers import Keeper, Keepers
from benchfleet_agent.kept.folders import KeptFolders
from benchfleet_agent.link import Link
from benchfleet_agent.observer import Observer
from benchfleet_agent.orphans import end_orphan
from benchfleet_agent.outbox import Outbox
from benchfleet_agent.outcomes import make_exit
from benchfleet_agent.planning import Planner, free_port
from benchfleet_agent.provenance.description import Description
from benchfleet_agent.provenance.survey import Surveyor
from benchfleet_agent.shipping import Shipper
from benchfleet_agent.state import StateFolder
from benchfleet_agent.stay import Stay
from benchfleet_agent.stop_marks import StopMarks, mark_name
from benchfleet_agent.submitters_folder import why_missing
from benchfleet_agent.workspaces.giving_way import GivingWay
from benchfleet_agent.workspaces.images import Images, is_image_gone
from benchfleet_agent.workspaces.setups import Setups
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import (
    Assign,
    CheckHealth,
    Describe,
    Exit,
    Forget,
    HostEvidence,
    Kill,
    Offer,
    Resend,
    StopReason,
)

MAX_FORGOTTEN = 10_000

log = structlog.get_logger()

_KILL_DETAILS = {
    "cancelled": "the job was cancelled",
    "hung": "the job printed nothing more after an unrecoverable error",
    "peer_failed": "another rank of the gang failed",
    "superseded": "the controller no longer wants this attempt",
}


class Attempts:
    def __init__(
        self,
        config: Config,
        state: StateFolder,
        *,
        monitor: Monitor,
        health: Health,
        outbox: Outbox,
        link: Link,
        stay: Stay,
        marks: set[int],
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.held: dict[str, Attempt] = {}
        self.shipper = Shipper(state, config.node, tasks, self.report)
        self._state = state
        self._monitor = monitor
        self._health = health
        self._outbox = outbox
        self._stay = stay
        self._marks = marks
        self._tasks = tasks
        self.planner = Planner(config, state)
        self.surveyor = Surveyor(self.planner.user, self.planner.path)
        self.kept = KeptFolders(state, config.node, config.max_kept_bytes)
        self._stop_marks = StopMarks(self.surveyor.looker, self.planner.home)
        self.observer = Observer(state, monitor, self.surveyor, config.slots)
        self.files = FileCache(state.root, config.node, link)
        self._artifacts = Artifacts(state, config.node, self.planner, link)
        self._forgotten: OrderedDict[str, None] = OrderedDict()
        self._ports: set[int] = set()
        self._oom_scores: set[int] = set()
        self._keepers = Keepers(self._hear, self._recover, in_allocation=config.allocation is not None)
        self.engines = EngineFinder(config.engine, self.planner.user, self.planner.environment, self.planner.path)
        self._images = Images(self.engines, monitor, state)
        self.setups = Setups(config, state, monitor, self.planner, self.files, self._images, self.held, outbox.beat)
        self.scripts = ScriptWriter(state, monitor, self.planner, self.files, self._images, self.setups)
        self._giving_way = GivingWay(self.observer.cores, self._keepers)

    async def adopt(self) -> None:
        """Take over what earlier agents left, and start this one's keeper."""
        kept = await self._keepers.find_earlier(self._state)
        for token in stored.stored_tokens(self._state):
            if record := stored.read_record(self._state, token):
                attempt = self._hold(record)
                attempt.stage, attempt.is_adopted = Stage.RUNNING, True
                self.shipper.restore(attempt)
                if not record.makes:
                    self.observer.adopt(record)
                if token not in kept:
                    self._recover(token)
        for attempt in self.held.values():
            if attempt.record.makes:
                self._giving_way.add(attempt)
        for path in stored.leftovers(self._state, {*self.held, *kept}) + self.setups.cache.load():
            self._tasks.create_task(asyncio.to_thread(stored.remove_tree, path))
        await self._keepers.start(self._state, self.planner.environment, self._tasks)

    def obey(self, order: Assign | Kill | Forget | Resend | CheckHealth | Describe) -> None:
        attempt = self.held.get(order.token)
        if attempt is None:
            if isinstance(order, Assign):
                self._assign(order)
            elif isinstance(order, Kill):
                self._refuse(order.token, order.reason, "the attempt was not running on the node")
            elif isinstance(order, Forget):
                self._remember(order.token)
        elif isinstance(order, Kill):
            self._stop(attempt, order.reason, _KILL_DETAILS[order.reason], order.quiet_at)
        elif isinstance(order, Forget):
            self._forget(attempt)
        elif isinstance(order, Resend):
            self.shipper.rewind(attempt, order.offsets)
        elif isinstance(order, Describe):
            self._outbox.report(Offer(attempt.record.assignment))
        elif isinstance(order, CheckHealth) and attempt.exit and not attempt.checking_health:
            attempt.checking_health = True
            self._tasks.create_task(self._add_health(attempt, attempt.exit, self._health.check()))

    def cut_off(self, detail: str) -> None:
        for attempt in self.held.values():
            self._stop(attempt, "lost", detail)

    def report(self, attempt: Attempt) -> None:
        if attempt.exit and attempt.reportable and attempt.token in self.held:
            ending = attempt.exit
            if (blocked := attempt.shipped != attempt.lengths) or attempt.lost_from:
                ending = msgspec.structs.replace(ending, log_blocked=blocked, steps=attempt.with_holes(ending.steps))
            self._outbox.report(ending)

    def _hold(self, record: Record) -> Attempt:
        attempt = self.held[record.assignment.token] = Attempt(record)
        self._marks.add(record.mark)
        self._ports.add(record.port)
        self._oom_scores.add(record.oom_score)
        return attempt

    def _assign(self, assignment: Assign) -> None:
        if assignment.token in self._forgotten:
            self._refuse(assignment.token, "lost", "the node has already finished with this attempt")
            return
        memory = self._state.memory
        memory.highest_job = max(memory.highest_job, assignment.job)
        mark, port = processes.new_mark(), free_port(self._ports)
        score = oom.free_score(self._oom_scores)
        record = Record(assignment=assignment, cluster=memory.cluster, mark=mark, port=port, oom_score=score)
        attempt = self._hold(record)
        workspace = assignment.workspace
        if workspace and workspace.is_setup and (note := self.setups.note(workspace)):
            self._release(attempt)
            attempt.exit = Exit(token=attempt.token, environment=note.environment)
            self.report(attempt)
        elif workspace and not workspace.is_setup and not self.setups.enter(record, workspace):
            self._end_unstarted(attempt, "lost", "the node no longer has the job's workspace")
        elif assignment.spec.shipped or record.makes:
            self._tasks.create_task(self._start_with_files(attempt))
        elif self._keepers.own and self._health.decided.is_set() and not assignment.spec.image:
            self._start(attempt, self._keepers.own)
        else:
            self._tasks.create_task(self._start_later(attempt))

    async def _start_later(self, attempt: Attempt) -> None:
        keeper = await self._ready_keeper(attempt)
        if not attempt.ended:
            self._start(attempt, keeper)

    async def _ready_keeper(self, attempt: Attempt) -> Keeper:
        if attempt.record.assignment.spec.image:
            await self.engines.decided.wait()
        while not (self._keepers.own and self._health.decided.is_set()):
            await self._keepers.own_is_ready.wait()
            await self._health.decided.wait()
        return self._keepers.own

    async def _start_with_files(self, attempt: Attempt) -> None:
        """Fetch the shipped files, then start. If the agent restarts meanwhile, the controller assigns it again."""
        scratch = self._state.scratch(attempt.token)
        draft = f"{scratch}.{os.urandom(4).hex()}"
        try:
            if workspace := attempt.record.makes:
                await self.setups.prepare(attempt, workspace, draft)
            else:
                await self.files.place(attempt.record.assignment.spec.shipped, attempt, draft, self.planner.user)
            await asyncio.to_thread(stored.remove_tree, scratch)
            keeper = await self._ready_keeper(attempt)
            if not attempt.ended:
                os.rename(draft, scratch)
                self._start(attempt, keeper)
                return
        except (StartRefused, OSError) as error:
            if not attempt.ended:
                evidence = _evidence_of(error)
                self._end_unstarted(attempt, "start_failed", evidence.text, evidence)
        await asyncio.to_thread(stored.remove_tree, draft)

    def _start(self, attempt: Attempt, keeper: Keeper) -> None:
        record, gpus = attempt.record, attempt.record.assignment.gpus
        if self._health.problem:
            self._end_unstarted(attempt, "start_failed", self._health.problem)
            return
        if missing := set(gpus).difference(gpu.index for gpu in self._monitor.topology.gpus):
            self._end_unstarted(attempt, "lost", f"the node no longer has GPU {min(missing)}")
            return
        try:
            visible = self.setups.visible_gpus() if record.makes else gpus
            container = self._images.container_for(record, visible)
            plan, described = self.planner.plan(record, self._monitor.environment(visible), container)
        except StartRefused as error:
            self._end_unstarted(attempt, "start_failed", str(error), error.evidence)
            return
        except InputError as error:
            self._end_unstarted(attempt, "start_failed", str(error))
            return
        except Exception as error:
            # Were the agent to die of it, the controller would assign the same job to the next one.
            log.error("bug", job=record.assignment.job, exc_info=error)
            self._end_unstarted(attempt, "start_failed", f"the agent cannot plan this job ({type(error).__name__})")
            return
        if record.makes:
            self._hand_over(attempt, plan, keeper)
            return
        plan["error"] = plan["error"] or why_missing(record)
        spec = record.assignment.spec
        if not (spec.artifacts or spec.resources.disk or record.assignment.supersedes):
            record.provenance = self.surveyor.at_once(described, *_surroundings(record))
        elif spec.artifacts and record.in_scratch:
            self._outbox.beat()  # The controller may be holding other jobs back until it knows.
        if record.provenance:
            self._hand_over(attempt, plan, keeper)
        else:
            self._tasks.create_task(self._start_after_survey(attempt, plan, described))

    async def _start_after_survey(self, attempt: Attempt, plan: Plan, described: Description) -> None:
        record = attempt.record
        if record.assignment.supersedes:
            await self._stop_marks.stop_lost_attempts(attempt)
        if record.assignment.spec.resources.disk:
            await self.kept.make_room(record.assignment.spec.resources.disk)
        record.provenance = await self.surveyor.before(described, *_surroundings(record))
        if record.assignment.spec.artifacts and not attempt.ended:
            try:
                await self._artifacts.note_earlier_files(record, self.surveyor.looker)
            except OSError as error:
                plan["error"] = f"the node cannot note which artifacts exist already: {error.strerror or 'timed out'}"
        keeper = await self._ready_keeper(attempt)
        if not attempt.ended:
            self._hand_over(attempt, plan, keeper)
        elif record.marked_folders:
            await self._stop_marks.remove(record)

    def _hand_over(self, attempt: Attempt, plan: Plan, keeper: Keeper) -> None:
        record, attempt.stage = attempt.record, Stage.RUNNING
        if not record.makes:
            plan["cpus"] = self.observer.start(record)
            self._giving_way.review()
        keeper.start(
            plan,
            record=msgspec.json.encode(record).decode(),
            stop_mark=mark_name(attempt.token, record.assignment.rank),
            folders=self._stop_marks.folders(record),
        )
        if record.makes:
            self._giving_way.add(attempt, only_checks=self.setups.only_checks(record))

    def _end_unstarted(self, attempt: Attempt, stop: StopReason, detail: str, *seen: HostEvidence) -> None:
        self._release(attempt)
        evidence = [*self._health.evidence(), *seen] if stop == "start_failed" else []
        attempt.exit = Exit(token=attempt.token, stop=stop, detail=detail, evidence=evidence)
        self.report(attempt)

    def _stop(self, attempt: Attempt, reason: StopReason, detail: str, quiet_at: int | None = None) -> None:
        if keeper := self._keepers.holding(attempt.token):
            keeper.send(type="stop", token=attempt.token, reason=reason, detail=detail, quiet_at=quiet_at)
        elif attempt.ended:
            self.report(attempt)
        elif attempt.stage is Stage.PREPARING:
            self._end_unstarted(attempt, reason, detail)

    def _refuse(self, token: str, stop: StopReason, detail: str) -> None:
        self._remember(token)
        self._outbox.report(Exit(token=token, stop=stop, detail=detail))

    def _remember(self, token: str) -> None:
        self._forgotten[token] = None
        if len(self._forgotten) > MAX_FORGOTTEN:
            self._forgotten.popitem(last=False)

    def _forget(self, attempt: Attempt) -> None:
        if attempt.exit is None:
            attempt.is_disowned = attempt.ended
            return
        del self.held[attempt.token]
        self._remember(attempt.token)
        self.shipper.cancel(attempt)
        stored.remove_files(self._state, attempt)
        if attempt.may_have_scratch:
            self._tasks.create_task(asyncio.to_thread(stored.remove_tree, self._state.scratch(attempt.token)))

    async def _add_health(self, attempt: Attempt, before: Exit, check: Awaitable[list[HostEvidence]]) -> None:
        evidence = await check
        attempt.exit = msgspec.structs.replace(before, evidence=before.evidence + evidence, health_unchecked=False)
        self.report(attempt)

    def _hear(self, message: dict[str, Any]) -> None:
        attempt = self.held.get(message.get("token", ""))
        if message["type"] == "ended" and attempt:
            self._end(attempt, message["outcome"])
        elif message["type"] == "output" and attempt:
            attempt.lengths = message["lengths"]
            attempt.make_room_for_markers()
            self.shipper.ship(attempt)
        elif message["type"] == "disk_full" and not self._state.write_failed:
            self._state.write_failed = True
            self._outbox.beat()

    def _recover(self, token: str) -> None:
        """End an attempt that no keeper holds: with its stored outcome, or else by killing what is left of it."""
        if (attempt := self.held.get(token)) is None:
            return
        if outcome := stored.read_outcome(self._state, attempt.token):
            self._end(attempt, outcome)
        else:
            self._tasks.create_task(self._end_orphan(attempt))

    async def _end_orphan(self, attempt: Attempt) -> None:
        planner = self.planner
        self._end(
            attempt, await asyncio.to_thread(end_orphan, self._state, attempt.record, planner.user, planner.environment)
        )

    def _release(self, attempt: Attempt) -> None:
        attempt.stage = Stage.ENDED
        self._marks.discard(attempt.record.mark)
        self._ports.discard(attempt.record.port)
        self._oom_scores.discard(attempt.record.oom_score)

    def _end(self, attempt: Attempt, outcome: Outcome) -> None:
        self._release(attempt)
        attempt.lengths = [step["log_bytes"] for step in outcome["steps"]]
        attempt.make_room_for_markers()
        for index, step in enumerate(outcome["steps"]):
            if unmarked := step.get("unmarked_bytes"):
                attempt.lose_log(index, step["log_bytes"], gap_marker(unmarked, NOT_STORED))
        attempt.shipped = list(map(min, attempt.shipped, attempt.lengths))
        self.shipper.ship(attempt)
        if is_image_gone(outcome) and attempt.record.workspace_key and not attempt.record.makes:
            self.setups.disown(attempt.record.workspace_key)
            outcome = outcome | {"stop": "lost", "detail": "the node no longer has the job's image, and gets it again"}
        ending = make_exit(attempt.record, outcome, self._state, has_health=bool(self._health.command))
        if any(evidence.category == "disk_full" for evidence in ending.evidence):
            self._outbox.beat()
        self._tasks.create_task(self._complete_exit(attempt, ending))

    async def _complete_exit(self, attempt: Attempt, ending: Exit) -> None:
        assignment = attempt.record.assignment
        if workspace := attempt.record.makes:
            ending = await self.setups.finish(attempt.record, workspace, await self._stay.settle(ending))
        else:
            self._giving_way.review_soon()
            ending = await self._stay.settle(await self.observer.finish(attempt.record, ending))
        if attempt.record.marked_folders:
            await self._stop_marks.remove(attempt.record)
        if assignment.spec.artifacts and not attempt.is_disowned:
            sent = await self._artifacts.send(attempt)
            ending = msgspec.structs.replace(ending, artifacts=sent.artifacts, warnings=ending.warnings + sent.warnings)
        attempt.may_have_scratch = attempt.is_adopted or os.access(self._state.scratch(attempt.token), os.F_OK)
        if attempt.may_have_scratch and not attempt.record.makes:
            kept, warnings = await self.kept.keep(attempt, ending)
            ending = msgspec.structs.replace(ending, kept=kept, warnings=ending.warnings + warnings)
        attempt.exit = self.planner.secrets.masked_exit(assignment, ending)
        if attempt.is_disowned:
            self._forget(attempt)
        self.report(attempt)


def _surroundings(record: Record) -> tuple[str | None, str | None]:
    """The folder whose commit counts, and the PATH that the submitter gave."""
    has_own_commit = record.in_scratch or "git_commit" in record.workspace_facts
    return None if has_own_commit else record.workdir, record.assignment.origin.search_env.get("PATH")


def _evidence_of(error: StartRefused | OSError) -> HostEvidence:
    if isinstance(error, StartRefused):
        return error.evidence
    category = "disk_full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "download"
    text = f"the node cannot store the shipped files: {error}"
    return HostEvidence(category=category, rule="host.shipped_files", text=text)
