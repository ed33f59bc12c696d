"""What the local cluster remembers between starts."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.errors import InputError
from benchfleet_proto.protocol import UNSTATED

MAX_SIMULATED_HOSTS = 32


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    node: str
    """The node's name. It is remembered, as a laptop or a container that changes its name is still the same node."""
    protocol: int = UNSTATED
    """The protocol of the controller and the agents that were last started."""
    port: int = 0
    store_size: int = 0
    """The most room that the broker has ever had, in bytes."""
    simulate: tuple[str, ...] = ()
    slots: int | None = None
    removed: tuple[str, ...] = ()
    """Its own nodes that `remove` took out."""
    tls: bool = False
    """True once it has had a node on another host."""
    exposed: bool = False
    """True if the broker listens on every interface, for hosts that reach it without a tunnel."""

    @classmethod
    def new(cls) -> "Plan":
        name = re.sub(r"[^A-Za-z0-9_-]", "", os.uname().nodename.partition(".")[0]).lstrip("-")
        return cls(node=name or "local")

    @property
    def url(self) -> str:
        return f"{'tls' if self.tls else 'nats'}://127.0.0.1:{self.port}"

    @property
    def interface(self) -> str:
        return "0.0.0.0" if self.exposed else "127.0.0.1"

    @property
    def hosts(self) -> dict[str, str | None]:
        """Each node's name, and what it simulates."""
        hosts: dict[str, str | None] = {self.node: self.simulate[0] if self.simulate else None}
        if len(self.simulate) > 1:
            hosts = {f"sim{number}": shape for number, shape in enumerate(self.simulate, 1)}
        return {node: shape for node, shape in hosts.items() if node not in self.removed}

    @property
    def own_names(self) -> list[str]:
        """The names that its own nodes have, or would have after a reset."""
        return [self.node, *self.hosts, *self.removed]

    def changed(self, simulate: Sequence[str], slots: int | None, *, reset: bool) -> "Plan":
        if len(simulate) > MAX_SIMULATED_HOSTS:
            raise InputError(f"the local cluster simulates at most {MAX_SIMULATED_HOSTS} hosts")
        if slots is not None and slots < 1:
            raise InputError("--slots must be 1 or more")
        shapes = tuple(map(_checked_shape, simulate))
        removed = () if reset or shapes else self.removed
        if not reset:
            shapes, slots = shapes or self.simulate, slots or self.slots
        return msgspec.structs.replace(self, simulate=shapes, slots=slots, removed=removed)


def _checked_shape(shape: str) -> str:
    """Check a shape, and make its path absolute: the agent reads it from another folder, and perhaps much later."""
    from benchfleet_proto.shapes import PRESETS, load_shape

    load_shape(shape)
    path = os.path.expanduser(shape)
    if shape in PRESETS or not os.path.exists(path):
        return shape
    if not os.path.isfile(path):
        raise InputError(f"{shape} can be read only once, and is needed at each start; save it as a file")
    return os.path.realpath(path)


def read_plan(path: Path) -> Plan | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Plan)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}); delete it, which loses no job or result") from error
