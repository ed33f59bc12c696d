import pytest
from msgspec.structs import replace

from benchfleet.jobfile import load_job
from benchfleet.scheduler import submissions
from benchfleet_proto.record import Reason
from benchfleet_proto.spec import Origin, Precision
from tests.support.bench import Bench

HOT = [Reason("thermal_throttling", "GPU 0 throttled")]


def submit(bench, **fields):
    spec = replace(load_job({"command": "true", "matrix": {"cell": ["steady", "noisy"]}}), **fields)
    bench.core.submit(submissions.draft(bench.core.context, "key", spec, Origin(owner="ann")))
    bench.flush()


@pytest.mark.parametrize("restart", [None, "journal", "snapshot"])
def test_a_cell_is_repeated_only_until_it_is_precise(restart):
    bench = Bench(a="single")
    submit(bench, repeat=8, precision=Precision(least=3, half_width=0.02))
    while bench.running:
        job = bench.record(bench.running[0])
        noise = {"steady": 0.1, "noisy": 20}[job.params["cell"]]
        bench.end(job.id, detail=str(100 + noise * (-1) ** job.repeat))
        if restart:
            bench.restart(from_snapshot=restart == "snapshot")
            bench.beat("a")
    cells = [record.params["cell"] for record in bench.state.results.items]
    assert (cells.count("steady"), cells.count("noisy"), bench.state.submissions) == (3, 8, {})


def test_a_cell_that_fails_is_not_repeated_further():
    bench = Bench(a="single")
    submit(bench, repeat=8, precision=Precision(least=2, half_width=0.02))
    while bench.running:
        bench.end(bench.running[0], "user_error")
    assert len(bench.state.results.items) == 4


def test_a_disturbed_run_is_repeated_on_request_and_the_last_one_stands():
    bench = Bench(a="pcie-4")
    submit(bench, on_disturbed="repeat", matrix=None)
    for _ in range(3):
        bench.end(1, disturbances=HOT)
        bench.wait(5)
    record = bench.record(1)
    assert [attempt.decision and attempt.decision.code for attempt in record.attempts] == [
        "disturbed",
        "disturbed",
        None,
    ]
    assert (record.state, record.attempts[-1].disturbances) == ("succeeded", HOT)
