"""The requests behind `pause`, `unpause`, `change` and `usage`."""

from collections.abc import Iterable
from typing import get_args

import msgspec

from benchfleet.client.channel import LARGE_REQUEST_SECONDS, Channel
from benchfleet.client.selectors import Selector, selector_words
from benchfleet_proto import api
from benchfleet_proto.changes import MAX_PRIORITY, Change, Changed
from benchfleet_proto.errors import InputError
from benchfleet_proto.usage import Grouping, Usage

USAGE_SECONDS = 600.0
"""A controller reads every result for the answer, between its other work."""

_WANTED = {
    "priority": f"a whole number from {-MAX_PRIORITY:,} to {MAX_PRIORITY:,}",
    "max_parallel": "a whole number of at least 1; to start no more jobs, use `pause`",
}


async def change(channel: Channel, owner: str, selectors: Iterable[Selector], wanted: Change) -> Changed:
    if wanted == Change():
        raise InputError("say what to change: --priority, --max-parallel or both")
    for name, kind in _WANTED.items():
        try:
            msgspec.convert({name: getattr(wanted, name)}, Change)
        except msgspec.ValidationError:
            raise InputError(f"{name} is {getattr(wanted, name)!r}, and must be {kind}") from None
    request = api.ChangeJobs(selectors=list(selector_words(selectors)), owner=owner, change=wanted)
    return await channel.call(request, Changed, LARGE_REQUEST_SECONDS)


async def usage(channel: Channel, since: str | None, by: Grouping) -> list[Usage]:
    from benchfleet.analysis.filters import parse_time

    if by not in get_args(Grouping):
        raise InputError(f"usage cannot be grouped by {by!r}; use one of {', '.join(get_args(Grouping))}")
    start = 0.0 if since is None else max(parse_time(since), 0.0)
    return await channel.call(api.GetUsage(since=start, by=by), list[Usage], USAGE_SECONDS)
