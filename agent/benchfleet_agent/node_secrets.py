"""The secrets that an attempt can see on this node: those that it declares, its own, and the agent's variables."""

import contextlib
import os
import re
from collections import defaultdict, deque
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from benchfleet_proto.job_secrets import secrets_in_values, secrets_of_job
from benchfleet_proto.masked_records import masked_artifacts, masked_facts, masked_inputs, masked_kept
from benchfleet_proto.masking import masked
from benchfleet_proto.messages import Assign, Exit
from benchfleet_proto.units import KIB

MAX_SECRET_BYTES = 64 * KIB
MAX_VALUES_REMEMBERED = 8
"""How many values of each secret are masked. Its file may be replaced while a job that has the old value runs."""


class SecretMissing(Exception):
    """A secret that the job declares cannot be had on this node."""


class NodeSecrets:
    def __init__(self, folder: str, inherited: Mapping[str, str]) -> None:
        """`inherited` are the variables that jobs get from the agent."""
        self._folder = folder
        self._inherited = inherited
        self._of_agent = secrets_in_values(os.environ)
        self._given: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=MAX_VALUES_REMEMBERED))

    def file(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def read(self, name: str) -> str:
        """The present value of a declared secret. Raises `SecretMissing`."""
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise SecretMissing(f"{name!r} cannot name a secret; use letters, digits and '_'")
        path = self.file(name)
        try:
            with open(path, "rb") as file:
                data = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            problem = f"the secret {name} is not on this node ({error.strerror}); put it in {path}"
            raise SecretMissing(problem) from error
        if len(data) > MAX_SECRET_BYTES:
            raise SecretMissing(f"the secret in {path} is over {MAX_SECRET_BYTES // KIB} KiB")
        if not (text := data.decode("utf-8-sig", "surrogateescape").strip()) or "\0" in text:
            raise SecretMissing(f"the secret in {path} is empty, or is not UTF-8 text")
        if text not in self._given[name]:
            self._given[name].append(text)
        return text

    def declared(self, assignment: Assign) -> dict[str, list[str]]:
        """For each secret that the job declares, the values that it may have been given."""
        for name in assignment.spec.secrets:
            with contextlib.suppress(SecretMissing):
                self.read(name)
        return {name: list(self._given.get(name, ())) for name in assignment.spec.secrets}

    def guessed(self, assignment: Assign) -> set[str]:
        """What looks like a secret in the job's definition, and among the agent's variables."""
        return self._of_agent | secrets_of_job(assignment.spec, assignment.params, self._inherited)

    def masked_exit(self, assignment: Assign, ending: Exit) -> Exit:
        """Mask this node's secrets in an exit. The controller knows only those in the job's definition."""
        known = self._of_agent.union(*self.declared(assignment).values())
        return _masked_exit(ending, known) if known else ending


def _masked_exit(ending: Exit, known: Collection[str]) -> Exit:
    return replace(
        ending,
        detail=masked(ending.detail, known),
        evidence=[replace(seen, text=masked(seen.text, known)) for seen in ending.evidence],
        warnings=[masked(warning, known) for warning in ending.warnings],
        environment=masked_facts(ending.environment, known),
        inputs=masked_inputs(ending.inputs, known),
        artifacts=masked_artifacts(ending.artifacts, known),
        kept=ending.kept and masked_kept(ending.kept, known),
    )
