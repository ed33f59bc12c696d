"""What has been deleted, as the deletions stream tells it. The index leaves it out, whatever other streams hold."""

import hashlib
from collections.abc import Sequence

from benchfleet.text import ranges
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.errors import InputError


class DeletedError(InputError):
    """A selector names only what has been deleted."""


class Deleted:
    def __init__(self, deletions: Sequence[tuple[Deletion, bool]] = ()) -> None:
        """`deletions` has each with whether it is done, the oldest first."""
        every = [deletion for deletion, _ in deletions]
        self.jobs = ranges.merged(span for one in every if not one.logs_only for span in one.jobs)
        self.logs = ranges.merged(span for one in every for span in one.jobs)
        """The jobs whose output has been deleted, with or without their records."""
        self.submissions = ranges.merged(span for one in every for span in one.submissions)
        self.pending = [deletion for deletion, is_done in deletions if not is_done]
        self.changes = 2 * len(every) - len(self.pending)
        """How many times a deletion has begun or ended."""
        self._names = {digest: submission for one in every for digest, submission in one.names.items()}

    @property
    def highest_id(self) -> int:
        return max((spans[-1][1] for spans in (self.logs, self.submissions) if spans), default=0)

    def last_named(self, name: str, owner: str) -> int:
        """The submission that this owner last deleted by this name, or 0."""
        return self._names.get(name_digest(name, owner), 0)


def name_digest(name: str, owner: str) -> str:
    """Stands for a name in a stored deletion, which must not hold the name itself."""
    return hashlib.sha256(f"{name} {owner}".encode()).hexdigest()[:24]
