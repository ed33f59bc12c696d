"""Which cluster a client talks to."""

import os
from dataclasses import dataclass
from pathlib import Path

from benchfleet.deploy.local import LocalCluster
from benchfleet_proto.credentials import Credentials, read_credentials
from benchfleet_proto.errors import UnreachableError


@dataclass(frozen=True)
class ClusterAddress:
    servers: str
    credentials: Credentials | None
    local: bool


def named_cluster(server: str | None, creds: str | Path | None) -> ClusterAddress | None:
    """The cluster that the arguments, the environment or the credentials name. None means the local one."""
    creds = creds or os.environ.get("BENCHFLEET_CREDS", "").strip()
    credentials = read_credentials(creds) if creds else None
    servers = server or os.environ.get("BENCHFLEET_SERVER", "").strip() or (credentials and credentials.server)
    return ClusterAddress(servers, credentials, local=False) if servers else None


def find_cluster(server: str | None, creds: str | Path | None) -> ClusterAddress:
    if named := named_cluster(server, creds):
        return named
    if (running := LocalCluster().endpoint()) is None:
        raise UnreachableError(
            "the local cluster is not running; start it with `benchfleet up`, or name one with --server"
        )
    return ClusterAddress(running[0], read_credentials(running[1]), local=True)
