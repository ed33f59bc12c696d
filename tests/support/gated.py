"""Jobs that run until a test lets them end, and that write down each start themselves."""

import asyncio
import os
from pathlib import Path

import nats

from tests.support.waiting import until

_SCRIPT = """
echo "$BENCHFLEET_NODE $$" >> "$1/starts"
seq 1 20000
until [ -e "$1/go" ] || [ -e "$1/go-$BENCHFLEET_ATTEMPT" ]; do sleep 0.1; done
seq 20001 40000
touch "$1/ended-$BENCHFLEET_ATTEMPT"
"""
WHOLE_LOG = "".join(f"{number}\n" for number in range(1, 40001)).encode()


class GatedJob:
    def __init__(self, cluster, **options):
        self.cluster = cluster
        self.folder = cluster.folder / f"job-{os.urandom(4).hex()}"
        self.folder.mkdir()
        (self.folder / "starts").touch()
        self.receipt = cluster.client.submit(["sh", "-c", _SCRIPT, "job", str(self.folder)], **options)
        self.id = self.receipt.submission

    @property
    def starts(self):
        """The node and the process id of each."""
        return [line.split() for line in (self.folder / "starts").read_text().splitlines()]

    def started(self, times=1):
        until(lambda: len(self.starts) >= times)
        return self

    def is_alive(self, start=0):
        return Path(f"/proc/{self.starts[start][1]}/cwd").exists()

    def end(self, attempt=1):
        (self.folder / f"go-{attempt}").touch()
        until((self.folder / f"ended-{attempt}").exists)

    def succeeds(self, starts=1):
        """Let it end, and check the whole promise."""
        (self.folder / "go").touch()
        (record,) = self.cluster.client.wait(self.receipt, timeout=60)
        assert (record.state, len(record.attempts), len(self.starts)) == ("succeeded", starts, starts), record
        assert self.cluster.client.logs(self.id) == WHOLE_LOG
        results = until(lambda: [result for result in self.cluster.stored_results() if result["id"] == self.id])
        assert len(results) == 1
        return record


def on_bus(url, work):
    """The outcome of `await work(connection)`, with plain nats-py."""

    async def run():
        async with await nats.connect(url.split(",")) as connection:
            return await work(connection)

    return asyncio.run(run())
