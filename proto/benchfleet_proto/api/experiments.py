"""The requests of an experiment's driver."""
# ruff: noqa: RUF012  (msgspec copies a mutable default for each message)

from typing import Annotated

from msgspec import Meta, Struct

from benchfleet_proto.api.base import Id, IdRange, Key, Request
from benchfleet_proto.experiments import MAX_LAUNCHES_PER_TRIAL, Experiment, Kind, LaunchOrder
from benchfleet_proto.record import JobState
from benchfleet_proto.spec import (
    MAX_ATTEMPTS,
    Commit,
    JobSpec,
    Origin,
    Params,
)


class OpenExperiment(Request, frozen=True, kw_only=True):
    """Answered with an `ExperimentView`. It makes no job."""

    key: Key
    spec: JobSpec
    origin: Origin
    experiment: Experiment
    sample: Params
    """Any one of its cells, with which the spec is checked. The matrix may be too large to list."""


class FindExperiment(Request, frozen=True, kw_only=True):
    """Answered with a list of at most one `ExperimentView`: by id, or the owner's latest of that name and kind."""

    id: Id | None = None
    name: str = ""
    kind: Kind | None = None
    owner: str | None = None


class ExperimentView(Struct, frozen=True, kw_only=True):
    id: int
    """The submission that all its jobs belong to."""
    experiment: Experiment
    spec: JobSpec
    origin: Origin
    jobs: list[IdRange] = []


class SubmitTrial(Request, frozen=True, kw_only=True):
    """Answered with a receipt. The jobs run in this order, each on the GPUs that the one before has just left."""

    key: Key
    experiment: Id
    launches: Annotated[list[LaunchOrder], Meta(min_length=1, max_length=MAX_LAUNCHES_PER_TRIAL)]
    commits: dict[str, Commit] = {}
    digests: dict[str, str] = {}
    """What each image's tag has stood for in the experiment so far."""
    max_attempts: Annotated[int, Meta(ge=1, le=MAX_ATTEMPTS)]


class AskRoom(Request, frozen=True, kw_only=True):
    """Answered with the `Room` for an experiment's cell."""

    experiment: Id
    params: Params


class Room(Struct, frozen=True):
    jobs: int
    """About how many such jobs could start now."""
    nodes: int
    """On how many nodes."""
    most_gpus: int | None = None
    """The most GPUs that a cell could have on each of its nodes. None if no known node could run this one."""
    max_parallel: int | None = None
    """Set if `change` has given the experiment another."""


class EndExperiment(Request, frozen=True, kw_only=True):
    """Has `submission.finished` announced. Answered with False if it has been already."""

    experiment: Id
    outcomes: dict[JobState, Id]


class GiveUpLaunches(Request, frozen=True, kw_only=True):
    """Fails those of an experiment's jobs that no known node could run. Answered with their ranges."""

    experiment: Id
    ranges: list[IdRange]
