"""Agents that leave, with real processes. Slurm is only its variables here; tests/slurm has the real one."""

import contextlib
import os
import signal

import pytest

from tests.support.cluster import Cluster
from tests.support.waiting import DEADLINE_SECONDS, until

ONCE_SLOW = """
if [ "$BENCHFLEET_ATTEMPT" = 1 ]; then trap '{on_signal}' TERM; echo $$ > {pid_file}; sleep 600 & wait; fi
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("leaving"))) as cluster:
        cluster.add_controller()
        yield cluster


@pytest.fixture
def in_allocation(monkeypatch, tmp_path):
    """The variables of a batch job, and an `scontrol` that cannot reach Slurm."""
    (tmp_path / "scontrol").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "17")


def join(fleet, name, *flags):
    agent = fleet.add_agent(name, "pcie-4", *flags)
    fleet.await_nodes(name)
    return agent


def start_slow_job(fleet, folder, on_signal="exit 143"):
    """Returns the job and its process. Its second attempt succeeds at once."""
    pid_file = folder / "pid"
    job = fleet.client.submit({"command": ONCE_SLOW.format(on_signal=on_signal, pid_file=pid_file), "max_attempts": 1})
    return job.submission, int(until(lambda: pid_file.exists() and pid_file.read_text()))


def assert_moves_at_no_cost(fleet, job):
    assert fleet.client.nodes() == []
    heir = join(fleet, "heir")
    first, _ = fleet.await_state(job, "succeeded").attempts
    assert (first.free, first.decision.code, first.diagnosis.category) == (True, "node_left", "node_lost")
    assert fleet.client.forget("heir").was_heard
    assert heir.process.wait(DEADLINE_SECONDS) == 2 and "heir was removed by tester" in heir.log


def test_an_idle_agent_leaves_after_its_jobs(fleet):
    job = fleet.client.submit({"command": "sleep 1"}).submission
    agent = fleet.add_agent("idler", "single", "--idle-exit=0.5s")
    assert agent.process.wait(DEADLINE_SECONDS) == 0
    assert fleet.client.nodes() == []
    assert (record := fleet.client.show(job)).state == "succeeded" and len(record.attempts) == 1


def test_at_its_time_an_agent_cuts_off_its_job_and_it_never_takes_one_that_is_too_long(fleet, tmp_path):
    agent = join(fleet, "brief", "--until=6s")
    too_long = fleet.client.submit({"command": "true", "timeout": "1h"}).submission
    assert "brief leaves in" in fleet.client.show(too_long).reason.text
    job, _ = start_slow_job(fleet, tmp_path)
    assert agent.process.wait(DEADLINE_SECONDS) == 0
    assert not fleet.client.show(too_long).attempts
    fleet.client.cancel(too_long)
    assert_moves_at_no_cost(fleet, job)


@pytest.mark.parametrize("on_signal", ["exit 143", "exit 0"])
def test_a_job_that_is_signalled_before_its_agent_moves(fleet, in_allocation, tmp_path, on_signal):
    agent = join(fleet, "batch")
    job, pid = start_slow_job(fleet, tmp_path, f"kill -TERM {agent.process.pid}; {on_signal}")
    until(lambda: fleet.node("batch").jobs)
    os.kill(pid, signal.SIGTERM)
    assert agent.process.wait(DEADLINE_SECONDS) == 0
    assert_moves_at_no_cost(fleet, job)


def test_a_job_that_has_ended_of_the_signal_before_its_agent_gets_it_moves(fleet, in_allocation, tmp_path):
    agent = join(fleet, "batch")
    job, pid = start_slow_job(fleet, tmp_path)
    os.kill(pid, signal.SIGTERM)
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    assert agent.kill(signal.SIGTERM) == 0
    assert_moves_at_no_cost(fleet, job)


def test_no_job_outlives_an_agent_that_is_killed_in_an_allocation(fleet, in_allocation, tmp_path):
    agent = join(fleet, "batch")
    job, pid = start_slow_job(fleet, tmp_path)
    agent.kill()
    until(lambda: not os.path.exists(f"/proc/{pid}"))
    assert fleet.client.forget("batch").moved == [job]
    assert_moves_at_no_cost(fleet, job)


def test_an_agent_keeps_to_its_allocations_gpus_and_cpus(fleet, in_allocation, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "1,3")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    monkeypatch.setenv("SLURM_PROCID", "0")
    agent = join(fleet, "batch")
    node = fleet.node("batch")
    assert ([gpu.index for gpu in node.gpus], node.allocation) == ([1, 3], "17")
    done = fleet.cli("run", "--", "sh", "-c", 'echo "$(nproc) CPU, rank ${SLURM_PROCID-unset}"')
    assert b"1 CPU, rank unset" in done.stdout
    assert agent.kill(signal.SIGTERM) == 0 and fleet.client.nodes() == []


def test_an_agent_asks_slurm_for_its_time_and_for_gpus_that_no_variable_names(
    fleet, in_allocation, monkeypatch, tmp_path
):
    answer = "JobId=17 JobState=RUNNING RunTime=01:00:00 TimeLimit=1-01:00:00 Nodes=n CPU_IDs=0 GRES=gpu:a:2(IDX:2-3)"
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho '{answer}'\n")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    agent = join(fleet, "batch")
    node = fleet.node("batch")
    assert [gpu.index for gpu in node.gpus] == [2, 3] and 86_000 < node.seconds_left <= 86_400
    assert agent.kill(signal.SIGTERM) == 0
