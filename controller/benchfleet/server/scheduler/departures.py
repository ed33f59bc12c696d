"""Nodes that leave or are removed. Unlike lost ones they are not expected back, so nothing waits for them."""

from benchfleet.server.scheduler import attempts, facts, matching, reconciler, reservations, retries, setups
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.fleet import Node
from benchfleet.server.scheduler.needs import Need
from benchfleet.server.scheduler.state import State
from benchfleet.text import ranges
from benchfleet_proto.api import Forgotten, IdRange
from benchfleet_proto.messages import Exit, Heartbeat, Refuse
from benchfleet_proto.record import Reason


def remove(context: Context, judge: attempts.Judge, node: Node, by: str) -> Forgotten:
    """Forget a node at a user's request, and send its agent away."""
    was_heard, running = node.session is not None, _running_jobs(context.state, node)
    cancelled = forget(context, judge, node, f"{node.name} was removed by {by}", is_removal=True)
    moved = [job for job in running if job in context.state.jobs]
    return Forgotten(node=node.name, was_heard=was_heard, moved=moved, cancelled=cancelled)


def let_go_if_done(context: Context, judge: attempts.Judge, node: Node, beat: Heartbeat) -> None:
    """Forget a node whose agent wants to leave, unless work is on its way there.

    An idle agent waits for this answer, and stays if an assignment comes first. So no job is caught in between.
    """
    is_busy = beat.attempts or node.setup or _running_jobs(context.state, node)
    if beat.is_last or not is_busy:
        forget(context, judge, node, f"{node.name} left: {beat.condition.leaving}")


def turn_away(context: Context, name: str, beat: Heartbeat) -> bool:
    """Refuse a beat of the agent that a forgotten node had. One that was started since is meant to join."""
    gone = context.state.fleet.gone.get(name)
    if gone and (beat.session == gone.session or (beat.has_joined and beat.incarnation == gone.incarnation)):
        context.order_session(name, beat.session, Refuse(gone.reason))
        return True
    return False


def forget(
    context: Context,
    judge: attempts.Judge,
    node: Node,
    reason: str,
    *,
    is_removal: bool = False,
    may_return: bool = False,
) -> list[IdRange]:
    """Take a node out of the fleet. Returns the waiting jobs that could run only there, which are cancelled."""
    state = context.state
    if node.reservation:
        state.queue.fresh[node.reservation.line] = None
        reservations.release(state.fleet, node.reservation.line)
    if not may_return:
        context.order(node, Refuse(reason))
    incarnation, session = (None, None) if may_return else (node.incarnation, node.session)
    gpus_are_missed = bool(state.jobs) and node.has_real_gpus
    context.decide(facts.NodeGone(node.name, reason, incarnation, session, gpus_are_missed))
    context.announce("node.left", node=node.name, reason=Reason("removed" if is_removal else "left", reason))
    give_up_work(context, judge, node, reason)
    state.queue.fresh |= state.queue.concerned_by([node.name])

    def is_stranded(need: Need) -> bool:
        # A node that left by itself may come back under its name, so `on` goes on waiting for it.
        is_named = is_removal and node.name.lower() in map(str.lower, need.on)
        return node.name in need.pinned_nodes or (is_named and not matching.scope(state.fleet, need))

    waiting = {job for line in state.queue.lines.values() if is_stranded(line.need) for job in line.jobs}
    waiting |= {job.id for job in state.retried.values() if not job.attempt and is_stranded(job.need)}
    if stranded := ranges.ranges_of(waiting):
        context.decide(facts.JobsEnded(stranded, facts.Ending("cancelled", context.time, retries.stranded(reason))))
    return stranded


def give_up_work(context: Context, judge: attempts.Judge, node: Node, detail: str) -> None:
    """End, as lost, all that ran on a node that is lost or gone."""
    node.session = None
    node.contenders.clear()
    node.unclaimed.clear()
    for token in sorted(node.strays):
        reconciler.release_stray(context, node, token)
    attempts.lose_ranks_on(context, judge, node, detail)
    if node.setup:
        setups.ended(context, judge, node.setup, Exit(token=node.setup.token, stop="lost", detail=detail))


def _running_jobs(state: State, node: Node) -> list[int]:
    return sorted(tenant.job for token, tenant in node.tenants.items() if state.running(node.name, token))
