"""The chaos benchmark runs, and its audit can fail."""

import subprocess
import sys
from pathlib import Path

from benchfleet_proto.record import AttemptRecord, Diagnosis, JobRecord
from benchmarks.chaos.ledger import Audit, audit, whole_log
from tests.support.broker import nats_server_path


def result(job, *losses, state="succeeded"):
    diagnoses = [*(Diagnosis(category="node_lost", action="retry_elsewhere", evidence=why) for why in losses), None]
    attempts = [
        AttemptRecord(number=number, token="t", nodes=[], started_at="", diagnosis=diagnosis)
        for number, diagnosis in enumerate(diagnoses, 1)
    ]
    return JobRecord(id=job, submission=1, name="n", owner="o", state=state, attempts=attempts)


def test_the_audit_finds_each_kind_of_damage():
    runs = {1: [1], 2: [1], 3: [1], 5: [1, 1], 6: [1, 2], 7: [1, 2], 8: [1], 9: [1], 10: [1]}
    ledger = "".join(f"start {job} {number}\nend {job} {number}\n" for job in runs for number in runs[job])
    results = [result(job) for job in (1, 4, 5, 8, 9, 9)]
    results += [result(3, state="failed"), result(6, "its keeper died"), result(7, "n1 was silent for 3s")]
    logs = {job: whole_log(job, numbers[-1]) for job, numbers in runs.items()} | {8: whole_log(8, 1)[:-1]}
    assert audit(range(1, 10), ledger, results, logs) == Audit(
        lost=[2, 3, 4], run_twice=[10, 5, 6], broken_logs=[8], duplicate_results=[9], moved=[7]
    )


def test_a_small_storm_does_no_damage():
    command = [sys.executable, "-m", "benchmarks.chaos", "--jobs=60", "--faults=6", "--nodes=2"]
    done = subprocess.run(
        [*command, f"--nats-server={nats_server_path()}"], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "60 jobs under 6 faults" in done.stdout
