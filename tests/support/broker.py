"""A real nats-server on loopback."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess

from tests.support.waiting import until

FOUNDING_TRIES = 4


def nats_server_path():
    path = os.environ.get("TEST_NATS_SERVER") or shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
    assert path, "no nats-server; `make test` installs one"
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Broker:
    def __init__(self, folder, config="", binary=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.store = folder / "store"
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.config = config
        self.binary = binary or nats_server_path()
        self.process = None

    def start(self):
        config, log = self.folder / "nats.conf", self.folder / "nats.log"
        config.write_text(self.config + "\n")
        command = [self.binary, "-c", config, "-js", "-sd", self.store, "-a", "127.0.0.1", "-p", str(self.port)]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        until(lambda: "Server is ready" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()
        return self

    def kill(self, how=signal.SIGKILL):
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class BrokerCluster:
    """Three servers. It can stand in for a `Broker` in a `Cluster`."""

    def __init__(self, folder, binary):
        ports = [free_port() for _ in range(3)]
        self.servers = {}
        for number, port in enumerate(ports):
            routes = ", ".join(f'"nats://127.0.0.1:{other}"' for other in ports if other != port)
            group = f'cluster {{ name: test, listen: "127.0.0.1:{port}", routes: [{routes}] }}'
            self.servers[f"s{number}"] = Broker(folder / f"s{number}", f"server_name: s{number}\n{group}", binary)
        self.url = ",".join(server.url for server in self.servers.values())

    def start(self):
        # 2.10.27 can leave one of two servers out for good if both join its first leader at the same moment.
        *founders, last = self.servers.values()

        def elected():
            logs = ((server.folder / "nats.log").read_text() for server in founders)
            return all(re.search("new (JetStream cluster )?metadata leader", log) for log in logs)

        # Now and then the two elect nobody for half a minute or more.
        for _ in range(FOUNDING_TRIES):
            for server in founders:
                server.kill()
                shutil.rmtree(server.store, ignore_errors=True)
                server.start()
            with contextlib.suppress(AssertionError):
                until(elected, timeout=20)
                break
        assert elected()
        last.start()
        return self

    def kill(self):
        for server in self.servers.values():
            server.kill()
