"""Settling the retries that are held back: drawing more of them into the sample, releasing them, or dropping them.

A job has only one result, so a retry is dropped as late as can be: when the submission has nothing else to run, or
holds too many. Until then, one success of the sample releases them all.
"""

from collections import Counter
from itertools import islice

from benchfleet.server.scheduler import blame, facts, matching
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.facts import Lesson
from benchfleet.server.scheduler.jobs import Job, Submission
from benchfleet.server.scheduler.learning import FIRST_SAMPLE, better_chance, came_back_text, untried_place
from benchfleet.server.scheduler.lessons import traits_of
from benchfleet.server.scheduler.planner import effective_need
from benchfleet.server.scheduler.state import State
from benchfleet.text import ranges
from benchfleet_proto.record import Reason

SAMPLE_EVERY = 12
"""After the first sample, one failure in this many is retried while the submission runs."""
MIN_WHOLE_SAMPLE = 12
WHOLE_SAMPLE_SHARE = 0.2
MAX_LAST_SAMPLE = 16
"""Before retries are dropped, the sample is filled up to that size and share, with at most this many more jobs."""
MAX_HELD = 256
"""Past this many held jobs for one error, the oldest are dropped as the sample's failures come in."""
WATCH_SECONDS = 10.0

_SAMPLED = Reason("sampled", "retried as part of a sample of the jobs with the same error")


def review(context: Context) -> None:
    state = context.state
    while state.to_review:
        submission, _ = state.to_review.popitem()
        lessons = submission.lessons
        is_due, lessons.is_due = lessons.is_due, False
        is_stuck = is_due and not submission.running and not _may_go_on(state, submission)
        is_done = is_stuck or submission.unfinished == len(lessons.held)
        for lesson in [lesson for lesson in lessons.by_key.values() if lesson.held]:
            _settle(context, lesson, is_done, is_stuck)
        if lessons.held and not lessons.is_watched:
            _watch(state, submission)


def _settle(context: Context, lesson: Lesson, is_done: bool, is_stuck: bool) -> None:
    state = context.state
    if lesson.mended:
        _release(context, list(lesson.held), _after_all("a retry has mended the same error in another job"))
        return
    if lesson.is_starved or (is_stuck and any(job in state.queue.line_of for job in lesson.pending)):
        _release(context, list(lesson.held), _after_all("the sample that it waited for found no place to run"))
        return
    is_closing = is_done and not lesson.pending
    size = FIRST_SAMPLE + (lesson.failures - FIRST_SAMPLE) // SAMPLE_EVERY
    if is_closing:
        size = max(MIN_WHOLE_SAMPLE, min(int(lesson.failures * WHOLE_SAMPLE_SHARE), size + MAX_LAST_SAMPLE))
        # An error may have stopped being permanent at any time, which the last job to fail with it would show.
        _release(context, [lesson.latest] if lesson.latest in lesson.held else [], _SAMPLED)
    wanted = max(size - lesson.sampled, FIRST_SAMPLE - lesson.came_back - len(lesson.pending))
    if wanted > 0:
        among = MAX_HELD if is_closing else wanted + 2 * SAMPLE_EVERY
        candidates = [state.jobs[job] for job in islice(reversed(lesson.held), among)]
        _release(context, _least_like_the_sample(lesson, candidates, wanted), _SAMPLED)
    if is_closing and not lesson.pending:
        _drop(context, lesson, len(lesson.held))
    elif lesson.came_back >= FIRST_SAMPLE:
        _drop(context, lesson, min(len(lesson.held) - MAX_HELD, lesson.came_back * SAMPLE_EVERY - lesson.dropped))


def _least_like_the_sample(lesson: Lesson, candidates: list[Job], wanted: int) -> list[int]:
    """The jobs whose node, GPUs and parameter values the sample has not tried, and then those far from it in the sweep.

    A bad host, or a flaky cell among ones that are too large, prints the same words as the rest and differs in these.
    """
    covered, sampled = set(lesson.covered), list(lesson.recent)
    untried = {job.id: set(traits_of(job.params, job.earlier[-1])) - covered for job in candidates}
    weights = Counter(trait for traits in untried.values() for trait in traits)

    def novelty(job: int) -> tuple[int, int]:
        return sum(weights[trait] for trait in untried[job]), min((abs(job - other) for other in sampled), default=0)

    for _ in range(min(wanted, len(untried))):
        sampled.append(best := max(untried, key=novelty))
        for trait in untried.pop(best):
            weights[trait] = 0
    return sampled[len(lesson.recent) :]


def _drop(context: Context, lesson: Lesson, count: int) -> None:
    """Fail the oldest held jobs, unless things have changed for some since they were held."""
    state = context.state
    jobs = [state.jobs[job] for job in islice(lesson.held, max(count, 0))]
    if flaky := [job.id for job in jobs if job.submission.lessons.has_passed(job.cell_key)]:
        _release(context, flaky, _after_all("another repeat of its cell has succeeded"))
        return
    for job in jobs:
        if chance := better_chance(state.fleet, job, job.earlier[-1]) or untried_place(state.fleet, job, lesson):
            _release(context, [job.id], _after_all(chance), as_sample=False)
    if futile := [job.id for job in jobs if job.id in lesson.held]:
        reason = Reason("futile", f"not retried: {came_back_text(lesson)} of other jobs")
        context.decide(facts.RetriesDropped(futile, reason, context.time))


def _release(context: Context, jobs: list[int], reason: Reason, as_sample: bool = True) -> None:
    """Queue held jobs again. As with any retry, one that only quarantined hardware could run fails instead."""
    if not jobs:
        return
    state, fleet = context.state, context.state.fleet
    context.decide(facts.RetriesReleased(jobs, reason, as_sample))
    needs = {state.jobs[job].need for job in jobs}
    hopeless = {
        one for one in needs if not (matching.has_sound_hardware(fleet, one) or matching.nearest_miss(fleet, one))
    }
    if stranded := [job for job in jobs if state.jobs[job].need in hopeless]:
        ending = facts.Ending("failed", context.time, blame.NO_SOUND_HARDWARE)
        context.decide(facts.JobsEnded(ranges.ranges_of(stranded), ending))


def _after_all(why: str) -> Reason:
    return Reason("released", f"retried after all: {why}")


def _watch(state: State, submission: Submission) -> None:
    """Review the submission again in a while. No event tells that the rest of its jobs can run nowhere."""
    lessons = submission.lessons

    def look() -> None:
        lessons.is_watched = False
        if lessons.held:
            lessons.is_due = True
            state.to_review[submission] = None

    lessons.is_watched = True
    state.after(WATCH_SECONDS, look)


def _may_go_on(state: State, submission: Submission) -> bool:
    """Whether the fleet could run a line that may hold a job of the submission."""
    submitted = submission.submitted
    return any(
        line.party.owner == submitted.origin.owner
        and (submission.is_changed or line.party.priority == submission.spec.priority)
        and line.paused in (None, submission)
        and line.head.id < submitted.id + submitted.count
        and matching.can_run(state.fleet, effective_need(state.fleet, line))
        for line in state.queue.lines.values()
    )
