"""A cluster of real processes on loopback: nats-server, controllers and agents. Only the GPUs are simulated."""

import asyncio
import contextlib
import json
import signal
import subprocess
import sys

import nats

from benchfleet import Client, UnreachableError
from benchfleet.server.store.index import unpack_submission
from tests.support.broker import Broker
from tests.support.waiting import DEADLINE_SECONDS, until

BENCHFLEET = [sys.executable, "-m", "benchfleet"]
AGENT = [sys.executable, "-m", "benchfleet_agent.main"]


class Part:
    """A daemon that a test can kill, freeze and start again."""

    def __init__(self, command, state_dir, log_file=None):
        self.command = [*command, f"--state-dir={state_dir}"]
        self.state_dir = state_dir
        self.log_file = log_file or state_dir.with_name(f"{state_dir.name}.log")
        self.process = None

    @property
    def log(self):
        return self.log_file.read_text()

    def await_event(self, event, times=1, timeout=DEADLINE_SECONDS):
        until(lambda: self.log.count(f'"event": "{event}"') >= times, timeout)

    def start(self):
        with self.log_file.open("a") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        return self

    def kill(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        return self.process.wait(DEADLINE_SECONDS)

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Cluster:
    def __init__(self, folder, broker=None):
        self.folder = folder
        self.broker = broker or Broker(folder / "broker").start()
        self.url = self.broker.url
        self.controllers = []
        self.agents = []
        self.client = Client(self.url, owner="tester")

    def add_controller(self, *flags):
        command = [*BENCHFLEET, "controller", f"--server={self.url}", *flags]
        self.controllers.append(Part(command, self.folder / f"controller-{len(self.controllers)}").start())
        return self.controllers[-1]

    def add_agent(self, node, shape="pcie-4", *flags, server=None, state_dir=None):
        command = [*AGENT, f"--server={server or self.url}", f"--node={node}", f"--simulate={shape}", *flags]
        usual = self.folder / f"agent-{len(self.agents)}"
        self.agents.append(Part(command, state_dir or usual, usual.with_suffix(".log")).start())
        return self.agents[-1]

    def await_nodes(self, *names, timeout=DEADLINE_SECONDS):
        until(lambda: self._heard().issuperset(names), timeout)

    def await_state(self, job, state):
        return until(lambda: (record := self.client.show(job)).state == state and record)

    def node(self, name):
        return next(node for node in self.client.nodes() if node.name == name)

    def command(self, *arguments):
        return [*BENCHFLEET, f"--server={self.url}", *map(str, arguments)]

    def cli(self, *arguments, **options):
        """Run `benchfleet` to its end. Its output is bytes."""
        return subprocess.run(
            self.command(*arguments), capture_output=True, stdin=subprocess.DEVNULL, timeout=90, **options
        )

    def stored_results(self):
        return [json.loads(data) for data in self.stored("BENCHFLEET_RESULTS")]

    def stored_specs(self):
        return [unpack_submission(data) for data in self.stored("BENCHFLEET_SPECS")]

    def stored(self, name):
        """Every message in a stream, read with plain nats-py."""

        async def read():
            async with await nats.connect(self.url.split(",")) as connection:
                stream, found = connection.jetstream(), []
                state = (await stream.stream_info(name)).state
                for seq in range(state.first_seq, state.last_seq + 1) if state.messages else []:
                    with contextlib.suppress(nats.js.errors.NotFoundError):
                        found.append((await stream.get_msg(name, seq)).data)
                return found

        return asyncio.run(read())

    def count_of(self, name):
        async def read():
            async with await nats.connect(self.url.split(",")) as connection:
                return (await connection.jetstream().stream_info(name)).state.messages

        return asyncio.run(read())

    def close(self):
        self.client.close()
        for part in self.agents + self.controllers:
            part.kill()
        self.broker.kill()
        ending = [subprocess.Popen([*AGENT, f"--state-dir={part.state_dir}", "--stop-jobs"]) for part in self.agents]
        for process in ending:
            process.wait(90)
        for part in self.controllers:
            assert '"event": "bug"' not in part.log, part.log

    def _heard(self):
        with contextlib.suppress(UnreachableError):
            return set(self.client.status().nodes_heard)
        return set()


def json_lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


@contextlib.contextmanager
def two_nodes(folder):
    with contextlib.closing(Cluster(folder)) as parts:
        parts.add_controller()
        parts.add_agent("n1")
        parts.add_agent("n2")
        parts.await_nodes("n1", "n2")
        yield parts
