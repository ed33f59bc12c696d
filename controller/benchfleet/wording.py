"""Long lists in short sentences."""

from collections.abc import Sequence


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """Such as `a, b and 3 more`."""
    return separator.join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)
