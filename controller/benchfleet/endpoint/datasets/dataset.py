"""A dataset as a run uses it: checked before anything is sent, and then read only as far as is needed."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchfleet.endpoint.datasets.files import BadRow
from benchfleet.endpoint.datasets.layouts import read_records
from benchfleet.endpoint.datasets.rows import Reading, Row, Turn, read_row, text_of
from benchfleet.endpoint.plan import MAX_REQUESTS, Plan
from benchfleet_proto.errors import InputError

BLOCK_SIZES = (512, 256, 128, 64, 32, 16)
"""The tokens that a hash id may stand for. Mooncake's own traces have the first."""
ROWS_FOR_BLOCK_SIZE = 100
ROWS_THAT_SHOW_ORDER = 100_000
BYTES_A_TOKEN = 4  # where no tokenizer counts a text


class Dataset:
    def __init__(self, path: Path, plan: Plan) -> None:
        self.path = path
        self.left_out: Counter[str] = Counter()
        """By reason, the rows that the latest reading has passed over."""
        self._plan = plan
        self._reading = Reading(plan.turns, plan.osl, not plan.is_osl_given, plan.pace == "speed")
        if not path.is_file():
            problem = "it must be a file, which may be gzipped" if path.exists() else "there is no such file"
            raise self._error(problem)
        first = list(itertools.islice(self._all_rows(), ROWS_FOR_BLOCK_SIZE))
        if not first:
            raise self._error("it is empty")
        self.kind = first[0].kind
        self.is_trace = self.kind.endswith("trace")
        if self.is_trace and plan.turns > 1:
            raise self._error(f"it is {self.kind}, whose lengths already hold any earlier turns; leave out --turns")
        hashed = [row for row in first if row.hash_ids and row.turns]
        fitting = (size for size in BLOCK_SIZES if all(len(row.hash_ids) == _blocks(row, size) for row in hashed))
        self.block_tokens = next(fitting, BLOCK_SIZES[0])

    def rows(self) -> Iterator[Row]:
        """The rows that make requests, in the file's order. There is at least one."""
        rows = self._usable_rows()
        found = False
        for row in rows:
            if self.kind == "prompts" and self._plan.turns > 1:
                row.turns += [turn for more in itertools.islice(rows, self._plan.turns - 1) for turn in more.turns]
            found = True
            yield row
        if not found:
            raise self._error(f"every row is left out: {self.why_left_out}")

    @property
    def why_left_out(self) -> str:
        return ", ".join(f"{count} {why}" for why, count in self.left_out.items())

    def timetable(self, seconds: float) -> list[Row]:
        """The rows of the trace's first `seconds`, up to --requests, in order of time and timed from the first.

        The file is read until many rows lie past these by more than any row has been out of order.
        """
        most = self._plan.requests or MAX_REQUESTS + 1
        kept: list[Row] = []
        start, latest, last_kept, disorder, passed, trimmed = math.inf, -math.inf, math.inf, 0.0, 0, 0

        def earliest() -> list[Row]:
            rows = sorted((row for row in kept if _time(row) - start < seconds), key=_time)[:most]
            if len(rows) > MAX_REQUESTS:
                raise self._error(
                    f"a level has at most {MAX_REQUESTS} requests; take a part with --requests or --duration"
                )
            return rows

        for row in self.rows():
            at = _time(row)
            start, latest, disorder = min(start, at), max(latest, at), max(disorder, latest - at)
            if at < (end := min(last_kept, start + seconds)) or not kept:
                kept.append(row)
                if len(kept) == most or len(kept) > 2 * trimmed + 100:
                    trimmed = len(kept := earliest())
                    last_kept = _time(kept[-1]) if trimmed == most else math.inf
            elif at - 2 * disorder >= end and (passed := passed + 1) == ROWS_THAT_SHOW_ORDER:
                break
        kept = earliest()
        for row in kept:
            row.seconds = round(_time(row) - start, 6)
        return kept

    def _usable_rows(self) -> Iterator[Row]:
        self.left_out = Counter()
        longest = self._plan.max_length
        for row in self._all_rows():
            if not row.turns:
                self.left_out["with 0 tokens, as failed requests have" if self.is_trace else "with no prompt"] += 1
            elif row.hash_ids and len(row.hash_ids) > _blocks(row, self.block_tokens):
                ids, tokens = len(row.hash_ids), row.turns[0].input_tokens
                raise self._error(f"{ids} hash_ids of {self.block_tokens} tokens do not fit in {tokens}", row.line)
            elif longest and length_of(row) + self._plan.prefix_tokens > longest:
                self.left_out["over --max-length"] += 1
            else:
                yield row

    def _all_rows(self) -> Iterator[Row]:
        line = 0
        try:
            for line, record in read_records(self.path):
                row = read_row(record, self._reading)
                row.line = line
                yield row
        except BadRow as error:
            raise self._error(str(error), error.line or line) from None

    def _error(self, problem: str, line: int = 0) -> InputError:
        return InputError(f"--dataset {self.path}{f', line {line}' * bool(line)}: {problem}")


def length_of(row: Row) -> int:
    """The tokens of a row's prompts and answers together. Those of its text are estimated."""
    return sum(prompt_length(turn) + (turn.output_tokens or estimated(turn.recorded_answer)) for turn in row.turns)


def prompt_length(turn: Turn) -> int:
    return turn.input_tokens + sum(estimated(text_of(message)) for message in turn.messages)


def estimated(text: str) -> int:
    return math.ceil(len(text.encode()) / BYTES_A_TOKEN)


def _blocks(row: Row, block_tokens: int) -> int:
    return math.ceil(row.turns[0].input_tokens / block_tokens)


def _time(row: Row) -> float:
    return row.seconds or 0.0
