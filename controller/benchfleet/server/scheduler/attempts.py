"""The life of an attempt: its start, its ranks' ends, and what becomes of the job."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from benchfleet.judge.verdict import Verdict
from benchfleet.server.scheduler import blame, facts, learning, matching, precision, retries
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.fleet import Node
from benchfleet.server.scheduler.gangs import Placement
from benchfleet.server.scheduler.jobs import Attempt, Job
from benchfleet.text.network_text import span_text
from benchfleet_proto.messages import CheckHealth, Exit, Forget, Gang, Kill
from benchfleet_proto.record import AttemptRecord, Diagnosis, JobState, Metric, NodeShare, Reason, timestamp
from benchfleet_proto.units import MAX_SECONDS

GANG_PORTS = range(20_000, 30_000)
"""The ports from which a gang gets one. They lie below the kernel's range for outgoing connections."""


Judge = Callable[[Attempt], Verdict]


def share_of(node: Node, gpus: tuple[int, ...], worst_link: str | None = None) -> NodeShare:
    models, simulated = set(), False
    for index in gpus:
        if gpu := node.gpus.get(index):
            models.add(gpu.model)
            simulated |= gpu.simulated
    model = " + ".join(sorted(filter(None, models))) or None
    return NodeShare(
        node=node.name,
        gpus=gpus,
        gpu_model=model,
        worst_link=worst_link,
        simulated=simulated,
        network=node.inventory.network,
        nvlink_domain=node.inventory.nvlink_domain,
    )


def start(context: Context, job: Job, placement: Placement) -> None:
    number = job.next_attempt
    shares = [share_of(node, choice.gpus, choice.worst_link) for node, choice in placement]
    record = AttemptRecord(
        number=number,
        token=context.new_token(),
        nodes=shares,
        started_at=context.time,
        placement=_why_here(job, placement, shares),
    )
    gang = None
    if len(placement) > 1:
        hosts = [node.inventory.address for node, _ in placement]
        gang = Gang(hosts, context.chance.choice(GANG_PORTS), [node.name for node, _ in placement])
    context.decide(facts.AttemptStarted(job.id, record, gang))
    attempt = context.state.attempts[record.token]
    for rank, (node, choice) in enumerate(placement):
        context.assign(node, attempt, rank)
        context.announce("attempt.started", job=job.id, attempt=number, node=node.name, gpus=choice.gpus)


def stop(context: Context, attempt: Attempt) -> None:
    """Order the end of the ranks that still run."""
    for rank, share in enumerate(attempt.record.nodes):
        if rank not in attempt.exits and attempt.kill_reason:
            context.order(context.state.fleet.nodes[share.node], Kill(attempt.token, attempt.kill_reason))


def rank_ended(context: Context, judge: Judge, attempt: Attempt, rank: int, report: Exit) -> None:
    attempt.exits[rank] = report
    running = len(attempt.record.nodes) - len(attempt.exits)
    if attempt.gang and attempt.first_failure is None and (report.stop or report.failed_step is not None):
        context.decide(facts.RankFailed(attempt.job.id, rank))
        stop(context, attempt)
    if not running:
        if attempt.gang:
            attempt.exits = dict(sorted(attempt.exits.items()))
        _conclude(context, attempt, judge(attempt))


def lose_ranks_on(context: Context, judge: Judge, node: Node, detail: str) -> None:
    for token in list(node.tenants):
        if found := context.state.running(node.name, token):
            attempt, rank = found
            context.decide(facts.RankLost(attempt.job.id, rank, detail))
            rank_ended(context, judge, attempt, rank, attempt.exits[rank])


def _end_of(context: Context, attempt: Attempt) -> str:
    """When the attempt ended. For an inherited one its hosts say, since an outage or a clock step may lie between."""
    if saved_at := context.cut_off.get(attempt.token):
        return max(saved_at, attempt.record.started_at)
    if attempt.token in context.inherited and (seconds := max(report.seconds for report in attempt.exits.values())):
        return timestamp(datetime.fromisoformat(attempt.record.started_at).timestamp() + min(seconds, MAX_SECONDS))
    return context.time


def _conclude(context: Context, attempt: Attempt, verdict: Verdict) -> None:
    job, nodes = attempt.job, context.state.fleet.nodes
    diagnosis = verdict.diagnosis
    if diagnosis and attempt.token in context.cut_off:
        diagnosis = replace(diagnosis, advice="The node is not at fault: a backup cannot hold an attempt that runs.")
    cancelled = attempt.cancelled_by is not None and (diagnosis is not None or _was_stopped(attempt))
    if diagnosis and not cancelled and _await_health_checks(context, attempt):
        return
    blame.heed_hosts(context, attempt)
    record = _with_exits(attempt, verdict)
    decision: retries.Decision | None = None
    state: JobState = "succeeded"
    if cancelled:
        state, diagnosis = "cancelled", None
        decision = Reason("cancelled", f"cancelled by {attempt.cancelled_by}")
    elif diagnosis:
        state, decision = "failed", _decide_retry(context, attempt, diagnosis)
        if isinstance(decision, retries.Retry) and decision.reason.code == "node_left":
            diagnosis = replace(diagnosis, advice="A job with a `timeout` goes only to nodes that stay for that long.")
        gone = [context.state.fleet.gone.get(name) for name in job.need.pinned_nodes if name not in nodes]
        if gone and isinstance(decision, retries.Retry):
            state, decision = "cancelled", retries.stranded(gone[0].reason if gone[0] else "its node is gone")
    else:
        blame.note_success(context, attempt)
        if attempt.cancelled_by is None:
            decision = retries.decide_disturbed(job, record.disturbances, context.chance)
            if decision is None:
                _add_round_if_needed(context, job, verdict.metrics)
    metrics = verdict.metrics if decision is None else [replace(metric, partial=True) for metric in verdict.metrics]
    if job.earlier and not cancelled:
        learning.count_retry(context, job, diagnosis)
    record = replace(record, ended_at=_end_of(context, attempt), exit_code=verdict.exit_code, diagnosis=diagnosis)
    if isinstance(decision, retries.Retry):
        record = replace(record, metrics=metrics, decision=decision.reason, free=decision.free)
        record = learning.retry_or_hold(context, job, record, decision.backoff, verdict)
    else:
        record = replace(record, decision=decision)
        ending = facts.Ending(state, context.time, decision, metrics, verdict.warnings, verdict.environment)
        context.decide(facts.AttemptEnded(job.id, record, ending))
    category, reason = diagnosis.category if diagnosis else None, record.decision
    context.announce("attempt.ended", job=job.id, attempt=record.number, state=state, category=category, reason=reason)
    for rank, share in enumerate(record.nodes):
        if rank not in attempt.lost:
            context.order(nodes[share.node], Forget(attempt.token))


def _with_exits(attempt: Attempt, verdict: Verdict) -> AttemptRecord:
    first = attempt.exits[0]
    record = replace(
        attempt.record,
        workdir=first.workdir,
        inputs=first.inputs,
        steps=[],
        telemetry=[],
        disturbances=[],
        artifacts=[],
        kept=[],
        setups=[],
        lost_ranks=sorted(attempt.lost),
    )
    for rank, report in attempt.exits.items():
        record.disturbances.extend(report.disturbances)
        for step in report.steps:
            record.steps.append(replace(step, rank=rank, has_hole=(rank, step.name) in verdict.holes))
        for gpu in report.telemetry:
            record.telemetry.append(replace(gpu, node=record.nodes[rank].node))
        for file in report.artifacts:
            record.artifacts.append(replace(file, rank=rank))
        if report.setup:
            record.setups.append(replace(report.setup, node=record.nodes[rank].node))
        if report.kept:
            record.kept.append(replace(report.kept, rank=rank, node=record.nodes[rank].node))
    return record


def _add_round_if_needed(context: Context, job: Job, metrics: list[Metric]) -> None:
    """While one cell is not precise enough, all go on, so that the host's drift touches them alike.

    It is decided with the job's end, so that a submission never looks finished in between.
    """
    cell, wanted = job.cell, job.spec.precision
    if not (cell and wanted and cell.spare and cell.unfinished == 1):
        return
    if precision.is_precise(precision.with_sample(cell.samples, metrics), wanted):
        return
    repeat = cell.spare[0].repeat
    failing = {context.state.jobs[held].cell_key for held in job.submission.lessons.held}
    for key, other in job.submission.cells.items():
        is_behind = other.spare and other.spare[0].repeat <= repeat and key not in failing
        if other is cell or (is_behind and not precision.is_constant(other.samples)):
            context.decide(facts.RepeatAdded(job.submission.submitted.id, key))


def _was_stopped(attempt: Attempt) -> bool:
    return any(report.stop for report in attempt.exits.values())


def _await_health_checks(context: Context, attempt: Attempt) -> bool:
    unchecked = [rank for rank, report in attempt.exits.items() if report.health_unchecked]
    for rank in unchecked:
        del attempt.exits[rank]
        context.order(context.state.fleet.nodes[attempt.record.nodes[rank].node], CheckHealth(attempt.token))
    return bool(unchecked)


def _decide_retry(context: Context, attempt: Attempt, diagnosis: Diagnosis) -> retries.Decision:
    job, fleet = attempt.job, context.state.fleet
    if diagnosis.category == "node_lost" and diagnosis.action != "fail":
        node = fleet.nodes[attempt.record.nodes[diagnosis.rank or 0].node]
        if node.is_leaving and (move := retries.decide_cut_off(job, node.name)):
            return move
    node_suspect = blame.note_failure(context, attempt, diagnosis)
    if diagnosis.category == "host_setup" and diagnosis.action == "retry_elsewhere":
        return retries.decide_on_setup(fleet, job, attempt.record.nodes[diagnosis.rank or 0].node, context.chance)
    decision = retries.decide(diagnosis, job.earlier, job.spec.max_attempts, node_suspect, context.chance)
    decision = learning.reconsider(context, job, diagnosis, decision)
    if (
        isinstance(decision, Reason)
        or matching.has_sound_hardware(fleet, job.need)
        or matching.nearest_miss(fleet, job.need)
    ):
        return decision
    return blame.NO_SOUND_HARDWARE


def _why_here(job: Job, placement: Placement, shares: list[NodeShare]) -> Reason:
    if job.need.pin:
        return Reason("pinned", "`each` pins it there")
    node, choice = placement[0]
    text = choice.reason if choice.gpus else "it needs no GPU, and the node had a free slot"
    if span := span_text(shares):
        how = "as `near` asks" if job.need.near else "as close as the free nodes that suit it allowed"
        text = f"its {len(shares)} nodes are {span}, {how}; on {node.name}, {text}"
    bound = job.submission.family.bound.get(job.group) if job.group is not None else None
    if bound == node.name:
        return Reason("same_node", f"`same_node` keeps it on {bound}; {text}")
    if bound:
        return Reason("same_node_moved", f"its `same_node` group began on {bound}, which is out of use; {text}")
    return Reason("best_free", text)
