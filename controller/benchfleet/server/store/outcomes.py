"""The part of a finished job's record that resuming and retrying go by. It is quicker to read than the whole."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from benchfleet.plumbing.tasks import in_batches
from benchfleet.server.store.history import History
from benchfleet.text import ranges
from benchfleet_proto.api import IdRange
from benchfleet_proto.images import DIGEST
from benchfleet_proto.messages import LostRank
from benchfleet_proto.record import FINAL_STATES, Diagnosis, Input, JobState, Metric, NodeShare, Reason, Reparsed
from benchfleet_proto.spec import MetricPattern, Params


class _Step(msgspec.Struct):
    has_hole: bool = False


class LastAttempt(msgspec.Struct):
    token: str = ""
    nodes: list[NodeShare] = []
    workdir: str | None = None
    diagnosis: Diagnosis | None = None
    steps: list[_Step] = []
    inputs: list[Input] | None = None
    lost_ranks: list[int] = []


class _Environment(msgspec.Struct):
    driver: object = None
    image_digest: object = None


class Outcome(msgspec.Struct):
    state: str
    reason: Reason | None = None
    attempts: list[LastAttempt] = []
    params: Params = {}
    metrics: list[Metric] = []
    environment: _Environment = msgspec.field(default_factory=_Environment)
    reparsed: Reparsed | None = None

    def was_read_with(self, patterns: dict[str, MetricPattern], submitted: dict[str, MetricPattern]) -> bool:
        """Whether its metrics are those that these patterns give. `submitted` are the ones that it ran with."""
        if self.reparsed is None:
            return patterns == submitted
        has_their_values = patterns.items() <= (self.reparsed.earlier | self.reparsed.metrics).items()
        return patterns == self.reparsed.metrics or (self.state == "succeeded" and has_their_values)

    @property
    def last(self) -> LastAttempt:
        return self.attempts[-1] if self.attempts else LastAttempt()

    @property
    def lost_ranks(self) -> list[LostRank]:
        return [LostRank(attempt.token, rank) for attempt in self.attempts for rank in attempt.lost_ranks]

    @property
    def image_digest(self) -> str | None:
        """Older releases took the environment from logs too, so it may hold anything."""
        digest = self.environment.image_digest
        return digest if isinstance(digest, str) and re.fullmatch(DIGEST, digest) else None

    @property
    def node(self) -> str | None:
        return self.last.nodes[0].node if self.last.nodes else None


_decode = msgspec.json.Decoder(Outcome).decode


def outcomes_of(history: History, jobs: Iterable[int]) -> dict[int, Outcome]:
    """The outcome of each of these jobs that has ended."""
    found = ((job, _decode(body)) for job, body in history.records(ranges.ranges_of(jobs)))
    return {job: outcome for job, outcome in found if outcome.state in FINAL_STATES}


class _Standing(msgspec.Struct):
    state: JobState


_decode_standing = msgspec.json.Decoder(_Standing).decode


def state_of(record: bytes) -> JobState:
    return _decode_standing(record).state


async def count_ended(history: History, jobs: Sequence[IdRange]) -> dict[JobState, int]:
    """How many of the jobs have ended in each state, at the moment when it returns."""
    states: dict[int, JobState] = {}
    async for batch in in_batches(ranges.ids_in(jobs)):
        states |= {job: state_of(body) for job, body in history.records(ranges.ranges_of(batch))}
    ended_since = (job for job, state in states.items() if state not in FINAL_STATES and not history.is_live(job))
    states |= {job: state_of(body) for job, body in history.records(ranges.ranges_of(ended_since))}
    return Counter(state for state in states.values() if state in FINAL_STATES)
