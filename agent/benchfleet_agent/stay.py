"""How long the agent stays, and how it leaves: when it is idle, when its time is up, or when its allocation ends."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Callable, Sized

import structlog
from msgspec.structs import replace

from benchfleet_agent import slurm
from benchfleet_agent.config import Config
from benchfleet_agent.keeper.processes import boot_seconds
from benchfleet_agent.keeper.run import TRIVIAL_SECONDS
from benchfleet_proto.messages import Exit
from benchfleet_proto.units import format_duration

ALLOCATION_ENDED = "its Slurm allocation ended"
ASK_SLURM_SECONDS = 300.0
"""How often to ask for the time limit, which an administrator can change. Sites dislike frequent questions."""
CONSENT_SECONDS = 10.0
"""How long an idle agent waits for the controller to let it go."""
WIND_UP_SECONDS = 20.0
"""How long jobs that are cut off get to end and to be reported. By default, Slurm's SIGKILL comes after 30 s."""
FAREWELL_SECONDS = 3.0
POLL_SECONDS = 0.05
DOUBT_SECONDS = {"succeeded": 0.1, "failed": 1.0, "killed": 3.0}
"""How long an attempt's end is held back, in case the signal that ended it is still on its way to the agent."""
_STOPS_OF_ITS_OWN = ("cancelled", "superseded", "timeout", "stalled", "hung")

log = structlog.get_logger()


class Left(Exception):
    """The agent has left, as it was meant to. The text says why."""


class Stay:
    def __init__(self, config: Config) -> None:
        self.leaving: str | None = None
        self.is_last = False
        self.is_over = asyncio.Event()
        """Set once the agent takes no more work, and cuts off what it has."""
        self.has_joined = False
        self._allocation = config.allocation
        self._idle_seconds = config.idle_seconds
        self._worked_at = boot_seconds()
        self._until = self._worked_at + config.stay_seconds
        self._allocation_ends = math.inf
        self._asking: asyncio.Future[slurm.Standing | None] | None = None
        self._changed = asyncio.Event()
        self._held: Sized = ()
        self._has_an_end = bool(self._allocation) or self._until < math.inf

    @property
    def is_temporary(self) -> bool:
        return self._has_an_end or self._idle_seconds < math.inf

    @property
    def leaves_on_signal(self) -> bool:
        """Whether SIGTERM means that the node goes. Otherwise the agent may be restarting, and its jobs go on."""
        return self._has_an_end or (self.is_temporary and not self._held)

    @property
    def seconds_left(self) -> float | None:
        left = min(self._until, self._allocation_ends) - boot_seconds()
        return max(left, 0.0) if left < math.inf else None

    def note_work(self) -> None:
        """An order about a job has come. If the agent was about to leave for lack of work, it stays."""
        self._worked_at = boot_seconds()
        if self.leaving and not self.is_over.is_set():
            self.leaving = None
            self._changed.set()

    def note_welcome(self) -> None:
        if not self.has_joined:
            self.has_joined = True
            self.note_work()

    def note_signal(self) -> None:
        self._end(ALLOCATION_ENDED if self._allocation else "its agent was stopped")

    async def ask_slurm(self) -> None:
        """Learn how long the allocation lasts, and whether it is ending. Callers at one time share one question."""
        if self._allocation is None:
            return
        if self._asking is None or self._asking.done():
            self._asking = asyncio.ensure_future(asyncio.to_thread(slurm.standing, self._allocation))
        if standing := await asyncio.shield(self._asking):
            left = math.inf if standing.seconds_left is None else standing.seconds_left
            self._allocation_ends = boot_seconds() + left
            if standing.is_ending:
                self._end(ALLOCATION_ENDED)
        elif self._allocation_ends == math.inf and (end := slurm.stated_end()):
            self._allocation_ends = boot_seconds() + end - time.time()
        self._changed.set()

    async def follow_allocation(self) -> None:
        while self._allocation:
            await asyncio.sleep(ASK_SLURM_SECONDS)
            await self.ask_slurm()

    async def run(self, held: Sized, beat: Callable[[], None], cut_off: Callable[[str], None]) -> str:
        """Wait until it is time to go, wind up, and say why. Usually the controller's `Refuse` ends the agent first."""
        self._held, announced = held, None
        while not self.is_over.is_set():
            self._changed.clear()
            seconds = await self._review()
            if self.leaving != announced:
                announced = self.leaving
                beat()
            await _wait(self._changed, seconds)
        assert self.leaving
        log.info("leaving", cause=self.leaving, attempts=len(held))
        beat()
        cut_off(_detail(self.leaving))
        if self.has_joined:
            deadline = boot_seconds() + WIND_UP_SECONDS
            while held and boot_seconds() < deadline:
                await asyncio.sleep(POLL_SECONDS)
            self.is_last = True
            beat()
            await asyncio.sleep(FAREWELL_SECONDS)
        return self.leaving

    async def settle(self, ending: Exit) -> Exit:
        """The exit, or a loss if the end of the allocation may have caused it.

        Slurm signals all of a job's processes in no fixed order, and a benchmark may answer with any exit code, even 0.
        """
        failed = bool(ending.stop) or ending.failed_step is not None
        is_trivial = not failed and ending.seconds < TRIVIAL_SECONDS
        if not self._has_an_end or is_trivial or ending.stop in _STOPS_OF_ITS_OWN:
            return ending
        killed = any(step.exit_code in (128 + signal.SIGTERM, 128 + signal.SIGKILL) for step in ending.steps)
        await _wait(self.is_over, DOUBT_SECONDS["succeeded" if not failed else "killed" if killed else "failed"])
        if failed and not self.is_over.is_set():
            await self.ask_slurm()
        if not self.is_over.is_set():
            return ending
        return replace(ending, stop="lost", detail=_detail(self.leaving), health_unchecked=False)

    async def _review(self) -> float:
        """Decide whether to leave. Returns the seconds until that must be decided again."""
        if self._allocation_ends <= boot_seconds():
            await self.ask_slurm()
        now = boot_seconds()
        if self._held:
            self.note_work()
        idle_at = self._worked_at + self._idle_seconds
        if now >= min(self._until, self._allocation_ends):
            self._end("its time was up" if now >= self._until else ALLOCATION_ENDED)
        elif now >= idle_at and not self.is_over.is_set():
            self.leaving = f"it was idle for {format_duration(self._idle_seconds)}"
            idle_at += CONSENT_SECONDS
            if now >= idle_at:
                self._end(self.leaving)
        return min(self._until, self._allocation_ends, idle_at) - now

    def _end(self, why: str) -> None:
        if not self.is_over.is_set():
            self.leaving = why
            self.is_over.set()
            self._changed.set()


def _detail(why: str | None) -> str:
    return f"the job was cut off, as the node left: {why}"


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            await event.wait()
