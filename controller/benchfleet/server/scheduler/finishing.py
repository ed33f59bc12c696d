"""Announcing that a submission has finished, once the last of its results is in the results stream."""

from benchfleet.server.scheduler.context import Context
from benchfleet.server.scheduler.state import State
from benchfleet_proto.record import FINAL_STATES


def forget_announced(state: State) -> None:
    """After a replay: drop the finishes whose results are stored, since the term that stored them announced them."""
    while state.finishes and state.finishes[0].after_result <= state.results.stored:
        state.finishes.popleft()


def announce_due(context: Context) -> None:
    state = context.state
    while state.finishes and state.finishes[0].after_result <= state.results.stored:
        finish = state.finishes.popleft()
        context.announce(
            "submission.finished",
            submission=finish.submission,
            name=finish.name,
            owner=finish.owner,
            count=sum(finish.outcomes.values()),
            reused=finish.reused or None,
            sweep=finish.sweep,
            **{outcome: finish.outcomes.get(outcome, 0) for outcome in FINAL_STATES},
        )


def experiment_key(experiment: int, launches: int) -> str:
    """The idempotency key of an experiment's end. One that is resumed and runs more launches ends again."""
    return f"@{experiment}:ended:{launches}"
