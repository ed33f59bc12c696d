"""Looking a workload over before anything is sent: its rows are checked, described and given a digest."""

import hashlib
from array import array
from collections.abc import Iterable, Iterator

import msgspec

from benchfleet.endpoint.datasets.dataset import BLOCK_SIZES, Dataset, length_of
from benchfleet.endpoint.datasets.rows import Row
from benchfleet.endpoint.plan import Plan
from benchfleet.text.wording import counted
from benchfleet_proto.units import MIB, format_duration

DIGEST_DIGITS = 12
# This much of a dataset is surveyed even if a run needs less, so that the digest does not depend on the levels.
SURVEYED_ROWS = 50_000
SURVEYED_BYTES = 16 * MIB
MAX_ROWS_KEPT = 1000

_encode = msgspec.json.Encoder(order="sorted").encode


class Survey:
    """The digest covers what is asked of the server. It leaves out the seed, the load, and how a file was saved."""

    def __init__(self, plan: Plan) -> None:
        self.dataset = Dataset(plan.dataset, plan) if plan.dataset else None
        self.all_rows: list[Row] = []
        """The whole dataset, if it is so small that reading it again for each lap would be a waste."""
        self._plan = plan
        self._timetable: tuple[float, list[Row]] = 0, []
        self._lengths = array("q")
        self._is_whole = True
        asked = [plan.api, plan.turns, plan.prefix_tokens, plan.prefixes, plan.extra_body]
        self._digest = hashlib.sha256(_encode(asked))
        if not self.dataset:
            self._digest.update(_encode([plan.isl, plan.std, plan.osl]))
        else:
            self._digest.update(_encode(self.dataset.block_tokens))
            # Within --duration, the fastest level has the most rows. A search may never get that far.
            speed = plan.levels[0 if plan.find_max else -1]
            self._read(self.timetable(speed) if plan.pace == "speed" else self.dataset.rows())
        self.digest = self._digest.hexdigest()[:DIGEST_DIGITS]

    def timetable(self, speed: float) -> list[Row]:
        """The rows that a replay at this speed sends."""
        assert self.dataset
        if (seconds := self._plan.load(speed).seconds * speed) != self._timetable[0]:
            self._timetable = seconds, self.dataset.timetable(seconds)
        return self._timetable[1]

    def notes(self) -> Iterator[str]:
        plan, dataset = self._plan, self.dataset
        if not dataset:
            return
        rows = "over " * (not self._is_whole) + counted(len(self._lengths), "row")
        if plan.pace == "speed":
            rows += f" in {format_duration(round(self._timetable[1][-1].seconds or 0, 3))}"
        blocks = f", with {dataset.block_tokens} tokens for each hash id" * (dataset.block_tokens != BLOCK_SIZES[0])
        yield f"{dataset.path.name} holds {dataset.kind}{blocks}: {rows} to use"
        if dataset.left_out:
            yield f"rows that are left out: {dataset.why_left_out}"
        if unused := ["--isl"] * plan.is_isl_given + ["--osl"] * (plan.is_osl_given and dataset.is_trace):
            yield f"the dataset gives the lengths, in place of {' and '.join(unused)}"

    def too_long_for(self, context: int) -> str | None:
        """A warning, if the server's context cannot hold some rows."""
        if count := sum(length + self._plan.prefix_tokens > context for length in self._lengths):
            return (
                f"{count} of {len(self._lengths)} rows are longer than the server's context of {context} tokens, and "
                "will fail or stop short; raise its context, or leave them out with --max-length"
            )
        return None

    def _read(self, rows: Iterable[Row]) -> None:
        plan, size = self._plan, 0
        is_replay = plan.pace == "speed"
        needed = (
            0 if plan.duration or plan.find_max else sum(plan.load(at).requests + plan.warmup for at in plan.levels)
        )
        for row in rows:
            if needed <= 0 and not is_replay and (len(self._lengths) >= SURVEYED_ROWS or size >= SURVEYED_BYTES):
                self._is_whole = False
                break
            data = _encode([row.turns, row.hash_ids, row.tools, row.seconds if is_replay else None])
            self._digest.update(data)
            self._lengths.append(length_of(row))
            needed, size = needed - len(row.turns), size + len(data)
            if len(self.all_rows) < MAX_ROWS_KEPT and size < SURVEYED_BYTES:
                self.all_rows.append(row)
        if len(self.all_rows) < len(self._lengths) or not self._is_whole:
            self.all_rows = []
