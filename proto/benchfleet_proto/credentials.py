"""Reading a credentials file: benchfleet's own TOML, a NATS `.creds` file, or an nkey seed."""

import os
import re
import ssl
from collections import UserString
from pathlib import Path
from typing import Any

import msgspec

from benchfleet_proto.errors import InputError
from benchfleet_proto.logins import UserRole
from benchfleet_proto.text import parse_toml, read_text

MAX_BYTES = 2**20
_SEED = r"SU[A-Z2-7]{56}"
_JWT_MARK = "BEGIN NATS USER JWT"


class Credentials(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    server: str | None = None
    """The server's URLs, which are used when no other is named."""
    node: str | None = None
    """The only node that an agent's credentials can speak as."""
    owner: str | None = None
    """The only user that a person's credentials can speak as."""
    role: UserRole | None = None
    """That user's role when the file was written. It is only where the client starts: the server decides."""
    user: str | None = None
    password: str | None = None
    token: str | None = None
    nkey_seed: str | None = None
    creds_file: str | None = None
    ca: str | None = None
    """The PEM text of the authority to trust, in place of the system's."""
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None

    def __repr__(self) -> str:
        return f"Credentials(user={self.user!r})"

    def connect_options(self) -> dict[str, Any]:
        """Keyword arguments for `nats.connect`."""
        options = {
            "user": self.user,
            "password": self.password,
            "token": self.token,
            "nkeys_seed_str": self.nkey_seed,
            "user_credentials": self._nats_creds(),
            "tls": self._tls(),
        }
        return {key: value for key, value in options.items() if value is not None}

    def _nats_creds(self) -> str | UserString | None:
        if not self.creds_file:
            return None
        text = _read_text(Path(self.creds_file))
        if _JWT_MARK not in text or not re.search(_SEED, text):
            raise InputError(f"{self.creds_file} is not a whole NATS creds file; it needs a user's JWT and seed")
        # nats-py would take a CR or a space as part of the key. A path is better, as it is read at each reconnect.
        clean = "".join(f"{line.strip()}\n" for line in text.splitlines())
        return self.creds_file if clean == text else UserString(clean)

    def _tls(self) -> ssl.SSLContext | None:
        if not (self.ca or self.ca_file or self.cert_file):
            return None
        pem = self.ca and "".join(f"{line.strip()}\n" for line in self.ca.splitlines() if line.strip())
        try:
            context = ssl.create_default_context(cafile=self.ca_file, cadata=pem)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except (OSError, ValueError, TypeError) as error:
            files = ", ".join(filter(None, [self.ca_file, self.cert_file, self.key_file])) or "`ca`"
            raise InputError(f"the TLS certificates in the credentials ({files}) cannot be loaded: {error}") from error
        return context


def read_credentials(path: str | Path) -> Credentials:
    path = Path(os.path.expanduser(path)).absolute()
    text = _read_text(path)
    if _JWT_MARK in text:
        return Credentials(creds_file=str(path))
    if seed := re.search(rf"^[ \t]*({_SEED})[ \t\r]*$", text, re.MULTILINE):
        return Credentials(nkey_seed=seed[1])
    try:
        fields = {key.lower(): value for key, value in parse_toml("\n".join(text.splitlines())).items()}
        for key, value in fields.items():
            if key.endswith("_file") and isinstance(value, str):
                fields[key] = str(path.parent / os.path.expanduser(value))
        if isinstance(role := fields.get("role"), str):
            fields["role"] = role.lower()
        credentials = msgspec.convert(fields, Credentials)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{path} is no credentials file, NATS creds file or nkey seed: {error}") from error
    if problem := _problem(credentials, list(fields)):
        raise InputError(f"the credentials in {path} {problem}")
    return credentials


def _problem(credentials: Credentials, keys: list[str]) -> str | None:
    known = Credentials.__struct_fields__
    if not keys:
        return "are empty; copy the file again"
    if unknown := [key for key in keys if key not in known]:
        return f"have the unknown key {unknown[0]!r}; the keys are {', '.join(known)}"
    if (credentials.user is None) != (credentials.password is None):
        return "need both `user` and `password`"
    if credentials.role and not credentials.owner:
        return "have a `role`, and so need the user's name in `owner`"
    if credentials.nkey_seed is not None and not re.fullmatch(_SEED, credentials.nkey_seed.strip()):
        return "have an `nkey_seed` that is no user's seed, which is SU and 56 more characters"
    return None


def _read_text(path: Path) -> str:
    try:
        return read_text(path, MAX_BYTES)
    except InputError as error:
        raise InputError(f"cannot read the credentials in {path}: {error}") from error
