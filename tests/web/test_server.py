"""Who the dashboard answers, and how it shares the cluster's answers."""

import asyncio
from functools import partial

import pytest
from aiohttp import web

from benchfleet.plumbing.listening import listening
from benchfleet.web import selections
from benchfleet.web.cluster import DashboardClient
from benchfleet.web.logs import CONTEXT_LINES, MAX_LINE_CHARACTERS, TAIL_LINES, Excerpt
from benchfleet.web.readings import Readings
from benchfleet_proto.errors import UnreachableError
from tests.support.cluster import json_lines
from tests.support.waiting import until
from tests.web.serving import fetch


@pytest.mark.parametrize("path", ["/", "/app.js", "/data/overview", "/nothing"])
@pytest.mark.parametrize("query", ["", "?token=", "?token=wrong", "?token=%C3%A9%FF"])
def test_nothing_is_served_without_the_token(dashboard, path, query):
    status, _, text = fetch(dashboard.port, path + query)
    assert (status, dashboard.token in text) == (403, False)


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:9000", 200), ("127.0.0.1", 200), ("example.test", 403), ("localhost.example.test", 403), ("", 403)],
)
def test_the_host_header_must_name_the_loopback(dashboard, host, status):
    assert fetch(dashboard.port, f"/?token={dashboard.token}", Host=host)[0] == status


def test_it_is_read_only_and_keeps_its_token_to_itself(dashboard):
    assert dashboard.link.startswith("http://127.0.0.1:")
    assert fetch(dashboard.port, f"/data/overview?token={dashboard.token}", "POST")[0] == 405
    headers = fetch(dashboard.port, f"/?token={dashboard.token}")[1]
    assert (headers["Referrer-Policy"], headers["Set-Cookie"]) == ("no-referrer", None)
    assert "default-src 'none'" in headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    ("source", "query", "problem"),
    [
        ("job", {"id": "999999"}, "there is no job 999999"),
        ("job", {"id": "x"}, "id must be a whole number"),
        ("sweep", {"id": "999999"}, "there is no submission @999999"),
        ("node", {"name": "absent"}, "there is no node 'absent'"),
        ("history", {"name": "absent"}, "nothing was submitted under the name 'absent'"),
    ],
)
def test_a_bad_address_names_its_fault(dashboard, source, query, problem):
    assert problem in until(lambda: dashboard.ask(source, **query)["problem"])


def test_a_long_sweep_is_read_a_page_at_a_time(shown, dashboard):
    sweep = shown.client.submit(["true"], name="long", gpus=64, repeat=250)
    shown.client.cancel(sweep)
    last = dashboard.value("sweep", id=sweep.submission, page=3)
    assert (last["pages"], [job["id"] for job in last["jobs"]]) == (3, list(sweep.ids[200:]))


def test_an_open_tab_forgets_what_is_deleted(shown, dashboard):
    first, second = shown.client.run(["sh", "-c", "echo $((6000 + 66))th; exit 1"], name="leaky", repeat=2)

    def seen(source, **query):
        dashboard.ask("overview")
        return dashboard.ask(source, **query)

    until(lambda: "6066th" in str(dashboard.value("job", id=first.id)["log"]))
    assert dashboard.value("sweep", id=first.submission)["failures"][0]["failed"] == 2
    shown.client.delete(first, logs_only=True)
    until(lambda: "6066th" not in str(seen("job", id=first.id)["value"]["log"]), timeout=10)
    shown.client.delete(second)
    until(lambda: seen("sweep", id=first.submission)["value"]["failures"][0]["failed"] == 1, timeout=10)
    shown.client.delete(first)
    assert "has been deleted" in until(lambda: seen("job", id=first.id)["problem"])
    assert seen("job", id=first.id)["value"] is None


def test_a_port_that_is_taken_is_named(shown, dashboard):
    done = shown.cli("dashboard", "--port", dashboard.port)
    assert (done.returncode, done.stdout) == (2, b"")
    assert f"port {dashboard.port}: Address already in use; see --port".encode() in done.stderr


async def test_tabs_share_one_question_and_keep_the_last_answer_through_a_failure():
    readings, questions = Readings(), []

    async def ask():
        questions.append(None)
        await asyncio.sleep(0)
        if len(questions) > 1:
            raise UnreachableError("away")
        return 7

    answers = await asyncio.gather(*(readings.read("key", ask, fresh_seconds=0) for _ in range(50)))
    assert (len(questions), {bytes(answer.value) for answer in answers}) == (1, {b"7"})
    while not (answer := await readings.read("key", ask)).problem:
        await asyncio.sleep(0)
    assert (bytes(answer.value), answer.problem) == (b"7", "away")


@pytest.mark.parametrize("piece", [1, 7, 10**6])
def test_an_excerpt_has_the_evidence_and_the_end_however_the_log_is_cut(piece):
    log = b"ok\r\n" * 99 + b"1%\r\x1b[31mGPU Hang\x1b[0m\r2%\n" + b"ok\n" * 2000 + b"x" * 5000 + b"\n10%\r20%"
    excerpt = Excerpt(100, "GPU Hang")
    for start in range(0, len(log), piece):
        excerpt.add(log[start : start + piece])
    lines = excerpt.lines()
    assert [line.number for line in lines] == [
        *range(100 - CONTEXT_LINES, 101 + CONTEXT_LINES),
        *range(2102 - TAIL_LINES, 2103),
    ]
    assert [line for line in lines if line.is_evidence] == [(100, "GPU Hang", True)]
    assert [line.text for line in (lines[0], *lines[-2:])] == ["ok", "x" * MAX_LINE_CHARACTERS + "…", "20%"]


def test_a_malformed_request_gets_400_and_no_traceback(caplog):
    async def ask():
        async with listening(web.Application(), "127.0.0.1", 0, "--port") as port:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write("GET /?token=é HTTP/1.1\r\n\r\n".encode())
            answer = await reader.read()
            writer.close()
            return answer

    assert b" 400 " in asyncio.run(ask())
    assert not caplog.records


def test_history_has_one_scale_and_counts_retries_with_their_sweep(shown, dashboard):
    old, new = (shown.client.run(["echo", f"::metric t {t}"], name="scales")[0].id for t in ("900 us", "1.2 ms"))
    retry = old
    for _ in range(2):
        (retry,) = (record.id for record in shown.client.wait(shown.client.retry(retry)))
    (chart,) = dashboard.value("history", name="scales")["charts"]
    nights = [(night["submission"], night["value"], night["launches"]) for night in chart["series"]["nights"]]
    assert (chart["series"]["unit"], nights) == ("us", [(old, 900, 3), (new, 1200, 1)])


def test_history_lists_the_changes_that_the_command_does(shown, dashboard):
    for small, large in [(1000, 100)] * 4 + [(990, 90)] * 3:
        shown.client.run({"command": f"echo ::metric small {small} t/s; echo ::metric large {large} t/s"}, name="both")
    for query, flags, metrics in [({}, [], ["large", "small"]), ({"threshold": 5}, ["--threshold=5%"], ["large"])]:
        *printed, _ = json_lines(shown.cli("history", "both", "--json", *flags))
        listed = [move["change"] for move in dashboard.value("history", name="both", **query)["moves"]]
        assert [change["metric"] for change in listed] == [change["metric"] for change in printed] == metrics


def test_a_failure_that_a_retry_mended_is_no_longer_listed_as_failed(shown, dashboard, tmp_path):
    job = {"command": f"[ -e {tmp_path}/${{n}} ] || no-such-program", "matrix": {"n": [1, 2]}}
    mended, broken = (record.id for record in shown.client.run(job, name="mended", max_attempts=1))
    (tmp_path / "1").touch()
    shown.client.wait(shown.client.retry(mended))
    page = dashboard.value("sweep", select="mended", state="failed")
    assert [job["id"] for job in page["jobs"]] == [broken] == page["sweep"]["first_failures"]
    assert {state: count for state, count in page["counts"].items() if count} == dict.fromkeys(
        ("succeeded", "failed", "retried"), 1
    )
    assert [(found["jobs"], found["failed"]) for found in page["failures"]] == [(2, 1)]


def test_unfinished_jobs_are_filtered_by_state(shown, dashboard):
    sweep = shown.client.submit(["sleep", "600"], name="halves", gpus=4, repeat=3)
    try:
        shown.await_state(sweep.ids[1], "running")
        for state, jobs in (("running", sweep.ids[:2]), ("queued", sweep.ids[2:])):
            ask = partial(dashboard.value, "sweep", id=sweep.submission, state=state)
            until(lambda ask=ask, jobs=jobs: [job["id"] for job in ask()["jobs"]] == list(jobs))
    finally:
        shown.client.cancel(sweep)
        shown.client.wait(sweep)


async def test_a_large_sweep_is_counted_over_several_answers_and_says_where_it_stops(shown, monkeypatch):
    monkeypatch.setattr(selections, "MAX_JOBS_AT_ONCE", 4)
    monkeypatch.setattr(selections, "MAX_JOBS", 6)
    async with DashboardClient(shown.url, owner="tester") as client:
        await client.cancel(await client.submit(["true"], name="large", gpus=64, repeat=9))
        reader, seen = selections.Selections(client), []
        for _ in range(3):
            selection = await reader.read("large")
            seen.append((selection.counts["cancelled"], selection.notes[0].partition("first ")[2]))
    assert seen == [(4, "4 finished jobs so far."), (6, "6 finished jobs."), (6, "6 finished jobs.")]


@pytest.mark.parametrize("piece", [1, 10**6])
def test_evidence_with_no_line_number_is_found_by_its_text(piece):
    log, excerpt = b"ok\n" * 99 + b"a.c: \x1b[31merror\x1b[0m: bad\n" * 2 + b"ok\n" * 600, Excerpt(None, "error: bad")
    for start in range(0, len(log), piece):
        excerpt.add(log[start : start + piece])
    lines = excerpt.lines()
    assert (lines[0].number, [line.number for line in lines if line.is_evidence]) == (100 - CONTEXT_LINES, [100])
