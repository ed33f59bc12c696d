"""The server's URL, as people write it."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Literal
from urllib.parse import quote, urlsplit

from benchfleet_proto.errors import InputError
from benchfleet_proto.masking import masked

Api = Literal["chat", "completions"]
ROUTES: dict[Api, str] = {"chat": "/chat/completions", "completions": "/completions"}

_URL_SAFE = "/%:@!$&'()*+,;=?"


@dataclass(frozen=True)
class Address:
    tls: bool
    host: str
    port: int
    base: str  # the path that the API's routes hang from, most often /v1. For a metrics page, its whole path
    query: str
    api: Api | None  # where the URL itself named a route

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == (443 if self.tls else 80) else f"{host}:{self.port}"

    @property
    def is_openai(self) -> bool:
        """Whether this is OpenAI's API over TLS. Regional hosts, such as eu.api.openai.com, count."""
        return self.tls and f".{self.host.removesuffix('.')}".endswith(".api.openai.com")

    @property
    def is_loopback(self) -> bool:
        """Whether a connection stays on this host. That includes 0.0.0.0, which servers print as their address."""
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return address.is_loopback or address.is_unspecified

    @property
    def origin(self) -> tuple[bool, str, int]:
        return self.tls, self.host, self.port

    def __str__(self) -> str:
        """The URL without its query, which may hold a secret."""
        return masked(f"{'https' if self.tls else 'http'}://{self.authority}{self.base}")


def parse_address(text: str, is_metrics_page: bool = False) -> Address:
    flag = "--server-metrics" if is_metrics_page else "--endpoint-url"
    text = text.strip()
    if written := re.match(r"([A-Za-z][A-Za-z0-9+.-]*)://", text):
        if written[1].lower() not in ("http", "https"):
            raise InputError(f"{flag}: the scheme must be http or https, not {written[1]!r}")
    elif re.match(r"(?i)https?(:(?!\d)|//)|[a-z]*:/", text):
        raise InputError(f"{flag}: the scheme is mistyped; start with http:// or https://")
    else:
        text = "http://" + text
    try:
        parts = urlsplit(text)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError:
        host = ""
    if not re.fullmatch(r"[\w.:%-]+", host):
        raise InputError(f"{flag} has no valid host; write it like http://localhost:8000")
    if parts.username is not None:
        raise InputError(
            f"{flag} must not hold a user or a password; put the key in a variable, and give --api-key-env"
        )
    _, colon, port = parts.netloc.rpartition("]")[2].partition(":")
    if colon and not (re.fullmatch(r"[0-9]{1,5}", port) and 1 <= int(port) <= 65535):
        raise InputError(f"{flag}: the port must be a number from 1 to 65535, not {port!r}")

    path = quote(parts.path.rstrip("/"), safe=_URL_SAFE, errors="surrogateescape")
    api = next((api for api, route in ROUTES.items() if path.endswith(route)), None)
    base = path.removesuffix(ROUTES[api]) if api else path.removesuffix("/v1/models").removesuffix("/v1") + "/v1"
    if is_metrics_page:
        base = quote(parts.path, safe=_URL_SAFE, errors="surrogateescape") if path else "/metrics"
    tls = parts.scheme == "https"
    query = quote(parts.query, safe=_URL_SAFE, errors="surrogateescape")
    return Address(tls, host, int(port) if colon else 443 if tls else 80, base, query, api)
