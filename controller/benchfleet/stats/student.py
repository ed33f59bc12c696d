"""Means, and their confidence intervals from Student's t."""

import math
from collections.abc import Sequence
from functools import lru_cache

ALPHA = 0.05
MAD_TO_STDEV = 1.4826
"""Turns the median distance from the middle into a standard deviation, for normal noise."""


def mean_and_stdev(values: list[float]) -> tuple[float, float]:
    """The mean and the sample's standard deviation. Equal values give exactly 0, and huge ones do not overflow."""
    first, count = values[0], len(values)
    mean = first + sum(value / count - first / count for value in values)
    return mean, math.hypot(*(value - mean for value in values)) / math.sqrt(count - 1)


def trimmed_mean(ordered: list[float], cut: int) -> tuple[float, float, int]:
    """The mean without `cut` values at each end, its standard error, and the degrees of freedom.

    The error is Yuen's, from the winsorised values.
    """
    kept = ordered[cut : len(ordered) - cut]
    _, stdev = mean_and_stdev(kept[:1] * cut + kept + kept[-1:] * cut)
    error = stdev * math.sqrt((len(ordered) - 1) / (len(kept) * (len(kept) - 1)))
    return mean_and_stdev(kept)[0], error, len(kept) - 1


@lru_cache(maxsize=256)
def critical_t(freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit

    return -float(stdtrit(freedom, alpha / 2))


def relative_half_width(values: Sequence[float]) -> float | None:
    """Half the 95% interval of the mean, as a share of the mean. None if that is unknown, as with one value."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    mean, stdev = mean_and_stdev(list(values))
    if stdev == 0:
        return 0.0
    return critical_t(len(values) - 1, ALPHA) * stdev / math.sqrt(len(values)) / abs(mean) if mean else None
