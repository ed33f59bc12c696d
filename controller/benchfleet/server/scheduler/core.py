"""The core's face to the service around it. Call `advance`, then any of the events, then `flush`."""

from collections.abc import Callable, Collection, Sequence
from datetime import datetime
from random import Random

from msgspec.structs import replace

from benchfleet.server.scheduler import (
    attempts,
    blame,
    changes,
    departures,
    facts,
    held_retries,
    reconciler,
    setups,
    submissions,
)
from benchfleet.server.scheduler.context import Context, Effects, StateInDoubt
from benchfleet.server.scheduler.fleet import Node
from benchfleet.server.scheduler.liveness import Liveness
from benchfleet.server.scheduler.planner import Planner
from benchfleet.server.scheduler.state import State
from benchfleet_proto.api import Event, Forgotten, IdRange
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import Assign, Exit, Forget, Heartbeat, Kill, Resend, ResultWords
from benchfleet_proto.record import Reason, timestamp
from benchfleet_proto.spec import JobSpec
from benchfleet_proto.text import did_you_mean

MIN_CLOCK_STEP_SECONDS = 0.1
"""NTP steps the clock only for more than this. A duration is the difference of two times, so must not span a step."""


class Core:
    def __init__(
        self,
        state: State,
        judge: attempts.Judge,
        cluster: str,
        node_timeout: float,
        chance: Random,
        result_words: Callable[[JobSpec], ResultWords | None] = lambda spec: None,
        max_gpus_per_owner: int | None = None,
        posted_events: Collection[str] = (),
    ) -> None:
        """Events of the kinds in `posted_events` are journalled, until the webhook is done with them."""
        self.state = state
        state.fleet.holdings.cap = max_gpus_per_owner
        self._posted_events = posted_events
        self.context = Context(state, chance, result_words)
        self.liveness = Liveness(self.context, judge, cluster, node_timeout)
        self._judge = judge
        self._clock_offset: float | None = None
        self._planner = Planner(self.context, lambda job, at: attempts.start(self.context, job, at))

    def advance(self, now: float, unix_time: float) -> None:
        """Set the time. If the wall clock has been stepped, running attempts' starts move with it."""
        earlier, self._clock_offset = self._clock_offset, unix_time - now
        if earlier is not None and abs(step := self._clock_offset - earlier) > MIN_CLOCK_STEP_SECONDS:
            for attempt in self.state.attempts.values():
                started = datetime.fromisoformat(attempt.record.started_at).timestamp() + step
                attempt.record = replace(attempt.record, started_at=timestamp(started))
        self.state.now = self.state.fleet.now = now
        self.state.unix_time = unix_time

    def flush(self) -> Effects:
        """Start what can start, and hand over everything decided since the last call."""
        self.state.run_timers()
        if self.state.workspaces.may_be_unwanted:
            setups.stop_unwanted(self.context)
        self._plan()
        if self.state.overdue:
            submissions.expire_overdue(self.context)
            setups.stop_unwanted(self.context)
            self._plan()
        if self.state.to_review:
            held_retries.review(self.context)
        submissions.announce_finished(self.context)
        for event in self.context.effects.events if self._posted_events else ():
            if event.event in self._posted_events:
                self.context.decide(facts.NoticeDue(event))
        effects, self.context.effects = self.context.effects, Effects()
        return effects

    def _plan(self) -> None:
        """Plan. A bug in placing a job fails it and its like, since it would end every later term too."""
        queue = self.state.queue
        while True:
            try:
                return self._planner.plan(self.state.now)
            except StateInDoubt:
                raise
            except Exception as error:
                job, self._planner.job_in_hand = self._planner.job_in_hand, None
                if job is None or (line := queue.line_of.get(job.id)) is None:
                    raise
                self.context.effects.bugs.append(error)
                reason = Reason("bug", f"a bug in the controller kept it from starting ({type(error).__name__})")
                alike = [other for other in line.jobs.values() if other.submission is job.submission]
                submissions.end_waiting(self.context, alike, facts.Ending("failed", self.context.time, reason))
                queue.fresh |= dict.fromkeys(queue.lines.values())

    def submit(self, submitted: facts.Submitted) -> None:
        submissions.accept(self.context, submitted)
        changes.inherit(self.context, submitted)

    def cancel(self, wanted: Sequence[IdRange], by: str) -> list[IdRange]:
        return submissions.cancel(self.context, wanted, by)

    def skip_ids_through(self, last: int) -> None:
        if last >= self.state.next_id:
            self.context.decide(facts.IdsSkipped(last))

    def skip_old_finishes(self) -> None:
        """Once after an upgrade, pass over the submissions that had ended before it."""
        if not self.state.finishes.are_journalled:
            self.context.decide(facts.FinishesAnnounced(self.state.results.stored))

    def close_notices(self, events: Collection[Event]) -> None:
        for event in [event for event in events if event in self.state.notices]:
            self.context.decide(facts.NoticeDone(event))

    def go_on_from_backup(self, first_id: int, saved_at: float) -> None:
        """Once after a restore, skip to this id, and run again what was running: its end and log are not here."""
        if self.state.next_id < first_id:
            self.skip_ids_through(first_id - 1)
            self.context.cut_off = dict.fromkeys(self.context.inherited, timestamp(min(saved_at, self.state.unix_time)))
            for node in list(self.state.fleet.nodes.values()):
                departures.give_up_work(self.context, self._judge, node, "the cluster was restored from a backup")

    def hear_beat(self, node: str, beat: Heartbeat) -> None:
        self.liveness.hear_beat(node, beat)

    def hear_report(self, name: str, session: str, sequence: int) -> bool:
        """Whether to heed a report: not if another agent has the name. Should the sender win it, it reports again."""
        node = self.state.fleet.nodes.get(name)
        if node is None or node.session is None:
            return True
        if node.session == session and sequence > node.sequence:
            node.sequence = sequence
        return node.session == session

    def rank_ended(self, name: str, report: Exit) -> None:
        """Take in a rank's exit. For a running attempt, call this only once the rank's log has been read to its end."""
        if found := self.state.running(name, report.token):
            if found[0].setup:
                setups.ended(self.context, self._judge, found[0], report)
            else:
                attempts.rank_ended(self.context, self._judge, found[0], found[1], report)
            return
        node = self.state.fleet.nodes.get(name)
        if node and report.token in node.strays and report.token not in node.unclaimed:
            reconciler.release_stray(self.context, node, report.token)
            self.context.order(node, Forget(report.token))

    def suspect_hang(self, name: str, token: str, offset: int) -> None:
        """Tell the host to end the rank if its log stays at this length."""
        if found := self.state.running(name, token):
            attempt, rank = found
            attempt.quiet_at[rank] = offset
            self.context.order(self.state.fleet.nodes[name], Kill(token, "hung", offset))

    def ask_for_log(self, name: str, token: str, offsets: list[int]) -> None:
        self.context.order(self.state.fleet.nodes[name], Resend(token, offsets))

    def adopt(self, name: str, offer: Assign, *, id_is_free: bool, has_result: bool) -> None:
        if (node := self.state.fleet.nodes.get(name)) is None:
            return
        if not has_result:
            reconciler.adopt(self.context, node, offer, id_is_free)
        elif node.unclaimed.pop(offer.token, None) is not None:
            self.context.decide(facts.AttemptClaimed(offer.token))

    def drain(self, name: str, gpu: int | None, reason: str) -> Node:
        node = self.node(name, gpu)
        self.context.decide(facts.HoldChanged(name, gpu, "drained", reason))
        gpus = None if gpu is None else (gpu,)
        self.context.announce("node.drained", node=name, gpus=gpus, reason=Reason("drained", reason))
        return node

    def resume(self, name: str, gpu: int | None) -> Node:
        """Lift the drain and the quarantine of one GPU, or of a node and all its GPUs."""
        node = self.node(name, gpu)
        for kind, holds in node.holds.items():
            for held in [held for held in holds if gpu is None or held == gpu]:
                self.context.decide(facts.HoldChanged(name, held, kind, None))
        blame.forgive(self.state.fleet, node)
        self.context.announce("node.resumed", node=name, gpus=None if gpu is None else (gpu,))
        return node

    def forget(self, name: str, by: str) -> Forgotten:
        if name in self.state.fleet.gone:
            return Forgotten(node=name)
        return departures.remove(self.context, self._judge, self.node(name), by)

    def node(self, name: str, gpu: int | None = None) -> Node:
        nodes = self.state.fleet.nodes
        if name not in nodes:
            hint = did_you_mean(name, nodes) or "`benchfleet nodes` lists them"
            raise InputError(f"there is no node {name!r}; {hint}")
        if gpu is not None and gpu not in nodes[name].gpus:
            raise InputError(f"{name} has no GPU {gpu}; it has {', '.join(map(str, nodes[name].gpus)) or 'none'}")
        return nodes[name]
