"""Telling a bad host from a bad job, and taking bad hardware out of use without letting jobs take the fleet down."""

from msgspec.structs import replace

from benchfleet.server.scheduler import facts, matching
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.fleet import SUSPECT_AFTER_JOBS, Fleet, Node
from benchfleet.server.scheduler.jobs import Attempt
from benchfleet.text import ranges
from benchfleet_proto.record import AttemptRecord, Diagnosis, Reason

MAX_QUARANTINED_SHARE = 0.25
"""The most that jobs can have quarantined, of the GPUs and of the nodes. One of each is always allowed."""
QUICK_SECONDS = 5.0
PROVEN_SECONDS = 1.0
"""How much longer than a failure a job of the same submission must have run elsewhere, to count as working."""
MAX_PAUSE_SECONDS = 30
SAYS_NOTHING_OF_HARDWARE = ("node_lost", "gpu_oom", "host_oom", "download", "port_in_use", "host_setup")
"""Failures that depend on the job's size, on what it needs installed, or on the world outside."""
NEVER_A_GPUS_FAULT = ("network", "disk_full", "shm")

NO_SOUND_HARDWARE = Reason(
    "quarantined", "the only hardware that fits is quarantined or faulty; see `benchfleet nodes`"
)


def heed_hosts(context: Context, attempt: Attempt) -> None:
    """Act on what the hosts themselves saw."""
    for rank, report in attempt.exits.items():
        share = attempt.record.nodes[rank]
        node = context.state.fleet.nodes[share.node]
        if report.survivors:
            # Not subject to the cap: these GPUs are occupied whatever is decided.
            for gpu in share.gpus:
                _quarantine(context, node, gpu, f"a process of job {attempt.job.id} cannot be killed")
        for evidence in report.evidence:
            if evidence.quarantine and (evidence.gpu is None or evidence.gpu in node.gpus):
                _quarantine_within_cap(context, node, evidence.gpu, f"{evidence.text} (job {attempt.job.id})")


def note_success(context: Context, attempt: Attempt) -> None:
    job, fleet = attempt.job, context.state.fleet
    for share in attempt.record.nodes:
        job.submission.succeeded_on[share.node] += 1
        node = fleet.nodes[share.node]
        for memory in (node.quick_failures, node.pauses, node.strikes):
            for part in (None, *share.gpus) if memory else ():
                memory.pop(part, None)
    for failed in job.earlier:
        _strike(context, job.id, failed, attempt.record)


def note_failure(context: Context, attempt: Attempt, diagnosis: Diagnosis) -> bool:
    """Slow down a node or a GPU that fails one job after another. True if this failure is probably the node's fault."""
    job, fleet, rank = attempt.job, context.state.fleet, diagnosis.rank or 0
    share, report = attempt.record.nodes[rank], attempt.exits[rank]
    node, submission = fleet.nodes[share.node], job.submission
    failed_on = submission.failed_on.setdefault(diagnosis.category, set())
    failed_on.add(node.name)
    if report.stop not in (None, "start_failed") or report.seconds >= QUICK_SECONDS:
        return False
    for part in (None, *share.gpus):
        if not node.keeps_failing(part):
            node.quick_failures.setdefault(part, set()).add(job.id)
    sound = frozenset(gpu for gpu in matching.eligible_gpus(job.need, node) if not node.keeps_failing(gpu))
    if share.gpus and node.chooser.choose(job.need.gpus, sound):
        for gpu in filter(node.keeps_failing, share.gpus):
            _pause(context, node, gpu)
        if submission.succeeded_on[node.name]:
            return False
    if not node.keeps_failing(None):
        return False
    failing = frozenset(name for name, other in fleet.nodes.items() if other.keeps_failing(None))
    if not matching.can_run(fleet, replace(job.need, shunned=failing)):
        return False
    _pause(context, node, None)
    long_ago = context.state.now - report.seconds - PROVEN_SECONDS
    works_elsewhere = bool(submission.succeeded_on) or any(
        other.started < long_ago and other.rank_on(node.name) is None for other in submission.running
    )
    return works_elsewhere and failed_on == {node.name} and node.name not in submission.succeeded_on


def forgive(fleet: Fleet, node: Node) -> None:
    for memory in (node.quick_failures, node.strikes, node.pauses, node.paused):
        memory.clear()
    fleet.reopen(node)


def _pause(context: Context, node: Node, part: int | None) -> None:
    """Keep new jobs off a node or a GPU, for twice as long as last time. With nothing queued, there is no need."""
    if part in node.paused or not context.state.queue.lines:
        return
    fleet = context.state.fleet

    def unpause() -> None:
        node.paused.discard(part)
        fleet.reopen(node)

    node.paused.add(part)
    fleet.reindex(node)
    seconds = min(2 * node.pauses.get(part, 0) or 1, MAX_PAUSE_SECONDS)
    node.pauses[part] = seconds
    context.state.after(seconds, unpause)


def _strike(context: Context, job: int, failed: AttemptRecord, passed: AttemptRecord) -> None:
    """Count it against the hardware that a job failed there and passed elsewhere. Enough strikes quarantine it."""
    diagnosis = failed.diagnosis
    if diagnosis is None or diagnosis.category in SAYS_NOTHING_OF_HARDWARE:
        return
    share = failed.failed_on
    node = context.state.fleet.nodes[share.node]
    passed_here = next((other.gpus for other in passed.nodes if other.node == share.node), None)
    gpus = () if diagnosis.category in NEVER_A_GPUS_FAULT else share.gpus
    suspects: list[int | None] = [gpu for gpu in gpus if gpu not in (passed_here or ())]
    for suspect in suspects if passed_here is not None else [*suspects, None]:
        node.strikes.setdefault(suspect, set()).add(job)
    guilty = [gpu for gpu in suspects if len(node.strikes[gpu]) >= SUSPECT_AFTER_JOBS]
    if not guilty and len(node.strikes.get(None, ())) >= SUSPECT_AFTER_JOBS:
        guilty = [None]
    for gpu in guilty:
        jobs = ranges.format_ranges(ranges.ranges_of(node.strikes.pop(gpu)))
        _quarantine_within_cap(
            context, node, gpu, f"jobs {jobs} failed here ({diagnosis.category}) and passed elsewhere"
        )


def _quarantine_within_cap(context: Context, node: Node, gpu: int | None, reason: str) -> None:
    if node.quarantined or gpu in node.holds["quarantined"]:
        return
    nodes = [other for other in context.state.fleet.nodes.values() if not other.lost]
    if gpu is None:
        held, total = sum(other.quarantined for other in nodes), len(nodes)
    else:
        held = sum(len(other.gpus if other.quarantined else other.holds["quarantined"]) for other in nodes)
        total = sum(len(other.gpus) for other in nodes)
    if held + 1 <= max(1, total * MAX_QUARANTINED_SHARE):
        _quarantine(context, node, gpu, reason)
    else:
        text = f"not quarantined, since {MAX_QUARANTINED_SHARE:.0%} of the fleet is the most: {reason}"
        gpus = None if gpu is None else (gpu,)
        context.announce("quarantine.withheld", node=node.name, gpus=gpus, reason=Reason("cap", text))


def _quarantine(context: Context, node: Node, gpu: int | None, reason: str) -> None:
    state = context.state
    context.decide(facts.HoldChanged(node.name, gpu, "quarantined", reason))
    event, gpus = ("node.quarantined", None) if gpu is None else ("gpu.quarantined", (gpu,))
    context.announce(event, node=node.name, gpus=gpus, reason=Reason("quarantined", reason))
    # New jobs may wait for a repair. A retry, or a test of this very hardware, has its answer.
    stranded = [
        number
        for line in state.queue.lines.values()
        if (node.name in line.need.pinned_nodes if line.need.pin else line.need.tried)
        and not matching.has_sound_hardware(state.fleet, line.need)
        for number in line.jobs
    ]
    if stranded:
        ending = facts.Ending("failed", context.time, NO_SOUND_HARDWARE)
        context.decide(facts.JobsEnded(ranges.ranges_of(stranded), ending))
