"""Which nodes `each = "node_pair"` puts together.

Each node gets up to four partners: two under its own switch, one under a neighbouring switch, and one far away. A slow
node is then slow with all four, a slow switch with the first two, and a slow uplink with the last two.
"""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import combinations, count

MAX_PARTNERS = 4
LOOK_AHEAD = 64
"""How many unpaired nodes are tried as a node's partner, so that the work grows only as the fleet does."""

Place = tuple[str, ...]
"""A node's place in the network, from wide to narrow."""
Pair = tuple[str, str]


def rounds_of_pairs(places: Mapping[str, Place]) -> list[list[Pair]]:
    """Rounds in which no node is in two pairs. The same nodes always give the same pairs, so runs can be compared."""
    partners = _Partners(places)
    if len(places) <= MAX_PARTNERS + 1:
        return _in_rounds(combinations(sorted(places), 2))
    for switch in _grouped(places, depth=None):
        ring = [*switch[1:], switch[0]] if len(switch) > 2 else switch[1:]
        for one, other in zip(switch, ring, strict=False):
            partners.join(one, other)
    # The lengths of prefix at which the network branches, the narrowest first.
    deepest = max(map(len, places.values()))
    branches = [len({place[:depth] for place in places.values()}) for depth in range(deepest + 1)]
    forks = [depth for depth in reversed(range(deepest)) if branches[depth + 1] > branches[depth]]
    for depth in [forks[0], forks[-1]] if forks else []:
        for group in _grouped(places, depth):
            partners.match(group, apart_at=depth + 1)
    while partners.match(places, apart_at=deepest) or partners.match(places):
        pass
    return _in_rounds(partners.pairs)


class _Partners:
    def __init__(self, places: Mapping[str, Place]) -> None:
        self.pairs: list[Pair] = []
        self._places = places
        self._of: dict[str, set[str]] = {node: set() for node in places}

    def join(self, one: str, other: str) -> None:
        self.pairs.append((min(one, other), max(one, other)))
        self._of[one].add(other)
        self._of[other].add(one)

    def match(self, nodes: Iterable[str], apart_at: int | None = None) -> bool:
        """Give nodes one more partner each, whose place differs within `apart_at` levels. True if any got one."""
        before = len(self.pairs)
        unpaired = [node for node in nodes if len(self._of[node]) < MAX_PARTNERS]
        # Mixed anew each time, so that a switch meets many others. Those with the fewest partners choose first.
        unpaired.sort(key=lambda node: (-len(self._of[node]), hashlib.sha256(f"{before} {node}".encode()).digest()))
        while unpaired:
            node = unpaired.pop()
            for other in reversed(unpaired[-LOOK_AHEAD:]):
                is_apart = apart_at is None or self._places[node][:apart_at] != self._places[other][:apart_at]
                if is_apart and other not in self._of[node]:
                    del unpaired[unpaired.index(other, -LOOK_AHEAD)]
                    self.join(node, other)
                    break
        return len(self.pairs) > before


def _grouped(places: Mapping[str, Place], depth: int | None) -> list[list[str]]:
    groups: dict[Place, list[str]] = {}
    for node in sorted(places):
        groups.setdefault(places[node][:depth], []).append(node)
    return list(groups.values())


def _in_rounds(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """Put each pair into the first round in which both its nodes are free."""
    rounds: dict[int, list[Pair]] = {}
    taken: set[tuple[str, int]] = set()
    for pair in pairs:
        number = next(at for at in count() if all((node, at) not in taken for node in pair))
        taken.update((node, number) for node in pair)
        rounds.setdefault(number, []).append(pair)
    return list(rounds.values())
