"""Three ways to run commands on 8 slots, behind one face."""

import contextlib
import itertools
import subprocess
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol

from benchmarks.rig import Rig, until

SLOTS = 8


class Runner(Protocol):
    def batch(self, count: int) -> None:
        """Run `true` this many times, with its output captured."""

    def output(self, command: list[str]) -> Iterator[bytes]:
        """Submit one job, wait for it, and read its output back."""


class Floor:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "floor.out"

    def batch(self, count: int) -> None:
        subprocess.run(["xargs", f"-P{SLOTS}", "-n1", "true"], input=b"x\n" * count, capture_output=True, check=True)

    def output(self, command: list[str]) -> Iterator[bytes]:
        with self._file.open("wb") as file:
            subprocess.run(command, stdout=file, check=True)
        return _read_and_remove(self._file)


class Benchfleet:
    def __init__(self, rig: Rig) -> None:
        self._client = rig.client

    def batch(self, count: int) -> None:
        records = self._client.run(["true"], repeat=count)
        assert [record.state for record in records] == ["succeeded"] * count

    def output(self, command: list[str]) -> Iterator[bytes]:
        (record,) = self._client.run(command)
        assert record.state == "succeeded"
        return self._client.iter_logs(record)


class HyperQueue:
    """Its wheel runs the server and a worker as threads of one process, with no journal."""

    class _Polled(Exception):
        pass

    def __init__(self, rig: Rig) -> None:
        self._folder, self._names = rig.folder / "hq", itertools.count()
        self._folder.mkdir()
        serve = (
            "import sys, signal; from hyperqueue.cluster import LocalCluster, WorkerConfig;"
            f"cluster = LocalCluster(sys.argv[1], WorkerConfig({SLOTS})); open(sys.argv[2], 'w'); signal.pause()"
        )
        rig.start("hq", [sys.executable, "-c", serve, str(self._folder), str(rig.folder / "hq.up")])
        until((rig.folder / "hq.up").exists)
        self._module = import_module("hyperqueue")
        self._client = self._module.Client(self._folder)

    def batch(self, count: int) -> None:
        job = self._module.Job(default_workdir=self._folder)
        for _ in range(count):
            job.program(["true"])
        self._run(job, every=0.01)

    def output(self, command: list[str]) -> Iterator[bytes]:
        job, file = self._module.Job(default_workdir=self._folder), self._folder / f"{next(self._names)}.out"
        job.program(command, stdout=str(file), stderr=None)
        self._run(job, every=0.01)
        return _read_and_remove(file)

    def _run(self, job: Any, every: float) -> None:
        number, progress = self._client.submit(job).id, {}

        def note(jobs: dict[int, dict[str, int]]) -> None:
            progress.update(jobs[number])
            raise self._Polled  # Its own wait sleeps a second between polls, which would count against it.

        def completed() -> int:
            with contextlib.suppress(self._Polled):
                self._client.connection.wait_for_jobs([number], note)
            return progress["completed"]

        until(completed, every=every)
        assert progress["finished"] == progress["total"]


def _read_and_remove(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        path.unlink()
        yield from iter(lambda: file.read(2**20), b"")
