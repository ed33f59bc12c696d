"""What `--notify` posts: an event's JSON, with a sentence in `text` for chat services to show."""

import html
import re
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from benchfleet.text.terminal import printable
from benchfleet.text.wording import first_few
from benchfleet_proto.api import Event
from benchfleet_proto.masking import masked
from benchfleet_proto.record import FINAL_STATES

NODE_EVENTS = {"node.lost": "lost", "node.quarantined": "quarantined", "gpu.quarantined": "quarantined"}
MAX_NODES_NAMED = 10
MAX_TEXT_CHARACTERS = 1000

_GROUP_MENTION = re.compile(r"@(?=(channel|here|all|everyone)\b)", re.IGNORECASE)


def message_of(event: Event) -> bytes:
    event = _masked(event)
    if event.event not in NODE_EVENTS:
        return _encode(event, _finished_text(event))
    return _encode(event, f"{_hardware(event)} is {NODE_EVENTS[event.event]}: {event.reason and event.reason.text}")


def digest_of(events: Sequence[Event]) -> bytes:
    """One message for several events of one kind about nodes."""
    last = _masked(events[-1])
    parts = list(dict.fromkeys(map(_hardware, events)))
    if len(parts) == 1:
        return message_of(last)
    text = f"{len(parts)} more {'GPUs' if last.gpus else 'nodes'} are {NODE_EVENTS[last.event]}: "
    nodes = list(dict.fromkeys(event.node for event in events))
    summary = Event(version=last.version, event=last.event, time=last.time, count=len(parts))
    return _encode(summary, text + first_few(parts, MAX_NODES_NAMED), nodes=nodes)


def _finished_text(event: Event) -> str:
    counts = [f"{count} {state}" for state in FINAL_STATES if (count := getattr(event, state))]
    reused = f" ({event.reused} reused)" if event.reused else ""
    what = f"a retry in {event.name} @{event.sweep}" if event.sweep else f"{event.name} @{event.submission}"
    return f"{what} of {event.owner} has finished: {', '.join(counts) or 'nothing ran'}{reused}"


def _hardware(event: Event) -> str:
    return f"GPU {event.node}:{','.join(map(str, event.gpus))}" if event.gpus else f"node {event.node}"


def _masked(event: Event) -> Event:
    """The message leaves the cluster, and a quarantine's reason may quote a log."""
    return replace(
        event,
        name=event.name and masked(event.name),
        owner=event.owner and masked(event.owner),
        reason=event.reason and replace(event.reason, text=masked(event.reason.text)),
    )


def _encode(event: Event, text: str, **more: object) -> bytes:
    """Slack reads `<!channel>` and `<url|label>` as markup, and other services a bare `@channel`."""
    plain = _GROUP_MENTION.sub("@\N{ZERO WIDTH SPACE}", printable(text[:MAX_TEXT_CHARACTERS]))
    return msgspec.json.encode({"text": html.escape(plain, quote=False)} | msgspec.to_builtins(event) | more)
