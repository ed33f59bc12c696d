"""The distribution of a figure."""

import statistics
from collections.abc import Iterable

from benchfleet.endpoint.records import Spread


def spread(values: Iterable[float | None]) -> Spread:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return Spread()
    # Before Python 3.13, `quantiles` refuses a single value.
    cuts = statistics.quantiles(ordered, n=100, method="inclusive") if len(ordered) > 1 else ordered * 99
    figures = statistics.fmean(ordered), cuts[49], cuts[89], cuts[98], ordered[0], ordered[-1]
    return Spread(*(round(figure, 6) for figure in figures))
