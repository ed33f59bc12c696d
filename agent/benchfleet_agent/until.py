"""Reading the time that `--until` takes."""

import contextlib
import re
from datetime import datetime, timedelta

from benchfleet_proto.errors import InputError
from benchfleet_proto.units import MAX_SECONDS, parse_duration

_FORMS = "write a time like 18:00 or 2030-01-31T18:00:00Z, a Unix time, or a span like 4h"


def seconds_until(text: str, now: datetime) -> float:
    """The seconds from `now`, in local time, to a date and time, the next such time of day, a Unix time or a span."""
    try:
        seconds = _seconds_until(text.strip(), now)
    except (InputError, ValueError, OverflowError):
        raise InputError(f"--until is {text[:100]!r}, which is no time; {_FORMS}") from None
    if seconds <= 0:
        raise InputError(f"--until is {text!r}, which has passed: it is {now:%Y-%m-%d %H:%M:%S} on this host")
    if seconds > MAX_SECONDS:
        raise InputError(f"--until is {text!r}, which is over ten years away; {_FORMS}")
    return seconds


def _seconds_until(text: str, now: datetime) -> float:
    if clock := re.fullmatch(r"(\d{1,2}):(\d\d)(?::(\d\d))?", text):
        hour, minute, second = (int(part or 0) for part in clock.groups())
        then = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
        return (then if then > now else then + timedelta(days=1)).timestamp() - now.timestamp()
    if re.fullmatch(r"@?\d{9,}(\.\d*)?", text):
        return float(text.removeprefix("@")) - now.timestamp()
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text.upper())).timestamp() - now.timestamp()
    return parse_duration(re.sub(r"^(now)?\s*\+", "", text.lower()))
