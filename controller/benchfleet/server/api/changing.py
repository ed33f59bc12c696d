"""Answering `pause`, `unpause` and `change`."""

from benchfleet.server.scheduler import changes
from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.facts import Submitted
from benchfleet.server.scheduler.finishes import experiment_key
from benchfleet.server.store.history import History, words_of
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.changes import Changed


def selection(history: History, request: api.ChangeJobs) -> tuple[list[api.IdRange], list[Submitted]]:
    """The ids that the selectors stand for, and the sweeps and experiments that they name as a whole."""
    wanted = history.resolve(request.selectors, request.owner, own_names_only=True)
    named = (history.sweep_named(word, request.owner) for word in words_of(request.selectors))
    return wanted, list({sweep.id: sweep for sweep in named if sweep}.values())


def change(context: Context, history: History, request: api.ChangeJobs) -> Changed:
    wanted, sweeps = selection(history, request)
    jobs = changes.change_jobs(context, wanted, request.change, request.owner)
    unfinished = {job.submission.submitted.sweep or job.submission.submitted.id for job in jobs}
    experiments = [
        sweep.id
        for sweep in sweeps
        if sweep.experiment and experiment_key(sweep.id, ranges.count(history.own_ids(sweep))) not in context.state.keys
    ]
    for sweep in sweeps:
        if sweep.id in unfinished or sweep.id in experiments:
            changes.change_sweep(context, sweep.id, request.change, request.owner)
    running = sum(job.attempt is not None for job in jobs)
    ids = ranges.ranges_of(job.id for job in jobs)
    return Changed(jobs=ids, queued=len(jobs) - running, running=running, experiments=experiments)
