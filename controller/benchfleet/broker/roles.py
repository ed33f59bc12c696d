"""The roles, and the least that each must be allowed. Every list is an allow list."""

import re
import secrets
import unicodedata
from typing import Literal

from msgspec import Struct

from benchfleet_proto import subjects
from benchfleet_proto.credentials import Credentials
from benchfleet_proto.errors import InputError
from benchfleet_proto.logins import SUBSCRIBER, Caller, UserRole

Role = Literal["controller", "agent", "subscriber", UserRole]
STAFF_ROLES: tuple[Role, ...] = ("controller", "operator", "subscriber")
"""The logins that every fleet has. `operator` is named after the role that it once had, and is an admin's."""

MAX_NAME_BYTES = 128

_DEFAULT_INBOX = "_INBOX.>"
"""Where NATS's own clients expect answers. It cannot be private, so benchfleet itself never uses it."""
_PUBLIC = [f"{subjects.RESULTS}.>", f"{subjects.EVENTS}.>", subjects.DELETION_BEGUN, subjects.DELETION_DONE]


class User(Struct, frozen=True, omit_defaults=True):
    role: Role
    password: str
    node: str | None = None
    person: str | None = None

    @property
    def name(self) -> str:
        """The name by which nats-server knows it."""
        if self.person:
            return f"user.{self.person}"
        return f"agent.{self.node}" if self.node else self.role

    def credentials(self, server: str, ca: str | None = None) -> Credentials:
        role = self.caller.role if self.person else None
        return Credentials(
            server=server, node=self.node, owner=self.person, role=role, user=self.name, password=self.password, ca=ca
        )

    @property
    def caller(self) -> Caller:
        """Who its requests come from. Only for a person, and for the shared admin."""
        assert self.role == "viewer" or self.role == "operator" or self.role == "admin"
        return Caller(self.role, self.person) if self.person else Caller()


def new_user(role: Role, node: str | None = None) -> User:
    return User(role, secrets.token_hex(24), node and subjects.check_node_name(node))


def new_person(name: str, role: UserRole) -> User:
    name = unicodedata.normalize("NFC", name)
    letters = "".join(character for character in name if not unicodedata.category(character).startswith("M"))
    if not (re.fullmatch(r"\w[\w.@+'-]*", letters) and len(name.encode()) <= MAX_NAME_BYTES):
        raise InputError(
            f"{name!r} cannot name a user; use up to {MAX_NAME_BYTES} letters, digits and . _ - @ + ', "
            "starting with a letter or a digit"
        )
    if name.casefold() in STAFF_ROLES:
        raise InputError(f"{name!r} is the name of one of the fleet's shared logins; give the user another")
    return User(role, secrets.token_hex(24), person=name)


def staff() -> list[User]:
    return [new_user(role) for role in STAFF_ROLES]


def permissions(user: User) -> dict[str, list[str]]:
    match user.role:
        case "controller":
            publish = ["benchfleet.>", "$JS.API.>", "$JS.ACK.>", "$JS.FC.>", f"$KV.{subjects.LEASE_BUCKET}.>"]
            subscribe = ["benchfleet.>"]
        case "agent":
            assert user.node
            publish = [subjects.beats(user.node), subjects.reports(user.node), subjects.log(user.node, "*")]
            publish += [subjects.fetches(user.node), f"{subjects.ARTIFACTS}.{subjects.node_token(user.node)}.>"]
            subscribe = [subjects.orders(user.node), f"{subjects.node_inbox(user.node)}.>"]
        case "subscriber":
            publish = [*_following_results(), f"{SUBSCRIBER.relay}.$JS.API.CONSUMER.CREATE.{subjects.RESULTS_STREAM}.*"]
            subscribe = [f"{SUBSCRIBER.inbox}.>", _DEFAULT_INBOX, *_PUBLIC]
        case _:
            caller = user.caller
            # The relay is for viewers, and for others whose credentials file still says that they are one.
            publish = [caller.requests, *([f"{caller.relay}.>"] if caller.name else [])]
            subscribe = [f"{caller.inbox}.>", *_PUBLIC]
            if caller.role != "viewer":
                publish += [f"{subjects.FILES}.*.*", subjects.log(subjects.IMPORTED_NODE, "*")]
                subscribe.append(_DEFAULT_INBOX)
            if caller.role == "operator":
                publish += _operators_calls()
            if caller.role == "admin":
                publish += ["$JS.API.>", "$JS.ACK.>", f"{subjects.RESTORE}.>"]
    return {"publish": publish, "subscribe": subscribe}


def _pulling(stream: str) -> list[str]:
    """The subjects that a user must publish on to pull from an existing consumer of the stream."""
    # Newer servers may put a domain and an account before the stream in an acknowledgement's subject.
    acks = [f"$JS.ACK.{stream}.>", f"$JS.ACK.*.*.{stream}.>"]
    return [f"$JS.API.CONSUMER.INFO.{stream}.*", f"$JS.API.CONSUMER.MSG.NEXT.{stream}.*", *acks]


def _following_results() -> list[str]:
    calls = ["$JS.API.INFO", "$JS.API.STREAM.NAMES"]
    for stream in subjects.SUBSCRIBED_STREAMS:
        calls += [f"$JS.API.STREAM.INFO.{stream}", f"$JS.API.STREAM.MSG.GET.{stream}", *_pulling(stream)]
    return calls


def _operators_calls() -> list[str]:
    logs = subjects.LOGS_STREAM
    calls = [f"STREAM.INFO.{logs}", f"STREAM.MSG.GET.{subjects.ARTIFACTS_STREAM}"]
    for stream in subjects.SUBSCRIBED_STREAMS:
        calls += [f"CONSUMER.DURABLE.CREATE.{stream}.*", f"CONSUMER.NAMES.{stream}", f"CONSUMER.LIST.{stream}"]
    for stream in (logs, *subjects.SUBSCRIBED_STREAMS):
        calls += [f"CONSUMER.CREATE.{stream}", f"CONSUMER.CREATE.{stream}.>", f"CONSUMER.DELETE.{stream}.*"]
    return [*_following_results(), *_pulling(logs), *(f"$JS.API.{call}" for call in calls)]
