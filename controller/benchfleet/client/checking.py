"""Running `benchfleet check`: submitting its jobs stage by stage, waiting for them, and acting on the verdicts."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from benchfleet.check import plan
from benchfleet.check.plan import MAX_NODES_NAMED, Batch
from benchfleet.check.report import Part, Report
from benchfleet.check.survey import Stage, Survey
from benchfleet.check.verdicts import Judgement
from benchfleet.client import waiting
from benchfleet.client.acceptances import read_acceptances, store_levels
from benchfleet.client.channel import LARGE_REQUEST_SECONDS, Channel
from benchfleet.text import ranges
from benchfleet.text.wording import counted, first_few
from benchfleet_proto import api
from benchfleet_proto.acceptances import AcceptedLevel, Signature
from benchfleet_proto.errors import AccessError, BenchfleetError, InputError
from benchfleet_proto.record import JobRecord, timestamp
from benchfleet_proto.units import format_duration, parse_duration

LEVELS_NAME = "benchfleet-check"
"""The name under which the levels of earlier checks are stored, beside those that `history --accept` stores."""
POLL_SECONDS = 0.2
EXPLAIN_AFTER_SECONDS = 3.0
CANCEL_SECONDS = 10.0
STAGES: dict[Stage, str] = {
    "gpu": "matrix products and memory",
    "node": "copies and all-reduce within nodes",
    "network": "all-reduce between nodes",
}
HOW_TO_GET_PYTORCH = (
    "  name a Python that has it:   benchfleet check --python '~/venv/bin/python'",
    "  or an image that has it:     benchfleet check --image docker.io/pytorch/pytorch (AMD: docker.io/rocm/pytorch)",
    "  or install it in a setup:    benchfleet check --setup 'python3 -m venv venv && venv/bin/pip install torch'",
)


def patience_of(wait: float | str) -> float:
    try:
        return parse_duration(wait)
    except InputError as error:
        raise InputError(f"--wait: {error}") from None


@dataclass
class Checker:
    channel: Channel
    owner: str
    notice: Callable[[str], None]
    submit: Callable[..., Awaitable[api.Receipt]]
    drain: Callable[[str, int | None, str], Awaitable[object]]
    options: Mapping[str, object]
    """Overrides for every job file."""
    env: Mapping[str, str]
    patience: float
    """How long to wait while none of the check's jobs can start."""
    notes: list[str] = field(default_factory=list)

    async def run(self, nodes: list[api.NodeView], on: Sequence[str], drain: bool, accept: bool) -> Report:
        survey = Survey(plan.chosen_nodes(nodes, on, self.notes), bool(self.options["on_drained"]))
        levels = {} if accept else await self._levels()
        for stage, what in STAGES.items():
            condemned = {part.name for part in Judgement(survey, levels).to_drain}
            await self._measure(survey, plan.batches(stage, survey, survey.nodes, self.notes), what)
            # One unlucky moment must condemn nothing. A CPU, which other programs share, gets a third try.
            for is_third in (False, True):
                doubted = [one for one in Judgement(survey, levels).doubted if condemned.isdisjoint(one.part.nodes)]
                doubted = [one for one in doubted if not is_third or (one.part.on_cpu and not one.ends)]
                await self._measure(survey, plan.repeats(stage, survey, doubted), "again what was slow")
        judgement = Judgement(survey, levels)
        changed = judgement.own_levels() if accept else judgement.new_levels
        signature = Signature(by=self.owner, at=timestamp(time.time()))
        await store_levels(
            self.channel, LEVELS_NAME, {key: AcceptedLevel(changed[key], 1) for key in changed}, signature
        )
        self.notes += judgement.notes
        if survey.lacking_pytorch:
            lacking = first_few(list(survey.lacking_pytorch), MAX_NODES_NAMED)
            self.notes += [f"the check needs PyTorch, built for the node's GPUs, on {lacking}:", *HOW_TO_GET_PYTORCH]
        if drain:
            await self._drain(judgement.to_drain)
            if judgement.verdict == "failed" and not judgement.to_drain:
                self.notes.append("nothing was drained, as no node or GPU in use stands out as the cause")
        return Report(verdict=judgement.verdict, parts=judgement.parts, notes=self.notes)

    async def _levels(self) -> dict[str, float]:
        levels: dict[str, float] = {}
        async for acceptance in read_acceptances(self.channel, LEVELS_NAME):
            levels |= {key: level.value for key, level in acceptance.levels.items() if level.value}
        return levels

    async def _measure(self, survey: Survey, batches: list[Batch], what: str) -> None:
        if not batches:
            return
        self.notice(f"measuring {what}, on {counted(len({node for batch in batches for node in batch.nodes}), 'node')}")
        takes_turns = plan.share_one_cpu(survey.nodes.values())
        for together in [[batch] for batch in batches] if takes_turns else [batches]:
            submitted: list[api.IdRange] = []
            try:
                for batch in together:
                    env = {**self.env, "CHECK_DEVICE": "cpu"} if batch.on_cpu else self.env
                    options = {**batch.options, **self.options, "env": env, "max_parallel": 1 if takes_turns else None}
                    receipt = await self.submit(batch.job_file, **options)
                    submitted.append((receipt.ids[0], receipt.ids[-1]))
                unwanted = {job.id for job in await self._records(submitted) if not survey.is_wanted(job)}
                await self._cancel(ranges.ranges_of(sorted(unwanted)))
                given_up = await self._wait(submitted)
            except (asyncio.CancelledError, InputError):
                with contextlib.suppress(BenchfleetError, TimeoutError):
                    await asyncio.wait_for(self._cancel(submitted), CANCEL_SECONDS)
                raise
            for job in await self._records(submitted):
                if job.id not in unwanted:
                    survey.take(together[0].stage, job, given_up.get(job.id))

    async def _wait(self, jobs: list[api.IdRange]) -> dict[int, str]:
        """Wait for the jobs to end. Returns those that were cancelled as they could not start, each with the reason."""
        before, moved_at, looked_at, told = None, 0.0, 0.0, None
        while (progress := await self.channel.call(api.Unfinished(ranges=jobs), api.Progress, math.inf)).unfinished:
            now = time.monotonic()
            if progress.running or progress != before:
                before, moved_at, looked_at = progress, now, now
            if now - looked_at > EXPLAIN_AFTER_SECONDS:
                queued = [job for job in await self._records(progress.unfinished) if job.state == "queued"]
                reasons = {job.id: job.reason for job in queued if job.reason}
                looked_at = now
                if setup := next((reason for reason in reasons.values() if reason.code == "setup"), None):
                    moved_at, text = now, f"a job is queued: {setup.text}"
                elif now - moved_at >= self.patience:
                    await self._cancel(ranges.ranges_of(reasons))
                    return {job: reason.text for job, reason in reasons.items()}
                else:
                    why = "".join(f", as {reason.text}" for reason in list(reasons.values())[:1])
                    limit = format_duration(self.patience)
                    text = f"{counted(len(queued), 'job')} cannot start{why}; giving up after {limit} (--wait)"
                if text != told:
                    self.notice(told := text)
            await asyncio.sleep(POLL_SECONDS + ranges.count(progress.unfinished) / waiting.JOBS_PER_POLL_SECOND)
        return {}

    async def _records(self, jobs: Sequence[api.IdRange]) -> list[JobRecord]:
        return [record async for record in waiting.records(self.channel, jobs, math.inf)]

    async def _cancel(self, jobs: list[api.IdRange]) -> None:
        if jobs:
            await self.channel.call(api.Cancel(ranges=jobs, owner=self.owner), list[api.IdRange], LARGE_REQUEST_SECONDS)

    async def _drain(self, parts: Iterable[Part]) -> None:
        for part in parts:
            reason = f"`check` found it {part.verdict}: {part.reason}" if part.reason else "`check` found its link bad"
            try:
                await self.drain(part.nodes[0], part.gpus[0] if part.gpus else None, reason)
                part.drained = True
            except (AccessError, InputError) as error:
                self.notes.append(f"{part.name} was not drained: {error}")
