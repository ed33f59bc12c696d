"""Who sends a request. The broker lets each login publish on one subject only, so the subject proves it."""

from typing import Literal, NamedTuple, get_args
from urllib.parse import quote, unquote

from benchfleet_proto import subjects
from benchfleet_proto.errors import AccessError, InputError

UserRole = Literal["viewer", "operator", "admin"]
USER_ROLES: tuple[UserRole, ...] = get_args(UserRole)
"""Each may do all that those before it may."""


class Caller(NamedTuple):
    role: UserRole = "admin"
    name: str | None = None
    """None for the shared admin's login and on a server without logins. The owner is then what the client says."""

    @classmethod
    def of_request(cls, subject: str) -> "Caller":
        if subject == subjects.REQUESTS:
            return cls()
        role, _, token = subject.removeprefix(f"{subjects.API}.").partition(".")
        if role not in USER_ROLES or not token:
            raise InputError("the subject names no role and user")
        return cls(role, user_of(token))

    @property
    def requests(self) -> str:
        """The subject of its requests."""
        return f"{subjects.API}.{self.role}.{user_token(self.name)}" if self.name else subjects.REQUESTS

    @property
    def inbox(self) -> str:
        """The prefix of the subjects on which it is answered."""
        return f"{subjects.USER_INBOX}.{user_token(self.name)}" if self.name else subjects.OPERATOR_INBOX

    @property
    def relay(self) -> str:
        """The prefix under which it asks the controller to make a JetStream call for it."""
        return f"{subjects.RELAY}.{user_token(self.name or '')}"

    def check_role(self, least: UserRole, action: str) -> None:
        """Raise `AccessError` if the caller's role is lower. `action` is like "cancel jobs"."""
        if USER_ROLES.index(self.role) < USER_ROLES.index(least):
            allowed = "an admin" if least == "admin" else "an operator or an admin"
            raise AccessError(f"{self.name} has the role {self.role}, and only {allowed} may {action}")

    def check_owns(self, what: str, owner: str) -> None:
        """Raise `InputError` unless the caller is that owner or an admin. `what` is like "job 17"."""
        if self.role != "admin" and owner != self.name:
            raise InputError(
                f"{what} belongs to {owner}, and {self.name} is not an admin, so nothing was changed; "
                "name only your own, or ask its owner or an admin"
            )


SUBSCRIBER = Caller("viewer", "subscriber")
"""The shared subscriber's login. It may send no request, and no user can have its name."""


def user_token(name: str) -> str:
    """A user's name as one token of a subject, in ASCII."""
    return quote(name, safe="@+").replace("~", "%7E").replace(".", "~")


def user_of(token: str) -> str:
    return unquote(token.replace("~", "."))
