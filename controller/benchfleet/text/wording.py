"""Counts and long lists in short sentences, and the order in which people list names."""

import re
from collections.abc import Sequence
from functools import lru_cache


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """List the first names and count the rest, as in `a, b and 3 more`."""
    return separator.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 job`, `2 jobs` and `2 launches`."""
    return f"{count} {noun}{('es' if noun.endswith('ch') else 's') * (count != 1)}"


@lru_cache(maxsize=4096)
def natural_order(text: str) -> tuple[object, ...]:
    """A sort key that puts `run9` before `run10`."""
    return tuple((len(part), part) if at % 2 else part for at, part in enumerate(re.split(r"0*([0-9]+)", text)))
