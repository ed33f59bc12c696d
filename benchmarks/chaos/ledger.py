"""The job that writes the ledger, and the audit that holds the cluster's story against it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchfleet_proto.record import AttemptRecord, JobRecord

HALF_LINES = 1500
_SCRIPT = """
me="$BENCHFLEET_JOB_ID $BENCHFLEET_ATTEMPT"
echo "start $me" >> "$1"
seq -f "$me %g" 1 $3
sleep $2
seq -f "$me %g" $(($3 + 1)) $(($3 * 2)) >&2
echo "end $me" >> "$1"
"""


def command(ledger: Path, seconds: float) -> list[str]:
    return ["sh", "-c", _SCRIPT, "job", str(ledger), str(seconds), str(HALF_LINES)]


def whole_log(job: int, attempt: int) -> bytes:
    return "".join(f"{job} {attempt} {line}\n" for line in range(1, 2 * HALF_LINES + 1)).encode()


@dataclass
class Audit:
    """Job ids."""

    lost: list[int] = field(default_factory=list)
    """No result, a result other than success, or a success that the ledger does not show."""
    run_twice: list[int] = field(default_factory=list)
    """Started again although no node was declared lost, or made by a submit that was sent again."""
    broken_logs: list[int] = field(default_factory=list)
    duplicate_results: list[int] = field(default_factory=list)
    moved: list[int] = field(default_factory=list)
    """Started again after their node was declared lost, as is allowed."""

    @property
    def is_clean(self) -> bool:
        return not (self.lost or self.run_twice or self.broken_logs or self.duplicate_results)


def audit(acknowledged: Iterable[int], ledger: str, results: list[JobRecord], logs: Mapping[int, bytes]) -> Audit:
    starts: dict[int, list[int]] = {}
    ends = set()
    for what, number, attempt in map(str.split, ledger.splitlines()):
        if what == "start":
            starts.setdefault(int(number), []).append(int(attempt))
        else:
            ends.add((int(number), int(attempt)))
    wanted, records = sorted(acknowledged), {record.id: record for record in results}
    found = Audit(run_twice=sorted(starts.keys() - wanted))
    found.duplicate_results = [job for job, count in Counter(record.id for record in results).items() if count > 1]
    for job in wanted:
        record = records.get(job)
        if record is None or record.state != "succeeded" or (job, record.attempts[-1].number) not in ends:
            found.lost.append(job)
            continue
        excused = {attempt.number for attempt in record.attempts if _node_was_declared_lost(attempt)}
        runs = starts[job]
        if len(set(runs)) < len(runs) or set(runs) - excused != {record.attempts[-1].number}:
            found.run_twice.append(job)
        elif len(runs) > 1:
            found.moved.append(job)
        if logs.get(job) != whole_log(job, record.attempts[-1].number):
            found.broken_logs.append(job)
    return found


def _node_was_declared_lost(attempt: AttemptRecord) -> bool:
    """An agent that mislays an attempt reports `node_lost` too, which is no excuse here."""
    diagnosis = attempt.diagnosis
    return diagnosis is not None and diagnosis.category == "node_lost" and "was silent" in (diagnosis.evidence or "")
