"""This host's place in the network: the switches above it, from wide to narrow, as in `dc1/spine2/leaf7`."""

import re
from collections.abc import Mapping

from benchfleet_proto.errors import InputError
from benchfleet_proto.topology import MAX_NETWORK_LENGTH, MAX_NETWORK_LEVELS

_EXAMPLE = "write it from wide to narrow, like dc1/spine2/leaf7"
_SLURM_RANGE = re.compile(r"\[[\d,-]*\]")


def network_place(given: str | None, environment: Mapping[str, str]) -> str | None:
    """The place that `--network` gives, or else the one that Slurm gives its jobs on this host."""
    return parse_place(given) if given and given.strip() else _slurm_place(environment)


def parse_place(text: str) -> str:
    """The place without spaces around its levels, or slashes at its ends. Raises `InputError` if it is none."""
    levels = [level.strip() for level in text.strip().removeprefix("/").removesuffix("/").split("/")]
    place = "/".join(levels)
    if len(levels) > MAX_NETWORK_LEVELS or len(place) > MAX_NETWORK_LENGTH:
        raise InputError(f"--network has at most {MAX_NETWORK_LEVELS} levels, and {MAX_NETWORK_LENGTH} characters")
    if not all(levels):
        raise InputError(f"--network is {text!r}, which has an empty level; {_EXAMPLE}")
    if not place.isprintable():
        raise InputError(f"--network is {text!r}, which has a control character; {_EXAMPLE}")
    # Taken as one level, such a place would put the node under a switch of its own without a word.
    if len(levels) == 1 and re.search(r"[,;\\>]", _SLURM_RANGE.sub("", place)):
        raise InputError(f"--network is {text!r}, but only / separates its levels; {_EXAMPLE}")
    return place


def _slurm_place(environment: Mapping[str, str]) -> str | None:
    """Read an address such as `core.leaf3.gpu17`, whose pattern is `switch.switch.node`.

    Slurm leaves a level empty where no switch of that height is above the node, and writes several as `spine[0-1]`.
    Without a topology plug-in, the address is the node's name alone.
    """
    address = environment.get("SLURM_TOPOLOGY_ADDR", "").strip()
    kinds = environment.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").strip().split(".")
    node = environment.get("SLURMD_NODENAME")
    # The names of nodes and switches may hold dots too, so the node's name is cut off whole where it is known.
    if node and address.endswith(f".{node}"):
        levels = address.removesuffix(f".{node}").split(".")
    elif kinds[-1] == "node":
        levels = address.split(".")[: len(kinds) - 1]
    else:
        levels = [] if address == node else address.split(".")[:-1]
    named = [level.replace("/", "_") for level in levels if level]
    return "/".join(named[-MAX_NETWORK_LEVELS:])[-MAX_NETWORK_LENGTH:].lstrip("/") or None
