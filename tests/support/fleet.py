"""A fleet made by `benchfleet init`, with its real servers on loopback addresses of their own."""

import contextlib
import io
import json
import random
import signal
import subprocess
from pathlib import Path

from benchfleet.broker.binary import dotted, version_of
from benchfleet.cli.main import main
from benchfleet_proto import subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.credentials import read_credentials
from benchfleet_proto.logins import Caller
from tests.support.broker import new_nats_server_path
from tests.support.waiting import until


def loopback_address():
    """Random, so that tests in parallel can all use the same ports."""
    pick = random.SystemRandom().randrange
    return f"127.{pick(1, 255)}.{pick(1, 255)}.{pick(1, 255)}:14222"


class SecuredFleet:
    def __init__(self, folder, servers=1, nodes=("gpu1", "gpu2.example.org"), binary=None):
        self.folder = folder
        self.binary = binary or new_nats_server_path()
        hosts = ",".join(loopback_address() for _ in range(servers))
        version = dotted(version_of(self.binary))
        self.paths = self.init("--host", hosts, "--node", ",".join(nodes), "--nats-version", version)
        self.url = self.paths["server"]
        self.servers = []

    def init(self, *flags):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output:
            assert main(["init", str(self.folder), "--json", *flags]) == 0
        return json.loads(output.buffer.getvalue())

    def __enter__(self):
        for config in self.paths["nats_configs"]:
            with open(f"{config}.log", "w") as log:
                self.servers.append(subprocess.Popen([self.binary, "-c", config], stdout=log, stderr=log))
        try:
            until(lambda: all("Server is ready" in log or "nats-server: " in log for log in self.logs()))
            assert all("Server is ready" in log for log in self.logs()), self.logs()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        for server in self.servers:
            server.kill()
            server.wait()

    def logs(self):
        return [Path(f"{config}.log").read_text() for config in self.paths["nats_configs"]]

    def reload(self):
        before = sum(log.count("Reloaded server configuration") for log in self.logs())
        for server in self.servers:
            server.send_signal(signal.SIGHUP)
        until(lambda: sum(log.count("Reloaded server configuration") for log in self.logs()) > before)

    def creds(self, who):
        """The file of a shared login, a user or a node."""
        if (personal := self.folder / "users" / f"{who}.toml").exists():
            return personal
        return self.paths["creds"].get(who) or self.folder / "nodes" / f"{who}.toml"

    @contextlib.asynccontextmanager
    async def connect(self, who):
        inboxes = {"controller": subjects.CONTROLLER_INBOX, "operator": subjects.OPERATOR_INBOX, "subscriber": "_INBOX"}
        credentials = read_credentials(self.creds(who))
        inbox = Caller(name=who).inbox if credentials.owner else inboxes.get(who) or subjects.node_inbox(who)
        connection = Connection(credentials.server, credentials, name=who, inbox_prefix=inbox)
        await connection.open()
        try:
            yield connection
        finally:
            await connection.close()
