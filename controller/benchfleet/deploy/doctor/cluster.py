"""Checks of a running cluster, from the outside in. Each layer is tried only if the one before it works."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

import benchfleet
from benchfleet.broker.fleet_folder import FleetFolder
from benchfleet.client.cluster_address import ClusterAddress
from benchfleet.client.login import Login
from benchfleet.deploy.doctor.broker import check_credentials_file, check_sync, greet
from benchfleet.deploy.doctor.finding import Finding, error_finding
from benchfleet.deploy.doctor.folder import check_folder
from benchfleet.deploy.doctor.nodes import check_fleet
from benchfleet.local.members import read_members
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS, Connection, server_urls
from benchfleet_proto.credentials import Credentials
from benchfleet_proto.errors import ProtocolError, UnreachableError

ANSWER_SECONDS = 6
STREAM_SECONDS = 2


class ClusterCheck:
    def __init__(self, cluster: ClusterAddress, nats_config: Path | None) -> None:
        self.reached = False
        """True once every part that these credentials may ask has answered."""
        self._servers, self._creds, self._local = cluster.servers, cluster.creds_file, cluster.local
        self._credentials = cluster.credentials or Credentials()
        beside = _config_beside_credentials(cluster)
        self._nats_config = nats_config or beside
        self._folder = _fleet_folder(nats_config or cluster.creds_file)
        self._is_ours = bool(self._folder or (beside and cluster.local))

    async def run(self) -> AsyncIterator[Finding]:
        if self._creds:
            yield check_credentials_file(self._creds)
        for finding in check_folder(self._folder) if self._folder else ():
            yield finding
        urls = server_urls(self._servers)
        answers = await asyncio.gather(*(asyncio.to_thread(greet, url, self._credentials) for url in urls))
        for _, findings in answers:
            for finding in findings:
                yield finding
        greetings = [greeting for greeting, _ in answers if greeting]
        if not greetings:
            return
        yield check_sync(greetings, self._nats_config, ours=self._is_ours)

        login = Login(self._credentials)
        connection = Connection(self._servers, self._credentials, name="doctor", inbox_prefix=login.caller.inbox)
        connection.nats.route = login.route
        try:
            await connection.open()
        except UnreachableError as error:
            yield error_finding("login", error)
            return
        try:
            user = login.user or self._credentials.user
            yield Finding("login", "ok", f"accepted as {user}" if user else "accepted")
            if self._credentials.node or self._credentials.user in ("subscriber", "controller"):
                self.reached = True
                yield Finding("controller", "ok", "not asked; that takes a user's or the admin's credentials")
                return
            if any(greeting.cluster for greeting in greetings):
                yield await _check_replicas(connection)
        finally:
            await connection.close()
        for finding in await self._ask_controller():
            yield finding

    async def _ask_controller(self) -> list[Finding]:
        try:
            async with asyncio.timeout(ANSWER_SECONDS), benchfleet.AsyncClient(self._servers, self._creds) as client:
                status, nodes = await client.status(), await client.nodes()
        except ProtocolError as error:
            self.reached = True
            problem, _, fix = str(error).partition("; ")
            return [Finding("versions", "fail", problem, "run `benchfleet up`; jobs go on" if self._local else fix)]
        except (TimeoutError, UnreachableError) as error:
            start = "run `benchfleet up`" if self._local else "start `benchfleet controller`, and look in its log"
            problem = str(error).partition("; ")[0] or f"no answer within {ANSWER_SECONDS} s"
            return [Finding("controller", "fail", problem, start)]
        self.reached = True
        folder = self._creds.parent.parent if self._creds and (self._local or self._folder) else None
        added = read_members(folder).nodes if folder else {}
        return list(check_fleet(status, nodes, local=self._local, added=added))


def _config_beside_credentials(cluster: ClusterAddress) -> Path | None:
    """The server's configuration file, if the credentials lie in the local cluster's folder or in one from `init`."""
    if not (cluster.creds_file and cluster.credentials and cluster.servers == cluster.credentials.server):
        return None
    folder = cluster.creds_file.parent.parent / "nats"
    return next(filter(os.path.isfile, [folder / "nats.conf", folder / "server1.conf"]), None)


def _fleet_folder(file: Path | None) -> FleetFolder | None:
    """The folder from `init` that this file is in, if this user may read it."""
    folder = file and Path(os.path.abspath(file)).parent.parent
    return FleetFolder(folder) if folder and os.access(folder / "fleet.json", os.R_OK) else None


async def _check_replicas(connection: Connection) -> Finding:
    try:
        stream = await connection.nats.jetstream(timeout=STREAM_SECONDS).stream_info(subjects.RESULTS_STREAM)
    except BUS_ERRORS:
        fix = "check that the controller has started, and that two of the three servers run"
        return Finding("replicas", "warn", "the results stream does not answer", fix)
    if (stream.config.num_replicas or 1) < 3:
        fix = "run the controller with --replicas 3"
        return Finding("replicas", "warn", "results are stored on one server of the cluster", fix)
    followers = (stream.cluster.replicas if stream.cluster else None) or []
    if behind := [str(peer.name) for peer in followers if peer.offline or not peer.current]:
        fix = "check that it runs, and that the other servers reach its route port"
        return Finding("replicas", "warn", f"the copy on {', '.join(behind)} is not current", fix)
    return Finding("replicas", "ok", f"results are stored on {stream.config.num_replicas} servers")
