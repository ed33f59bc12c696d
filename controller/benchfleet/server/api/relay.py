"""Making JetStream calls for logins that may make none themselves.

NATS checks neither a call's reply subject nor its body, and cannot grant consumers by a part of their name. With any
`$JS` subject, a viewer could have an answer written into a stream, or take results from another's consumer. So the
controller checks each call and sends it on. The broker answers the caller directly, so no log passes through here.
"""

import contextlib
import re
import time

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from benchfleet.bus.consumers import find_consumer
from benchfleet.bus.jetstream import JetStreamError
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.errors import AccessError
from benchfleet_proto.logins import Caller, user_of
from benchfleet_proto.messages import MALFORMED
from benchfleet_proto.subjects import ARTIFACTS_STREAM, DELETIONS_STREAM, LOGS_STREAM, RESULTS_STREAM

TRUSTED_SECONDS = 1.0
"""How long a consumer counts as its user's before that is looked up again."""

_READ = re.compile(rf"\$JS\.API\.STREAM\.(INFO|MSG\.GET)\.({RESULTS_STREAM}|{DELETIONS_STREAM}|{ARTIFACTS_STREAM})")
_ON_CONSUMER = re.compile(
    r"\$JS\.(?:API\.CONSUMER\.(?P<verb>CREATE|INFO|DELETE|MSG\.NEXT)|ACK(?:\.[^.]+\.[^.]+(?=(?:\.[^.]+){7}))?)"
    rf"\.(?P<stream>{RESULTS_STREAM}|{LOGS_STREAM})\.(?P<consumer>[^.*>]+)(\..+)?"
)
_READER = re.compile(r"reader-[0-9a-f]{16}")
"""The names of `StreamReader`'s consumers. They are random and cannot be listed, so only their maker knows them."""


class _PullConfig(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The settings that benchfleet's client uses. With `deliver_subject`, a consumer could write anywhere."""

    name: str
    ack_policy: str
    deliver_policy: str
    durable_name: str = ""
    description: str = ""
    filter_subject: str = ""
    opt_start_seq: int = 0
    headers_only: bool = False
    inactive_threshold: int = 0
    mem_storage: bool = False
    num_replicas: int = 0


class _Create(msgspec.Struct, forbid_unknown_fields=True):
    stream_name: str
    config: _PullConfig


class Relay:
    def __init__(self, nats: Client) -> None:
        self._nats = nats
        self._trusted: set[tuple[str | None, str]] = set()
        self._trusted_until = 0.0

    async def serve(self, message: Msg) -> None:
        """Send a call on, or refuse it as JetStream would. If there is no answer, the client asks again."""
        token, _, call = message.subject.removeprefix(f"{subjects.RELAY}.").partition(".")
        caller = Caller("viewer", user_of(token))
        if message.reply and not message.reply.startswith(f"{caller.inbox}."):
            return
        with contextlib.suppress(*BUS_ERRORS, JetStreamError):
            try:
                await self._nats.publish(call, await self._checked(caller, call, message.data), message.reply)
            except (AccessError, *MALFORMED) as error:
                if message.reply:
                    refusal = {"error": {"code": 403, "description": str(error)[:500]}}
                    await self._nats.publish(message.reply, msgspec.json.encode(refusal))

    async def _checked(self, caller: Caller, call: str, body: bytes) -> bytes:
        """The body to send. Raises `AccessError` if the call could change what is not the caller's."""
        if _READ.fullmatch(call):
            return body
        if not (found := _ON_CONSUMER.fullmatch(call)):
            raise AccessError(f"{caller.name} may not call {call}")
        verb, consumer = found["verb"], found["consumer"]
        if found["stream"] == LOGS_STREAM:
            if not _READER.fullmatch(consumer):
                raise AccessError(f"{caller.name} may not use the consumer {consumer!r} of logs")
        elif verb != "INFO":
            await self._check_owns(caller, consumer)
        if verb != "CREATE":
            return body
        create = msgspec.json.decode(body, type=_Create)
        if create.config.name != consumer or create.config.durable_name not in ("", consumer):
            raise AccessError("the consumer's settings name another consumer than the subject does")
        return msgspec.json.encode(create)

    async def _check_owns(self, caller: Caller, consumer: str) -> None:
        if (now := time.monotonic()) > self._trusted_until:
            self._trusted, self._trusted_until = set(), now + TRUSTED_SECONDS
        if (caller.name, consumer) not in self._trusted and (info := await find_consumer(self._nats, consumer)):
            if info.purpose.user != caller.name:
                raise AccessError(f"the consumer {consumer!r} was not made by {caller.name}")
            self._trusted.add((caller.name, consumer))
