"""What the user sees during a sweep. Only the levels' figures go to stdout."""

import os
import shutil
import sys
import time

from benchfleet.endpoint.load.driver import Driver
from benchfleet.endpoint.output import text
from benchfleet.endpoint.plan import MAX_REQUESTS
from benchfleet.endpoint.records import Level
from benchfleet.text.terminal import print_json, say
from benchfleet_proto.units import format_duration

PLAIN_LINE_SECONDS = 10.0


class View:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._in_job = bool(os.environ.get("BENCHFLEET_JOB_ID"))
        self._terminal = sys.stderr.isatty()
        self._has_header = False
        self._stage = ""
        self._shown_at = 0.0

    def note(self, line: str) -> None:
        self.clear()
        say(line)

    def clear(self) -> None:
        self._overwrite("")

    def stage(self, title: str) -> None:
        self._stage, self._shown_at = title, time.monotonic()
        if self._terminal:
            self._overwrite(title)
        else:
            say(f"{title}: started")

    def progress(self, driver: Driver) -> None:
        done = len(driver.results)
        total = f"/{driver.load.requests}" if driver.load.requests < MAX_REQUESTS else ""
        line = f"{self._stage}: {done}{total} done, {driver.issued - done} in flight, {driver.failed} failed"
        line += f", {format_duration(max(round(driver.elapsed), 1))}"
        if self._terminal:
            self._overwrite(line)
        elif time.monotonic() - self._shown_at >= PLAIN_LINE_SECONDS:
            self._shown_at = time.monotonic()
            say(line)

    def level(self, level: Level) -> None:
        self.clear()
        if self._as_json:
            print_json(level)
        else:
            if not self._has_header:
                say(text.UNITS)
                print(text.header(level))
                self._has_header = True
            print(*text.rows(level), sep="\n", flush=True)
        for remark in text.remarks(level):
            say(remark)
        if level.complete and level.succeeded:
            for line in text.metric_lines(level):
                self.metric(line)

    def metric(self, line: str) -> None:
        """In a job, print a line for its record. It goes to stderr, so that stdout is the same either way."""
        if self._in_job:
            say(line)

    def _overwrite(self, line: str) -> None:
        if self._terminal:
            print("\r\x1b[K" + line[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)
