"""`benchfleet endpoint` as a job's command, on a real cluster."""

import sys

import pytest

from benchfleet.analysis import compare
from benchfleet.endpoint.output.as_jobs import read_as_jobs
from tests.support.records import repeats


def test_headers_are_masked_and_compare_notices_another_workload(cluster, server):
    cluster.add_controller()
    cluster.add_agent("n1")
    server.fault = {1: 500}.get
    flags = f"--benchmark-name a --endpoint-url {server.url} --concurrency 1 --requests 3 --osl 2 --no-plots".split()
    headers = ["--header", "X-Team: hush-hush", "--header", "X-Id: hsh"]
    command = [sys.executable, "-m", "benchfleet", "endpoint", *flags, *headers, "--isl", "${isl}"]
    short, long = cluster.client.run({"command": command, "matrix": {"isl": [8, 9]}, "max_parallel": 1})
    assert (short.state, server.headers[-1]["X-Team"]) == ("succeeded", "hush-hush")
    shown = [cluster.cli(*words.split()) for words in (f"show {short.id} --json", f"logs {short.id}")]
    seen = b"".join(done.stdout + done.stderr for done in shown)
    assert (b"http_500" in seen, b"hush" in seen, b"hsh" in seen) == (True, False, False)
    [listed] = [one for one in compare([short], [long], ignore=["isl"]).differences if one.what == "workload"]
    assert (listed.base, listed.new) == (short.environment["workload.a"], long.environment["workload.a"])


def test_a_job_and_its_results_folder_give_the_same_metrics(cluster, server, results):
    cluster.add_controller()
    cluster.add_agent("n1")
    flags = f"--benchmark-name a --endpoint-url {server.url} --concurrency 1,2 --isl 9 --osl 2 --no-plots".split()
    command = [sys.executable, "-m", "benchfleet", "endpoint", *flags, "--output-dir", str(results)]
    [job], [folder] = cluster.client.run({"command": command}), read_as_jobs(results)
    printed = [(one.name, one.labels, pytest.approx(one.value, rel=1e-6)) for one in job.metrics if one.is_own]
    assert [(one.name, one.labels, one.value) for one in folder.metrics] == printed
    assert folder.environment == {"workload.a": job.environment["workload.a"]}


def test_another_workload_is_no_pass_and_no_regression():
    base = repeats(environment={"workload.a": "1", "workload.b": "2"})
    assert compare(base, repeats(environment={"workload.a": "1", "workload.b": "2"})).outcome == "passed"
    assert compare(base, repeats()).outcome == "passed"
    swapped = {"workload.a": "1", "workload.b": "3"}
    assert compare(base, repeats(environment=swapped)).doubts == ["the workloads differ"]
    assert "confounded" in {found.verdict for found in compare(base, repeats(0.5, environment=swapped)).findings}
