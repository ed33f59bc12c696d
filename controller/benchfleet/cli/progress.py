"""Showing how a sweep goes: a bar in a terminal, plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from benchfleet import AsyncClient
from benchfleet.client.selectors import Selector, resolved
from benchfleet.text import ranges
from benchfleet.text.job_text import headline, params_text
from benchfleet.text.terminal import printable, say
from benchfleet.text.wording import counted
from benchfleet_proto.api import Progress
from benchfleet_proto.record import JobRecord
from benchfleet_proto.units import format_duration

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

MAX_JOBS_FOR_A_LINE_EACH = 1000
PLAIN_LINE_SECONDS = 10.0


class Tally:
    def __init__(self, ids: int) -> None:
        self.ids = ids
        """The ids to wait for. Some may never become jobs: `precision` sets ids aside for further repeats."""
        self.records: list[JobRecord] = []
        self.progress: Progress | None = None
        self._failed = self._retried = self._unfinished = self._records_at_update = 0
        self._baseline = time.monotonic(), 0

    def add(self, record: JobRecord) -> None:
        self.records.append(record)
        self._failed += record.state == "failed"
        self._retried += len(record.attempts) > 1
        if self.progress:
            self._unfinished -= ranges.contains(self.progress.unfinished, record.id)

    def update(self, progress: Progress) -> None:
        # Jobs that had ended before we looked say nothing of the pace.
        if self.progress is None:
            self._baseline = time.monotonic(), len(self.records) + progress.held
        # A result can overtake the answer that still calls its job unfinished.
        recent = self.records[self._records_at_update :]
        overtaken = sum(ranges.contains(progress.unfinished, record.id) for record in recent)
        self.progress, self._records_at_update = progress, len(self.records)
        self._unfinished = ranges.count(progress.unfinished) - overtaken

    @property
    def total(self) -> int:
        """How many jobs exist so far."""
        return min(len(self.records) + self._unfinished, self.ids) if self.progress else self.ids

    @property
    def text(self) -> str:
        left, progress = self.total - len(self.records), self.progress
        running, retried = (min(progress.running, left), min(progress.retried, left)) if progress else (0, 0)
        text = f"{len(self.records)}/{self.total} done, {running} running"
        text += f", {self._failed} failed, {self._retried + retried} retried"
        held = min(progress.held, left) if progress else 0
        text += f", {held} held" * bool(held)
        paused = min(progress.paused, left) if progress else 0
        text += f", {paused} paused" * bool(paused)
        # Most held jobs never run again, so they count as done for the pace.
        (since, before), ran = self._baseline, len(self.records) + held
        if progress and left > held and ran > before and not paused:
            seconds = (time.monotonic() - since) / (ran - before) * (left - held)
            text += f", about {format_duration(max(round(seconds), 1))} left"
        return text


class SweepView:
    """Waits for jobs, and shows their progress as they end."""

    def __init__(self, client: AsyncClient, *selectors: Selector) -> None:
        self._client = client
        self._selectors = selectors
        self._bars: list[Bar] = []

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the bar off the screen, where it would draw over a question."""
        for bar in self._bars:
            bar.stop()
        try:
            yield
        finally:
            for bar in self._bars:
                bar.start()

    async def wait(self) -> list[JobRecord]:
        wanted = await self._client.resolve(*self._selectors, latest_only=True)
        tally = Tally(ranges.count(wanted))
        if tally.ids == 1:
            return await self._client.wait(wanted[0][0])
        with _bar(tally, self._bars) if sys.stderr.isatty() else _lines(tally) as show:

            def update(progress: Progress) -> None:
                tally.update(progress)
                show(None)

            async for record in self._client.as_finished(resolved(wanted), on_progress=update):
                tally.add(record)
                show(record)
        return sorted(tally.records, key=lambda record: record.id)


def _job_line(record: JobRecord) -> str:
    return "  ".join(filter(None, [f"job {record.id}", record.state, params_text(record.params), headline(record)]))


@contextlib.contextmanager
def _lines(tally: Tally) -> Iterator[Callable[[JobRecord | None], None]]:
    last, printed, was_paused = time.monotonic(), 0, False

    def show(_: JobRecord | None) -> None:
        nonlocal last, printed, was_paused
        if tally.progress and was_paused != (was_paused := bool(tally.progress.paused)) and was_paused:
            say(f"{counted(tally.progress.paused, 'job')} paused; waiting for `benchfleet unpause`")
        if tally.ids > MAX_JOBS_FOR_A_LINE_EACH:
            if time.monotonic() - last >= PLAIN_LINE_SECONDS:
                last = time.monotonic()
                say(tally.text)
        # The jobs that had ended before we looked come first, when the total is not known yet.
        elif tally.progress:
            for record in tally.records[printed:]:
                printed += 1
                say(f"[{printed}/{tally.total}] {_job_line(record)}")

    yield show


@contextlib.contextmanager
def _bar(tally: Tally, bars: "list[Bar]") -> Iterator[Callable[[JobRecord | None], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bar

    columns = BarColumn(bar_width=30), TextColumn("{task.description}", markup=False)
    with Bar(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task(tally.text, total=tally.total)

        def show(record: JobRecord | None) -> None:
            bar.update(task, completed=len(tally.records), total=tally.total, description=tally.text)
            if record and record.state == "failed" and bar.live.is_started and tally.ids <= MAX_JOBS_FOR_A_LINE_EACH:
                bar.console.print(printable(_job_line(record)), markup=False, highlight=False, emoji=False)

        bars.append(bar)
        try:
            yield show
        finally:
            bars.remove(bar)
