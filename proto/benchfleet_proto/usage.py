"""A line of `usage`."""

from typing import Literal

from msgspec import Struct

Grouping = Literal["owner", "name", "node"]


class Usage(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one owner, name or node has used. Only the field that the lines are grouped by is set."""

    owner: str | None = None
    name: str | None = None
    node: str | None = None
    gpu_hours: float
    lost_gpu_hours: float
    """The part of `gpu_hours` that went to attempts which failed, or were disturbed and run again."""
    jobs: int
    attempts: int
    failed_attempts: int
