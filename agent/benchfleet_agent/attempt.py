"""An attempt as the agent holds it, from its assignment until the controller says to forget it."""

import asyncio

import msgspec

from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.messages import Assign, Exit, Held


class Record(msgspec.Struct, kw_only=True):
    """The first line of an attempt's record on disk. It holds no secret."""

    version: int = FORMAT_VERSION
    assignment: Assign
    cluster: str
    mark: int
    gpu_mark: str = ""
    workdir: str | None = None
    wrapper: list[str] = []
    port: int = 0


class Attempt:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.token = record.assignment.token
        self.lengths = [0] * len(record.assignment.spec.steps)
        self.shipped = list(self.lengths)
        """How much of each step's log the broker has acknowledged."""
        self.shipping: asyncio.Task[None] | None = None
        self.checkpoint = 0
        self.log_blocked = False
        self.ended = False
        self.exit: Exit | None = None
        """Set a little after `ended`, once the host's evidence is in."""
        self.checking_health = False

    @property
    def reportable(self) -> bool:
        return self.exit is not None and (self.log_blocked or self.shipped == self.lengths)

    def held(self) -> Held:
        assignment = self.record.assignment
        return Held(
            token=self.token,
            job=assignment.job,
            attempt=assignment.attempt,
            gpus=assignment.gpus,
            cluster=self.record.cluster,
            ended=self.ended,
        )
