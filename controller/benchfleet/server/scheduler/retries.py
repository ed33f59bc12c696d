"""Whether a failed attempt is followed by another, when, and where."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from benchfleet.server.scheduler import matching
from benchfleet.server.scheduler.fleet import Fleet
from benchfleet.server.scheduler.jobs import Job
from benchfleet.server.scheduler.needs import Need
from benchfleet_proto.record import AttemptRecord, Diagnosis, Reason
from benchfleet_proto.units import format_duration

MAX_FREE_MOVES = 3
MAX_SETUP_MOVES = 30
"""How often a job moves for a missing folder. A mistyped `path` must not send it round a thousand nodes."""
MAX_CUT_OFFS = 50
"""How often a job moves off nodes that leave, before that counts as a loss. It may be longer than any allocation."""
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class Retry:
    reason: Reason
    backoff: float
    free: bool = False
    """Whether the failed attempt is left out of the count against `max_attempts`."""


Decision = Retry | Reason
"""Another attempt, or the reason why the failure is final."""


def decide(
    diagnosis: Diagnosis, earlier: Sequence[AttemptRecord], max_attempts: int, node_suspect: bool, chance: Random
) -> Decision:
    category, action = diagnosis.category, diagnosis.action
    counted = [attempt for attempt in earlier if not attempt.free]
    moves = len(earlier) - len(counted) - _cut_offs(earlier)
    if action == "retry_elsewhere" and moves < MAX_FREE_MOVES:
        text = f"{category} is the host's fault, so it costs no attempt (free move {moves + 1} of {MAX_FREE_MOVES})"
        return Retry(Reason("free_move", text), backoff_after(0, chance), free=True)
    if node_suspect and not earlier and category != "wrong_result":
        text = "the node fails one job after another at once, while the same submission works elsewhere"
        return Retry(Reason("node_suspect", f"{text}, so it costs no attempt"), backoff_after(0, chance), free=True)
    if action == "fail":
        return Reason("permanent", f"running it again cannot help against {category}")
    if action == "retry_once" and any(past.diagnosis and past.diagnosis.category == category for past in counted):
        return Reason("repeated", f"{category} came twice, so it is not chance")
    if len(counted) + 1 >= max_attempts:
        return Reason("out_of_attempts", f"no attempt is left (max_attempts is {max_attempts})")
    backoff = backoff_after(len(counted), chance)
    kind = "may be chance" if action == "retry_once" else "is transient"
    return Retry(Reason("retried", f"{category} {kind}, so it is retried after {format_duration(backoff)}"), backoff)


def decide_cut_off(job: Job, node: str) -> Retry | None:
    """Move a job whose node has left under it. That is nobody's fault, so it uses up no free move either."""
    if _cut_offs(job.earlier) >= MAX_CUT_OFFS:
        return None
    return Retry(Reason("node_left", f"{node} has left, so the job moves, and that costs no attempt"), 0.0, free=True)


def stranded(why_gone: str) -> Reason:
    return Reason("node_gone", f"it can run on no other node, and {why_gone}")


def _cut_offs(earlier: Sequence[AttemptRecord]) -> int:
    return sum(attempt.decision is not None and attempt.decision.code == "node_left" for attempt in earlier)


def decide_on_setup(fleet: Fleet, job: Job, node: str, chance: Random) -> Decision:
    """Move a job off a node that lacks a folder of its `path`, if there is a node that it has not tried."""
    lacking = {node} | {
        past.failed_on.node for past in job.earlier if past.diagnosis and past.diagnosis.category == "host_setup"
    }
    if len(job.earlier) < MAX_SETUP_MOVES and matching.can_run(fleet, replace(job.need, shunned=frozenset(lacking))):
        reason = Reason("free_move", f"{node} lacks what the job needs, so it moves, and that costs no attempt")
        return Retry(reason, backoff_after(0, chance), free=True)
    return Reason("no_node_set_up", "no node that could run it has been found to have what it needs")


def decide_disturbed(job: Job, disturbances: Sequence[Reason], chance: Random) -> Retry | None:
    """Repeat a success that was disturbed, if the job asks for that. The last attempt that is allowed stands."""
    counted = sum(not attempt.free for attempt in job.earlier)
    if not disturbances or job.spec.on_disturbed != "repeat" or counted + 1 >= job.spec.max_attempts:
        return None
    text = f"the measurement was disturbed ({disturbances[0].text}), so it is repeated"
    return Retry(Reason("disturbed", text), backoff_after(counted, chance))


def need_for_retry(fleet: Fleet, job: Job) -> Need:
    tried: dict[str, set[int]] = {}
    shunned: set[tuple[str, int | None]] = set()
    larger_than = 0
    for attempt in job.earlier:
        for share in attempt.nodes:
            tried.setdefault(share.node, set()).update(share.gpus)
        if (diagnosis := attempt.diagnosis) is None:
            continue
        share = attempt.failed_on
        node = fleet.nodes[share.node]
        if attempt.free or diagnosis.action == "retry_elsewhere" or node.keeps_failing(None):
            shunned.add((node.name, None))
        shunned.update((node.name, gpu) for gpu in share.gpus if node.keeps_failing(gpu))
        if diagnosis.category == "gpu_oom":
            sizes = [node.gpus[gpu].memory or 0 for gpu in share.gpus if gpu in node.gpus]
            larger_than = max(larger_than, min(sizes, default=0))
    need = replace(
        job.need,
        tried=tuple((name, tuple(sorted(gpus))) for name, gpus in sorted(tried.items())),
        shunned=frozenset(name for name, gpu in shunned if gpu is None),
        shunned_gpus=frozenset((name, gpu) for name, gpu in shunned if gpu is not None),
        larger_than=larger_than,
    )
    if doubted := _doubted_node(job):
        # This wish must not cost the others, such as that for a larger GPU.
        granted = matching.attainable(fleet, need)
        if matching.can_run(fleet, replace(granted, shunned=granted.shunned | {doubted})):
            return replace(need, shunned=need.shunned | {doubted})
    return need


def _doubted_node(job: Job) -> str | None:
    """The node on which the job has just failed, if the next attempt may be its last and should wait for another.

    A bad node frees its slots sooner than a good one, so it would get its own retries back. The wait is worth it if the
    submission has passed only elsewhere, and costs nothing if it runs elsewhere and has other jobs for this node.
    """
    failed, submission = job.earlier[-1], job.submission
    if failed.diagnosis is None or job.group is not None:
        return None
    counted = sum(not attempt.free for attempt in job.earlier)
    if failed.diagnosis.action != "retry_once" and counted + 1 < job.spec.max_attempts:
        return None
    node = failed.failed_on.node
    passes_only_elsewhere = bool(submission.succeeded_on) and node not in submission.succeeded_on
    others_wait = submission.unfinished - len(submission.running) > 1
    runs_elsewhere = any(other.rank_on(node) is None for other in submission.running)
    return node if passes_only_elsewhere or (others_wait and runs_elsewhere) else None


def backoff_after(retries: int, chance: Random) -> float:
    return min(FIRST_BACKOFF_SECONDS * 2.0**retries, MAX_BACKOFF_SECONDS) * chance.uniform(0.5, 1.0)
