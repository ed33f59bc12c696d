"""`benchfleet check` on a real cluster, with a script in the place of PyTorch. `make test-check` has the real one."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.cluster import BENCHFLEET, json_lines
from tests.support.waiting import until

STAND_IN = Path(__file__).with_name("stand_in_python.sh")


@pytest.fixture
def fleet(cluster):
    cluster.add_controller()
    for name in ("n1", "n2", "n3"):
        cluster.add_agent(name, "2")
    cluster.await_nodes("n1", "n2", "n3")
    return cluster


def flags(fleet, *faults):
    staged = fleet.folder / "staged"
    staged.mkdir(exist_ok=True)
    for old in staged.iterdir():
        old.unlink()
    for fault in faults:
        (staged / fault).touch()
    return ["check", f"--python={STAND_IN}", f"--env=STAGED={staged}"]


def check(fleet, *faults, more=()):
    """The exit status, and the verdicts of the nodes and GPUs that are not ok."""
    done = fleet.cli(*flags(fleet, *faults), "--json", *more)
    *parts, summary = json_lines(done)
    assert summary["type"] == "summary" and sum(summary["counts"].values()) == len(parts)
    return done.returncode, {
        one["name"]: one["verdict"] for one in parts if one["verdict"] != "ok" and one["type"] != "link"
    }


def out_of_use(fleet):
    nodes = fleet.client.nodes()
    gpus = [f"{node.name}:{gpu.index}" for node in nodes for gpu in node.gpus if gpu.reason]
    return [node.name for node in nodes if node.state != "ready"] + gpus


def test_only_a_fault_that_shows_twice_is_drained_and_it_stays_a_fault_until_accepted(fleet):
    assert check(fleet, "slow-once-n1", more=["--drain"]) == (0, {})
    assert check(fleet, "slow-network-n2", more=["--drain"]) == (1, {"n2": "slow"})
    assert out_of_use(fleet) == ["n2"]
    assert check(fleet, more=["--on=N2"]) == (4, {"n2": "skipped"})
    alone, slow = ["--on=n2", "--on-drained"], dict.fromkeys(["n2", "n2:0", "n2:1"], "slow")
    assert [check(fleet, "slow-n2", more=alone) for _ in range(2)] == [(1, slow)] * 2
    assert check(fleet, "slow-n2", more=[*alone, "--accept"])[0] == check(fleet, "slow-n2", more=alone)[0] == 0


def test_a_wrong_answer_is_drained_and_missing_pytorch_is_not(fleet):
    done = fleet.cli(*flags(fleet, "wrong-n1", "bare-n3"), "--drain")
    assert done.returncode == 1 and out_of_use(fleet) == ["n1:1"]
    for words in ("wrong answers, in 3 places", "No module named 'torch'", "on n3:", "--image", "--setup", "--python"):
        assert words in done.stdout.decode()
    done = fleet.cli("check", "--on=n2", "--python=/no/such/python", "--drain")
    assert done.returncode == 4 and b"--setup" in done.stdout and out_of_use(fleet) == ["n1:1"]
    setup = f"mkdir -p venv/bin && ln -s {STAND_IN} venv/bin/python3"
    assert fleet.client.check("n2,n3", setup=setup).verdict == "ok"
    assert fleet.cli("check", "--on=absent").returncode == 2


def test_a_busy_node_is_explained_and_given_up_and_an_interrupt_leaves_no_job(fleet):
    blocker = fleet.client.submit(["sleep", "1000"], on="n3").submission
    fleet.await_state(blocker, "running")
    done = fleet.cli(*flags(fleet), "--wait=1s")
    assert done.returncode == 4 and b"its job did not run: it waits for 2 GPUs on n3" in done.stdout
    with subprocess.Popen([*BENCHFLEET, f"--server={fleet.url}", *flags(fleet), "--on=n3"]) as process:
        until(lambda: fleet.client.status().jobs["queued"])
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 128 + signal.SIGTERM
    assert [job.id for job in fleet.client.jobs() if job.state in ("queued", "running")] == [blocker]


def test_results_names_the_node_that_is_slow_with_every_partner(fleet, tmp_path):
    (tmp_path / "pairs.toml").write_text(
        """command = 'case $BENCHFLEET_NODES in *n3*) echo ::metric bw 50 GB/s;; *) echo ::metric bw 99 GB/s;; esac'
        resources.each = "node_pair"
        """
    )
    assert fleet.cli("run", tmp_path / "pairs.toml").returncode == 0
    lines = [line for line in fleet.cli("results", "pairs").stdout.decode().splitlines() if "straggler" in line]
    assert len(lines) == 1 and lines[0].startswith("straggler: n3 is 49% below the other 2 in bw (50 against 99 GB/s")
