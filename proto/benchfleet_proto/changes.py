"""What `pause`, `unpause` and `change` can do to jobs that were already submitted."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_PRIORITY = 1_000_000


class Change(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """None leaves a setting as it is. The journal stores it."""

    paused: bool | None = None
    priority: Annotated[int, Meta(ge=-MAX_PRIORITY, le=MAX_PRIORITY)] | None = None
    max_parallel: Annotated[int, Meta(ge=1, le=2**53)] | None = None

    def then(self, later: "Change") -> "Change":
        """The one change that does what this and a later one do."""
        return Change(
            paused=self.paused if later.paused is None else later.paused,
            priority=self.priority if later.priority is None else later.priority,
            max_parallel=later.max_parallel or self.max_parallel,
        )


class Changed(Struct, frozen=True, kw_only=True):
    """What a change applied to."""

    jobs: list[tuple[int, int]]
    """The first and the last id of each range of unfinished jobs."""
    queued: int
    running: int
    """These go on. The change holds for their further attempts."""
    experiments: list[int] = []
    """Experiments whose further trials it holds for too."""
