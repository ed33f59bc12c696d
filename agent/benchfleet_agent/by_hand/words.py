"""Quoting for a script in which some texts must not appear: secrets, and paths that are new with each run."""

import re
import shlex
from collections.abc import Collection, Iterable, Mapping

from benchfleet_agent.wrapper import is_identifier
from benchfleet_proto.masking import masked
from benchfleet_proto.secrecy import decoded

_VARIABLE = re.compile("\0(\\w+)\0")
"""Stands for a variable while a word is put together. No argument or variable can hold a NUL."""


class Words:
    def __init__(self, paths: Mapping[str, str], secrets: Collection[str], variables: Mapping[str, str]) -> None:
        """`paths` names the variable for each path. A secret is named after the one of `variables` that holds it."""
        self.secret_names: dict[str, str] = {}
        """By value, the variable for each secret that has been met. The script must be given these."""
        self._paths, self._secrets = paths, secrets
        self._holders = {value: name for name, value in variables.items() if is_identifier(name)}

    def quote(self, text: str) -> str:
        for path, name in self._paths.items():
            text = text.replace(path, f"\0{name}\0")
        pieces = _VARIABLE.split(masked(text, self._secrets, self._stand_in))
        quoted = (f'"${piece}"' if at % 2 else piece and shlex.quote(piece) for at, piece in enumerate(pieces))
        return "".join(quoted) or "''"

    def join(self, words: Iterable[str]) -> str:
        return " ".join(map(self.quote, words))

    def comment(self, text: str) -> list[str]:
        return [f"# {line}" for line in masked(text, self._secrets).splitlines()]

    def _stand_in(self, secret: bytes) -> bytes:
        value = decoded(secret)
        name = self.secret_names.setdefault(value, self._holders.get(value) or f"SECRET_{len(self.secret_names) + 1}")
        return f"\0{name}\0".encode()
