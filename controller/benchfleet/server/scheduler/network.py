"""The fleet's switches and NVLink domains, and the choice of nodes that lie close together in them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar

from benchfleet.text.wording import natural_order

DOMAIN_LEVEL = -1
"""An NVLink domain is narrower than any switch, though its nodes may hang from several."""


class Location(NamedTuple):
    """Where a node is. Either part is empty if it is unknown."""

    place: str
    domain: str


NOWHERE = Location("", "")


class Host(Protocol):
    location: Location

    @property
    def is_idle(self) -> bool: ...


H = TypeVar("H", bound=Host)
Fit = tuple[int, list[int]]
"""How well a zone suits a gang: its level, then how much it has to spare. Lower is better."""


@dataclass(slots=True, eq=False)
class Zone:
    """Nodes with something in common: an NVLink domain, the very same place, or a switch above their places."""

    name: str
    level: int
    """Lower is narrower. A switch's level follows from the longest way down from it, as places may differ in depth."""
    is_near: bool
    """Whether a gang within it has what `near` asks for."""
    above: "tuple[Zone, ...]" = ()
    """The wider switches, from narrow to wide."""
    size: int = 0
    order: int = 0
    """Its position by name, which settles ties."""

    def __str__(self) -> str:
        return f"in the NVLink domain {self.name}" if self.level == DOMAIN_LEVEL else f"under {self.name}"


class Network(Generic[H]):
    """The zones of a fleet. It is made anew when a node comes, goes or moves."""

    def __init__(self, hosts: Iterable[H]) -> None:
        self._hosts = by_location(hosts)
        self._heights: dict[str, int] = {}
        for place in {location.place for location in self._hosts}:
            for height, switch in enumerate(_upwards(place)):
                self._heights[switch] = max(self._heights.get(switch, 0), height)
        self._zones: dict[tuple[str, int], Zone] = {}
        self._zones_of = {location: self._locate(location) for location in self._hosts}
        for location, zones in self._zones_of.items():
            for zone in zones:
                zone.size += len(self._hosts[location])
        self._members = self.near_zones(chain.from_iterable(self._hosts.values()), by_nvlink=True)
        for order, zone in enumerate(sorted(self._zones.values(), key=lambda zone: natural_order(zone.name))):
            zone.order = order
        self.is_known = bool(self._hosts.keys() - {NOWHERE})
        """Whether any node has a place or a domain."""
        self.narrowest = min((zone.level for zone in self._zones.values()), default=0)
        """The level of its narrowest zones."""
        self.most_near = max(map(len, self._members.values()), default=0)
        """The most nodes under one switch, or in one domain."""

    def _locate(self, location: Location) -> tuple[Zone, ...]:
        """The zones that hold the location, from narrow to wide. The last is the whole fleet."""
        zones: tuple[Zone, ...] = ()
        for switch in reversed(list(_upwards(location.place))):
            if height := self._heights[switch]:
                zones = (self._zone(switch, 2 * height + 1, False, zones), *zones)
        zones = (self._zone(location.place, 2 * self._heights[location.place], bool(location.place), zones), *zones)
        return (self._zone(location.domain, DOMAIN_LEVEL, True, ()), *zones) if location.domain else zones

    def _zone(self, name: str, level: int, is_near: bool, above: tuple[Zone, ...]) -> Zone:
        if (name, level) not in self._zones:
            self._zones[name, level] = Zone(name, level, is_near, above)
        return self._zones[name, level]

    def near_zones(self, hosts: Iterable[H], by_nvlink: bool) -> dict[Zone, list[H]]:
        """The hosts by leaf switch, and with `by_nvlink` by domain too."""
        found: dict[Zone, list[H]] = {}
        for location, there in by_location(hosts).items():
            for zone in self._zones_for(location, by_nvlink)[:2]:
                if zone.is_near:
                    found.setdefault(zone, []).extend(there)
        return found

    def neighbourhoods(self, hosts: Iterable[H]) -> list[list[H]]:
        """The hosts of each leaf switch and each domain that has one of these."""
        locations = dict.fromkeys(host.location for host in hosts)
        zones = dict.fromkeys(zone for location in locations for zone in self._zones_of[location][:2])
        return [self._members[zone] for zone in zones if zone.is_near]

    def _zones_for(self, location: Location, by_nvlink: bool) -> tuple[Zone, ...]:
        zones = self._zones_of[location]
        return zones[1:] if location.domain and not by_nvlink else zones

    def choose(self, hosts: Iterable[H], count: int, *, near: bool, by_nvlink: bool) -> tuple[Fit, list[H]] | None:
        """`count` of the hosts: in the narrowest zone that has as many, and of those in the one with least to spare.

        Of hosts in one location, earlier ones are preferred. `by_nvlink` is false for a job that has no GPUs.
        """
        cells = by_location(hosts)
        zones_of = {location: self._zones_for(location, by_nvlink) for location in cells}
        tally = _Tally(cells, zones_of)
        zone = tally.best(zone for zone, there in tally.hosts.items() if there >= count and (zone.is_near or not near))
        if zone is None:
            return None
        return tally.fit(zone), _take(_within(zone, cells, zones_of), count, zones_of)

    def least_missed_first(self, locations: Counter[Location]) -> Iterator[H]:
        """The hosts at these locations, which have so many idle ones, starting with those that gangs would miss least.

        Hosts with no place come first, and then those of the switch that has the fewest idle.
        """
        idle: dict[Zone, int] = {}
        for location, count in locations.items():
            for zone in self._zones_of[location]:
                idle[zone] = idle.get(zone, 0) + count

        def loss(location: Location) -> tuple[object, ...]:
            zones = self._zones_of[location]
            first = zones[0]
            return first.is_near, idle[first], idle[first] == first.size, [*map(idle.get, zones)], first.order

        return chain.from_iterable(map(self._hosts.__getitem__, sorted(locations, key=loss)))


class _Tally:
    """How many of some hosts each zone has, and how many of those are idle."""

    def __init__(self, cells: Mapping[Location, list[H]], zones_of: Mapping[Location, tuple[Zone, ...]]) -> None:
        self.hosts: dict[Zone, int] = {}
        self._idle: dict[Zone, int] = {}
        for location, there in cells.items():
            count, idle = len(there), sum([host.is_idle for host in there])
            for zone in zones_of[location]:
                self.hosts[zone] = self.hosts.get(zone, 0) + count
                self._idle[zone] = self._idle.get(zone, 0) + idle

    def fit(self, zone: Zone) -> Fit:
        """Idle nodes count first, since a gang that shares nodes takes nothing from a switch that is busy already."""
        idle = self._idle[zone]
        return zone.level, [idle, self.hosts[zone], idle == zone.size, *map(self._idle.__getitem__, zone.above)]

    def best(self, zones: Iterable[Zone]) -> Zone | None:
        return min(zones, key=lambda zone: (self.fit(zone), zone.order), default=None)


def _take(cells: dict[Location, list[H]], count: int, zones_of: Mapping[Location, tuple[Zone, ...]]) -> list[H]:
    """Take hosts from as few parts as possible: the largest parts whole, and the rest where it fits best."""
    if len(cells) == 1:
        return next(iter(cells.values()))[:count]
    tally, total = _Tally(cells, zones_of), sum(map(len, cells.values()))
    if zone := tally.best(zone for zone, there in tally.hosts.items() if count <= there < total):
        return _take(_within(zone, cells, zones_of), count, zones_of)

    def part_of(location: Location) -> Zone | None:
        """Its domain, or else the widest switch above it that does not hold all the cells."""
        apart = [zone for zone in zones_of[location] if tally.hosts[zone] < total]
        return None if not apart else apart[0] if apart[0].level == DOMAIN_LEVEL else apart[-1]

    parts: dict[Zone | None, dict[Location, list[H]]] = {}
    for location, there in cells.items():
        parts.setdefault(part_of(location), {})[location] = there
    sizes = {zone: sum(map(len, part.values())) for zone, part in parts.items()}
    taken: list[H] = []
    rest = dict(cells)
    for zone in sorted(parts, key=lambda zone: (-sizes[zone], zone.order if zone else 0)):
        if sizes[zone] >= count - len(taken):
            if taken:
                return taken + _take(rest, count - len(taken), zones_of)
            return list(chain.from_iterable(parts[zone].values()))[:count]
        for location in parts[zone]:
            taken += rest.pop(location)
    return taken


def _within(
    zone: Zone, cells: dict[Location, list[H]], zones_of: Mapping[Location, tuple[Zone, ...]]
) -> dict[Location, list[H]]:
    return {location: there for location, there in cells.items() if zone in zones_of[location]}


def by_location(hosts: Iterable[H]) -> dict[Location, list[H]]:
    cells: dict[Location, list[H]] = {}
    for host in hosts:
        if (there := cells.get(host.location)) is None:
            there = cells[host.location] = []
        there.append(host)
    return cells


def _upwards(place: str) -> Iterator[str]:
    """The place and each switch above it. A switch is named by its whole path, and the whole fleet by none."""
    while place:
        yield place
        place = place.rpartition("/")[0]
    yield ""
