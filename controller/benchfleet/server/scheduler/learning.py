"""Deciding on a retry by what the submission's other retries did against the same error.

The first jobs with an error are retried, as a sample. The others are held, and `held_retries` settles them.
"""

from msgspec.structs import replace

from benchfleet.judge.verdict import Verdict
from benchfleet.server.scheduler import facts, matching, retries
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.facts import Lesson
from benchfleet.server.scheduler.fleet import Fleet
from benchfleet.server.scheduler.jobs import Job
from benchfleet.text.fingerprints import fingerprint_of, is_guess
from benchfleet_proto.record import AttemptRecord, Diagnosis, Reason

FIRST_SAMPLE = 8
"""How many jobs are retried before any is held, and how often an error must come back before a retry is dropped."""
MIN_MENDED = 3
MIN_MENDED_SHARE = 0.2
"""A guessed cause counts as transient once this share of its retries, and `MIN_MENDED` of them, have succeeded."""

_HELD = Reason("held", "its retry waits to see whether retries help other jobs with the same error")


def reconsider(context: Context, job: Job, diagnosis: Diagnosis, decision: retries.Decision) -> retries.Decision:
    """Go on retrying an error that no rule knows and that has come twice, if retries keep mending it in other jobs."""
    if not (isinstance(decision, Reason) and decision.code == "repeated" and is_guess(diagnosis)):
        return decision
    lesson = job.submission.lessons.by_key.get(_key(job, diagnosis))
    if lesson is None or diagnosis.category in job.spec.actions:
        return decision
    if lesson.mended < max(MIN_MENDED, MIN_MENDED_SHARE * lesson.retries):
        return decision
    again = retries.decide(
        replace(diagnosis, action="retry"), job.earlier, job.spec.max_attempts, False, context.chance
    )
    if isinstance(again, Reason):
        return again
    text = f"retried again: {lesson.mended} of {lesson.retries} retries have mended the same error, so it is transient"
    return retries.Retry(Reason("often_mended", text), again.backoff)


def count_retry(context: Context, job: Job, diagnosis: Diagnosis | None) -> None:
    """Note how the job's attempt ended, if it is part of a sample. A host's fault says nothing of the error."""
    lessons = job.submission.lessons
    if (lesson := lessons.of_job.get(job.id)) is None or (diagnosis and diagnosis.action == "retry_elsewhere"):
        return
    outcome: facts.RetryOutcome = "mended"
    if diagnosis:
        outcome = "came_back" if lessons.by_key.get(_key(job, diagnosis)) is lesson else "other_error"
    context.decide(facts.RetryCounted(job.id, outcome))


def retry_or_hold(context: Context, job: Job, record: AttemptRecord, backoff: float, verdict: Verdict) -> AttemptRecord:
    """End an attempt that deserves a retry, which may be held back. Returns its record as it is stored."""
    # The jobs of a trial wait for each other, so none can wait for a sample.
    noted = None if job.submission.submitted.launches else _noted(context.state.fleet, job, record, verdict)
    if noted and noted.held:
        record = replace(record, decision=_HELD)
    context.decide(facts.AttemptEnded(job.id, record, backoff=backoff))
    if noted:
        context.decide(noted)
    return record


def why_held(lesson: Lesson) -> Reason:
    so_far = f"; so far {came_back_text(lesson)}" if lesson.retries else ""
    return Reason(_HELD.code, _HELD.text + so_far)


def came_back_text(lesson: Lesson) -> str:
    return f"the same error came back in {lesson.came_back} of {lesson.retries} retries"


def better_chance(fleet: Fleet, job: Job, failed: AttemptRecord) -> str | None:
    """Why this job's retry would be another experiment than those of the sample, if it would."""
    share = failed.failed_on
    node = fleet.nodes[share.node]
    if node.quarantined or node.lost or node.problem or not node.sound.issuperset(share.gpus):
        return f"it failed on hardware of {node.name} that is now out of use"
    if len(share.gpus) < (job.need.gpus.prefer or 0):
        more = replace(job.need.gpus, count=len(share.gpus) + 1)
        if matching.can_run(fleet, replace(job.need, gpus=more)):
            return "it may get more GPUs"
    if failed.diagnosis and failed.diagnosis.category == "gpu_oom":
        size = min((node.gpus[gpu].memory or 0 for gpu in share.gpus), default=0)
        if size and matching.can_run(fleet, replace(job.need, larger_than=size)):
            return "there is a larger GPU"
    return None


def untried_place(fleet: Fleet, job: Job, lesson: Lesson) -> str | None:
    """Why the error may belong to the hardware on which it was seen, while the job could run on other hardware."""
    if job.group is not None or job.need.pin:
        return None
    if len(lesson.nodes) == 1 and matching.can_run(fleet, replace(job.need, shunned=frozenset(lesson.nodes))):
        return f"the error was seen only on {min(lesson.nodes)}"
    failed = job.earlier[-1]
    # No GPU is larger, or `better_chance` would have said so.
    if not failed.failed_on.gpus or (failed.diagnosis and failed.diagnosis.category == "gpu_oom"):
        return None
    for node in matching.candidates(fleet, job.need):
        gpus = matching.eligible_gpus(job.need, node)
        unseen = {gpu for gpu in gpus if (node.gpus[gpu].model or "") not in lesson.gpu_models}
        if choice := node.chooser.choose(job.need.gpus, frozenset(unseen)):
            return f"the error was never seen on {choice.model}"
    return None


def _noted(fleet: Fleet, job: Job, record: AttemptRecord, verdict: Verdict) -> facts.FailureNoted | None:
    """The job's part in the lesson on its error, if it has one. Only its first failure of its own gives it one."""
    diagnosis, lessons = record.diagnosis, job.submission.lessons
    if diagnosis is None or record.free or diagnosis.action == "retry_elsewhere":
        return None
    if job.submission.submitted.count == 1 or not all(past.free for past in job.earlier):
        return None
    key = _key(job, diagnosis)
    if diagnosis.category in job.spec.actions or not lessons.has_room_for(key) or better_chance(fleet, job, record):
        return None
    lesson = lessons.by_key.get(key) or Lesson()
    in_doubt = lesson.mended or lesson.is_starved or lesson.came_back + len(lesson.pending) < FIRST_SAMPLE
    if in_doubt or fingerprint_of(diagnosis).says_little or lessons.has_passed(job.cell_key):
        return facts.FailureNoted(job.id, key)
    return facts.FailureNoted(
        job.id, key, facts.Ending("failed", "", warnings=verdict.warnings, environment=verdict.environment)
    )


def _key(job: Job, diagnosis: Diagnosis) -> str:
    """The name of the lesson. A job of `each` is a test of its node, so other nodes' retries do not speak for it."""
    digest = fingerprint_of(diagnosis).digest
    return " ".join([digest, *job.need.pinned_nodes])
