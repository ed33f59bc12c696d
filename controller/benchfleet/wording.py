"""Counts and long lists in short sentences."""

from collections.abc import Iterable, Sequence
from itertools import groupby


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Such as `a, b and 3 more`."""
    return separator.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def spans(indices: Iterable[int]) -> str:
    """Such as `0-3,6,7`."""
    pieces = []
    for _, run in groupby(enumerate(sorted(indices)), key=lambda entry: entry[1] - entry[0]):
        numbers = [str(index) for _, index in run]
        pieces += [f"{numbers[0]}-{numbers[-1]}"] if len(numbers) > 2 else numbers
    return ",".join(pieces)


def counted(count: int, noun: str) -> str:
    """Such as `1 job` and `2 jobs`."""
    return f"{count} {noun}{'s' * (count != 1)}"
