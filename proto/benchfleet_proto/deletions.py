"""What `delete` shows, stores and tells subscribers."""

from msgspec import Struct

from benchfleet_proto import FORMAT_VERSION

Ranges = list[tuple[int, int]]
"""Ids, as the first and the last of each run."""


class Deletion(Struct, frozen=True, kw_only=True):
    """JSON on `benchfleet.deletions.begun`, kept for ever. It holds ids, and nothing of the jobs. A stored format."""

    version: int = FORMAT_VERSION
    key: str
    """Random, and so different for each deletion."""
    jobs: Ranges
    logs_only: bool = False
    """True if the jobs' records stay, and only their logs, artifacts and kept folders go."""
    by: str
    at: str
    submissions: Ranges = []
    """The ids of the submissions whose stored job files go too, each with those of all its jobs."""
    names: dict[str, int] = {}
    """The submission that each name among the selectors stood for, by a digest of the name and of who gave it."""


class DeletionDone(Struct, frozen=True):
    """JSON on `benchfleet.deletions.done`: the broker and the active controller hold nothing more of it."""

    key: str


class NamedJobs(Struct):
    name: str
    owner: str
    count: int = 0
    jobs: Ranges = []


class DeletionPlan(Struct, kw_only=True):
    """What a deletion removes. It is the line of `delete --json`."""

    jobs: Ranges = []
    count: int = 0
    logs_only: bool = False
    by_name: list[NamedJobs] = []
    """The first few names among the jobs, each with its first few ranges."""
    log_bytes: int = 0
    artifacts: int = 0
    artifact_bytes: int = 0
    kept_folders: int = 0
    submissions: Ranges = []
    """As in `Deletion`."""
    job_files: int = 0
    """How many submissions those are."""
    names: dict[str, int] = {}
    """The submission that each name among the selectors stands for."""
    notes: list[str] = []
    """What stays that one might expect to go, and what has gone already."""

    @property
    def is_empty(self) -> bool:
        return not (self.jobs or self.submissions)


class DeletionProgress(Struct, frozen=True, kw_only=True):
    pending: list[str]
    """The keys of the first deletions that are not done, in the order in which they are carried out."""
    messages_left: int = 0
    """How many messages are still to be erased from the stream that is being worked on."""
    problem: str | None = None
    """Why the last try failed. The controller keeps trying."""
    nodes: list[str] = []
    """The nodes that have yet to delete their copies. Each does so when it is next heard."""
