"""Choosing the levels that find the highest load within the objectives."""

from benchfleet.endpoint.plan import MAX_RATE, MIN_RATE

RATE_PRECISION = 0.05
# From a single speed, a replay's search goes this far. Each halving doubles the time that a level takes.
SLOWEST_SHARE, FASTEST_MULTIPLE = 1 / 8, 1024


def search_range(levels: tuple[float, ...]) -> tuple[float, float]:
    if len(levels) > 1:
        return levels[0], levels[-1]
    return _as_named(max(levels[0] * SLOWEST_SHARE, MIN_RATE)), _as_named(min(levels[0] * FASTEST_MULTIPLE, MAX_RATE))


def next_level(
    tried: dict[float, bool], lowest: float, highest: float, whole: bool, first: float | None = None
) -> float | None:
    """Double the load until it misses, or halve it until it does not, and then halve the gap. None at the end."""
    if not tried:
        return first or lowest
    best = highest_met(tried)
    if best is None:
        return max(_as_named(min(tried) / 2), lowest) if min(tried) > lowest else None
    if best >= highest:
        return None
    missed = min((level for level, met in tried.items() if not met), default=None)
    if missed is None:
        return min(_as_named(best * 2), highest)
    if whole:
        return (best + missed) // 2 if missed - best > 1 else None
    return float(f"{(best + missed) / 2:.3g}") if missed - best > best * RATE_PRECISION else None


def highest_met(tried: dict[float, bool]) -> float | None:
    return max((level for level, met in tried.items() if met), default=None)


def _as_named(level: float) -> float:
    """The level with as many digits as its folder's name has."""
    return float(f"{level:g}")
