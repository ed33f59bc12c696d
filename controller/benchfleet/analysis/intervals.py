"""Confidence intervals from Student's t, which unlike a rank test can decide from three launches a side."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from benchfleet.analysis.cells import mean_and_stdev

ALPHA = 0.05
MIN_LAUNCHES = 3
"""With two a side, a test finds next to nothing, and passing it would be no evidence."""


class Change(NamedTuple):
    """`estimate`, `low` and `high` are shares of the baseline: -0.05 is 5% less. From 0 they are infinite."""

    base: float
    new: float
    estimate: float
    low: float | None = None
    high: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.low is not None and self.high is not None and (self.low > 0 or self.high < 0)


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the 95% interval of the mean, as a share of the mean. None if that is unknown, as with one value."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    mean, stdev = mean_and_stdev(list(values))
    if stdev == 0:
        return 0.0
    return _critical(len(values) - 1, ALPHA) * stdev / math.sqrt(len(values)) / abs(mean) if mean else None


def change_between(base: list[float], new: list[float], tests: int) -> Change:
    """The interval is widened so that all of `tests` such intervals hold together 95% of the time (Bonferroni).

    Noise in benchmarks is proportional and skewed, so positive values are compared as logarithms.
    """
    as_logs = min(*base, *new) > 0
    sides = [[math.log(value) for value in side] if as_logs else side for side in (base, new)]
    (before, base_stdev), (after, new_stdev) = (
        mean_and_stdev(side) if len(side) > 1 else (side[0], 0.0) for side in sides
    )

    def relative(difference: float) -> float:
        if as_logs:
            return math.expm1(difference) if difference < 700 else math.inf
        return difference / abs(before) if before else math.copysign(math.inf, difference) if difference else 0.0

    centres = (_within(math.exp(before), base), _within(math.exp(after), new)) if as_logs else (before, after)
    difference = after - before
    if min(len(base), len(new)) < MIN_LAUNCHES:
        return Change(*centres, relative(difference))
    margin = _margin(base_stdev, len(base), new_stdev, len(new), ALPHA / max(tests, 1))
    return Change(*centres, relative(difference), relative(difference - margin), relative(difference + margin))


def _within(mean: float, values: list[float]) -> float:
    """Undoes the rounding of log and exp where the values are all alike."""
    return min(max(mean, min(values)), max(values))


def _margin(stdev_a: float, a: int, stdev_b: float, b: int, alpha: float) -> float:
    """Student's with equal counts. Otherwise the larger error, and freedom as if both sides were as short.

    Welch's degrees of freedom fall by half when one launch is an outlier, and miss true changes in skewed noise.
    """
    unpooled = math.hypot(stdev_a / math.sqrt(a), stdev_b / math.sqrt(b))
    pooled = math.hypot(stdev_a * math.sqrt(a - 1), stdev_b * math.sqrt(b - 1)) / math.sqrt(a + b - 2)
    return _critical(2 * min(a, b) - 2, alpha) * max(unpooled, pooled * math.sqrt(1 / a + 1 / b))


@lru_cache(maxsize=256)
def _critical(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, alpha / 2))
