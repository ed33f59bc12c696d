"""Which agent speaks for a node, and when silence means that the node is lost."""

import math

from benchfleet.server.scheduler import attempts, departures, facts, matching, reconciler
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.fleet import Node
from benchfleet_proto.messages import Heartbeat, Probe, Refuse, Welcome
from benchfleet_proto.record import Reason
from benchfleet_proto.units import format_duration

MAX_HEARTBEAT_SECONDS = 5.0
MAX_ECHO_SECONDS = 0.5
CONTEST_SECONDS = 3.0
"""How long the agent that has a name gets to answer, before another may take it."""
OVERDUE_AFTER_BEATS = 3
MAX_CONTENDERS = 16


class Liveness:
    def __init__(self, context: Context, judge: attempts.Judge, cluster: str, node_timeout: float) -> None:
        self._context = context
        self._judge = judge
        self._cluster = cluster
        self._timeout = node_timeout
        self.heartbeat_seconds = min(MAX_HEARTBEAT_SECONDS, node_timeout / 6)
        self.echo_seconds = min(MAX_ECHO_SECONDS, node_timeout / 12)
        self._listening_since = self._last_echo = context.state.now

    def listen_afresh(self) -> None:
        """Count silence from now on. Before a takeover or a reconnect, it may have been we who did not hear."""
        self._listening_since = self._context.state.now
        for node in self._context.state.fleet.nodes.values():
            node.contenders.clear()
            self._context.order_session(node.name, None, Probe())

    def hear_echo(self, sent: float) -> None:
        """Our own beat has come back. Every beat that was sent before it has had its chance to arrive."""
        state = self._context.state
        if max(sent - self._last_echo, state.now - sent) > self._timeout / 3:
            self._listening_since = state.now
        self._last_echo = max(sent, self._last_echo)
        for node in list(state.fleet.nodes.values()):
            silence = sent - max(node.heard, self._listening_since)
            if node.lost or silence <= OVERDUE_AFTER_BEATS * self.heartbeat_seconds:
                continue
            if silence > self._timeout:
                detail = f"{node.name} was silent for {format_duration(self._timeout)}"
                if node.inventory.is_temporary:
                    departures.forget(self._context, self._judge, node, detail, may_return=True)
                else:
                    self._lose(node, detail)
            elif not node.overdue:
                node.overdue = True
                state.fleet.reindex(node)

    def hear_beat(self, name: str, beat: Heartbeat) -> None:
        context, fleet = self._context, self._context.state.fleet
        node = fleet.nodes.get(name)
        if node is None and departures.turn_away(context, name, beat):
            return
        if node and node.incarnation != beat.incarnation and not node.lost and not self._wins_name(node, beat):
            return
        if node is None or node.lost or (node.incarnation, node.digest) != (beat.incarnation, beat.inventory_digest):
            if beat.inventory is None:
                context.order_session(name, beat.session, Probe())
                return
            node = self._join(name, node, beat)
        new_session = node.session != beat.session
        node.heard, node.load = context.state.now, beat.load
        if beat.inventory is not None or new_session:
            context.order_session(name, beat.session, Welcome(node.digest, self.heartbeat_seconds))
        # A report has overtaken this beat, so its list of attempts is out of date.
        if not new_session and beat.sequence < node.sequence:
            return
        more_disk = (beat.disk_free or 0) > (node.disk_free or 0) and context.state.queue.lines_wanting_disk
        node.session, node.sequence, node.disk_free = beat.session, beat.sequence, beat.disk_free
        ends_by = math.inf if beat.seconds_left is None else context.state.now + beat.seconds_left
        more_time, node.ends_by = ends_by > node.ends_by + self.heartbeat_seconds, ends_by
        reserved = node.reservation.line.need if node.reservation else None
        too_little = reserved and not (matching.has_disk(reserved, node) and matching.has_time(fleet, reserved, node))
        if new_session or node.overdue or more_disk or more_time or too_little or node.condition != beat.condition:
            self._announce_problem(node, beat.condition.problem)
            node.condition, node.overdue = beat.condition, False
            fleet.reassess(node)
        reconciler.reconcile(context, self._cluster, node, beat, new_session)
        if node.is_leaving:
            departures.let_go_if_done(context, self._judge, node, beat)

    def _join(self, name: str, known: Node | None, beat: Heartbeat) -> Node:
        assert beat.inventory
        context = self._context
        if known and known.incarnation != beat.incarnation and not known.lost:
            self._lose(known, f"{name} was rebooted, or its agent has a new state folder")
        awaited_gpus = context.state.fleet.awaits_gpus
        context.decide(facts.NodeJoined(name, beat.incarnation, beat.inventory, beat.inventory_digest))
        if known is None and beat.inventory.start_drained:
            context.decide(facts.HoldChanged(name, None, "drained", "the agent was started drained"))
        # Slurm has given what was asked for, and it holds no real GPU after all.
        if awaited_gpus and beat.inventory.allocation and not context.state.fleet.nodes[name].has_real_gpus:
            context.decide(facts.GpusExpected(False))
        context.announce("node.joined", node=name)
        return context.state.fleet.nodes[name]

    def _lose(self, node: Node, detail: str) -> None:
        context = self._context
        context.decide(facts.NodeLost(node.name))
        context.announce("node.lost", node=node.name, reason=Reason("node_lost", detail))
        departures.give_up_work(context, self._judge, node, detail)

    def _wins_name(self, node: Node, beat: Heartbeat) -> bool:
        """Whether a new incarnation may take the node's name. It may if the agent that has it no longer answers."""
        context = self._context
        since = node.contenders.get(beat.session)
        if since is None:
            if len(node.contenders) >= MAX_CONTENDERS:
                del node.contenders[next(iter(node.contenders))]
            node.contenders[beat.session] = context.state.now
            context.order_session(node.name, node.session, Probe())
            # Until the first agent answers, new jobs might go to one that is dead.
            node.overdue = True
            context.state.fleet.reindex(node)
        elif node.heard > since:
            reason = f"another agent, at {node.inventory.address}, already runs as {node.name!r}"
            reason += "; give this one another --node"
            context.order_session(node.name, beat.session, Refuse(reason))
            # Judged anew if it goes on beating: by then the other may be gone.
            del node.contenders[beat.session]
        elif self._last_echo - max(since, self._listening_since) >= CONTEST_SECONDS:
            return True
        elif node.session:
            context.order(node, Probe())
        return False

    def _announce_problem(self, node: Node, problem: str | None) -> None:
        if problem and not node.condition.problem:
            self._context.announce("node.unhealthy", node=node.name, reason=Reason("unhealthy", problem))
        elif node.condition.problem and not problem:
            self._context.announce("node.recovered", node=node.name)
