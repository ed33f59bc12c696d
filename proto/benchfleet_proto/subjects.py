"""Every subject and stream. The sender of a node's message is read from its subject, never from its body."""

import re

from benchfleet_proto.errors import InputError

JOURNAL_STREAM = "BENCHFLEET_JOURNAL"
LOGS_STREAM = "BENCHFLEET_LOGS"
RESULTS_STREAM = "BENCHFLEET_RESULTS"
SPECS_STREAM = "BENCHFLEET_SPECS"
REVISIONS_STREAM = "BENCHFLEET_REVISIONS"
ACCEPTED_STREAM = "BENCHFLEET_ACCEPTED"
DELETIONS_STREAM = "BENCHFLEET_DELETIONS"
FILES_STREAM = "BENCHFLEET_FILES"
ARTIFACTS_STREAM = "BENCHFLEET_ARTIFACTS"
RESTORE_STREAM = "BENCHFLEET_RESTORE"
PROBE_STREAM = "BENCHFLEET_PROBE"
LEASE_BUCKET = "BENCHFLEET_LEASE"
LEASE_STREAM = f"KV_{LEASE_BUCKET}"
SUBSCRIBED_STREAMS = (RESULTS_STREAM, DELETIONS_STREAM)
"""The streams on which other programs may have durable consumers."""

NUMBER_HEADER = "Benchfleet-Number"
"""The header that numbers each result and spec that a controller stores."""

JOURNAL = "benchfleet.journal"
JOURNAL_SNAPSHOT = f"{JOURNAL}.snapshot"
"""Only a snapshot's last part has this subject: it is the commit marker."""
RESTORE = "benchfleet.restore"
SPECS = "benchfleet.specs"
RESULTS = "benchfleet.results"
REVISIONS = "benchfleet.revisions"
ACCEPTED = "benchfleet.accepted"
DELETIONS = "benchfleet.deletions"
DELETION_BEGUN = f"{DELETIONS}.begun"
DELETION_DONE = f"{DELETIONS}.done"
EVENTS = "benchfleet.events"
API = "benchfleet.api"
REQUESTS = f"{API}.requests"
"""Requests of the shared admin's login. Each user has a subject of their own: see `logins.Caller`."""
RELAY = "benchfleet.relay"
BEATS = "benchfleet.beats"
REPORTS = "benchfleet.reports"
LOGS = "benchfleet.logs"
ORDERS = "benchfleet.orders"
FILES = "benchfleet.files"
FETCHES = "benchfleet.fetches"
ARTIFACTS = "benchfleet.artifacts"

IMPORTED_NODE = "(imported)"
"""Where imported jobs ran. No node can have this name."""

ECHO = f"{BEATS}.~controller"
"""The controller's own beat. No node can have this name."""

CONTROLLER_INBOX = "benchfleet.inbox.controller"
OPERATOR_INBOX = "benchfleet.inbox.operator"
USER_INBOX = "benchfleet.inbox.user"


def node_inbox(node: str) -> str:
    return f"benchfleet.inbox.node.{node_token(node)}"


def check_node_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}", name):
        raise InputError(f"{name!r} cannot name a node; use up to 128 letters, digits, '.', '_' and '-'")
    return name


def node_token(node: str) -> str:
    """A node's name as one token of a subject: each `.` becomes `~`, which no name has, so it can be undone."""
    return node.replace(".", "~")


def sender(subject: str) -> str:
    """The node that published a beat, a report or a log chunk."""
    return subject.split(".", 3)[2].replace("~", ".")


def beats(node: str) -> str:
    return f"{BEATS}.{node_token(node)}"


def reports(node: str) -> str:
    return f"{REPORTS}.{node_token(node)}"


def orders(node: str) -> str:
    return f"{ORDERS}.{node_token(node)}"


def log(node: str, attempt_token: str) -> str:
    return f"{LOGS}.{node_token(node)}.{attempt_token}"


def file(sha256: str, chunk: int) -> str:
    return f"{FILES}.{sha256}.{chunk}"


def fetches(node: str) -> str:
    return f"{FETCHES}.{node_token(node)}"


def artifact(node: str, attempt_token: str, sha256: str, chunk: int) -> str:
    return f"{ARTIFACTS}.{node_token(node)}.{attempt_token}.{sha256}.{chunk}"


def artifacts(node: str, attempt_token: str) -> str:
    """Matches every chunk that one rank has brought back."""
    return f"{ARTIFACTS}.{node_token(node)}.{attempt_token}.>"


def node_erasures(node: str) -> str:
    return f"{DELETIONS}.nodes.{node_token(node)}"


def result(name: str, state: str) -> str:
    return f"{RESULTS}.{name.replace('.', '_')}.{state}"


def accepted(name: str) -> str:
    return f"{ACCEPTED}.{name.replace('.', '~')}"


def event(kind: str, job: int | None) -> str:
    return f"{EVENTS}.{kind}" if job is None else f"{EVENTS}.{kind}.{job}"
