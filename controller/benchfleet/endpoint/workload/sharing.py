"""How many of each prompt's tokens could have come from a cache that forgets nothing."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from benchfleet.endpoint.datasets.dataset import prompt_length
from benchfleet.endpoint.datasets.rows import Row, text_of
from benchfleet.endpoint.records import Request

SHORTEST_STRETCH = 32  # characters
STRETCHES_A_DOUBLING = 24


class Origin(NamedTuple):
    """Where a conversation came from."""

    row: Row | None
    lap: int  # how often the dataset had run out
    prefix: int | None  # which of the system prompts it has
    scope: str  # rows of different scopes have nothing in common for a cache, however alike they are


class IdealCache:
    """One level's cache. It is filled after the level, in the order of sending, so that it delays no request."""

    def __init__(self, prefix_tokens: int, block_tokens: int) -> None:
        self._prefix_tokens, self._block_tokens = prefix_tokens, block_tokens
        self._sizes: dict[int, int] = {}
        """By the hash of a piece together with all the pieces before it, the most that was sent of that piece."""

    def mark(self, first_turns: Iterable[tuple[Origin, Request]]) -> None:
        for origin, request in first_turns:
            if request.error:
                continue
            row, start = origin.row, (origin.prefix, origin.scope)
            request.cacheable_tokens = self._add(None, [(origin.prefix, self._prefix_tokens)])
            if row and row.hash_ids:
                request.cacheable_tokens += self._add(start, self._blocks(row))
            elif row and (stretches := list(_stretches(row))):
                share = self._add(start, stretches) / sum(size for _, size in stretches)
                counted = request.input_tokens and max(request.input_tokens - self._prefix_tokens, 0)
                request.cacheable_tokens += round(share * (counted or prompt_length(row.turns[0])))

    def _add(self, start: Hashable, pieces: Iterable[tuple[Hashable, int]]) -> int:
        """Remember a prompt's pieces, and return the size of those at its start that were known."""
        key, known = hash(start), 0
        for piece, size in pieces:
            key = hash((key, piece))
            before = self._sizes.get(key, 0)
            known += min(before, size)
            self._sizes[key] = max(before, size)
        return known

    def _blocks(self, row: Row) -> Iterator[tuple[Hashable, int]]:
        return ((str(name), size) for name, size in block_sizes(row, self._block_tokens))


def block_sizes(row: Row, block_tokens: int) -> Iterator[tuple[int | str, int]]:
    """Each hash id with its tokens. The last may have fewer than a whole block."""
    tokens = row.turns[0].input_tokens
    return ((name, min(block_tokens, tokens - at * block_tokens)) for at, name in enumerate(row.hash_ids))


def _stretches(row: Row) -> Iterator[tuple[Hashable, int]]:
    """A prompt's text in stretches that grow along it, so that a long one has few, and little is lost by rounding."""
    texts = [("tools", str(row.tools))] if row.tools else []
    for role, text in texts + [(message["role"], text_of(message)) for message in row.turns[0].messages]:
        start = 0
        while stretch := text[start : start + max(SHORTEST_STRETCH, start // STRETCHES_A_DOUBLING)]:
            yield (role, stretch), len(stretch)
            start += len(stretch)
