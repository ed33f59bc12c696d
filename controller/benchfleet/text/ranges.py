"""Sets of job ids, as sorted, disjoint, inclusive ranges."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from benchfleet_proto.api import IdRange


def merged(ranges: Iterable[IdRange]) -> list[IdRange]:
    result: list[IdRange] = []
    for first, last in sorted(ranges):
        if first > last:
            continue
        if result and first <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(last, result[-1][1]))
        else:
            result.append((first, last))
    return result


def ranges_of(ids: Iterable[int]) -> list[IdRange]:
    numbers = sorted(ids)
    gaps = [(before, after) for before, after in pairwise(numbers) if after - before > 1]
    firsts, lasts = [*numbers[:1], *(after for _, after in gaps)], [*(before for before, _ in gaps), *numbers[-1:]]
    return list(zip(firsts, lasts, strict=True))


def without(ranges: Iterable[IdRange], ids: Iterable[int]) -> list[IdRange]:
    holes, pieces = sorted(ids), []
    for first, last in ranges:
        edges = [first - 1, *holes[bisect_right(holes, first - 1) : bisect_right(holes, last)], last + 1]
        pieces += [(before + 1, after - 1) for before, after in pairwise(edges)]
    return merged(pieces)


def minus(ranges: Iterable[IdRange], holes: Sequence[IdRange]) -> list[IdRange]:
    pieces = []
    for first, last in ranges:
        for start, end in common([(first, last)], holes):
            pieces.append((first, start - 1))
            first = end + 1
        pieces.append((first, last))
    return merged(pieces)


def common(ranges: Iterable[IdRange], others: Sequence[IdRange]) -> list[IdRange]:
    pieces = []
    for first, last in ranges:
        start = bisect_right(others, first - 1, key=lambda bounds: bounds[1])
        stop = bisect_right(others, last, key=lambda bounds: bounds[0])
        pieces += [(max(first, low), min(last, high)) for low, high in others[start:stop]]
    return merged(pieces)


def extend(ranges: list[IdRange], number: int) -> None:
    """Add an id that is above all the others."""
    first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
    ranges.append((first, number))


def ids_in(ranges: Iterable[IdRange]) -> Iterator[int]:
    for first, last in ranges:
        yield from range(first, last + 1)


def count(ranges: Iterable[IdRange]) -> int:
    return sum(last - first + 1 for first, last in ranges)


def contains(ranges: Sequence[IdRange], number: int) -> bool:
    position = bisect_right(ranges, number, key=lambda bounds: bounds[0])
    return position > 0 and number <= ranges[position - 1][1]


def format_ranges(ranges: Iterable[IdRange]) -> str:
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in ranges)
