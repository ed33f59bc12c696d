"""Queueing finished jobs again, as part of the sweeps that they belong to."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from benchfleet.plumbing.tasks import in_batches, paced
from benchfleet.server.api.importing import is_import
from benchfleet.server.scheduler.expansion import jobs_of, same_node_group
from benchfleet.server.scheduler.facts import Retried, Submitted
from benchfleet.server.scheduler.state import State
from benchfleet.server.store.history import History, words_of
from benchfleet.server.store.outcomes import outcomes_of
from benchfleet.text import ranges
from benchfleet_proto import api
from benchfleet_proto.errors import InputError
from benchfleet_proto.job_secrets import secrets_of_job
from benchfleet_proto.logins import Caller
from benchfleet_proto.masked_records import masked_params
from benchfleet_proto.messages import LostRank
from benchfleet_proto.substitution import substitute
from benchfleet_proto.units import KIB

PART_BYTES = 128 * KIB
"""The most that the jobs of one stored submission take. With the largest spec, it still fits in a message."""


class Retrying:
    """The work on one retry request. Only one runs at a time, so that two never queue the same job."""

    def __init__(self, state: State, history: History, request: api.Retry, caller: Caller) -> None:
        self.under_way: list[int] = []
        """Retries of the selected jobs that have not ended."""
        self.notes: list[str] = []
        self._state, self._history, self._request, self._caller = state, history, request, caller
        self._lost_ranks: dict[int, list[LostRank]] = {}

    async def drafts(self) -> list[Submitted]:
        """The submissions that would run the chosen jobs again. The caller gives them ids, keys and times."""
        chosen = await self._choose()
        sweeps: dict[tuple[int, str], tuple[Submitted, list[Retried]]] = {}
        remaining = sorted(chosen, reverse=True)
        while remaining:
            if (source := self._history.submission_of(remaining[-1])) is None:
                raise InputError(f"job {remaining[-1]} has no stored command to run again; submit it anew")
            own = set()
            while remaining and remaining[-1] < source.id + max(source.count, 1):
                own.add(remaining.pop())
            self._caller.check_owns(f"job {min(own)}", owner := source.origin.owner)
            if is_import(source):
                self.notes.append(
                    f"job {min(own)} was imported from a log, so its command is not known; "
                    f"`benchfleet run FILE --name {source.spec.name} --resume` runs the cells that lack a result"
                )
                continue
            sweep = self._history.sweep_of(source)
            sweep, retried = sweeps.get((sweep.id, owner), (replace(sweep, origin=source.origin), []))
            # Each trial of an experiment brings its own commits.
            sweeps[sweep.id, owner] = (
                replace(sweep, spec=replace(sweep.spec, commits=sweep.spec.commits | source.spec.commits)),
                retried,
            )
            async for job, position in paced(jobs_of(source)):
                if job in own:
                    retried.append(Retried(chosen[job], *position, self._lost_ranks.get(job, [])))
        if self.notes and not sweeps:
            raise InputError(self.notes[0])
        drafts: list[Submitted] = []
        for sweep, retried in sweeps.values():
            bound = await self._nodes_of_groups(sweep) if sweep.spec.resources.same_node else {}
            digests = await self._digests_of(sweep) if sweep.spec.image else {}
            drafts += (replace(self._draft(sweep, part, bound), digests=digests) for part in _parts(retried))
        return drafts

    async def _choose(self) -> dict[int, int]:
        """The jobs to run again, each with the one that its retry is to point to: itself, or its latest retry."""
        request = self._request
        wanted = self._history.resolve(request.selectors, request.owner)
        retries = self._history.retries_of(wanted)
        latest = {job: retry for retry, job in retries.items()}
        originals = ranges.without(wanted, retries)
        numbers = (int(word) for word in words_of(request.selectors) if word.isascii() and word.isdigit())
        named = {retries.get(job, job): job for job in numbers}
        is_single = ranges.count(originals) == 1
        chosen = {}
        async for batch in in_batches(ranges.ids_in(originals)):
            last = {job: latest.get(job, job) for job in batch}
            outcomes = outcomes_of(self._history, (job for job in last.values() if job not in self._state.jobs))
            for job, tip in last.items():
                if tip in outcomes:
                    if job in named or is_single or request.successes_too or outcomes[tip].state != "succeeded":
                        chosen[job] = named.get(job, tip)
                        self._lost_ranks[job] = outcomes[tip].lost_ranks
                elif tip != job:
                    self.under_way.append(tip)
                elif job in named or is_single:
                    raise InputError(f"job {job} has not ended; wait for it, or cancel it first")
        return chosen

    async def _nodes_of_groups(self, sweep: Submitted) -> dict[str, str]:
        """Where each `same_node` group last succeeded, or else last ran."""
        ran: dict[str, str] = {}
        succeeded: dict[str, str] = {}
        async for batch in in_batches(ranges.ids_in(self._history.ids_of(sweep))):
            for outcome in outcomes_of(self._history, batch).values():
                group, diagnosis = same_node_group(sweep.spec, outcome.params), outcome.last.diagnosis
                if group is not None and outcome.node and not (diagnosis and diagnosis.action == "retry_elsewhere"):
                    (succeeded if outcome.state == "succeeded" else ran)[group] = outcome.node
        return sweep.bound | ran | succeeded

    async def _digests_of(self, sweep: Submitted) -> dict[str, str]:
        """What each image's tag stood for in the sweep, so that a retry runs the same though the tag has moved."""
        digests = {}
        async for batch in in_batches(ranges.ids_in(self._history.ids_of(sweep))):
            for outcome in outcomes_of(self._history, batch).values():
                if outcome.image_digest:
                    digests[substitute(sweep.spec.image or "", outcome.params)] = outcome.image_digest
        return digests | sweep.digests

    def _draft(self, sweep: Submitted, retried: list[Retried], bound: dict[str, str]) -> Submitted:
        nodes = {}
        for one in retried if bound else ():
            # A record names a group with its secrets masked.
            on_record = masked_params(one.params, secrets_of_job(sweep.spec, one.params))
            group, named = (same_node_group(sweep.spec, params) for params in (one.params, on_record))
            if group is not None and (node := bound.get(named or "") or bound.get(group)):
                nodes[group] = node
        return Submitted(
            id=0,
            count=len(retried),
            key="",
            at="",
            spec=replace(sweep.spec, matrix=None, repeat=1, precision=None),
            origin=sweep.origin,
            retried=retried,
            sweep=sweep.id,
            sweep_size=None if sweep.experiment or sweep.spec.precision else sweep.count,
            family=sweep.family or sweep.id,
            side_by_side=sweep.side_by_side,
            allowed_gpus=sweep.allowed_gpus,
            bound=nodes,
        )


def _parts(retried: list[Retried]) -> Iterator[list[Retried]]:
    start = size = 0
    for position, one in enumerate(retried):
        if size > PART_BYTES:
            yield retried[start:position]
            start, size = position, 0
        size += len(msgspec.msgpack.encode(one))
    yield retried[start:]
