"""Storing and reading the levels that later results are held to."""

import os
from collections.abc import AsyncIterator, Mapping

from benchfleet.client.channel import LARGE_REQUEST_SECONDS, Channel
from benchfleet_proto import api
from benchfleet_proto.acceptances import MAX_LEVELS_PER_MESSAGE, Acceptance, AcceptedLevel, Signature


async def store_levels(channel: Channel, name: str, levels: Mapping[str, AcceptedLevel], signature: Signature) -> None:
    listed = list(levels.items())
    for start in range(0, len(listed), MAX_LEVELS_PER_MESSAGE):
        acceptance = Acceptance(signature=signature, levels=dict(listed[start : start + MAX_LEVELS_PER_MESSAGE]))
        request = api.Accept(key=os.urandom(16).hex(), name=name, acceptance=acceptance)
        await channel.call(request, int, LARGE_REQUEST_SECONDS)


async def read_acceptances(channel: Channel, name: str) -> AsyncIterator[Acceptance]:
    """A name's acceptances, the oldest first."""
    after = 0
    while page := await channel.call(api.ListAcceptances(name=name, after=after), list[tuple[int, Acceptance]]):
        after = page[-1][0]
        for _, acceptance in page:
            yield acceptance
