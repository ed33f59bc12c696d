"""Choosing the levels that find the highest load within the objectives."""

RATE_PRECISION = 0.05


def next_level(tried: dict[float, bool], lowest: float, highest: float, whole: bool) -> float | None:
    """Double the load until it misses, then halve the gap. None once the answer is known."""
    if not tried:
        return lowest
    best = highest_met(tried)
    if best is None or best >= highest:
        return None
    missed = min((level for level, met in tried.items() if not met), default=None)
    if missed is None:
        return min(best * 2, highest)
    if whole:
        return (best + missed) // 2 if missed - best > 1 else None
    return float(f"{(best + missed) / 2:.3g}") if missed - best > best * RATE_PRECISION else None


def highest_met(tried: dict[float, bool]) -> float | None:
    return max((level for level, met in tried.items() if met), default=None)
