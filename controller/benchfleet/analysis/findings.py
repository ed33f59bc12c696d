"""What a comparison finds. These are also the lines of `compare --json`."""

from typing import Literal

from msgspec import Struct

from benchfleet_proto.spec import Params

Verdict = Literal[
    "regression",
    "newly_failing",
    "missing",
    "unmatched",
    "untested",
    "changed",
    "improvement",
    "still_failing",
    "within_threshold",
    "not_significant",
]
"""In the order of how much a reader needs to see them."""


class Finding(Struct, frozen=True, kw_only=True, tag="finding"):
    """About one metric of a cell, or with no `metric` about the whole cell."""

    verdict: Verdict
    gates: bool = True
    """It counts towards the exit status."""
    name: str
    params: Params
    hardware: str = ""
    metric: str | None = None
    step: str | None = None
    labels: dict[str, str] = {}
    unit: str = ""
    better: Literal["higher", "lower"] | None = None
    base: float | None = None
    """The geometric mean of the launches, or the plain mean unless all are positive."""
    new: float | None = None
    base_n: int = 0
    new_n: int = 0
    change: float | None = None
    """-0.05 is 5% less than the baseline. From a baseline of 0 it is infinite, which JSON gives as null."""
    low: float | None = None
    high: float | None = None
    differs: list[str] = []
    """The `what` of each `Difference` in this cell."""
    detail: str = ""


class Difference(Struct, frozen=True, kw_only=True, tag="difference"):
    """Something other than the result that is not the same on both sides."""

    what: str
    base: str
    new: str
    cells: int


class Comparison(Struct, frozen=True, kw_only=True):
    findings: list[Finding]
    differences: list[Difference]
    threshold: float
    tests: int
    """How many tests the intervals are corrected for."""
    cells: int
    """How many cells were found on both sides."""
    doubts: list[str]
    """Why it cannot pass, even with no regression."""
    notes: list[str] = []

    @property
    def outcome(self) -> Literal["passed", "failed", "inconclusive"]:
        if any(found.gates and found.verdict in ("regression", "newly_failing") for found in self.findings):
            return "failed"
        return "inconclusive" if self.doubts else "passed"
