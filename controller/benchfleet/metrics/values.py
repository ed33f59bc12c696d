"""Numbers and units, as benchmarks print them."""

import re
from functools import lru_cache
from typing import Literal

Better = Literal["higher", "lower"]

SECONDS_IN = {
    spelling: seconds
    for spellings, seconds in [
        ("ns nsec nsecs nanosecond nanoseconds", 1e-9),
        ("us \u00b5s \u03bcs usec usecs microsecond microseconds", 1e-6),
        ("ms msec msecs millisecond milliseconds", 1e-3),
        ("s sec secs second seconds", 1.0),
        ("min mins minute minutes", 60.0),
        ("h hr hrs hour hours", 3600.0),
    ]
    for spelling in spellings.split()
}

_RATE = re.compile(r"[kmgtpe]?i?(?:flops?/?s|ops|iops|bps|hz)|[fiqrst]ps|rpm")
_PLAIN = re.compile(r"[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:e[-+]?\d++)?|nan|inf|infinity)", re.IGNORECASE | re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3}){2,}(?:\.\d*)?|,\d{3}\.\d*)", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d++,(?:\d{1,2}|\d{4,})|(?:0|\d{4,}),\d{3})", re.ASCII)


def number(text: str) -> float | None:
    """None if it is no number. That includes `1,234`, which is two different numbers in two locales."""
    text = text.strip()
    if (text.isascii() and text.replace(".", "", 1).isdigit()) or _PLAIN.fullmatch(text):
        return float(text)
    if _GROUPED.fullmatch(text):
        return float(text.replace(",", ""))
    if _DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    return None


def in_seconds(value: float, unit: str) -> float:
    """Without the last-place noise of the multiplication."""
    return float(f"{value * SECONDS_IN[unit]:.12g}")


@lru_cache(maxsize=256)
def direction(unit: str) -> Better | None:
    """A rate (`GB/s`, `TFLOPS`) is better when higher, and a time (`ms`, `s/it`) when lower."""
    parts = unit.lower().replace("_per_", "/").replace(" per ", "/").split("/")
    if parts[0] in SECONDS_IN:
        return None if parts[-1] in SECONDS_IN and len(parts) > 1 else "lower"
    if any(part in SECONDS_IN for part in parts[1:]) or _RATE.fullmatch(parts[0]):
        return "higher"
    return None


def slug(label: str) -> str:
    """`Mean TTFT` as `mean_ttft`: tools change the letter case and punctuation of their labels between versions."""
    return "_".join(re.findall(r"[a-z0-9]+(?:\.\d+)?", label.lower()))
