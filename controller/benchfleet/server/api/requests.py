"""Answering clients. An answer is sent only after the facts behind it are stored."""

from collections.abc import Callable
from typing import assert_never

import msgspec
from msgspec.structs import replace

from benchfleet.diagnosis import RuleBook
from benchfleet.jobfile.validate import refuse_visibility_variables
from benchfleet.server.api import changing
from benchfleet.server.api.experiments import Experiments
from benchfleet.server.api.importing import Imports
from benchfleet.server.api.overview import Overviews
from benchfleet.server.scheduler import submissions
from benchfleet.server.scheduler.core import Core
from benchfleet.server.scheduler.facts import GpusExpected, Submitted
from benchfleet.server.scheduler.views import node_view
from benchfleet.server.store.history import History
from benchfleet.server.store.journal import Journal
from benchfleet.server.validation import check_size, check_spec
from benchfleet.text import ranges
from benchfleet_proto import __version__, api
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import KIB

PAGE_BYTES = 384 * KIB
"""A page of records ends at this size, so that it fits in a message even if its last record is the largest."""
MAX_RANGES_IN_REPLY = 20_000
MAX_ORIGIN_BYTES = 256 * KIB
"""The largest origin that fits in one order together with the largest spec."""


class _RawPage(msgspec.Struct):
    """`api.JobPage`, with the stored JSON passed through."""

    records: list[msgspec.Raw]
    more: bool


class Requests:
    def __init__(
        self,
        core: Core,
        history: History,
        imports: Imports,
        overviews: Overviews,
        book: RuleBook,
        journal: Journal,
        dropped: Callable[[], int],
    ) -> None:
        self._core = core
        self._state = core.state
        self._history = history
        self._imports = imports
        self._overviews = overviews
        self._book = book
        self._experiments = Experiments(core.context, history, book)
        self._journal = journal
        self._dropped = dropped

    def answer(self, request: api.QuickRequest) -> object:
        """Carry a request out, and return its answer. An `InputError` is raised before anything is changed."""
        match request:
            case api.Submit():
                return self.repeated(request.key) or self.accept(self.draft(request), request.dry_run)
            case api.OpenExperiment():
                return self._experiments.open(request)
            case api.FindExperiment():
                return self._experiments.find(request)
            case api.SubmitTrial():
                return self.repeated(request.key) or self.accept(self._experiments.draft(request), dry_run=False)
            case api.AskRoom():
                return self._experiments.room(request)
            case api.GiveUpLaunches():
                return self._experiments.give_up(request)
            case api.EndExperiment():
                return self._experiments.end(request)
            case api.ChangeJobs():
                changed = changing.change(self._core.context, self._history, request)
                return replace(changed, jobs=coarse(changed.jobs))
            case api.KnownImports():
                return self._imports.known(request.tokens)
            case api.Import():
                return self._imports.add(request)
            case api.Resolve():
                return self._history.resolve(
                    request.selectors,
                    request.owner,
                    own_names_only=request.own_names_only,
                    latest_only=request.latest_only,
                )
            case api.ListJobs():
                return self._list_jobs(request)
            case api.Unfinished():
                return self._progress(ranges.merged(request.ranges))
            case api.Cancel():
                return coarse(self._core.cancel(ranges.merged(request.ranges), request.owner))
            case api.ListNodes():
                return self._list_nodes(request.after)
            case api.SetDrained(drained=True):
                return node_view(self._core.drain(request.node, request.gpu, request.reason or "drained"))
            case api.SetDrained():
                return node_view(self._core.resume(request.node, request.gpu))
            case api.ExpectGpus():
                self._core.context.decide(GpusExpected(request.expected))
                return True
            case api.ForgetNode():
                forgotten = self._core.forget(request.node, request.owner)
                return replace(forgotten, cancelled=coarse(forgotten.cancelled))
            case api.GetStatus():
                return self._status()
            case api.GetOverview():
                return self._overviews.overview()
            case api.ListSweeps():
                return self._overviews.sweeps_before(request.before)
            case api.FindSweep():
                return self._overviews.find(request.selector, request.owner)
            case api.ListSubmissions():
                return self._overviews.submissions_named(request.name, request.limit)
            case _:
                assert_never(request)

    def repeated(self, key: str) -> api.Receipt | None:
        submitted = self._history.submission_of(self._state.keys[key]) if key in self._state.keys else None
        return self._receipt(submitted) if submitted else None

    def draft(self, request: api.Submit) -> Submitted:
        check_spec(request.spec, self._book)
        check_size("submitting shell's environment", request.origin, MAX_ORIGIN_BYTES)
        refuse_visibility_variables(request.spec)
        if request.spec.files and not request.spec.shipped:
            raise InputError("the job's files were not uploaded; submit it with benchfleet's own client")
        return submissions.draft(self._core.context, request.key, request.spec, request.origin)

    def accept(self, submitted: Submitted, dry_run: bool) -> api.Receipt:
        # The receipt is made first, so that a bug in making it leaves no jobs behind a failed request.
        receipt = self._receipt(submitted)
        if dry_run:
            # Both lists of ranges need not fit in one message.
            return replace(receipt, pins=submitted.pins, skipped=submitted.skipped, reused=[])
        self._core.submit(submitted)
        return receipt

    def _receipt(self, submitted: Submitted) -> api.Receipt:
        warnings = submissions.warnings(self._state, submitted) if submitted.count else []
        note = submissions.turns_note(self._state, submitted)
        return api.Receipt(
            submission=submitted.id,
            count=submitted.count,
            reused=submitted.reused,
            warnings=warnings,
            notes=[note] if note else [],
        )

    def _list_jobs(self, request: api.ListJobs) -> _RawPage:
        if request.ranges is not None:
            wanted = request.ranges
        elif request.name or request.since:
            wanted = self._history.search(request.name, request.since, request.after)
        else:
            wanted = self._history.latest(request.recent) if request.recent else [(1, self._state.next_id - 1)]
        page, size = _RawPage([], more=False), 0
        for _, body in self._history.records(
            ranges.merged((max(first, request.after + 1), last) for first, last in wanted)
        ):
            if size > PAGE_BYTES:
                page.more = True
                break
            page.records.append(msgspec.Raw(body))
            size += len(body)
        return page

    def _progress(self, wanted: list[api.IdRange]) -> api.Progress:
        jobs = list(self._state.jobs_in(wanted))
        held = sum(job.id in job.submission.lessons.held for job in jobs)
        return api.Progress(
            unfinished=coarse(ranges.ranges_of(job.id for job in jobs)),
            running=sum(job.attempt is not None for job in jobs),
            retried=sum(bool(job.earlier) for job in jobs) - held,
            held=held,
            paused=sum(job.paused_by is not None and not job.attempt for job in jobs),
        )

    def _list_nodes(self, after: str) -> api.NodePage:
        nodes, size = self._state.fleet.nodes, 0
        views: list[api.NodeView] = []
        for name in sorted(name for name in nodes if name > after):
            if size > PAGE_BYTES:
                return api.NodePage(views, more=True)
            views.append(node_view(nodes[name], self._state.now))
            size += len(msgspec.json.encode(views[-1]))
        return api.NodePage(views, more=False)

    def _status(self) -> api.Status:
        state = self._state
        return api.Status(
            controller_version=__version__,
            cluster=self._journal.cluster,
            epoch=self._journal.epoch,
            jobs={"queued": state.queued, "running": len(state.attempts)},
            nodes_heard=sorted(name for name, node in state.fleet.nodes.items() if node.session),
            dropped_messages=self._dropped(),
            unpublished=len(state.results.items),
        )


def coarse(found: list[api.IdRange]) -> list[api.IdRange]:
    """Few enough ranges for one reply. Past the limit, the last range also covers the gaps after it."""
    if len(found) <= MAX_RANGES_IN_REPLY:
        return found
    return [*found[: MAX_RANGES_IN_REPLY - 1], (found[MAX_RANGES_IN_REPLY - 1][0], found[-1][1])]
