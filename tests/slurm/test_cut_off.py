"""However Slurm ends an allocation, its job runs again elsewhere, though it has one attempt and exits with 0."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.waiting import until

ONCE_SLOW = """
echo $SLURM_TASK_PID > script
if [ "$BENCHFLEET_ATTEMPT" = 1 ]; then trap 'exit 0' TERM; echo $$ > pid; sleep 600 & wait; fi
"""


def cancel(slurm, allocation):
    slurm.run("scancel", allocation)


def preempt(slurm, allocation):
    slurm.run("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")


def signal_only_the_script(slurm, allocation):
    slurm.run("scancel", "--batch", "--signal=USR1", allocation)


def kill(slurm, allocation):
    """As when the grace after SIGTERM is over. Slurm knows only the script's group, and the keeper is not in it."""
    os.killpg(int(Path("script").read_text()), signal.SIGKILL)


def let_the_time_run_out(slurm, allocation):
    pass


@pytest.mark.timeout(240)
@pytest.mark.parametrize(
    ("slurm", "end"),
    [
        *(("pgid", end) for end in (cancel, signal_only_the_script, kill)),
        *(("linuxproc", end) for end in (cancel, preempt, let_the_time_run_out)),
    ],
    indirect=["slurm"],
)
def test_a_job_that_is_cut_off_moves_at_no_cost(fleet, slurm, end, tmp_path):
    (first,) = fleet.lines("add", "--slurm", "--gres=gpu:1 --time=1")
    (job,) = fleet.lines("submit", "--gpus", 1, "--max-attempts", 1, "--", "sh", "-c", ONCE_SLOW)
    pid = int(until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
    end(slurm, first["allocation"])
    until(lambda: not slurm.jobs() and not os.path.exists(f"/proc/{pid}"), 100)
    if end is kill:
        until(lambda: not fleet.allocations(), 60)
    assert fleet.allocations() == {}
    (second,) = fleet.lines("add", "--slurm", "--gres=gpu:1")
    fleet("wait", job["submission"])
    (record,) = fleet.lines("show", job["submission"])
    assert [attempt["nodes"][0]["node"] for attempt in record["attempts"]] == [first["node"], second["node"]]
    assert record["attempts"][0]["decision"]["code"] == "node_left"


def test_an_allocation_that_slurm_queues_again_comes_back_as_the_same_node(fleet, slurm, tmp_path):
    (added,) = fleet.lines("add", "--slurm", "--gres=gpu:1")
    (job,) = fleet.lines("submit", "--gpus", 1, "--max-attempts", 1, "--", "sh", "-c", ONCE_SLOW)
    until((tmp_path / "pid").exists)
    slurm.run("scontrol", "requeue", added["allocation"])
    until(lambda: slurm.jobs() == {added["allocation"]: "PENDING"})
    assert fleet.allocations() == {}
    slurm.run("scontrol", "update", f"JobId={added['allocation']}", "StartTime=now")
    fleet("wait", job["submission"])
    assert list(fleet.allocations()) == [added["node"]]


def test_down_gives_running_and_pending_allocations_back(fleet, slurm, tmp_path):
    fleet("add", "--slurm", "--gres=gpu:4", "--count", 2)
    (job,) = fleet.lines("submit", "--gpus", 1, "--max-attempts", 1, "--", "sh", "-c", ONCE_SLOW)
    until((tmp_path / "pid").exists)
    said = fleet("down").stdout
    assert slurm.jobs() == {} and "cancelled 2 Slurm allocations" in said and "added hosts" not in said
    fleet("up")
    assert fleet.allocations() == {}
    fleet("add", "--slurm", "--gres=gpu:1")
    fleet("wait", job["submission"])
