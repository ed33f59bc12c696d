"""Requests that delete jobs. The answers are in `benchfleet_proto.deletions`."""
# ruff: noqa: RUF012  (msgspec copies a mutable default for each message)

from benchfleet_proto.api.base import Id, IdRange, Key, Request


class PlanDeletion(Request, frozen=True, kw_only=True):
    """Answered with a `DeletionPlan`. It changes nothing."""

    selectors: list[str]
    owner: Key
    logs_only: bool = False


class Delete(Request, frozen=True, kw_only=True):
    """Begin to delete what a plan lists, and nothing else. Answered with `DeletionProgress`."""

    ranges: list[IdRange]
    submissions: list[IdRange] = []
    names: dict[str, Id] = {}
    logs_only: bool = False
    owner: Key


class AskDeletions(Request, frozen=True, kw_only=True):
    """Answered with `DeletionProgress`."""
