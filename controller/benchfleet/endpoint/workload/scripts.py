"""Writing out what a level sends: each conversation's messages, and when it is due."""

import collections
import itertools
import math
import random
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from benchfleet.endpoint.datasets.dataset import estimated
from benchfleet.endpoint.datasets.rows import Message, Row, Turn
from benchfleet.endpoint.plan import Load, Plan
from benchfleet.endpoint.workload.prompts import SERIAL_WORDS, Count, Prompts
from benchfleet.endpoint.workload.sharing import IdealCache, Origin, block_sizes
from benchfleet.endpoint.workload.survey import Survey

TOKENS_A_STEP = 4096  # about a tenth of a millisecond's work
ROWS_AHEAD = 2000
MAX_ANSWERS_COUNTED = 2000  # for each level

GiveWay = Callable[[], Awaitable[None]]
"""Called between the steps of making a prompt, so that more urgent work can run."""
Isolation = Literal["salt", "opening", None]
"""What keeps a dataset's own text apart from an earlier level's or run's in the server's cache."""


@dataclass
class Script:
    """One conversation. Each turn has its messages and its answer's length, and `input_tokens` if that is known."""

    turns: list[Turn]
    fields: dict[str, Any]  # for the body of each of its requests
    due: float | None  # in seconds from the level's start
    origin: Origin


class Workload:
    """Makes the scripts of a whole run. No level shares a prefix with another, so none warms the cache for the next."""

    def __init__(self, plan: Plan, survey: Survey, prompts: Prompts, isolation: Isolation) -> None:
        self._plan, self._survey, self._prompts, self._isolation = plan, survey, prompts, isolation
        self._block_tokens = survey.dataset.block_tokens if survey.dataset else 0
        self._rows = self._laps()
        self._ahead: collections.deque[tuple[int, Row]] = collections.deque()
        self._level = self._stage = 0
        self._salt = secrets.token_urlsafe(32)
        self._counted = self._estimated = 1  # the tokens of the same recorded answers, by the tokenizer and by size

    def begin_level(self) -> IdealCache:
        """Change to new system prompts. A level's warm-up has the same ones as the level."""
        self._level += 1
        return IdealCache(self._plan.prefix_tokens, self._block_tokens)

    async def read_ahead(self, load: Load, count: Count | None) -> None:
        """Read the rows that a level will need, and count their recorded answers, before its clock starts."""
        if not self._survey.dataset:
            return
        if self._plan.pace == "speed":
            # A warm-up has no speed of its own, and may be longer than the trace.
            rows = self._survey.timetable(load.speed or self._plan.levels[0])
            self._ahead = collections.deque((at // len(rows), rows[at % len(rows)]) for at in range(load.requests))
        elif load.rate:
            self._read(min(load.requests, load.rate * load.seconds * 1.1 + 100))
        else:
            self._read(load.requests if load.seconds == math.inf else min(load.requests, ROWS_AHEAD))
        if not count:
            return
        turns = (turn for _, row in self._ahead for turn in row.turns if not turn.output_tokens)
        for turn in itertools.islice(turns, MAX_ANSWERS_COUNTED):
            turn.output_tokens = max(await count(turn.recorded_answer), 1)
            self._counted += turn.output_tokens
            self._estimated += estimated(turn.recorded_answer)

    async def scripts(self, load: Load, give_way: GiveWay) -> AsyncIterator[Script]:
        self._stage += 1
        gaps, prefixes = random.Random(f"arrivals {self._plan.seed}"), self._prefix_numbers()
        left, due = load.requests, 0.0
        while left > 0 and due < load.seconds:
            lap, row = self._next_row()
            if load.speed and row:
                due = (row.seconds or 0) / load.speed
            script = await self._write(row, lap, next(prefixes), left, give_way)
            script.due = None if load.concurrency else due
            left -= len(script.turns)
            yield script
            if load.rate:
                due += gaps.expovariate(load.rate / len(script.turns))

    def take_back(self, unsent: list[Script]) -> None:
        """Keep the rows of scripts that were not sent for the next level."""
        self._ahead.extendleft((one.origin.lap, one.origin.row) for one in reversed(unsent) if one.origin.row)

    def _laps(self) -> Iterator[tuple[int, Row]]:
        assert self._survey.dataset
        for lap in itertools.count():
            yield from ((lap, row) for row in self._survey.all_rows or self._survey.dataset.rows())

    def _read(self, requests: float) -> None:
        requests -= sum(len(row.turns) for _, row in self._ahead)
        while requests > 0:
            self._ahead.append(next(self._rows))
            requests -= len(self._ahead[-1][1].turns)

    def _next_row(self) -> tuple[int, Row | None]:
        if not self._survey.dataset:
            return 0, None
        return self._ahead.popleft() if self._ahead else next(self._rows)

    def _prefix_numbers(self) -> Iterator[int | None]:
        """Each system prompt equally often. A fixed order would fall in step with a router, and defeat an LRU cache."""
        order = random.Random(f"prefixes {self._plan.seed}")
        while self._plan.prefix_tokens:
            yield from order.sample(range(self._plan.prefixes), self._plan.prefixes)
        yield from itertools.repeat(None)

    async def _write(self, row: Row | None, lap: int, prefix: int | None, most_turns: int, give_way: GiveWay) -> Script:
        plan, scope = self._plan, f"{self._stage}-{lap}"
        lengths = (Turn([], self._prompts.length(plan.isl, plan.std), plan.osl) for _ in range(plan.turns))
        turns = []
        for turn in itertools.islice(row.turns if row else lengths, most_turns):
            await give_way()
            messages = turn.messages
            if not messages:
                blocks = (
                    [(f"{scope} {name}", size) for name, size in block_sizes(row, self._block_tokens)] if row else []
                )
                messages = [{"role": "user", "content": await self._words(blocks, turn.input_tokens, give_way)}]
            turns.append(Turn(messages, turn.input_tokens, plan.forced_osl or self._answer_tokens(turn)))
        first, fields = turns[0], {"tools": row.tools} if row and row.tools else {}
        is_own_text = not first.input_tokens
        if prefix is not None:
            starts = range(0, plan.prefix_tokens, TOKENS_A_STEP)
            blocks = [(f"{self._level}/{prefix}/{at}", min(TOKENS_A_STEP, plan.prefix_tokens - at)) for at in starts]
            first.messages = _with_system_prompt(first.messages, await self._words(blocks, 0, give_way))
            first.input_tokens += 0 if is_own_text else plan.prefix_tokens
        elif is_own_text and self._isolation == "salt":
            fields["cache_salt"] = self._salt + scope
        elif is_own_text and self._isolation == "opening":
            first.messages = _started_with(first.messages, self._prompts.block(scope, SERIAL_WORDS))
        is_repeated_as_it_is = is_own_text and (prefix is not None or not self._isolation)
        return Script(turns, fields, None, Origin(row, lap, prefix, "" if is_repeated_as_it_is else scope))

    async def _words(self, blocks: list[tuple[str, int]], tokens: int, give_way: GiveWay) -> str:
        """The named blocks, and then words that no other prompt has, up to `tokens` in all."""
        parts, made, gave_way_at = [], 0, 0
        for name, size in blocks:
            parts.append(self._prompts.block(name, size))
            if (made := made + size) - gave_way_at >= TOKENS_A_STEP:
                gave_way_at = made
                await give_way()
        for at in range(made, tokens, TOKENS_A_STEP):
            parts.append((self._prompts.make if at == made else self._prompts.go_on)(min(TOKENS_A_STEP, tokens - at)))
            if at + TOKENS_A_STEP < tokens:
                await give_way()
        return " ".join(parts)

    def _answer_tokens(self, turn: Turn) -> int:
        return turn.output_tokens or max(round(estimated(turn.recorded_answer) * self._counted / self._estimated), 1)


def _with_system_prompt(messages: list[Message], text: str) -> list[Message]:
    """Many chat templates take only one system message, so a row's own follows the text in the same one."""
    if messages[0]["role"] == "system":
        return _started_with(messages, text)
    return [{"role": "system", "content": text}, *messages]


def _started_with(messages: list[Message], text: str) -> list[Message]:
    content = messages[0].get("content") or ""
    content = [{"type": "text", "text": text}, *content] if isinstance(content, list) else f"{text}\n{content}"
    return [messages[0] | {"content": content}, *messages[1:]]
