"""Durations and sizes, as people write and read them."""

import re

from benchfleet_proto.errors import InputError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40
MAX_SECONDS = 10 * 365 * 86400
MAX_BYTES = 2**62
MAX_CHARACTERS = 100

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SECONDS = {
    spelling: seconds
    for spellings, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 7 * 86400),
    ]
    for spelling in spellings.split()
}
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", start=1)
    for suffix, base in [("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024)]
}


def parse_duration(value: object) -> float:
    """Seconds from `90`, `1.5h`, `1h30m`, `2 minutes` or `1:30:00`."""
    text = _short_text(value, "duration")
    parts = re.findall(rf"{_NUMBER}\s*([a-z]+)", text)
    if re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        seconds = float(clock[1]) * 3600 + float(clock[2]) * 60 + float(clock[3])
    elif re.fullmatch(rf"({_NUMBER}\s*[a-z]+\s*)+", text) and all(unit in _SECONDS for _, unit in parts):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    else:
        raise InputError(f"{value!r} is not a duration; write it like 90, 30s, 5m or 1h30m")
    if seconds > MAX_SECONDS:
        raise InputError(f"{value!r} is longer than ten years; leave the limit out instead")
    return seconds


def parse_idle_time(text: str) -> float:
    """The seconds of `--idle-exit`, which are endless for `never`."""
    if text.strip().lower() == "never":
        return float("inf")
    if not (seconds := parse_duration(text)):
        raise InputError("--idle-exit is 0, so the agent would leave before any job came; give a span, or never")
    return seconds


def parse_size(value: object) -> int:
    """Bytes from `40GB` (powers of 1000), or `40 GiB` and `40G` (powers of 1024)."""
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]*)", _short_text(value, "size"))
    if not match or match[2] not in _BYTES or float(match[1]) * _BYTES[match[2]] > MAX_BYTES:
        raise InputError(f"{value!r} is not a size; write it like 512MiB, 40GB or 40 GiB")
    # Not rounded up: as binary floats, 16.1 × 10^9 is a little over 16,100,000,000.
    return round(float(match[1]) * _BYTES[match[2]])


def _short_text(value: object, what: str) -> str:
    text = str(value).strip().lower()
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{text[:20]!r}... is too long to be a {what}; write one number and its unit")
    return text


def format_duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s" if seconds >= 1 else f"{seconds * 1000:.0f}ms"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s" if rest else f"{minutes}m"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if minutes else f"{hours}h"


def format_size(size: float) -> str:
    for unit, scale in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
