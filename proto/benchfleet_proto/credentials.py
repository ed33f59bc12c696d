"""Reading a credentials file: benchfleet's own TOML, a NATS `.creds` file, or an nkey seed."""

import re
import ssl
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from benchfleet_proto.errors import InputError


class Credentials(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    server: str | None = None
    """Used when no server is named."""
    node: str | None = None
    """The only node that an agent's credentials can speak as."""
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
            "user_credentials": self.creds_file,
            "tls": self._tls(),
        }
        return {key: value for key, value in options.items() if value is not None}

    def _tls(self) -> ssl.SSLContext | None:
        if not (self.ca or self.ca_file or self.cert_file):
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca_file, cadata=self.ca)
            if self.cert_file:
                context.load_cert_chain(self.cert_file, self.key_file)
        except OSError as error:
            raise InputError(f"the TLS certificates in the credentials cannot be loaded: {error}") from error
        return context


def read_credentials(path: str | Path) -> Credentials:
    path = Path(path).expanduser()
    try:
        text = path.read_text(encoding="utf-8-sig")
        if "BEGIN NATS USER JWT" in text:
            return Credentials(creds_file=str(path))
        if seed := re.search(r"^\s*(SU[A-Z2-7]{56})\s*$", text, re.MULTILINE):
            return Credentials(nkey_seed=seed[1])
        return msgspec.convert(tomllib.loads(text), Credentials)
    except OSError as error:
        raise InputError(f"cannot read the credentials in {path}: {error.strerror}") from error
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is no credentials file, NATS creds file or nkey seed: {error}") from error
