"""What every request and answer has."""

from functools import cache
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Struct, json

from benchfleet_proto import FORMAT_VERSION
from benchfleet_proto.errors import AccessError, InputError
from benchfleet_proto.protocol import PROTOCOL, check_reply

Id = Annotated[int, Meta(ge=0, le=2**53)]
IdRange = tuple[Id, Id]
"""The first and the last id."""
Key = Annotated[str, Meta(min_length=1, max_length=128)]

T = TypeVar("T")


class Request(Struct, frozen=True, kw_only=True, tag_field="request"):
    """A request. Its tag is not in `type`, where release 0.2 looks, so that no controller of 0.2 can act on it."""

    version: int = FORMAT_VERSION
    protocol: int = PROTOCOL


class Reply(Struct, Generic[T], frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    protocol: int = PROTOCOL
    value: T | None = None
    error: str | None = None
    denied: bool = False
    """True if the error is that the caller's role does not allow the request."""


def read_reply(body: bytes, answer: type[T]) -> T:
    """The value in the controller's reply. Raises `InputError` or `AccessError` if the request was refused."""
    check_reply(body)
    reply: Reply[T] = _reply_decoder(answer).decode(body)  # type: ignore[arg-type]
    if reply.value is None:
        raise (AccessError if reply.denied else InputError)(reply.error or "the controller gave no answer")
    return reply.value


@cache
def _reply_decoder(answer: Any) -> "json.Decoder[Any]":
    return json.Decoder(Reply[answer])
