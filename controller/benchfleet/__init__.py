"""Run benchmarks on GPU hosts. `Client` and `AsyncClient` do what the command line does."""

from typing import TYPE_CHECKING

from benchfleet_proto import __version__
from benchfleet_proto.errors import AccessError, BenchfleetError, InputError, UnreachableError

if TYPE_CHECKING:
    from benchfleet.client.asynchronous import AsyncClient
    from benchfleet.client.blocking import Client

__all__ = ["AccessError", "AsyncClient", "BenchfleetError", "Client", "InputError", "UnreachableError", "__version__"]


def __getattr__(name: str) -> type:
    """Imported late, so that commands which need no cluster do not pay for NATS."""
    if name == "AsyncClient":
        from benchfleet.client.asynchronous import AsyncClient

        return AsyncClient
    if name == "Client":
        from benchfleet.client.blocking import Client

        return Client
    raise AttributeError(f"module 'benchfleet' has no attribute {name!r}")
