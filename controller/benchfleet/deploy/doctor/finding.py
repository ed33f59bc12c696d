"""The outcome of one check."""

from typing import Literal

from msgspec import Struct

from benchfleet_proto.units import format_size

LOW_DISK_BYTES = 5 * 2**30
FULL_DISK_BYTES = 256 * 2**20


class Finding(Struct, frozen=True):
    """A line of `doctor --json`."""

    check: str
    status: Literal["ok", "warn", "fail"]
    detail: str
    fix: str | None = None


def disk_finding(where: str, free: int) -> Finding:
    detail = f"{format_size(free)} free {where}"
    if free >= LOW_DISK_BYTES:
        return Finding("disk", "ok", detail)
    fix = f"free some space; logs and results want {format_size(LOW_DISK_BYTES)} of room"
    return Finding("disk", "fail" if free < FULL_DISK_BYTES else "warn", detail, fix)
