"""The verdict on one metric of one cell: whether it changed, and whether the change can be blamed on the new side."""

import dataclasses
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from benchfleet.analysis.cells import Series
from benchfleet.analysis.conditions import disturbance_codes, disturbances_of
from benchfleet.analysis.findings import FAILING, SUSPECT, Finding, Verdict
from benchfleet.analysis.intervals import MIN_LAUNCHES, ONE_SIDED_ALPHA, Block, Change, change_between
from benchfleet.analysis.matching import Pair
from benchfleet.analysis.places import Layout, Speeds
from benchfleet_proto.metric_units import Better

DEFAULT_THRESHOLD = 0.02
THRESHOLDS_TO_RULE_OUT = 5
_PASSING: tuple[Verdict, ...] = ("improvement", "within_threshold", "not_significant")
_ROUNDING = 1e-12
"""A margin for rounding, so that a change of exactly the threshold does not count as beyond it."""


def loss_to_rule_out(threshold: float) -> float:
    """The loss that a metric must rule out to pass. No test rules out 0, so a threshold of 0 uses the default."""
    return THRESHOLDS_TO_RULE_OUT * (threshold or DEFAULT_THRESHOLD)


def loss(change: float, better: Better | None) -> float:
    """A change as a loss: positive if it is worse. If neither direction is known to be better, any change is."""
    return abs(change) if better is None else -change if better == "higher" else change


def worst_loss(change: Change | Finding, better: Better | None) -> float:
    """The loss at the worse end of the confidence interval."""
    return max(loss(change.low or 0, better), loss(change.high or 0, better))


class _Result(NamedTuple):
    verdict: Verdict
    change: Change
    detail: str = ""


class Judge:
    """Judges the pairs of one comparison. It sees them all, to learn how much GPUs and nodes differ in speed."""

    def __init__(self, pairs: Sequence[Pair], threshold: float) -> None:
        self._threshold = threshold
        testable = [pair for pair in pairs if min(len(pair.base.values), len(pair.new.values)) >= MIN_LAUNCHES]
        self.tests = sum(pair.finding.gates for pair in testable)
        self._all_tests = len(testable)
        self._fleets: dict[Hashable, _Fleet] = {}
        for pair in pairs:
            self._fleets.setdefault(_fleet_key(pair), _Fleet()).series += [pair.base, pair.new]

    def finding(self, pair: Pair) -> Finding:
        # What cannot gate must not cost the gate any power.
        tests = self.tests if pair.finding.gates else self._all_tests
        test = _Test(pair, pair.new, tests, self._threshold, self._fleets[_fleet_key(pair)])
        result = test.result()
        verdict, change, detail = (result.verdict in _PASSING and test.hidden_by_the_median()) or result
        return replace(
            pair.finding,
            verdict=verdict,
            base=change.base,
            new=change.new,
            change=change.estimate,
            low=change.low,
            high=change.high,
            detail="; ".join(filter(None, [pair.finding.detail, detail])),
        )


@dataclass
class _Fleet:
    """The series of one metric on one kind of hardware, from every cell."""

    series: list[Series] = field(default_factory=list)

    @cached_property
    def speeds(self) -> Speeds:
        return Speeds(self.series)


def _fleet_key(pair: Pair) -> Hashable:
    return pair.finding.metric, pair.finding.step, pair.finding.hardware


@dataclass(frozen=True)
class _Test:
    pair: Pair
    new: Series
    """The launches under test: the pair's new side, or a subset of it."""
    tests: int
    threshold: float
    fleet: _Fleet

    def result(self) -> _Result:
        result = self._allowing_for_places()
        if result.verdict == "regression" and self.pair.unlike:
            return _Result("confounded", result.change, f"the {self.pair.unlike} could explain it")
        if result.verdict in ("regression", "undecided") and not self.pair.unlike:
            return self._allowing_for_disturbances(result)
        return result

    def hidden_by_the_median(self) -> _Result | None:
        """Look for a large loss in one of several unlabelled rows that each launch prints, which the median hides."""
        base, new = self.pair.base, self.new
        count = len(base.positions)
        is_regular = all(len(one.values) == len(side.values) for side in (base, new) for one in side.positions)
        if self.pair.role == "detail" or count != len(new.positions) or not is_regular:
            return None
        losses = []
        for at, (before, after) in enumerate(zip(base.positions, new.positions, strict=True), start=1):
            if self._is_large(change_between(before.values, after.values, 1, ())):
                pair = dataclasses.replace(self.pair, base=before, new=after)
                result = _Test(pair, after, self.tests * count, self.threshold, self.fleet).result()
                if result.verdict in (*FAILING, *SUSPECT):
                    detail = f"in row {at} of the {count} that each launch prints; label the rows if they are cases"
                    losses.append(result._replace(detail="; ".join(filter(None, [detail, result.detail]))))
        return max(losses, key=lambda one: loss(one.change.estimate, self.pair.finding.better), default=None)

    def _allowing_for_disturbances(self, result: _Result) -> _Result:
        """Blame disturbances for a regression, unless the undisturbed launches show it too."""
        codes = _new_disturbances(self.pair.base, self.new)
        if not codes:
            return result
        calm = self.new.only(lambda launch: set(codes).isdisjoint(disturbance_codes(launch)))
        if calm.values:
            alone = _Test(self.pair, calm, self.tests, self.threshold, self.fleet)._allowing_for_places()
            if result.verdict == "regression" and (alone.verdict == "regression" or self._are_all_worse(calm, alone)):
                return result
            if alone.verdict == "regression":
                return alone._replace(detail=f"without the launches that had {', '.join(codes)}")
        verdict: Verdict = "confounded" if result.verdict == "regression" else "undecided"
        return _Result(verdict, result.change, f"{', '.join(codes)} could explain it")

    def _are_all_worse(self, calm: Series, alone: _Result) -> bool:
        """Whether every undisturbed launch is worse than all of the baseline. This works with too few for a test."""
        better = self.pair.finding.better
        best, worst = min(loss(v, better) for v in calm.values), max(loss(v, better) for v in self.pair.base.values)
        return alone.verdict != "confounded" and best > worst and self._is_worse(alone.change)

    def _allowing_for_places(self) -> _Result:
        """Test within the GPUs or nodes that both sides ran on. A regression too large for them to explain stands."""
        overall = self._tested()
        if overall.verdict == "untested" or not self.pair.place_matters:
            return overall
        layout = Layout(self.pair.base, self.new)
        if not layout.matters:
            return overall
        inside = self._inside_shared_places(layout)
        if inside and inside.verdict in ("regression", "confounded"):
            return overall if inside.verdict == "confounded" and self._outweighs(layout, overall) else inside
        if self._outweighs(layout, overall):
            return overall
        if overall.verdict == "regression" and (inside is None or self._is_worse(inside.change)):
            return _confounded(overall, layout)
        if inside and inside.verdict in _PASSING and not layout.is_all_shared and self._is_large(overall.change):
            detail = f"the launches on {layout.noun} that only one side ran on show a large loss"
            return _Result("confounded" if overall.verdict == "regression" else "undecided", overall.change, detail)
        # The shared places may hold too few launches to bound a loss that all the launches do bound.
        is_vague = inside is not None and inside.verdict == "undecided" and not self._is_large(inside.change)
        return overall if inside is None or (is_vague and overall.verdict in _PASSING) else inside

    def _inside_shared_places(self, layout: Layout) -> _Result | None:
        if not (blocks := layout.blocks()):
            return None
        result = self._tested(blocks)
        if layout.shares_gpus:
            detail = f"measured on the {layout.noun} that both sides ran on"
            return result._replace(detail=detail) if layout.imbalance() else result
        if result.verdict == "regression":
            is_blamed = self._exceeds(self.fleet.speeds.spread_inside_nodes(layout.places), blocks)
            return result if is_blamed else _confounded(result, layout)
        return result

    def _outweighs(self, layout: Layout, overall: _Result) -> bool:
        """Whether the result is a regression larger than differences between the GPUs or nodes could cause."""
        if overall.verdict != "regression":
            return False
        return self._exceeds(layout.imbalance() * self.fleet.speeds.spread(layout.places))

    def _tested(self, blocks: Sequence[Block] = ()) -> _Result:
        change = change_between(self.pair.base.values, self.new.values, self.tests, blocks)
        better = self.pair.finding.better
        if change.low is None:
            return _Result("untested", change)
        if not change.is_significant:
            return _Result("undecided" if self._may_hide_a_loss(change, blocks) else "not_significant", change)
        if abs(change.estimate) <= self.threshold + _ROUNDING:
            return _Result("within_threshold", change)
        if better is None:
            return _Result("changed", change)
        return _Result("regression" if self._is_worse(change) else "improvement", change)

    def _may_hide_a_loss(self, change: Change, blocks: Sequence[Block]) -> bool:
        if self.pair.role == "detail" or (self.pair.role == "aside" and not self._is_large(change)):
            return False
        limit, better = loss_to_rule_out(self.threshold) + _ROUNDING, self.pair.finding.better
        # Its own bounds are the narrower, so they are needed only if the interval does not settle it.
        return worst_loss(change, better) > limit and worst_loss(self._own_bounds(blocks), better) > limit

    def _exceeds(self, explained: float, blocks: Sequence[Block] = ()) -> bool:
        """Whether a regression remains after a loss of `explained` is put down to the hardware."""
        own, better = self._own_bounds(blocks), self.pair.finding.better
        least = min(loss(own.low or 0, better), loss(own.high or 0, better))
        return least > explained and loss(own.estimate, better) > explained + self.threshold + _ROUNDING

    def _own_bounds(self, blocks: Sequence[Block]) -> Change:
        return change_between(self.pair.base.values, self.new.values, 1, blocks, ONE_SIDED_ALPHA)

    def _is_worse(self, change: Change) -> bool:
        return loss(change.estimate, self.pair.finding.better) > self.threshold + _ROUNDING

    def _is_large(self, change: Change) -> bool:
        return loss(change.estimate, self.pair.finding.better) > loss_to_rule_out(self.threshold)


def _confounded(result: _Result, layout: Layout) -> _Result:
    where = "partly different" if layout.shares_gpus else "different"
    return _Result("confounded", result.change, f"the sides ran on {where} {layout.noun}")


def _new_disturbances(base: Series, new: Series) -> list[str]:
    """The disturbances that the new side had more often. One that most of the baseline had is normal for the host."""
    before, after = disturbances_of(base.records), disturbances_of(new.records)
    shares = {code: before[code] / len(base.records) for code in after}
    return [code for code, share in shares.items() if share <= 0.5 and after[code] / len(new.records) > share]
