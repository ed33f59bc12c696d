"""`pause`, `change`, `usage` and `--notify` on real processes, through a killed controller."""

import http.server
import json
import signal
import threading
from datetime import datetime

import pytest

from benchfleet import Client
from tests.support.cluster import json_lines
from tests.support.waiting import until


@pytest.fixture
def hook(tmp_path):
    """Its URL, and the messages that it has taken. It refuses them while the file `down` is there."""
    got = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_down = (tmp_path / "down").exists()
            got.extend([] if is_down else [message])
            self.send_response(503 if is_down else 200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/hunter2", got
        server.shutdown()


def counts(message):
    return tuple(message.get(key) for key in ("submission", "succeeded", "failed", "cancelled", "reused", "sweep"))


def test_a_sweep_is_paused_changed_and_announced_across_a_restart(cluster, hook, tmp_path):
    url, got = hook
    controller = cluster.add_controller(f"--notify={url}", "--max-gpus-per-owner=3")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    client, gate = cluster.client, tmp_path / "gate"
    script = f"until [ -e {gate} ]; do sleep 0.05; done; [ $n != 2 ] || [ -e {gate}.2 ] || exit 127"
    job = {"name": "nightly", "command": script, "matrix": {"n": [1, 2, 3, 4, 5, 6]}, "max_attempts": 1}
    client.submit(job)
    assert client.show(4).reason.code == "owner_cap"
    assert client.pause("nightly").running == 3
    gate.touch()
    client.wait("1-3")
    assert cluster.cli("change", "@1", "--max-parallel=1", "--priority=2").returncode == 0
    controller.kill()
    controller.start()
    cluster.await_nodes("n1")
    assert b"paused by tester" in cluster.cli("why", 4).stdout and len(cluster.stored_results()) == 3
    client.cancel(6)
    assert cluster.cli("unpause", "@1").stdout == b"jobs 4-5  unpaused\n"
    records = client.wait("nightly")
    assert records[3].ended_at <= records[4].attempts[0].started_at
    assert {record.submission_size for record in records} == {6}

    (tmp_path / "gate.2").touch()
    client.wait(client.retry("nightly"))
    client.run(job, resume=True)  # The first four ran before a file that they name was there.
    client.run(job, resume=True)
    until(lambda: len(got) == 4)
    assert list(map(counts, got[:2])) == [(1, 4, 1, 1, None, None), (7, 2, 0, 0, None, 1)]
    assert list(map(counts, got[2:])) == [(9, 6, 0, 0, 2, None), (13, 6, 0, 0, 6, None)]
    assert "hunter2" not in controller.log


def test_what_a_killed_controller_had_not_posted_is_posted_once_by_the_next(cluster, hook, tmp_path):
    url, got = hook
    (tmp_path / "down").touch()
    controller = cluster.add_controller(f"--notify={url}")
    cluster.client.cancel(cluster.client.submit(["true"]))
    controller.await_event("notify_delayed")
    controller.kill()
    (tmp_path / "down").unlink()
    controller.start()
    until(lambda: got)
    controller.kill(signal.SIGTERM)
    controller.start()
    cluster.client.cancel(cluster.client.submit(["true"]))
    until(lambda: len(got) > 1)
    assert [message["submission"] for message in got] == [1, 2]


def test_an_experiment_is_paused_as_a_whole_and_announced_once(cluster, hook):
    url, got = hook
    cluster.add_controller(f"--notify={url}")
    cluster.add_agent("n1", "single", "--start-drained")
    cluster.await_nodes("n1")
    client, answers = cluster.client, []
    job = {"name": "pair", "command": "echo ::metric speed $n t/s", "matrix": {"n": [1, 2]}}
    driver = threading.Thread(target=lambda: answers.append(client.ab(job, budget=4)), daemon=True)
    driver.start()
    until(client.jobs)
    assert client.pause("pair").experiments == [1]
    client.resume("n1")
    client.unpause(2)
    client.wait("2-3")
    until(lambda: [record.reason and record.reason.code for record in client.jobs()][2:] == ["paused"] * 2)
    client.unpause("pair")
    until(lambda: answers and got)
    client.ab(job, budget=4, resume=True)
    client.run(["true"])
    until(lambda: len(got) > 1)
    assert list(map(counts, got)) == [(1, 4, 0, 0, None, None), (6, 1, 0, 0, None, None)]
    assert client.pause("pair").experiments == []


def test_usage_adds_up_the_records(fleet):
    with Client(fleet.url, owner="counted") as client:
        records = client.run(["sleep", "0.2"], name="gang", nodes=2, gpus=2)
        records += client.run(["sh", "-c", "sleep 0.1; exit 1"], name="gang", gpus=3, max_attempts=1)
    spans = [[datetime.fromisoformat(at) for at in (one.attempts[0].started_at, one.ended_at)] for one in records]
    good, bad = ((end - start).total_seconds() / 3600 for start, end in spans)
    (line,) = (line for line in json_lines(fleet.cli("usage", "--json", "--since=1h")) if line["owner"] == "counted")
    hours = {"gpu_hours": pytest.approx(4 * good + 3 * bad, 1e-4), "lost_gpu_hours": pytest.approx(3 * bad, 1e-4)}
    assert line == {"owner": "counted", "jobs": 2, "attempts": 2, "failed_attempts": 1} | hours


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["change", "1"], b"say what to change"),
        (["change", "1", "--max-parallel=0"], b"use `pause`"),
        (["usage", "--since=soon"], b"is not a time"),
    ],
)
def test_bad_input_names_its_cause(fleet, arguments, cause):
    done = fleet.cli(*arguments)
    assert done.returncode == 2 and cause in done.stderr
