"""The protocol number, which agents, clients and the controller must share.

A reader skips the fields that it does not know, so a peer of another release would silently ignore a new job key.
Stored things are another matter: they carry `FORMAT_VERSION`, and every later release reads them.
"""

import msgspec

from benchfleet_proto.errors import ProtocolError

PROTOCOL = 2
"""Raise it in each release that adds a job key, an order or a request, or changes the meaning of one."""
UNSTATED = 0
"""Stands for the protocol of releases up to 0.2, which state none."""


class _Envelope(msgspec.Struct):
    version: int
    protocol: int = UNSTATED


_decode_envelope = msgspec.json.Decoder(_Envelope).decode


def mismatch(peer: str, peers: int, controllers: int = PROTOCOL) -> str | None:
    """Say which side to upgrade, given the numbers of a peer and of the controller. None if they are equal."""
    if peers == controllers:
        return None
    older = peer if peers < controllers else "the controller"
    return f"{peer} speaks protocol {peers}, and the controller {controllers}; upgrade {older} to the same benchfleet"


def check_request(body: bytes) -> None:
    """Raise `ProtocolError` if a client of another protocol sent this. Call it before reading the rest."""
    if problem := mismatch("this client", _decode_envelope(body).protocol):
        raise ProtocolError(problem)


def check_reply(body: bytes) -> None:
    """Raise `ProtocolError` if a controller of another protocol sent this."""
    if problem := mismatch("this client", PROTOCOL, _decode_envelope(body).protocol):
        raise ProtocolError(problem)
