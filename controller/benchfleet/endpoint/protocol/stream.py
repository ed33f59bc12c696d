"""Reading a streamed completion: what its chunks held, when they came, and whether it ended well."""

import json
from typing import Any

import msgspec

from benchfleet.endpoint.protocol.answer import CHUNK_END, Answer, Usage
from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet_proto.units import MIB

MAX_EVENT_BYTES = 4 * MIB
MAX_ANSWER_BYTES = 512 * MIB
PACK_EVERY_BYTES = 64 * 1024  # of the stream
MAX_USAGE_TOKENS = 2**40

_FAILED_FINISHES = ("abort", "error", "cancelled")


class _Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Stream:
    """Parses server-sent events into an `Answer`, which is the same however the bytes are split."""

    def __init__(self) -> None:
        self.answer = Answer()
        self._texts: list[Any] = []  # of the chunks since the last packing
        self._unpacked_bytes = 0
        self._has_role = False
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
            if line and line.startswith(b"data:"):
                self._read_data(line[5:], now)
            elif line or self._unfinished:
                self._read_other(line.strip(), now)
        if (self._line or self._unfinished) and len(self._line) + len(self._unfinished) > MAX_EVENT_BYTES:
            raise RequestError("protocol", "an event is over 4 MiB")
        self._unpacked_bytes += len(data)
        if self._unpacked_bytes > PACK_EVERY_BYTES:
            self._pack()
        return self._done

    def finish(self) -> None:
        """Raises unless the server ended the completion, and it has text or tokens that were made without any."""
        try:
            self.feed(b"\n\n", self._fed_at)
        except RequestError as error:
            if error.kind != "protocol":
                raise
            raise RequestError("cut_off", "the stream ended inside an event") from None
        if not self._events and self._stray:
            raise RequestError("protocol", f"the answer is not a stream of events: {error_text(self._stray)}")
        self._pack()
        answer, usage = self.answer, self.answer.usage
        counts = usage.prompt_tokens, usage.completion_tokens, usage.reasoning
        if not all(0 <= (count or 0) <= MAX_USAGE_TOKENS for count in counts):
            raise RequestError("protocol", "usage holds an impossible count of tokens")
        if not (self._done or answer.finish_reason):
            raise RequestError("cut_off", "the stream ended with neither a finish reason nor [DONE]")
        if not (answer.text_times or usage.reasoning or (usage.generated and len(answer.early_blank_times) > 1)):
            raise RequestError("empty", "the answer has no text")

    def _pack(self) -> None:
        """Move the chunks' texts into the answer. Doing that for many at once costs far less than for each."""
        if self._texts:
            self.answer.text += _packed(self._texts)
        self._texts.clear()
        self._unpacked_bytes = 0
        if self.answer.kept_bytes > MAX_ANSWER_BYTES:
            raise RequestError("protocol", "the answer is over 512 MiB")

    def _read_data(self, data: bytes, now: float) -> None:
        """Read one `data:` line. It runs for every chunk, so for speed an ordinary one takes no further call."""
        if self._named_error:
            raise RequestError("stream_error", error_text(data))
        if self._unfinished:
            data, self._unfinished = self._unfinished + b"\n" + data, b""
        try:
            event = _decode(data)
        except ValueError:
            if (bare := data.strip()) in (b"[DONE]", b""):
                if bare:
                    self._done = True
                    self.answer.finished_at = self.answer.finished_at or now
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
        answer = self.answer
        if event.choices:
            choice = event.choices[0]
            if not (delta := choice.delta):
                text: Any = choice.text
            elif not (text := delta.content):
                if text := delta.reasoning_content or delta.reasoning:
                    answer.reasoning_chunks += 1
                else:
                    text = delta.tool_calls or choice.text
            if text:
                if not answer.text_times:
                    answer.first_text, answer.usage_at_first_text = _packed([text]), event.usage or Usage()
                answer.text_times.append(now)
                self._texts.append(text)
            elif not (choice.finish_reason or answer.finish_reason):
                self._read_blank(delta, now)
            if choice.finish_reason:
                self._read_finish(choice.finish_reason, now)
        if event.usage:
            answer.usage = event.usage

    def _read_finish(self, reason: str, now: float) -> None:
        answer = self.answer
        if not answer.finish_reason:
            answer.finished_at, answer.usage_before_finish = now, answer.usage
        answer.finish_reason = reason
        if reason in _FAILED_FINISHES:
            raise RequestError("stream_error", f"the server ended it with {reason!r}")

    def _read_blank(self, delta: _Delta | None, now: float) -> None:
        if self.answer.text_times:
            self.answer.later_blank_times.append(now)
        elif delta and delta.role and not self._has_role:
            self._has_role = True  # this only opens the answer. Some servers repeat the role with each token
        else:
            self.answer.early_blank_times.append(now)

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


def _packed(texts: list[Any]) -> bytes:
    try:
        joined = CHUNK_END.join(texts)
    except TypeError:
        joined = CHUNK_END.join(map(_text_within, texts))
    return (joined + CHUNK_END).encode(errors="replace")


def _text_within(value: object) -> str:
    """What the model wrote of a tool call, or of content that comes as a list of parts."""
    found, left = [], [value]
    while left:
        match left.pop():
            case str(text):
                found.append(text)
            case list(parts):
                left += reversed(parts)
            case dict(fields):
                left += [fields.get(key) for key in ("text", "thinking", "arguments", "name", "function")]
    return "".join(found)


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
