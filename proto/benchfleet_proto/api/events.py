"""What the controller announces."""

from msgspec import Struct

from benchfleet_proto.record import Reason


class Event(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """JSON on `benchfleet.events.<event>`, followed by `.<job id>` where it is about one job. Events are not stored."""

    version: int
    event: str
    time: str
    job: int | None = None
    submission: int | None = None
    name: str | None = None
    count: int | None = None
    attempt: int | None = None
    state: str | None = None
    category: str | None = None
    node: str | None = None
    gpus: tuple[int, ...] | None = None
    reason: Reason | None = None
    owner: str | None = None
    succeeded: int | None = None
    failed: int | None = None
    cancelled: int | None = None
    reused: int | None = None
    """How many of the jobs that are counted are earlier ones, which a resumed sweep has reused."""
    sweep: int | None = None
    """If the submission is one of retries: the sweep that they belong to."""
    jobs: list[tuple[int, int]] | None = None
    """Ranges of ids, each as its first and its last."""
    logs_only: bool | None = None
