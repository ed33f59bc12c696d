"""Reading a streamed completion: when its text came, how many tokens it had, and whether it ended well."""

import json
from typing import Any

import msgspec

from benchfleet.endpoint.connection import RequestError
from benchfleet_proto.units import MIB

MAX_EVENT_BYTES = 4 * MIB
MAX_USAGE_TOKENS = 2**40

_FAILED_FINISHES = ("abort", "error", "cancelled")


class _Delta(msgspec.Struct, gc=False):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Stream:
    """Gives the same answer however the bytes are split."""

    def __init__(self, keep_text: bool = False) -> None:
        self.first_at = self.last_at = self.longest_gap = 0.0
        self.chunks = 0
        self.usage = Usage()
        self.finish_reason: str | None = None
        self.text: list[str] | None = [] if keep_text else None
        self._events = 0
        self._done = False
        self._line = b""
        self._unfinished = b""  # an event's data may take several lines
        self._stray = b""
        self._named_error = False
        self._fed_at = 0.0

    def feed(self, data: bytes, now: float) -> bool:
        self._fed_at = now
        lines = (self._line + data).split(b"\n")
        self._line = lines.pop()
        for line in lines:
            if line.startswith(b"data:"):
                self._read_data(line[5:], now)
            elif line or self._unfinished:
                self._read_other(line.strip(), now)
        if len(self._line) + len(self._unfinished) > MAX_EVENT_BYTES:
            raise RequestError("protocol", "an event is over 4 MiB")
        return self._done

    def finish(self) -> None:
        """Raises unless the server both ended the completion and gave some text."""
        try:
            self.feed(b"\n\n", self._fed_at)
        except RequestError as error:
            if error.kind != "protocol":
                raise
            raise RequestError("cut_off", "the stream ended inside an event") from None
        if not self._events and self._stray:
            raise RequestError("protocol", f"the answer is not a stream of events: {error_text(self._stray)}")
        if not (self._done or self.finish_reason):
            raise RequestError("cut_off", "the stream ended with neither a finish reason nor [DONE]")
        if not self.chunks:
            raise RequestError("empty", "the answer has no text")

    def _read_data(self, data: bytes, now: float) -> None:
        if self._named_error:
            raise RequestError("stream_error", error_text(data))
        if self._unfinished:
            data, self._unfinished = self._unfinished + b"\n" + data, b""
        try:
            event = _decode(data)
        except ValueError:
            if (bare := data.strip()) in (b"[DONE]", b""):
                self._done |= bool(bare)
                return
            try:
                # A token can be half of a character, which some servers send as it is.
                event = msgspec.convert(json.loads(data.decode(errors="replace")), _Event, strict=False)
            except (ValueError, RecursionError):
                self._unfinished = data
                return
        except RecursionError:
            raise RequestError("protocol", "an event is nested too deeply") from None
        self._events += 1
        if event.error or event.object == "error":
            raise RequestError("stream_error", error_text(data))
        if usage := event.usage:
            counts = usage.prompt_tokens, usage.completion_tokens
            if not all(0 <= (count or 0) <= MAX_USAGE_TOKENS for count in counts):
                raise RequestError("protocol", "usage holds an impossible count of tokens")
            self.usage = usage
        if event.choices:
            self._read_choice(event.choices[0], now)

    def _read_choice(self, choice: _Choice, now: float) -> None:
        delta = choice.delta
        text = (
            delta and (delta.content or delta.reasoning_content or delta.reasoning or delta.tool_calls)
        ) or choice.text
        if text:
            if not self.chunks:
                self.first_at = now
            elif now - self.last_at > self.longest_gap:
                self.longest_gap = now - self.last_at
            self.last_at = now
            self.chunks += 1
            if self.text is not None and isinstance(text, str):
                self.text.append(text)
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason
            if choice.finish_reason in _FAILED_FINISHES:
                raise RequestError("stream_error", f"the server ended it with {choice.finish_reason!r}")

    def _read_other(self, line: bytes, now: float) -> None:
        field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if not line and self._unfinished:
            raise RequestError("protocol", f"an event is not a completion chunk: {error_text(self._unfinished)}")
        if field == b"data":
            self._read_data(value, now)
        elif field == b"error":
            raise RequestError("stream_error", error_text(value))
        elif field == b"event":
            self._named_error = value.strip() == b"error"
        elif field not in (b"", b"id", b"retry"):
            self._stray = self._stray or line


def error_text(body: bytes | bytearray) -> str:
    """The message in a server's error, wherever that server puts it."""
    text = body.decode(errors="replace")
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        found = text
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return " ".join(str(found).split())
