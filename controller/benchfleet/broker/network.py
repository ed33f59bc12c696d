"""Servers' addresses."""

import contextlib
import ipaddress
import re
from urllib.parse import urlsplit

from msgspec import Struct

from benchfleet_proto.errors import InputError
from benchfleet_proto.hosts import is_loopback

DEFAULT_PORT = 4222
ROUTE_PORT_OFFSET = 2000
"""Servers reach each other this far above their client port, which gives the usual 6222."""


class Address(Struct, frozen=True):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def route(self) -> "Address":
        return Address(self.host, self.port + ROUTE_PORT_OFFSET)

    @property
    def listen(self) -> "Address":
        """The address to listen on. It is every interface, as a host's name may resolve to loopback or a NAT there."""
        return self if is_loopback(self.host) else Address("0.0.0.0", self.port)


def parse_address(text: str) -> Address:
    bare = text.strip().lower().removeprefix("tls://").removeprefix("nats://").removesuffix("/")
    with contextlib.suppress(ValueError):
        bare = f"[{ipaddress.IPv6Address(bare)}]"
    with contextlib.suppress(ValueError):
        url = urlsplit(f"//{bare}")
        host, port = url.hostname or "", DEFAULT_PORT if url.port is None else url.port
        if re.fullmatch(r"[\d.]+|.*:.*", host):
            valid = not ipaddress.ip_address(host).is_unspecified and "%" not in host
        else:
            valid = len(host) <= 253 and bool(re.fullmatch(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}", host))
        if valid and url.netloc == bare and "@" not in bare and port:
            return Address(host, port)
    raise InputError(f"{text!r} is no address that nodes can reach; write it like head.example.org or 10.0.0.5:4222")
