"""Whose fault slow pairs of nodes are.

A pair is as slow as its slowest part. So a healthy node reaches full speed with some partner, and a slow one with none:
each node is judged by its best pair. Switches are then judged in the same way, by the pairs that remain.

Values are compared as logarithms, signed so that higher is better.
"""

import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise, takewhile
from typing import Literal, NamedTuple, TypeVar

from benchfleet.stats.student import MAD_TO_STDEV
from benchfleet_proto.metric_units import Better
from benchfleet_proto.record import NodeShare

MIN_DEVIATIONS_OF_PEERS = 4.0
MIN_DEVIATIONS_OF_NOISE = 3.0
MAX_STEP_DEVIATIONS = 2.0
ASSUMED_NOISE = 0.04
ASSUMED_STEPS = 2
"""A few pairs may agree by chance, so the noise is taken as if this many more had shown `ASSUMED_NOISE`."""
IN_ONE_NVLINK_DOMAIN = 1000
"""The `nearness` of two nodes that NVLink joins, which is above any count of levels."""
_TINY = 1e-100

Path = tuple[str, ...]
"""The levels of a switch's place, from wide to narrow. A node's path ends in its name."""
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Measured(NamedTuple):
    ends: Sequence[NodeShare]
    value: float


@dataclass(frozen=True)
class Blame:
    kind: Literal["node", "switch", "level"]
    """`level`: all pairs that cross these switches are slower than nearer ones, which may be by design."""
    place: str
    value: float
    usual: float
    """What its peers reach."""
    peers: int
    pairs: tuple[int, ...]
    """The positions of the pairs that it explains."""


@dataclass(eq=False)
class _Pair:
    position: int
    ends: tuple[Path, Path]
    shared: Path
    nearness: int
    goodness: float
    score: float = field(init=False)
    """Its goodness, less that of a healthy pair of the same nearness."""


def nearness(ends: Sequence[NodeShare]) -> int:
    """How many levels of the network two nodes share. Only pairs that agree in this are one another's peers."""
    one, other = ends
    if one.nvlink_domain and one.nvlink_domain == other.nvlink_domain:
        return IN_ONE_NVLINK_DOMAIN
    return len(_shared(map(_levels, ends)))


def find_blame(measured: Sequence[Measured], better: Better, min_gap: float) -> list[Blame]:
    """The nodes and switches that are worse than their peers by more than the noise and `min_gap`, a share."""
    if len(measured) < 3 or any(pair.value < 0 for pair in measured):
        return []
    return _Case(measured, better, min_gap).blames()


class _Case:
    def __init__(self, measured: Sequence[Measured], better: Better, min_gap: float) -> None:
        self._sign = 1 if better == "higher" else -1
        self._least = abs(math.log(1 - self._sign * min_gap))
        paths = _paths([end for pair in measured for end in pair.ends])
        self._pairs = []
        for position, (ends, value) in enumerate(measured):
            one, other = sorted(paths[end.node] for end in ends)
            goodness = self._sign * math.log(max(value, _TINY))
            self._pairs.append(_Pair(position, (one, other), _shared([one, other]), nearness(ends), goodness))
        self._healthy: dict[int, float] = {}
        for near, alike in sorted(_grouped(self._pairs, lambda pair: pair.nearness).items()):
            # Near pairs should be no slower than far ones, even where every near one has a slow node in it.
            self._healthy[near] = max([_upper_quartile(pair.goodness for pair in alike), *self._healthy.values()])
            for pair in alike:
                pair.score = pair.goodness - self._healthy[near]
        self._unexplained = dict.fromkeys(self._pairs)
        self._limit = self._least_gap_beyond_noise()

    def blames(self) -> list[Blame]:
        found = self._slow_with_every_partner(None)
        for depth in range(max(len(end) for pair in self._pairs for end in pair.ends) - 1, 0, -1):
            found += self._slow_with_every_partner(depth)
        found += self._slow_inside()
        merged: dict[tuple[str, str], Blame] = {}
        for blame in found:
            first = merged.setdefault((blame.kind, blame.place), blame)
            merged[blame.kind, blame.place] = replace(first, pairs=tuple(sorted({*first.pairs, *blame.pairs})))
        every = [*merged.values()] + ([] if any(blame.kind == "switch" for blame in found) else self._slow_levels())
        # Where less is better and the peers have none, there is no share by which to be worse.
        return [blame for blame in every if blame.usual]

    def _least_gap_beyond_noise(self) -> float:
        """The noise is told from pairs that would be alike even if every node that looks slow were so."""
        ends = _grouped(((end, pair) for pair in self._pairs for end in pair.ends), lambda item: item[0])
        best = {node: max(pair.score for _, pair in own) for node, own in ends.items()}
        usual = statistics.median_high(best.values())
        by_switches = sorted(self._pairs, key=lambda pair: (pair.ends[0][:-1], pair.ends[1][:-1]))
        alike = _grouped(by_switches, lambda pair: tuple(end for end in pair.ends if usual - best[end] > self._least))
        steps = [abs(one.score - other.score) for group in alike.values() for one, other in pairwise(group)]
        # The median of a few steps is often far too low. So every step counts, but an outlier only up to a bound.
        usual_step = max(MAD_TO_STDEV * statistics.median_low(steps or [0]), ASSUMED_NOISE * math.sqrt(2))
        count = len(steps) + ASSUMED_STEPS
        squares = sum(min(step, MAX_STEP_DEVIATIONS * usual_step) ** 2 / 2 for step in steps)
        noise = math.sqrt((squares + ASSUMED_STEPS * ASSUMED_NOISE**2) / count)
        return max(self._least, MIN_DEVIATIONS_OF_NOISE * noise * (1 + ASSUMED_STEPS / count))

    def _slow_with_every_partner(self, depth: int | None) -> list[Blame]:
        """Judge the switches at a depth, or with None the nodes, by the pairs that lead out of each."""
        outward: dict[Path, dict[Path, list[_Pair]]] = {}
        for pair in self._unexplained:
            for own, other in (pair.ends, pair.ends[::-1]):
                if depth is None or len(pair.shared) < depth < len(own):
                    partner = other if depth is None else other[: min(depth, len(other) - 1)]
                    outward.setdefault(own[:depth], {}).setdefault(partner, []).append(pair)
        if len(outward) < 3:
            return []
        best = {part: max(map(_typical, partners.values()), key=_score) for part, partners in outward.items()}
        usual = statistics.median_high(map(_score, best.values()))
        spread = MAD_TO_STDEV * statistics.median_low(abs(pair.score - usual) for pair in best.values())
        limit = max(self._limit, MIN_DEVIATIONS_OF_PEERS * spread)
        suspects = {part for part, pair in best.items() if usual - pair.score > limit}
        # The best of a few pairs flatters the peers, so a suspect must also lag the middle one of the other pairs.
        own_pairs = {part: [*chain.from_iterable(partners.values())] for part, partners in outward.items()}
        touched = {pair for part in suspects for pair in own_pairs[part]}
        if others := [pair for pairs in own_pairs.values() for pair in pairs if pair not in touched]:
            ordinary = _typical(others).score
            suspects = {part for part in suspects if ordinary - best[part].score > self._limit}
        siblings = _grouped(best, lambda part: part[:-1])
        around = {above: _upper_quartile(best[part].score for part in parts) for above, parts in siblings.items()}
        found = []
        for part in sorted(suspects):
            partners = outward[part]
            # If all under one switch are slow, the switch is to blame.
            is_like_siblings = len(siblings[part[:-1]]) > 1 and around[part[:-1]] < (usual + best[part].score) / 2
            if len(partners) > 1 and not is_like_siblings and not suspects.issuperset(partners):
                place = part[-1] if depth is None else "/".join(part)
                kind: Literal["node", "switch"] = "node" if depth is None else "switch"
                found.append(self._blame(kind, place, best[part], usual, len(best) - 1, own_pairs[part]))
        return found

    def _slow_inside(self) -> list[Blame]:
        """Judge each switch by the pairs that have it as their narrowest in common."""
        found = []
        for alike in _grouped(self._unexplained, lambda pair: pair.nearness).values():
            inside = _grouped(alike, lambda pair: pair.shared)
            scores = {switch: _upper_quartile(map(_score, pairs)) for switch, pairs in inside.items()}
            usual = statistics.median_high(scores.values())
            for switch, pairs in inside.items():
                if usual - scores[switch] > self._limit and (len(pairs) > 1 or self._all_slow_at(pairs[0])):
                    found.append(
                        self._blame("switch", "/".join(switch), _typical(pairs), usual, len(inside) - 1, pairs)
                    )
        return found

    def _all_slow_at(self, only: _Pair) -> bool:
        """Whether the other pairs of its two nodes are slow too. One pair alone may be chance."""
        others = [pair for pair in self._pairs if not set(pair.ends).isdisjoint(only.ends)]
        # Pairs that leave a switch may be slower by design. So they must lag their like elsewhere, if there are any.
        if any(pair.nearness < only.nearness and pair not in others for pair in self._pairs):
            return all(-pair.score > self._limit for pair in others)
        return all(pair.goodness - only.goodness < -only.score / 2 for pair in others)

    def _slow_levels(self) -> list[Blame]:
        levels = _grouped(self._unexplained, lambda pair: pair.nearness)
        levels.pop(IN_ONE_NVLINK_DOMAIN, None)
        found = []
        for near, pairs in levels.items():
            ahead = self._healthy[max(levels)] - self._healthy[near]
            if ahead > self._limit:
                place = "/".join(_shared(pair.shared for pair in pairs))
                found.append(self._blame("level", place, _typical(pairs), ahead, len(levels[max(levels)]), pairs))
        return found

    def _blame(
        self,
        kind: Literal["node", "switch", "level"],
        place: str,
        shown: _Pair,
        usual_score: float,
        peers: int,
        pairs: list[_Pair],
    ) -> Blame:
        for pair in pairs:
            self._unexplained.pop(pair, None)
        value, usual = (
            float(f"{math.exp(self._sign * goodness):.12g}") if abs(goodness) < -math.log(_TINY) / 2 else 0.0
            for goodness in (shown.goodness, self._healthy[shown.nearness] + usual_score)
        )
        return Blame(kind, place, value, usual, peers, tuple(pair.position for pair in pairs))


def _paths(ends: list[NodeShare]) -> dict[str, Path]:
    """Put the nodes into one tree. An NVLink domain stands under the narrowest switch that holds all of it."""
    domains = _grouped(ends, lambda end: end.nvlink_domain)
    above = {domain: (*_shared(map(_levels, nodes)), domain) for domain, nodes in domains.items() if domain}
    return {end.node: (*above.get(end.nvlink_domain or "", _levels(end)), end.node) for end in ends}


def _levels(end: NodeShare) -> Path:
    return tuple(end.network.split("/")) if end.network else ()


def _shared(paths: Iterable[Path]) -> Path:
    agreed = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return tuple(names[0] for names in agreed)


def _grouped(items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    groups: dict[K, list[V]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def _score(pair: _Pair) -> float:
    return pair.score


def _typical(pairs: list[_Pair]) -> _Pair:
    return sorted(pairs, key=_score)[len(pairs) // 2]


def _upper_quartile(values: Iterable[float]) -> float:
    """Stands for the healthy ones, since one slow node of three makes two pairs of three slow."""
    ordered = sorted(values)
    return ordered[math.ceil(0.75 * (len(ordered) - 1))]
