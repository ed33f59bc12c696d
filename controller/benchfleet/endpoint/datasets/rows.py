"""What a dataset's record asks for: a request or a conversation, and when."""

import contextlib
import json
import math
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import lru_cache
from typing import Any, Literal

import msgspec

from benchfleet.endpoint.datasets.files import BadRow
from benchfleet.endpoint.datasets.layouts import INPUT_FIELDS, OUTPUT_FIELDS, PROMPT_FIELDS, THOUSANDS, Record
from benchfleet.endpoint.plan import MAX_TOKENS

Message = dict[str, Any]
Kind = Literal["a Mooncake trace", "a BurstGPT trace", "an Azure trace", "conversations", "messages", "prompts"]

_TRACES: dict[str, Kind] = dict(
    zip(INPUT_FIELDS, ("a Mooncake trace", "a BurstGPT trace", "an Azure trace"), strict=True)
)
_ROLES = {"human": "user", "user": "user", "system": "system"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "assistant", "model"), "assistant"
)
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y")  # as spreadsheets write them
_DATE_AND_TIME = re.compile(r"(.{6,12}) (\d?\d:\d\d:\d\d(?:[.,]\d+)?)")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Turn(msgspec.Struct, gc=False):
    """What one request adds to its conversation: messages, or else `input_tokens` of made-up words."""

    messages: list[Message] = []
    input_tokens: int = 0
    output_tokens: int = 0
    recorded_answer: str = ""  # if `output_tokens` is 0, the answer is to be as long as this


class Row(msgspec.Struct, gc=False):
    kind: Kind
    turns: list[Turn]  # none if the row asks for nothing, as a failed request in a trace does
    hash_ids: tuple[int | str, ...] = ()
    tools: Any = None
    seconds: float | None = None
    line: int = 0


@dataclass(frozen=True)
class Reading:
    """The flags that decide how a record is read."""

    turns: int
    osl: int
    follows_recorded_answers: bool
    needs_times: bool


def read_row(record: Record, reading: Reading) -> Row:
    output = _tokens(record, OUTPUT_FIELDS)
    if "conversations" in record or "conversation" in record:
        messages = _from_sharegpt(record.get("conversations", record.get("conversation")))
        row = Row("conversations", _turns(messages, output, reading))
    elif "messages" in record or isinstance(record.get("prompt"), list):
        messages = _checked(record.get("messages", record.get("prompt")))
        row = Row("messages", _turns(messages, output, reading, whole=reading.turns == 1))
        row.tools = _encodable(record.get("tools"))
    elif name := next(filter(record.__contains__, PROMPT_FIELDS), None):
        if not isinstance(record[name], str):
            raise BadRow(f"its {name} is not text")
        row = Row("prompts", _turns([{"role": "user", "content": record[name]}], output, reading))
    else:
        return _from_trace(record, output, reading)
    if reading.needs_times:
        row.seconds = _seconds(record, row.kind)
    return row


def text_of(message: Message) -> str:
    """A message's text, without any images among its parts."""
    content = message.get("content")
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return content or ""


def _from_trace(record: Record, output: int | None, reading: Reading) -> Row:
    name = next(filter(record.__contains__, INPUT_FIELDS), None)
    if name is None:
        raise BadRow("it has no prompt, messages or conversations, and no count of input tokens")
    if output is None:
        raise BadRow("it has no count of output tokens")
    tokens, kind = _tokens(record, (name,)), _TRACES[name]
    turns = [Turn(input_tokens=tokens, output_tokens=output)] if tokens and output else []
    seconds = _seconds(record, kind) if reading.needs_times or "timestamp" in record else None
    return Row(kind, turns, _hash_ids(record["hashids"]) if "hashids" in record else (), seconds=seconds)


def _hash_ids(value: object) -> tuple[int | str, ...]:
    try:
        ids = json.loads(value) if isinstance(value, str) else value
        with contextlib.suppress(ValueError):
            return msgspec.convert(ids, tuple[int, ...], strict=False)
        return msgspec.convert(_encodable(ids), tuple[str, ...])
    except (ValueError, RecursionError):
        raise BadRow("its hash_ids are not a list of whole numbers") from None


def _tokens(record: Record, names: tuple[str, ...]) -> int | None:
    name = next(filter(record.__contains__, names), None)
    if name is None:
        return None
    count = _number(value := record[name])
    if isinstance(value, str) and not value.isdigit() and (grouped := THOUSANDS.fullmatch(value)):
        count = float(value.replace(grouped[1], ""))
    if not (0 <= count <= MAX_TOKENS and count.is_integer()):
        raise BadRow(f"{_quoted(value)} is not a count of tokens from 0 to {MAX_TOKENS}")
    return int(count)


def _number(value: Any) -> float:
    """The value as a number, or NaN. It may have a decimal comma."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (ValueError, TypeError, OverflowError):
        is_decimal = isinstance(value, str) and re.fullmatch(r"\d+,\d+", value)
        return float(value.replace(",", ".")) if is_decimal else math.nan


def _seconds(record: Record, kind: Kind) -> float:
    if (value := record.get("timestamp")) is None:
        raise BadRow("it has no timestamp, which --replay needs")
    if kind != "an Azure trace" and math.isfinite(number := _number(value)):
        return number if kind == "a BurstGPT trace" else number / 1000
    try:
        moment = _moment(str(value))
    except ValueError:
        forms = "a date and time such as 2023-11-16 18:17:03.98" if kind == "an Azure trace" else "a plain number"
        raise BadRow(f"its timestamp {_quoted(value)} is not {forms}") from None
    # A time with no zone is not taken for local, or a change of the clocks would shift it.
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH).total_seconds()


def _moment(text: str) -> datetime:
    """Raises `ValueError` also for a date such as 01/02/2024, which can be read in two ways."""
    if text[4:5] == "-" or not (parts := _DATE_AND_TIME.fullmatch(text)):
        return datetime.fromisoformat(text)
    [day] = _days(parts[1])
    return datetime.fromisoformat(f"{day} {'0' * (parts[2][1] == ':')}{parts[2]}")


@lru_cache(maxsize=16)
def _days(text: str) -> set[date]:
    days = set()
    for form in _DATES:
        with contextlib.suppress(ValueError):
            days.add(datetime.strptime(text, form).date())
    return days


def _from_sharegpt(entries: object) -> list[Message]:
    """The messages of a ShareGPT conversation. Long ones were split, so some start with an answer, which goes."""
    if not isinstance(entries, list):
        raise BadRow("its conversations are not a list")
    messages: list[Message] = []
    for entry in entries:
        match _in_lower_case(entry):
            case {"from": str(speaker), "value": str(text)} | {"role": str(speaker), "content": str(text)}:
                role = _ROLES.get(speaker.strip().lower())
            case {"from": str(), "value": None}:
                continue
            case _:
                raise BadRow("each turn of its conversation needs `from` and `value`, as text")
        previous = messages[-1]["role"] if messages else None
        if not (role and text.strip()) or (role == "assistant" and previous in (None, "system")):
            continue
        if role == previous:  # many chat templates insist that the speakers alternate
            messages[-1]["content"] += "\n\n" + text
        elif role != "system" or not messages:
            messages.append({"role": role, "content": text})
    return messages


def _checked(messages: object) -> list[Message]:
    if not isinstance(messages, list):
        raise BadRow("its messages are not a list")
    messages = list(map(_in_lower_case, messages))
    for message in messages:
        match message:
            case {"role": str(), "content": str() | list()} | {"role": str(), "content": None, "tool_calls": _}:
                pass
            case {"role": str(), "tool_calls": _} if "content" not in message:
                pass
            case _:
                raise BadRow("each of its messages needs a `role` and a `content`")
        role = message["role"].strip().lower()
        message["role"] = _ROLES.get(role, role)
    return messages


def _in_lower_case(entry: Any) -> Any:
    """A message with its fields' names in lower case."""
    return {name.lower(): field for name, field in entry.items()} if isinstance(entry, dict) else entry


def _turns(messages: list[Message], output: int | None, reading: Reading, whole: bool = False) -> list[Turn]:
    """Split a conversation at its answers, which the server is to give anew. With `whole`, only at a last answer."""
    turns = [Turn()]
    for number, message in enumerate(messages, start=1):
        is_kept = (whole and number < len(messages)) or message.get("tool_calls")
        if message["role"] != "assistant" or is_kept or not any(map(_asks, turns[-1].messages)):
            turns[-1].messages.append(_encodable(message))
            continue
        if reading.follows_recorded_answers and not output:
            turns[-1].recorded_answer = _encodable(text_of(message))
        if len(turns) == reading.turns:
            break
        turns.append(Turn())
    for turn in turns:
        turn.output_tokens = output or (0 if turn.recorded_answer.strip() else reading.osl)
    return [turn for turn in turns if any(map(_asks, turn.messages)) and output != 0]


def _asks(message: Message) -> bool:
    content = message.get("content")
    is_filled = content.strip() if isinstance(content, str) else content
    return message["role"] not in ("system", "developer", "assistant") and bool(is_filled)


def _encodable(value: Any) -> Any:
    """Replace halves of surrogate pairs, which scraped conversations hold and UTF-8 cannot."""
    try:
        msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))
    return value


def _quoted(value: object) -> str:
    return repr(value)[:40]
