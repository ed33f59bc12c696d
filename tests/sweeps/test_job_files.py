"""What job files promise, through a real cluster."""

import json
import os
import pty
import select
import shutil
import signal
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from benchfleet import InputError
from tests.support.cluster import BENCHFLEET
from tests.support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "convert"


def states(record):
    return [step.state for step in record.attempts[-1].steps]


def test_a_sweep_prints_its_results_and_its_failures(fleet):
    Path("table.toml").write_text("""
        command = ["sh", "-c", 'test $1 != 3 || no-such-program || exit; echo "::metric rate $1$2 t/s"', "-", "${n}", "${b_args}"]
        repeat = 2
        [matrix]
        n = [1, 2, 3]
        b = [{ name = "x", args = [0] }, { name = "y", args = [5] }]
        exclude = [{ n = [2, 3], b = "y" }]
        set = [{ where = { n = 2 }, b_args = [7] }]
    """)  # noqa: E501
    done = fleet.cli("run", "table.toml")
    assert done.returncode == 1 and b"2 failed with user_error" in done.stderr and b"[8/8]" in done.stderr
    assert b" 27 " in done.stdout and b"t/s" in done.stdout and b"\x1b" not in done.stderr
    records = fleet.client.jobs("table")
    assert [record.repeat for record in records] == [1] * 4 + [2] * 4
    assert [record.metrics[0].value for record in records if record.state == "succeeded"] == [10, 15, 27] * 2


def test_the_bar_makes_way_for_the_question_after_ctrl_c(fleet):
    ours, theirs = pty.openpty()
    command = [*BENCHFLEET, "run", f"--server={fleet.url}", "--name=barred", "--repeat=2", "--", "sleep", "60"]
    run = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    screen = bytearray()

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 65536))
        return text in screen

    try:
        until(lambda: shows(b"0/2 done, 2 running, 0 failed, 0 retried"))
        run.send_signal(signal.SIGINT)
        until(lambda: shows(b"to go on? "))
        assert b"[c]ancel" in screen and screen.endswith(b"to go on? ")
        os.write(ours, b"c\n")
        until(lambda: shows(b"2 cancelled"))
        assert run.wait(30) == 1
    finally:
        run.kill()
        run.wait()
        os.close(ours)
        os.close(theirs)


def test_a_glob_is_expanded_on_the_node(cluster, tmp_path, monkeypatch):
    for name in ("a.gguf", "deep/b.gguf", "deep/c-2.gguf"):
        Path("node/models", name).parent.mkdir(parents=True, exist_ok=True)
        Path("node/models", name).touch()
    cluster.add_controller()
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path / "node"))
        cluster.add_agent("gpu-1")
    cluster.await_nodes("gpu-1")
    job = {"command": ["test", "-f", "${m}"], "matrix": {"m": {"glob": "~/models/**/*.gguf", "exclude": "*-2.gguf"}}}
    records = cluster.client.run(job, on="GPU-*")
    found = [(record.params["m"], record.state) for record in records]
    assert found == [(f"{tmp_path}/node/models/{name}.gguf", "succeeded") for name in ("a", "deep/b")]
    with pytest.raises(InputError, match="matches nothing on the node"):
        cluster.client.preview(job | {"matrix": {"m": {"glob": "*.none"}}}, on="gpu-1")


def test_cells_that_share_a_key_share_a_node(fleet):
    job = {"command": "true", "matrix": {"n": [1, 2, 3, 4], "m": ["a", "b"]}}
    records = fleet.client.run(job, same_node=["m"], gpus=4)
    assert len({(record.params["m"], record.attempts[0].nodes[0].node) for record in records}) == 2


def test_gpus_rest_between_jobs(fleet):
    first, second = fleet.client.run(["true"], repeat=2, cooldown=0.5, gpus=4, on="n2")
    rest = datetime.fromisoformat(second.attempts[0].started_at) - datetime.fromisoformat(first.ended_at)
    assert rest.total_seconds() >= 0.49


def test_a_wrapper_gets_the_environment_and_the_files(fleet):
    Path("go.sh").write_text('echo "$BOX $A $box $BENCHFLEET_GPU_COUNT" | tee out')
    job = {"command": "sh go.sh", "wrapper": ["env", "-i", "-C", "/", "BOX=${box}"], "matrix": {"box": ["rocm"]}}
    (record,) = fleet.client.run(job, env={"A": "it's"}, files=["go.sh"], artifacts=["out"])
    assert (
        fleet.client.logs(record) == Path(fleet.client.artifacts(record)[0].file).read_bytes() == b"rocm it's rocm 1\n"
    )


def test_a_step_that_times_out_is_still_cleaned_up_after(fleet):
    steps = [
        {"command": "exit 5", "on_error": "continue"},
        {"command": "true", "when": {"n": 2}},
        {"command": "sleep 60", "timeout": 0.2},
        {"command": "true"},
        {"command": "echo clean", "always": True},
    ]
    (record,) = fleet.client.run({"steps": steps, "matrix": {"n": [1]}})
    assert states(record) == ["failed", "skipped", "stopped", "not_run", "succeeded"]
    assert record.attempts[0].diagnosis.category == "timeout" and "exit code 5" in record.warnings[0]
    assert fleet.client.logs(record, step="step5") == b"clean\n"


def test_a_check_passes_only_on_a_value_within_its_tolerance(fleet):
    steps = [{"name": "old", "command": "echo ::metric sum 100"}, {"name": "new", "command": 'echo "::metric $new"'}]
    job = {"steps": steps, "matrix": {"new": ["sum 100.5", "sum 103", "sum nan", "other 100"]}, "max_attempts": 1}
    good, *bad = fleet.client.run(job, checks=[{"metric": "sum", "step": "new", "against": "old", "rel": 0.01}])
    assert good.state == "succeeded" and {record.attempts[0].diagnosis.category for record in bad} == {"wrong_result"}
    assert all(figure in bad[0].attempts[0].diagnosis.evidence for figure in ("103", "100", " 3"))


def test_a_sum_of_more_values_than_are_kept_does_not_pass(fleet):
    job = {"command": "yes ::metric v 1 | head -3000", "checks": [{"metric": "v", "reduce": "sum", "max": 2000}]}
    (record,) = fleet.client.run(job, max_attempts=1)
    assert record.state == "failed" and "cannot be checked" in record.attempts[0].diagnosis.evidence


def test_a_server_serves_later_steps_and_its_death_is_the_cause(fleet):
    url = "http://127.0.0.1:${BENCHFLEET_PORT}/"
    serve = f'{sys.executable} -m http.server -b 127.0.0.1 $BENCHFLEET_PORT & cd "$BENCHFLEET_SCRATCH"; '
    serve += "until test -e die; do sleep 0.05; done; echo 'CUDA error: out of memory'; exit 1"
    fetch = f"import urllib.request as web; web.build_opener(web.ProxyHandler({{}})).open('{url}')"
    steps = [
        {"name": "serve", "command": serve, "background": True, "ready": url},
        {"command": [sys.executable, "-c", fetch]},
        {"command": 'touch "$BENCHFLEET_SCRATCH/die"; sleep 60', "when": {"dies": True}},
    ]
    lives, dies = fleet.client.run({"steps": steps, "matrix": {"dies": [False, True]}, "max_attempts": 1})
    assert lives.state == "succeeded"
    assert (dies.attempts[0].diagnosis.category, dies.attempts[0].diagnosis.step) == ("gpu_oom", "serve")


@pytest.mark.parametrize(
    "job",
    [
        {"command": "echo done", "metrics": {"rate": {"pattern": r"rate (\d+)"}}},
        {"command": ["printf", "| model | backend | test | t/s |\\n| --- | --- | ---: | ---: |\\n"]},
    ],
)
def test_a_result_that_never_comes_is_no_success(fleet, job):
    (record,) = fleet.client.run(job, max_attempts=1)
    assert (record.state, record.attempts[0].diagnosis.category) == ("failed", "no_result")


def test_the_conversion_example(fleet):
    records = fleet.client.run(EXAMPLE / "job.toml", set={"rows": ["2000"]})
    assert [states(record) for record in records] == [["succeeded"] * 7] * 2
    assert json.loads(Path(fleet.client.artifacts(records[0])[0].file).read_text())["rows"] == 2000

    script = shutil.copytree(EXAMPLE, Path("lossy")) / "table.py"
    script.write_text(
        script.read_text().replace("prices = read_text(source)", "prices = map(round, read_text(source))")
    )
    (record,) = fleet.client.run("lossy/job.toml", set={"rows": ["2000"], "format": ["csv"]}, max_attempts=1)
    assert record.attempts[0].diagnosis.category == "wrong_result"
