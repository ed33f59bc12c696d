"""How far apart a gang's nodes were in the network, in words."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from benchfleet.text.wording import counted, first_few, natural_order
from benchfleet_proto.record import NodeShare

MAX_PARTS_NAMED = 4


def reach(shares: Sequence[NodeShare]) -> str | None:
    """The narrowest level that a gang's nodes share, without names, so that it is the same under any like switch.

    None for a job of one node, and where it is unknown.
    """
    if len(shares) < 2:
        return None
    domains = _domains(shares)
    if len(domains) == 1:
        return "one NVLink domain"
    across = f"{len(domains)} NVLink domains" if domains else None
    if not all(share.network for share in shares):
        return across
    common = _common_levels(shares)
    climb = max(len(_levels(share)) for share in shares) - len(common)
    if not climb:
        switches = "one switch"
    else:
        switches = f"a switch {counted(climb, 'level')} up" if common else "no switch in common"
    return f"{across} and {switches}" if across else switches


def span_text(shares: Sequence[NodeShare]) -> str | None:
    """Where a gang's nodes are, as in `under one switch, dc1/leaf7`. None for one node, or if nothing is known."""
    domains = _domains(shares)
    if len(shares) < 2 or not (domains or any(share.network for share in shares)):
        return None
    parts = []
    if domains:
        only = next(iter(domains))
        parts.append(f"in one NVLink domain, {only}" if len(domains) == 1 else f"in {len(domains)} NVLink domains")
    if any(share.network for share in shares):
        parts.append(_switches_text(shares))
    return ", and ".join(parts)


def _switches_text(shares: Sequence[NodeShare]) -> str:
    common = _common_levels(shares)
    places = Counter(share.network or "" for share in shares)
    if len(places) == 1:
        return f"under one switch, {'/'.join(common)}"
    named = [
        f"{places[place]} at {'/'.join(place.split('/')[len(common) :]) or common[-1]}"
        for place in sorted(filter(None, places), key=natural_order)
    ]
    named += [f"{places['']} with no place"] * ("" in places)
    listed = first_few(named, MAX_PARTS_NAMED)
    if common:
        return f"under {len(places)} switches of {'/'.join(common)} ({listed})"
    return f"under no {'known ' * ('' in places)}common switch ({listed})"


def _domains(shares: Sequence[NodeShare]) -> set[str]:
    """The NVLink domains of the gang's GPUs. Empty unless every rank has GPUs in one."""
    domains = {share.nvlink_domain if share.gpus else None for share in shares}
    return set() if None in domains else set(filter(None, domains))


def _levels(share: NodeShare) -> list[str]:
    return share.network.split("/") if share.network else []


def _common_levels(shares: Sequence[NodeShare]) -> list[str]:
    alike = takewhile(lambda names: len(set(names)) == 1, zip(*map(_levels, shares), strict=False))
    return [names[0] for names in alike]
