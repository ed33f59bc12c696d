"""Judging whether results changed."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from benchfleet.analysis.differences import WORKLOAD
from benchfleet.analysis.dimensions import no_such
from benchfleet.analysis.filters import named_metrics
from benchfleet.analysis.findings import LACKING, Comparison, Difference, Finding
from benchfleet.analysis.matching import Matcher
from benchfleet.analysis.splitting import known_keys, split, without, without_labels
from benchfleet.analysis.verdicts import DEFAULT_THRESHOLD, Judge
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import FINAL_STATES, JobRecord


def compare(
    base: Iterable[JobRecord],
    new: Iterable[JobRecord],
    *,
    threshold: float = DEFAULT_THRESHOLD,
    metrics: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Comparison:
    """Compare `new` with `base`, matching parameters and labels not in `ignore`. `metrics` are names or globs."""
    base, new = list(base), list(new)
    matcher = _matcher(base + new, metrics, ignore)
    if ignore:
        base, new = without_labels([without(side, ignore, ()) for side in (base, new)], ignore)
    was, now = _benchmarks_in(base), _benchmarks_in(new)
    if len(was) == len(now) == 1 and was != now:  # as with sweeps, names count only where a side has several
        base, new = without_labels([base, new], ["benchmark"])
    matcher.add(base, new, {})
    return _judge(matcher, threshold, base + new, matcher.shared_launches())


def _benchmarks_in(records: list[JobRecord]) -> set[str]:
    """A key for each --benchmark-name that these jobs gave to `benchfleet endpoint`."""
    return {key for record in records for key in record.environment if key.startswith(f"{WORKLOAD}.")}


def compare_by(
    records: Iterable[JobRecord],
    by: str,
    base: str,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    metrics: Sequence[str] = (),
    ignore: Sequence[str] = (),
) -> Comparison:
    """Compare, within one sweep, each other value of `by` (a parameter, a label or `step`) with the value `base`."""
    if by in ignore:
        raise InputError(f"{by} is what --by compares, so --ignore cannot leave it out")
    records = list(records)
    matcher = _matcher(records, metrics, ignore, by)
    baseline, others = split(without(records, ignore, ()) if ignore else records, by, base)
    for value, side in others.items():
        before, after = without_labels([baseline, side], ignore) if ignore else (baseline, side)
        matcher.add(before, after, {by: value})
    return _judge(matcher, threshold, records)


def _matcher(records: list[JobRecord], metrics: Sequence[str], ignore: Sequence[str], by: str | None = None) -> Matcher:
    for key in ignore:
        if key not in known_keys(records):
            raise no_such("parameter or label", key, known_keys(records))
    return Matcher(named_metrics(metrics, records) if metrics else None, by)


def _judge(matcher: Matcher, threshold: float, records: list[JobRecord], shared: int = 0) -> Comparison:
    """Turn the matched pairs into a comparison. `shared` is how many launches are on both sides."""
    judge = Judge(matcher.pairs, threshold)
    findings = [*map(judge.finding, matcher.pairs), *matcher.gaps]
    differing = {what for what, _, _ in matcher.differences}
    doubts = list(_doubts_in(findings))
    if unfinished := sum(record.state not in FINAL_STATES for record in records):
        doubts.append(f"{unfinished} of the jobs have not ended")
    doubts += ["the sides share jobs"] if shared else []
    note = f"{shared} of the jobs {'are' if shared > 1 else 'is'} on both sides, and a job cannot differ from itself"
    doubts += [f"the {what}s differ" for what in matcher.confounders if what in differing]
    if not judge.tests and not doubts:
        doubts.append("nothing could be compared")
    differences = [
        Difference(what=what, base=was, new=now, cells=cells)
        for (what, was, now), cells in matcher.differences.most_common()
    ]
    return Comparison(
        findings=findings,
        differences=differences,
        threshold=threshold,
        tests=judge.tests,
        cells=matcher.cells,
        doubts=doubts,
        notes=[note] if shared else [],
    )


def _doubts_in(findings: list[Finding]) -> Iterator[str]:
    counts = Counter(finding.verdict for finding in findings if finding.gates)
    if counts["confounded"]:
        yield f"{counts['confounded']} worse, which the hardware or a disturbance could explain"
    if counts["changed"]:
        yield f"{counts['changed']} changed, and nothing says which way is better"
    yield from (f"{counts[verdict]} {verdict}" for verdict in LACKING if counts[verdict])
