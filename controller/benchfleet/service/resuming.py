"""Which cells of a submission earlier jobs answer for."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterable, Iterator
from itertools import product
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from benchfleet import ranges
from benchfleet.scheduler import precision
from benchfleet.scheduler.expansion import jobs_of, pinned_params, positions, same_node_group
from benchfleet.scheduler.facts import Submitted
from benchfleet.scheduler.state import State
from benchfleet.service.index import Index, pack_submission
from benchfleet_proto.api import Pin
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import Metric, Reason
from benchfleet_proto.spec import Condition, JobSpec, Param, Params, Resources, param_text
from benchfleet_proto.units import KIB

ITEMS_BETWEEN_PAUSES = 1000
"""A large sweep takes seconds to match, and heartbeats and the lease must go on meanwhile."""
MAX_MESSAGE_BYTES = 900 * KIB
PERMANENT_REASONS = ("permanent", "repeated")

T = TypeVar("T")
_CellKey = tuple[Pin | None, bytes]


class _Share(msgspec.Struct):
    node: str


class _Attempt(msgspec.Struct):
    nodes: list[_Share]


class _Outcome(msgspec.Struct):
    """What matters here of a job's record."""

    state: str
    reason: Reason | None = None
    attempts: list[_Attempt] = []
    params: Params = {}
    metrics: list[Metric] = []

    @property
    def is_settled(self) -> bool:
        return self.state == "succeeded" or (self.reason is not None and self.reason.code in PERMANENT_REASONS)


_decode_outcome = msgspec.json.Decoder(_Outcome).decode


def definition(spec: JobSpec) -> bytes:
    """What decides a cell's outcome, beside its parameters and its pin. Limits of time decide only failures."""
    plain = Resources()
    resources = replace(spec.resources, same_node=plain.same_node, expect=plain.expect, on_drained=plain.on_drained)
    steps = [replace(step, timeout=None, ready_timeout=1.0) for step in spec.steps]
    parts = [steps, spec.wrapper, spec.path, spec.workdir, spec.env, sorted(spec.secrets), spec.metrics, spec.checks]
    parts += [replace(resources, on=() if resources.each else tuple(sorted(resources.on))), spec.shipped]
    return msgspec.json.encode(parts, order="deterministic")


def _strictness(spec: JobSpec) -> object:
    """A failure stands only while these are as they were."""
    limits = [(step.timeout, step.ready_timeout) for step in spec.steps]
    return spec.timeout, spec.stall_timeout, limits, spec.rules, spec.actions


def _spellings(value: Param) -> set[str]:
    """A model's path may go by its file's name, with or without the ending."""
    text = param_text(value)
    name = os.path.basename(text.rstrip("/"))
    stem, ending = os.path.splitext(name)
    return {text, name, stem} if ending[1:2].isalpha() else {text, name}


def _key(params: Params, pin: Pin | None) -> _CellKey:
    # As text, so that `--set fa=1` and `fa = "1"` are one cell.
    texts = {k: [*map(param_text, v)] if isinstance(v, list) else param_text(v) for k, v in params.items()}
    return pin, msgspec.msgpack.encode(texts, order="deterministic")


async def _paced(items: Iterable[T]) -> AsyncIterator[T]:
    for count, item in enumerate(items):
        if count % ITEMS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
        yield item


async def resumed(state: State, index: Index, draft: Submitted, rerun: Condition) -> Submitted:
    """The draft, less the jobs that need not run."""
    search = _Search(state, index, draft)
    await search.list_cells(rerun)
    await search.reuse_jobs()
    await search.reuse_imports()
    await search.close_precise_cells()
    submitted = replace(
        draft,
        count=draft.count - len(search.skipped),
        skipped=ranges.ranges_of(search.skipped),
        reused=ranges.ranges_of(search.reused),
        bound=search.bound,
        samples=search.samples,
    )
    if max(len(pack_submission(submitted)), len(msgspec.json.encode(submitted.reused))) > MAX_MESSAGE_BYTES:
        raise InputError(f"the {len(search.reused):,} jobs to reuse are too scattered to list; split the sweep")
    return submitted


class _Search:
    def __init__(self, state: State, index: Index, draft: Submitted) -> None:
        self.skipped: list[int] = []
        self.reused: set[int] = set()
        self.bound: dict[str, str] = {}
        self.samples: dict[str, precision.Samples] = {}
        self._state, self._index, self._draft = state, index, draft
        self._open: dict[_CellKey, tuple[Params, dict[int, int]]] = {}
        """For each cell that still lacks jobs: its parameters, and the position of each repeat."""

    async def list_cells(self, rerun: Condition) -> None:
        forced = False
        async for at, (repeat, params, pin) in _paced(enumerate(positions(self._draft.spec, self._draft.pins))):
            shown = pinned_params(params, pin)
            if rerun and all(
                key in shown and not _spellings(shown[key]).isdisjoint(map(param_text, values))
                for key, values in rerun.items()
            ):
                forced = True
            else:
                self._open.setdefault(_key(params, pin), (shown, {}))[1][repeat] = at
        if rerun and not forced:
            asked = " ".join(f"{key}={','.join(map(param_text, values))}" for key, values in rerun.items())
            raise InputError(f"--rerun {asked} matches no cell; --dry-run without it lists them")

    async def reuse_jobs(self) -> None:
        """The newest first, so that a rerun or a retry stands in for what it replaced."""
        spec = self._draft.spec
        wanted, replaced = definition(spec), set()
        async for old in _paced(self._earlier()):
            if not self._open:
                return
            if definition(old.spec) != wanted:
                await asyncio.sleep(0)
                continue
            as_strict = _strictness(old.spec) == _strictness(spec)
            unpublished = {record.id: record for record in self._state.results.items if record.submission == old.id}
            going_on = self._state.submissions.get(old.id)
            spare = {job.id: job for cell in going_on.cells.values() for job in cell.spare} if going_on else {}
            async for job, (repeat, params, pin) in _paced(jobs_of(old)):
                if job in replaced and old.retry_of:
                    replaced.add(old.retry_of)
                if job in replaced or (key := _key(params, pin)) not in self._open:
                    continue
                group = same_node_group(spec, params)
                outcome = None
                if live := self._state.jobs.get(job) or spare.get(job):
                    # Cancelling this submission cancels what it reuses, which must not reach another owner's jobs.
                    if live.cancelled_by is not None or old.origin.owner != self._draft.origin.owner:
                        continue
                    node = live.submission.bound.get(live.group or "")
                else:
                    outcome = self._outcome(job, unpublished.get(job))
                    if not (outcome and outcome.is_settled and (as_strict or outcome.state == "succeeded")):
                        continue
                    node = outcome.attempts[-1].nodes[0].node if outcome.attempts else None
                self._take(key, repeat, job, outcome)
                if old.retry_of:
                    replaced.add(old.retry_of)
                if group is not None and node:
                    self.bound.setdefault(group, node)

    async def reuse_imports(self) -> None:
        """A log does not say how it was run, so only its parameters are compared. They must tell the cells apart."""
        matrix = self._draft.spec.matrix
        varying = {axis for axis, values in (matrix.axes if matrix else {}).items() if len(values) > 1}
        varying |= {*pinned_params({}, self._draft.pins[0])} if len(self._draft.pins) > 1 else set()
        sources = self._index.import_sources(self._draft.spec.name)
        unpublished = {
            r.id: r for r in self._state.results.items if r.imported_from and r.name == self._draft.spec.name
        }
        sources |= {record.imported_from or "": job for job, record in unpublished.items()}
        logs: dict[tuple[str, ...], dict[tuple[str, ...], list[int]]] = {}
        async for job in _paced(sorted(sources.values()) if self._open else ()):
            outcome = self._outcome(job, unpublished.get(job))
            if outcome and outcome.is_settled and varying <= outcome.params.keys():
                keys = tuple(sorted(outcome.params))
                texts = tuple(param_text(outcome.params[key]) for key in keys)
                logs.setdefault(keys, {}).setdefault(texts, []).append(job)
        for keys, by_texts in logs.items():
            async for cell, (params, repeats) in _paced(list(self._open.items())):
                for texts in product(*(sorted(_spellings(params[key])) if key in params else () for key in keys)):
                    while repeats and by_texts.get(texts):
                        job = by_texts[texts].pop()
                        self._take(cell, 1, job, self._outcome(job, unpublished.get(job)))

    async def close_precise_cells(self) -> None:
        """A cell that is precise enough needs no more repeats. The others go on from what they have measured."""
        wanted, measured, self.samples = self._draft.spec.precision, self.samples, {}
        async for params, repeats in _paced(self._open.values()):
            if wanted and (samples := measured.get(key := precision.cell_key(params))):
                if precision.is_precise(samples, wanted):
                    self.skipped += repeats.values()
                else:
                    self.samples[key] = samples

    def _earlier(self) -> Iterator[Submitted]:
        name = self._draft.spec.name
        unpublished = {old.id: old for old in self._state.specs.items if old.spec.name == name}
        for number in sorted({*unpublished, *self._index.submission_ids(name)}, reverse=True):
            if old := unpublished.get(number) or self._index.submission_at_or_before(number):
                yield old

    def _outcome(self, job: int, unpublished: object) -> _Outcome | None:
        for _, body in self._index.between(job, job):
            return _decode_outcome(body)
        # It may have ended during a pause, and is then among the last.
        record = unpublished or next((record for record in reversed(self._state.results.items) if record.id == job), 0)
        return msgspec.convert(record, _Outcome, from_attributes=True) if record else None

    def _take(self, cell: _CellKey, repeat: int, job: int, outcome: _Outcome | None) -> None:
        params, repeats = self._open[cell]
        if outcome and self._draft.spec.precision:
            key = precision.cell_key(params)
            self.samples[key] = precision.with_sample(self.samples.get(key, {}), outcome.metrics)
        self.skipped.append(repeats.pop(repeat if repeat in repeats else next(iter(repeats))))
        self.reused.add(job)
        if not repeats:
            del self._open[cell]
