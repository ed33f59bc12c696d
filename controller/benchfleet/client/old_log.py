"""The record of a job of which only the log is left."""

from pathlib import Path

from msgspec.structs import replace

from benchfleet.diagnosis import RuleBook
from benchfleet.logfiles import read_log
from benchfleet.metrics import MetricReader
from benchfleet_proto import subjects
from benchfleet_proto.record import AttemptRecord, Diagnosis, JobRecord, NodeShare, Reason, StepRecord, timestamp
from benchfleet_proto.spec import Params

STEP = "main"


def judge_log(path: Path, params: Params, token: str, book: RuleBook) -> JobRecord:
    """The controller fills in the id, the name and the owner. A log has no exit code, so a success needs results."""
    scanner, reader, size = book.scanner(), MetricReader(), 0
    for chunk in read_log(path):
        scanner.feed(chunk)
        reader.feed(chunk)
        size += len(chunk)
    reading = reader.finish()
    warnings, fault = list(reading.warnings), reading.fault
    diagnosis: Diagnosis | None = None
    found = book.diagnose([scanner], None)[0]
    if found.category != "none" and reading.metrics and not fault and book.diagnose([scanner], 0)[0].category == "none":
        warnings.append(f"the log holds results, and also shows {found.category}: {found.evidence}")
    elif found.category != "none":
        diagnosis = found
    elif fault:
        diagnosis = _named(book, fault.category, fault.rule, fault.evidence)
    elif not reading.metrics:
        diagnosis = _named(book, "no_result", "import.no_result", "the log shows neither a result nor a failure")
    reason = None
    if diagnosis and diagnosis.action == "fail":
        reason = Reason("permanent", f"running it again cannot help against {diagnosis.category}")
    elif diagnosis:
        reason = Reason("imported", f"its log shows {diagnosis.category}, so --resume runs its cell again")
    written = timestamp(path.stat().st_mtime)
    attempt = AttemptRecord(
        number=1,
        token=token,
        nodes=[NodeShare(node=subjects.IMPORTED_NODE)],
        started_at=written,
        ended_at=written,
        diagnosis=diagnosis and replace(diagnosis, rank=0, step=STEP),
        steps=[StepRecord(name=STEP, state="failed" if diagnosis else "succeeded", log_bytes=size)],
        placement=Reason("imported", f"it was imported from {path}"),
        decision=reason,
    )
    return JobRecord(
        id=0,
        submission=0,
        name="",
        owner="",
        state="failed" if diagnosis else "succeeded",
        params=params,
        step_names=[STEP],
        ended_at=written,
        reason=reason,
        attempts=[attempt],
        metrics=[replace(metric, step=STEP, partial=bool(diagnosis)) for metric in reading.metrics],
        warnings=warnings,
        environment=dict(reading.environment),
        imported_from=str(path),
    )


def _named(book: RuleBook, category: str, rule: str, evidence: str) -> Diagnosis:
    action, advice = book.action(category), book.advice(category)
    return Diagnosis(
        category=category, action=action, rule=rule, evidence=evidence, signals={category: 1}, advice=advice
    )
