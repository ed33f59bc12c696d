"""Fetching a name's history and its accepted levels, and accepting new ones."""

import asyncio
import re
import time
from collections.abc import Iterable, Sequence

from benchfleet.analysis.history import History, Query
from benchfleet.analysis.history.gate import Accepted, present_levels
from benchfleet.analysis.history.query import Question
from benchfleet.analysis.saved import without_repeats
from benchfleet.client import waiting
from benchfleet.client.acceptances import read_acceptances, store_levels
from benchfleet.client.channel import NO_ANSWER_SECONDS, Channel, list_jobs
from benchfleet_proto import api
from benchfleet_proto.acceptances import MAX_NOTE_CHARACTERS, Signature
from benchfleet_proto.errors import InputError
from benchfleet_proto.masking import masked
from benchfleet_proto.record import JobRecord, timestamp
from benchfleet_proto.spec import NAME_PATTERN
from benchfleet_proto.text import as_text


async def read_history(
    channel: Channel, owner: str, selectors: Sequence[str], saved: list[JobRecord], query: Query, accept: str | None
) -> History:
    """The history of saved records and of selectors, where a name stands for all its submissions.

    With `accept`, which is the note, its present levels are accepted first.
    """
    question = Question(query)
    if len(accept or "") > MAX_NOTE_CHARACTERS:
        raise InputError(f"the note has {len(accept or ''):,} characters; the limit is {MAX_NOTE_CHARACTERS:,}")
    records: list[JobRecord] = []
    reused: set[int] = set()
    for selector in selectors:
        ids = await channel.call(api.Resolve(selectors=[selector], owner=owner), list[api.IdRange])
        # Only these can be unfinished, or be reused by a later submission.
        named = [record async for record in waiting.records(channel, ids, NO_ANSWER_SECONDS)]
        earlier: list[JobRecord] = []
        if all(record.name == selector for record in named):
            earlier = [record async for record in list_jobs(channel, api.ListJobs(name=selector, since=question.since))]
            if max((job.submission for job in named), default=0) >= max((job.submission for job in earlier), default=0):
                reused.update(job.id for job in named if not job.imported_from)
        records += earlier + named
    history = await asyncio.to_thread(question.history, without_repeats(saved + records) if records else saved, reused)
    names = dict.fromkeys(series.name for series in history.series)
    if accept is not None:
        signature = Signature(by=owner, at=timestamp(time.time()), note=masked(as_text(accept)))
        await _accept(channel, history, names, signature)
    accepted: Accepted = {}
    for name in (name for name in names if re.match(NAME_PATTERN, name)):
        accepted |= await _accepted(channel, name)
    return await asyncio.to_thread(question.gated, history, accepted)


async def _accept(channel: Channel, history: History, names: Iterable[str], signature: Signature) -> None:
    if not history.series:
        raise InputError("there is no level to accept yet, as no job has given a result")
    for name in names:
        levels = present_levels(series for series in history.series if series.name == name)
        await store_levels(channel, name, levels, signature)


async def _accepted(channel: Channel, name: str) -> Accepted:
    accepted: Accepted = {}
    async for acceptance in read_acceptances(channel, name):
        accepted |= {(name, key): (level, acceptance.signature) for key, level in acceptance.levels.items()}
    return accepted
