"""Which subjects a client's login may use."""

import re

from benchfleet_proto import subjects
from benchfleet_proto.credentials import Credentials
from benchfleet_proto.errors import AccessError
from benchfleet_proto.logins import SUBSCRIBER, USER_ROLES, Caller, UserRole


class Login:
    """Starts from the role in the credentials file. If an admin has changed it since, the new one is found by trying.

    So a change of role needs no new file, and ends no attached run.
    """

    def __init__(self, credentials: Credentials | None) -> None:
        credentials = credentials or Credentials()
        self.user = credentials.owner
        """The person's name. None for a login that is shared."""
        self._is_subscriber = credentials.user == SUBSCRIBER.name and not self.user
        self.caller = SUBSCRIBER if self._is_subscriber else Caller(credentials.role or "admin", self.user)
        self._refused_roles: set[UserRole] = set()

    def route(self, subject: str) -> str:
        """Where to publish. The JetStream calls that this login may not make itself go through the controller."""
        relayed = "$JS.API.CONSUMER.CREATE." if self._is_subscriber else "$JS."
        is_relayed = self.caller.role == "viewer" and subject.startswith(relayed)
        return f"{self.caller.relay}.{subject}" if is_relayed else subject

    def note_answer(self) -> None:
        self._refused_roles.clear()

    def tries_another_role(self, violation: str) -> bool:
        """Given the broker's refusal of a subject, change to the role that may be right. False if there is none."""
        if not (self.user and (found := re.search(r'publish to "([^"]+)"', violation.lower()))):
            return False
        if found[1].startswith(("$js.ack.", "$js.api.consumer.")):
            self.caller = Caller("viewer", self.user)
            return True
        if found[1] != self.caller.requests.lower():
            return found[1].startswith(f"{subjects.API}.")  # A request that was sent before the last change.
        self._refused_roles.add(self.caller.role)
        if untried := [role for role in USER_ROLES if role not in self._refused_roles]:
            self.caller = Caller(untried[0], self.user)
            return True
        self._refused_roles.clear()
        return False

    def refusal(self, violation: str) -> AccessError:
        fix = "use a login whose role allows it"
        if self._is_subscriber:
            fix = "a subscriber's are for `subscribe` and `events`"
        return AccessError(
            f"these credentials are not allowed to do that ({violation.removeprefix('nats: ')}); {fix}\n"
            "after an upgrade, logins get their new rights once `benchfleet init` has run and nats-server has reloaded"
        )
