"""Finding the GPUs, nodes or switches that fall behind like hardware, in jobs of `each`."""

import math
import statistics
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass

from benchfleet.analysis.cells import Cell, Series, cause_of, shares_of
from benchfleet.analysis.dimensions import distinguishing, keys_of
from benchfleet.analysis.pair_blame import Blame, Measured, find_blame
from benchfleet.stats.student import MAD_TO_STDEV
from benchfleet_proto.metric_units import Better
from benchfleet_proto.record import NodeShare
from benchfleet_proto.samples import SeriesKey, cell_identity
from benchfleet_proto.spec import param_text

MIN_PEERS = 2
MIN_GAP = 0.05
MIN_DEVIATIONS = 4.0
"""How many robust standard deviations a straggler must lag by, so that a noisy fleet's tail is not named."""

Fleet = list[tuple[Cell, Series]]
"""One metric of the cells that are one another's peers."""


@dataclass(frozen=True)
class Straggler:
    place: str
    """`NODE`, `NODE:GPU`, or a switch's place in the network."""
    gap: float
    """The relative distance from its peers' median: -0.18 is 18% below. It is -1 for one that fails."""
    peers: int
    peer_median: float
    cell: Cell
    series: Series
    """For one that fails, it has no name and no values."""
    pairs: tuple[Cell, ...] = ()
    """In jobs of `node_pair`: the pairs that it slows down or fails. `cell` is one of them."""
    is_switch: bool = False
    failure: str | None = None
    """Why its pairs fail, if they do."""

    def __str__(self) -> str:
        if self.failure:
            whom = f"a switch whose {len(self.pairs)} pairs fail" if self.is_switch else "failing with every partner"
            return f"{self.place} is {whom} ({self.failure})"
        peers = self.peers if not self.is_switch else "switch" if self.peers == 1 else f"{self.peers} switches"
        return f"{self.place} is {abs(self.gap):.0%} {'below' if self.gap < 0 else 'above'} the other {peers}"


def find_stragglers(cells: Iterable[Cell]) -> list[Straggler]:
    """Find each GPU, node or switch, and each metric, in which it lags like hardware. The worst comes first."""
    pinned = [cell for cell in cells if "node" in cell.params]
    pairs = [cell for cell in pinned if _ends(cell)]
    paired = set(pairs)
    singles = _fleets(cell for cell in pinned if cell not in paired)
    found = [straggler for fleet in singles if len(fleet) > MIN_PEERS for straggler in _behind(fleet)]
    failing = list(_failing(pairs))
    explained = {cell for straggler in failing for cell in straggler.pairs}
    failed = [cell for cell in pairs if _has_failed(cell) and cell not in explained]
    found += [straggler for fleet in _fleets(pairs) for straggler in _behind_in_pairs(fleet, failed)]
    return sorted(failing + found, key=lambda straggler: -abs(straggler.gap))


def find_slow_levels(cells: Iterable[Cell]) -> Iterator[tuple[Blame, Series]]:
    """The levels of the network across which all pairs are slower. That may be by design, so they are no stragglers."""
    for fleet in _fleets(filter(_ends, cells)):
        if better := fleet[0][1].better:
            blames = find_blame(_measured(fleet), better, MIN_GAP)
            yield from ((blame, fleet[0][1]) for blame in blames if blame.kind == "level")


def _fleets(cells: Iterable[Cell]) -> Iterable[Fleet]:
    fleets: dict[Hashable, Fleet] = {}
    for cell in cells:
        judged, likeness = _judged(cell), _likeness(cell)
        labels = [dict(series.key.labels) for series in judged]
        # A label that the whole job shares may name the host, and would leave it without peers.
        inner = [key for key in keys_of(labels) if distinguishing(labels, [key])]
        for series in judged:
            key = series.key._replace(labels=tuple(pair for pair in series.key.labels if pair[0] in inner))
            fleets.setdefault((likeness, key), []).append((cell, series))
    return fleets.values()


def _ends(cell: Cell) -> list[NodeShare]:
    """The two nodes of a cell of `node_pair` that has run. Any other cell has none."""
    shares = shares_of(cell.records[0])
    is_pair = sorted(share.node for share in shares) == sorted(param_text(cell.params.get("node", "")).split(","))
    return shares if is_pair and len(shares) == 2 else []


def _has_failed(cell: Cell) -> bool:
    return not cell.launches and bool(cell.in_state("failed"))


def _measured(fleet: Fleet) -> list[Measured]:
    return [Measured(_ends(cell), statistics.median(series.values)) for cell, series in fleet]


def _failing(pairs: list[Cell]) -> Iterator[Straggler]:
    """Find what fails with every partner, by counting a pair that failed as half as fast as one that succeeded."""
    sweeps: dict[Hashable, list[Cell]] = {}
    for cell in pairs:
        if cell.launches or _has_failed(cell):
            sweeps.setdefault(_sweep(cell), []).append(cell)
    for cells in sweeps.values():
        outcomes = [Measured(_ends(cell), 1 if cell.launches else 0.5) for cell in cells]
        for blame in find_blame(outcomes, "higher", MIN_GAP):
            own = tuple(filter(_has_failed, map(cells.__getitem__, blame.pairs)))
            if own and blame.kind != "level":
                causes = ", ".join(sorted({cause_of(record) for cell in own for record in cell.in_state("failed")}))
                nothing = Series(SeriesKey("", None, (), ""), None, None)
                yield Straggler(blame.place, -1, blame.peers, 0, own[0], nothing, own, blame.kind == "switch", causes)


def _behind_in_pairs(fleet: Fleet, failed: list[Cell]) -> Iterator[Straggler]:
    measured, (first, series) = _measured(fleet), fleet[0]
    directions: list[Better] = [series.better] if series.better else ["higher", "lower"]
    likeness = _likeness(first)
    for better in directions:
        # A pair that failed counts as the worst, so that a node cannot escape by failing with some partners.
        worst = (min if better == "higher" else max)(pair.value for pair in measured)
        lost = [Measured(_ends(cell), worst) for cell in failed if _likeness(cell) == likeness]
        for blame in find_blame(measured + lost, better, MIN_GAP):
            if blame.kind != "level" and (own := [fleet[at] for at in blame.pairs if at < len(fleet)]):
                shown = min(own, key=lambda member: abs(statistics.median(member[1].values) - blame.value))
                gap, cells = blame.value / blame.usual - 1, tuple(cell for cell, _ in own)
                yield Straggler(blame.place, gap, blame.peers, blame.usual, *shown, cells, blame.kind == "switch")


def _judged(cell: Cell) -> list[Series]:
    usable = [series for series in cell.main_series if series.values and (series.is_own or series.key.unit != "B")]
    return [series for series in usable if series.better] or usable


def _sweep(cell: Cell) -> Hashable:
    params = tuple(pair for pair in cell_identity(cell.params) if pair[0] not in ("node", "gpu"))
    return cell.name, cell.submission, params


def _likeness(cell: Cell) -> Hashable:
    # Pairs differ in their link by design. A whole node with a poor link is just what is looked for.
    is_pair, attempts = "," in param_text(cell.params.get("gpu", "")), cell.records[0].attempts
    links = tuple(share.worst_link for share in attempts[-1].nodes) if is_pair and attempts else ()
    return _sweep(cell), cell.hardware, links


def _behind(fleet: Fleet) -> Iterator[Straggler]:
    fleet = sorted(fleet, key=lambda member: statistics.median(member[1].values))
    values = [statistics.median(series.values) for _, series in fleet]
    centre = statistics.median(values)
    between = MAD_TO_STDEV * statistics.median(abs(value - centre) for value in values)
    within = statistics.median((series.stdev or 0) / math.sqrt(len(series.values)) for _, series in fleet)
    peers = len(fleet) - 1
    for rank, (cell, series) in enumerate(fleet):
        lower, upper = (values[at + (at >= rank)] for at in ((peers - 1) // 2, peers // 2))
        usual = lower / 2 + upper / 2
        gap = values[rank] - usual
        is_worse = series.better is None or (gap < 0) == (series.better == "higher")
        if usual and is_worse and abs(gap) > max(MIN_GAP * abs(usual), MIN_DEVIATIONS * max(between, within)):
            place = ":".join(param_text(cell.params[key]) for key in ("node", "gpu") if key in cell.params)
            yield Straggler(place, gap / abs(usual), peers, usual, cell, series)
