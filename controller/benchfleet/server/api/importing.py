"""Turning records that a client made from old logs into finished jobs."""

from msgspec import msgpack
from msgspec.structs import replace

from benchfleet.server.scheduler import facts
from benchfleet.server.scheduler.core import Core
from benchfleet.server.store.index import Index
from benchfleet.text import ranges
from benchfleet_proto import api, subjects
from benchfleet_proto.errors import InputError
from benchfleet_proto.spec import JobSpec, Origin, Step

_NO_COMMAND = [Step(name="main", command="false")]
_NOWHERE = [subjects.IMPORTED_NODE]
"""An imported record that named a real node could claim another job's log as its own."""


def is_import(submitted: facts.Submitted) -> bool:
    return submitted.key.startswith("import:")


class Imports:
    def __init__(self, core: Core, index: Index) -> None:
        self._core = core
        self._index = index

    def known(self, tokens: list[str]) -> list[str]:
        """The tokens that were imported before. A token is a digest of a log's name, content and parameters."""
        results = self._core.state.results.items
        unpublished = {record.attempts[0].token for record in results if record.imported_from}
        return [token for token in tokens if token in unpublished or self._index.has_import(token)]

    def add(self, request: api.Import) -> list[api.IdRange]:
        """Store the records as finished jobs, and return all imports of the name. Known logs are passed over."""
        for record in request.records:
            sound = len(record.attempts) == 1 and [one.node for one in record.attempts[0].nodes] == _NOWHERE
            if not (sound and record.imported_from and record.state in ("succeeded", "failed")):
                raise InputError("an imported record needs its file, one attempt on no real node, and an outcome")
        try:
            msgpack.encode(request)
        except OverflowError:
            raise InputError("an imported record holds a number that does not fit in 64 bits") from None
        by_token = {record.attempts[0].token: record for record in request.records}
        for token in self.known(list(by_token)):
            del by_token[token]
        state, context = self._core.state, self._core.context
        first = state.next_id
        shared = {"submission": first, "name": request.name, "owner": request.owner, "submitted_at": context.time}
        records = [
            replace(record, id=first + at, submission_size=len(by_token), **shared)
            for at, record in enumerate(by_token.values())
        ]
        # A file that has changed since its last import stands for itself only once.
        latest = self._index.import_sources(request.name)
        for record in [*state.results.items, *records]:
            if record.imported_from and record.name == request.name:
                latest[record.imported_from] = record.id
        if records:
            submitted = facts.Submitted(
                id=first,
                count=len(records),
                key=f"import:{first}",
                spec=JobSpec(name=request.name, steps=_NO_COMMAND),
                origin=Origin(owner=request.owner),
                at=context.time,
                # Its only position makes no job, so the ids are taken and nothing is queued.
                skipped=[(0, 0)],
                reused=ranges.ranges_of(job for job in latest.values() if job < first),
            )
            self._core.submit(submitted)
            for record in records:
                context.decide(facts.Unpublished(result=record))
        return ranges.ranges_of(latest.values())
