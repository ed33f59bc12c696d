"""Judging whether results changed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from benchfleet.analysis.conditions import GPU_MODEL
from benchfleet.analysis.dimensions import no_such
from benchfleet.analysis.filters import named_metrics
from benchfleet.analysis.findings import Comparison, Difference, Finding, Verdict
from benchfleet.analysis.intervals import MIN_LAUNCHES, Change, change_between
from benchfleet.analysis.matching import Matcher, Pair
from benchfleet.analysis.splitting import known_keys, split, without
from benchfleet_proto.record import FINAL_STATES, JobRecord

DEFAULT_THRESHOLD = 0.02
_ROUNDING = 1e-12
"""So that a change of exactly the threshold is not beyond it."""


def compare(
    base: Iterable[JobRecord],
    new: Iterable[JobRecord],
    *,
    threshold: float = DEFAULT_THRESHOLD,
    metrics: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Comparison:
    """Cells match by their parameters and labels, but for those in `ignore`. `metrics` are names or globs."""
    base, new = list(base), list(new)
    matcher = _matcher(base + new, metrics, ignore)
    matcher.add(_ignoring(base, ignore), _ignoring(new, ignore), {})
    doubts = list(_unfinished(base + new))
    if any(what == GPU_MODEL for what, _, _ in matcher.differences):
        doubts.append("the GPU models differ")
    shared = {(job.id, job.ended_at) for job in base if job.ended_at} & {(job.id, job.ended_at) for job in new}
    return _judge(matcher, threshold, doubts, [f"{len(shared)} of the jobs are on both sides"] if shared else [])


def compare_by(
    records: Iterable[JobRecord],
    by: str,
    base: str,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    metrics: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Comparison:
    """Within one sweep: each other value of `by` (a parameter, a label or `step`) against the value `base`."""
    records = list(records)
    matcher = _matcher(records, metrics, ignore)
    baseline, others = split(_ignoring(records, ignore), by, base)
    for value, side in others.items():
        matcher.add(baseline, side, {by: value})
    return _judge(matcher, threshold, list(_unfinished(records)), [])


def _matcher(records: list[JobRecord], metrics: Sequence[str], ignore: Sequence[str]) -> Matcher:
    for key in ignore:
        if key not in known_keys(records):
            raise no_such("parameter or label", key, known_keys(records))
    return Matcher(named_metrics(metrics, records) if metrics else None)


def _ignoring(records: list[JobRecord], keys: Sequence[str]) -> list[JobRecord]:
    return without(records, keys, keys) if keys else records


def _unfinished(records: list[JobRecord]) -> Iterator[str]:
    if count := sum(record.state not in FINAL_STATES for record in records):
        yield f"{count} of the jobs have not ended"


def _judge(matcher: Matcher, threshold: float, doubts: list[str], notes: list[str]) -> Comparison:
    testable = [pair for pair in matcher.pairs if min(len(pair.base), len(pair.new)) >= MIN_LAUNCHES]
    tests = sum(pair.finding.gates for pair in testable)
    # What cannot gate must not cost the gate any power.
    judged = [_finding(pair, tests if pair.finding.gates else len(testable), threshold) for pair in matcher.pairs]
    findings = judged + matcher.gaps
    counts = Counter(finding.verdict for finding in findings if finding.gates)
    lacking: tuple[Verdict, ...] = ("missing", "unmatched", "untested")
    doubts = [f"{counts[verdict]} {verdict}" for verdict in lacking if counts[verdict]] + doubts
    if counts["changed"]:
        doubts.append(f"{counts['changed']} changed, and nothing says which way is better")
    if not tests and not doubts:
        doubts.append("nothing could be compared")
    differences = [
        Difference(what=what, base=was, new=now, cells=cells)
        for (what, was, now), cells in matcher.differences.most_common()
    ]
    return Comparison(
        findings=findings,
        differences=differences,
        threshold=threshold,
        tests=tests,
        cells=matcher.cells,
        doubts=doubts,
        notes=notes,
    )


def _finding(pair: Pair, tests: int, threshold: float) -> Finding:
    change = change_between(pair.base, pair.new, tests)
    verdict = _verdict(change, pair.finding.better, threshold)
    return replace(
        pair.finding,
        verdict=verdict,
        gates=pair.finding.gates and (verdict != "changed" or pair.is_only_evidence),
        base=change.base,
        new=change.new,
        change=change.estimate,
        low=change.low,
        high=change.high,
    )


def _verdict(change: Change, better: str | None, threshold: float) -> Verdict:
    if change.low is None:
        return "untested"
    if not change.is_significant:
        return "not_significant"
    if abs(change.estimate) <= threshold + _ROUNDING:
        return "within_threshold"
    if better is None:
        return "changed"
    return "improvement" if (change.estimate > 0) == (better == "higher") else "regression"
