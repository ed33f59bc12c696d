"""The controller's part in experiments: it keeps each one's question, and queues the trials that its driver sends."""

from msgspec.structs import replace

from benchfleet.diagnosis import RuleBook
from benchfleet.jobfile.validate import refuse_visibility_variables
from benchfleet.server.scheduler import changes, matching, submissions, visibility
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.facts import Ending, Finished, Submitted
from benchfleet.server.scheduler.finishes import experiment_key
from benchfleet.server.scheduler.needs import need_of
from benchfleet.server.scheduler.views import JobViews
from benchfleet.server.store.history import History
from benchfleet.server.validation import check_size, check_spec
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.changes import Change
from benchfleet_proto.errors import InputError
from benchfleet_proto.experiments import MAX_EXPERIMENT_BYTES
from benchfleet_proto.spec import MAX_JOBS_PER_SUBMISSION, MAX_SPEC_BYTES, JobSpec
from benchfleet_proto.units import KIB
from benchfleet_proto.workspaces import commit_of

MAX_ORIGIN_BYTES = 64 * KIB
"""With the largest spec and experiment, a view still fits in a message."""


class Experiments:
    def __init__(self, context: Context, history: History, book: RuleBook) -> None:
        self._context, self._state, self._history, self._book = context, context.state, history, book

    def open(self, request: api.OpenExperiment) -> api.ExperimentView:
        state, spec = self._state, request.spec
        if request.key in state.keys:
            return self._view(self._opening(state.keys[request.key]))
        check_size("job's definition", spec, MAX_SPEC_BYTES)
        check_size("experiment's question", request.experiment, MAX_EXPERIMENT_BYTES)
        check_size("submitting shell's environment", request.origin, MAX_ORIGIN_BYTES)
        check_spec(_for_launches(spec), self._book, request.sample)
        refuse_visibility_variables(spec)
        if spec.resources.each:
            raise InputError("resources.each: an experiment chooses its own GPUs; leave it out, and use `on`")
        allowed = visibility.allowed_gpus(state.fleet, request.origin, spec.resources.on)
        need = need_of(spec, request.sample, None, allowed)
        if allowed is not None:
            visibility.check_enough(state.fleet, request.origin, allowed, {need})
        opening = Submitted(
            id=state.next_id,
            count=0,
            key=request.key,
            spec=spec,
            origin=request.origin,
            at=self._context.time,
            allowed_gpus=allowed,
            experiment=request.experiment,
        )
        # Every launch gets the same share of the cores, however many happen to run beside it.
        at_once = submissions.side_by_side(replace(opening, count=MAX_JOBS_PER_SUBMISSION), need)
        submissions.accept(self._context, opening := replace(opening, side_by_side=at_once))
        return self._view(opening)

    def find(self, request: api.FindExperiment) -> list[api.ExperimentView]:
        if request.id is not None:
            found = self._history.submission_of(request.id)
            return [self._view(sweep)] if found and (sweep := self._history.sweep_of(found)).experiment else []
        for one in self._history.submissions_named(request.name):
            if one.experiment and one.experiment.kind == request.kind and request.owner in (None, one.origin.owner):
                return [self._view(one)]
        return []

    def draft(self, request: api.SubmitTrial) -> Submitted:
        opening = self._opening(request.experiment)
        spec = replace(_for_launches(opening.spec), commits=request.commits, max_attempts=request.max_attempts)
        check_size("trial", (request.launches, request.digests), MAX_EXPERIMENT_BYTES)
        for launch in request.launches:
            check_spec(spec, self._book, launch.params)
            if spec.source and not commit_of(spec, launch.params):
                raise InputError("the job's source was not uploaded; submit it with benchfleet's own client")
        submissions.check_room(self._state, len(request.launches))
        return replace(
            opening,
            id=self._state.next_id,
            count=len(request.launches),
            key=request.key,
            spec=spec,
            at=self._context.time,
            sweep=opening.id,
            family=opening.id,
            experiment=None,
            launches=request.launches,
            digests=request.digests,
        )

    def room(self, request: api.AskRoom) -> api.Room:
        opening, fleet = self._opening(request.experiment), self._state.fleet
        try:
            need = need_of(opening.spec, request.params, None, opening.allowed_gpus)
        except (KeyError, ValueError):
            raise InputError("the cell does not say how many GPUs it needs") from None
        nodes = matching.admitting(
            fleet, need, (node for node in matching.scope(fleet, need).values() if node.has_room)
        )
        rooms = [
            room
            for node in nodes
            if matching.fits_when_idle(fleet, need, node) and (room := matching.room_on(fleet, need, node))
        ]
        sizes = sorted(
            len(need.allowed_of(name, frozenset(node.gpus)))
            for name, node in matching.scope(fleet, need).items()
            if matching.has_labels(need, node) and not node.chooser.miss(matching.gpus_needed(fleet, need))
        )
        most_gpus = sizes[-need.nodes] if len(sizes) >= need.nodes else None
        jobs = sum(rooms) // need.nodes
        if (cap := fleet.holdings.cap) and (size := matching.gpus_needed(fleet, need).count * need.nodes):
            jobs = min(jobs, max(cap - fleet.holdings.of(opening.origin.owner).given, 0) // size)
            most_gpus = most_gpus and min(most_gpus, cap // need.nodes)
        standing = self._state.sweep_changes.get(opening.id)
        change = standing.change if standing else Change()
        return api.Room(0 if change.paused else jobs, len(rooms) // need.nodes, most_gpus, change.max_parallel)

    def end(self, request: api.EndExperiment) -> bool:
        """Have the experiment's end announced, once. A pause ends with it, so that `--resume` runs."""
        opening, state = self._opening(request.experiment), self._state
        if opening.id in state.sweep_changes:
            changes.change_sweep(self._context, opening.id, Change(paused=False), opening.origin.owner)
        key = experiment_key(opening.id, ranges.count(self._history.own_ids(opening)))
        if is_new := key not in state.keys:
            finish = Finished(
                submission=opening.id,
                name=opening.spec.name,
                owner=opening.origin.owner,
                outcomes=request.outcomes,
                after_result=state.results.decided,
                key=key,
            )
            self._context.decide(finish)
        return is_new

    def give_up(self, request: api.GiveUpLaunches) -> list[api.IdRange]:
        views = JobViews(self._state)
        own = [
            job for job in self._state.jobs_in(request.ranges) if job.submission.submitted.sweep == request.experiment
        ]
        misses = [(job, why) for job in own if (why := views.record(job).reason) and why.code == "unsatisfiable"]
        for job, reason in misses:
            submissions.end_waiting(self._context, [job], Ending("failed", self._context.time, reason))
        return ranges.ranges_of(job.id for job, _ in misses)

    def _opening(self, number: int) -> Submitted:
        if (found := self._history.submission_of(number)) is None or found.experiment is None:
            raise InputError(f"there is no experiment @{number}; the broker may have lost its store")
        return found

    def _view(self, opening: Submitted) -> api.ExperimentView:
        assert opening.experiment
        jobs = self._history.own_ids(opening)
        return api.ExperimentView(
            id=opening.id, experiment=opening.experiment, spec=opening.spec, origin=opening.origin, jobs=jobs
        )


def _for_launches(spec: JobSpec) -> JobSpec:
    return replace(spec, matrix=None, repeat=1, precision=None)
