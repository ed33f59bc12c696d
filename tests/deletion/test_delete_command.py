"""What `delete` takes, what it leaves, and what the other commands make of it."""

import json
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from benchfleet import InputError
from benchfleet.text import ranges
from tests.deletion.test_for_good import holders
from tests.support.cluster import json_lines


def asked(fleet, *arguments, meanwhile=lambda process: None, answer=b"y\n"):
    """Run `delete` on a terminal. Returns its exit status, and what it showed before it asked."""
    ours, its = pty.openpty()
    process = subprocess.Popen(fleet.command("delete", *arguments), stdin=its, stderr=subprocess.PIPE)
    with process, open(ours, "wb", 0) as keyboard, open(its):
        shown = b""
        while not shown.endswith(b"[y/N] "):
            shown += (more := os.read(process.stderr.fileno(), 4096))
            assert more, shown
        meanwhile(process)
        keyboard.write(answer)
        shown += process.stderr.read()
    return process.returncode, shown.decode()


def job_files(fleet, name):
    return [one.id for one in fleet.stored_specs() if one.spec.name == name]


def test_it_asks_first_and_deletes_only_what_it_showed(fleet):
    first = fleet.client.run(["echo", "hello"], name="asked", repeat=2)
    done = fleet.cli("delete", "asked")
    assert done.returncode == 2 and b"asked, of tester: 2 jobs" in done.stderr and b"say --yes" in done.stderr
    assert asked(fleet, "asked", answer=b"\n")[0] == 1
    status, shown = asked(fleet, "asked", meanwhile=lambda process: process.send_signal(signal.SIGINT), answer=b"")
    assert status == 130 and "Traceback" not in shown
    assert len(fleet.client.jobs("asked")) == 2
    later = []

    def submit_more(_):
        later.extend(fleet.client.wait(fleet.client.retry(first[0])) + fleet.client.run(["true"], name="asked"))

    assert asked(fleet, "asked", meanwhile=submit_more)[0] == 0
    assert fleet.client.jobs(f"{first[0].id}-{later[-1].id}") == later
    assert fleet.client.wait(f"@{first[0].id}") == later[:1]


def test_unfinished_jobs_are_refused(fleet):
    (ended,) = fleet.client.run(["true"])
    waiting = fleet.client.submit(["true"], gpus=99)
    done = fleet.cli("delete", f"{ended.id}-{waiting.submission}", "--yes")
    assert done.returncode == 2 and f"job {waiting.submission} has not ended".encode() in done.stderr
    assert fleet.client.show(ended) == ended
    fleet.client.cancel(waiting)
    assert fleet.client.delete(ended, waiting).count == 2
    for command in ("show", "logs", "wait", "retry", "artifacts", "why"):
        done = fleet.cli(command, ended.id)
        assert done.returncode == 2 and b"has been deleted" in done.stderr, command
    assert fleet.client.delete(ended).is_empty
    with pytest.raises(InputError, match="there is no job"):
        fleet.client.delete(10**9)


def test_logs_only_keeps_the_record(fleet):
    Path("word").write_text("quillwort")
    script = f"cat {Path('word').absolute()} | tee out left; echo; echo ::metric rate 5 t/s"
    (record,) = fleet.client.run({"command": script, "artifacts": ["out"], "workdir": "${BENCHFLEET_SCRATCH}"})
    (plan,) = json_lines(fleet.cli("delete", record.id, "--logs-only", "--yes", "--json"))
    assert (plan["count"], plan["artifacts"], plan["kept_folders"], plan["job_files"]) == (1, 1, 1, 0)
    assert fleet.client.show(record) == record and holders(fleet.folder, "quillwort") == []
    assert b"deleted" in fleet.cli("logs", record.id).stderr
    assert fleet.client.delete(record, logs_only=True).is_empty
    assert fleet.client.delete(record).job_files == 1


def test_part_of_a_sweep_can_be_retried_and_resumed(fleet):
    job = {"name": "part", "command": "echo ::metric rate $n t/s", "matrix": {"n": [1, 2, 3]}}
    one, two, three = fleet.client.run(job)
    plan = fleet.client.delete(two)
    assert plan.job_files == 0 and f"the job file of @{one.id} stays" in plan.notes[0]
    assert fleet.client.wait("part") == [one, three]
    assert fleet.client.retry("part").count == 0
    assert len(fleet.client.history("part").series) >= 2
    assert fleet.client.submit(job, resume=True).count == 1
    assert [record.params["n"] for record in fleet.client.wait("part")] == [1, 3, 2]
    assert fleet.client.submit(job, resume=True).count == 0
    assert fleet.client.delete("part").count == 3
    assert job_files(fleet, "part") == []


def test_a_job_file_stays_until_its_last_retry_goes(fleet):
    (first,) = fleet.client.run(["false"], name="chain", max_attempts=1)
    second, third = (fleet.client.wait(fleet.client.retry("chain"))[0] for _ in range(2))
    fleet.client.delete(first, second)
    assert fleet.client.wait("chain") == [third]
    (fourth,) = fleet.client.wait(fleet.client.retry("chain"))
    fleet.client.delete(fourth)
    assert fleet.client.wait("chain") == [third]
    assert fleet.client.delete(third).job_files == 3 and job_files(fleet, "chain") == []


def test_a_name_is_not_deleted_twice(fleet):
    earlier, _ = (fleet.client.run(["true"], name="nightly") for _ in range(2))
    assert f"@{earlier[0].id}" in fleet.client.delete("nightly").notes[0]
    assert fleet.client.delete("nightly").is_empty and fleet.client.jobs("nightly") == earlier
    fleet.client.run(["true"], name="nightly")
    assert fleet.client.delete("nightly").count == 1


def test_what_other_jobs_share_goes_with_the_last_of_them(fleet):
    Path("shared").write_text("bladderwort")
    job = {"command": "true", "files": ["shared"], "setup": "echo sundew | tr a-z A-Z", "resources": {"on": "n1"}}
    first, second = (fleet.client.run(job, name=name)[0] for name in ("sharer-1", "sharer-2"))
    fleet.client.delete(first)
    assert fleet.client.logs(second, step="setup") == b"SUNDEW\n"
    assert any("FILES" in path for path in holders(fleet.folder, "bladderwort"))
    fleet.client.delete(second)
    assert holders(fleet.folder, "bladderwort") == holders(fleet.folder, "SUNDEW") == []
    assert fleet.client.run(job)[0].state == "succeeded"


def test_an_experiment_goes_whole(fleet):
    job = {"name": "tuned", "command": "echo ::metric rate $n t/s", "matrix": {"n": [1, 2]}}
    fleet.client.tune(job, metric="rate", budget=3)
    launches = fleet.client.jobs("tuned")
    with pytest.raises(InputError, match="rests on all its launches"):
        fleet.client.delete(launches[0])
    assert fleet.client.delete(launches).count == len(launches) and job_files(fleet, "tuned") == []


def test_a_deleted_import_can_be_imported_again(fleet):
    Path("logs").mkdir()
    Path("logs/a.log").write_text("::metric rate 5 t/s\n")
    for _ in range(2):
        fleet.client.import_logs("logs", name="brought", pattern="{model}.log")
        assert fleet.client.logs("brought") == b"::metric rate 5 t/s\n"
        assert fleet.client.delete("brought").count == 1
    assert job_files(fleet, "brought") == []


def test_subscribers_hear_of_it(fleet):
    (record,) = fleet.client.run(["true"], name="heard")
    with subprocess.Popen(fleet.command("events", "--json"), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as events:
        try:
            events.stderr.readline()
            fleet.client.delete(record)
            event = next(one for one in map(json.loads, events.stdout) if one["event"] == "jobs.deleted")
        finally:
            events.kill()
    assert (event["jobs"], event["count"], event["logs_only"]) == ([[record.id, record.id]], 1, False)


def test_ranges_are_cut_like_sets():
    for left in range(2**6):
        for right in range(2**6):
            ours, theirs = ({bit for bit in range(6) if bits >> bit & 1} for bits in (left, right))
            both = ranges.ranges_of(ours), ranges.ranges_of(theirs)
            assert ranges.minus(*both) == ranges.ranges_of(ours - theirs)
            assert ranges.common(*both) == ranges.ranges_of(ours & theirs)
