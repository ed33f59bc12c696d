"""What every part of the core works with: the state, the time, chance, and the effects decided so far."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import Any

from benchfleet.server.scheduler.facts import Fact
from benchfleet.server.scheduler.fleet import Node
from benchfleet.server.scheduler.jobs import Attempt
from benchfleet.server.scheduler.state import State
from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.api import Event
from benchfleet_proto.messages import Order, ResultWords
from benchfleet_proto.record import timestamp
from benchfleet_proto.spec import JobSpec


class StateInDoubt(Exception):
    """Applying a fact failed midway, so the state may differ from what the journal would give."""


@dataclass(slots=True)
class Effects:
    """What the core has decided. The facts must be stored before any order or event goes out."""

    facts: list[Fact] = field(default_factory=list)
    orders: dict[tuple[str, str | None], list[Order]] = field(default_factory=dict)
    """The orders for each node and session of its agent."""
    events: list[Event] = field(default_factory=list)
    bugs: list[Exception] = field(default_factory=list)
    """What was raised in placing a job, for the log."""


class Context:
    def __init__(self, state: State, chance: Random, result_words: Callable[[JobSpec], ResultWords | None]) -> None:
        self._result_words = result_words
        self.state = state
        self.chance = chance
        self.effects = Effects()
        self.inherited = {attempt.token for attempt in state.attempts.values()}
        """The tokens of the attempts that an earlier term started."""
        self.cut_off: dict[str, str] = {}
        """After a restore, the time of the backup, by the token of each attempt that was running then."""
        self._formatted = -1.0, ""

    @property
    def time(self) -> str:
        if self._formatted[0] != self.state.unix_time:
            self._formatted = self.state.unix_time, timestamp(self.state.unix_time)
        return self._formatted[1]

    def new_token(self) -> str:
        return f"{self.chance.getrandbits(96):024x}"

    def decide(self, fact: Fact) -> None:
        try:
            self.state.apply(fact)
        except Exception as error:
            raise StateInDoubt(type(fact).__name__) from error
        self.effects.facts.append(fact)

    def order(self, node: Node, order: Order) -> None:
        """Send an order, unless the node has not been heard yet. Its first beat then brings the order about again."""
        if node.session is not None:
            self.order_session(node.name, node.session, order)

    def assign(self, node: Node, attempt: Attempt, rank: int) -> None:
        self.order(node, attempt.assignment(rank, self._result_words(attempt.job.spec), node.sequence))

    def order_session(self, node: str, session: str | None, order: Order) -> None:
        self.effects.orders.setdefault((node, session), []).append(order)

    def announce(self, event: str, **details: Any) -> None:
        self.effects.events.append(Event(version=FORMAT_VERSION, event=event, time=self.time, **details))
