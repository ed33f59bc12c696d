"""The hosts that `add` has brought in over ssh, as the folder of the local cluster or of a fleet remembers them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchfleet.plumbing.private_files import locked, write_private
from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.errors import InputError


class Member(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    destination: str
    """What ssh is given."""
    folder: str | None = None
    python: str | None = None
    full: bool = False
    agent_flags: tuple[str, ...] = ()
    always_tunnel: bool = False
    tunnel_ports: tuple[int, ...] = ()
    """The ports on the host's loopback that its tunnel may use. Empty if it reaches the broker itself."""


class Members(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    nodes: dict[str, Member] = {}
    servers: list[str] = []
    """Where tunnels lead: each server's `HOST:PORT`, as this machine reaches it."""
    ssh_environment: dict[str, str] = {}
    """The variables with which ssh last logged in, such as where its agent listens."""


def members_file(folder: Path) -> Path:
    return folder / "hosts.json"


def read_members(folder: Path) -> Members:
    path = members_file(folder)
    try:
        return msgspec.json.decode(path.read_bytes(), type=Members)
    except (FileNotFoundError, NotADirectoryError):
        return Members()
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}); delete it, and `benchfleet add` its hosts again") from error


@contextlib.contextmanager
def editing_members(folder: Path) -> Iterator[Members]:
    with locked(folder / ".hosts.lock"):
        members = read_members(folder)
        before = msgspec.json.encode(members)
        yield members
        if (after := msgspec.json.encode(members)) != before:
            write_private(members_file(folder), after)
