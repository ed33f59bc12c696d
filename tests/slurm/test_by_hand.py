"""Agents and local clusters that a person starts inside an allocation."""

import contextlib
import shlex
import sys

import pytest

from tests.support.cluster import BENCHFLEET, Cluster
from tests.support.waiting import until


@pytest.mark.parametrize("launcher", [[], ["srun"]])
def test_a_named_agent_keeps_to_each_allocation_and_leaves_with_it(fleet, slurm, tmp_path, launcher):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        cluster.add_controller()
        agent = [*launcher, sys.executable, "-m", "benchfleet_agent.main", f"--server={cluster.url}", "--node=mine"]
        script = shlex.join([*agent, f"--state-dir={tmp_path / 'state'}"])
        for gpus in (2, 1):
            allocation = slurm.run("sbatch", "--parsable", f"--gres=gpu:{gpus}", "--time=9", f"--wrap={script}")
            cluster.await_nodes("mine")
            (node,) = cluster.client.nodes()
            assert (node.allocation, len(node.gpus)) == (allocation, gpus) and 400 < node.seconds_left <= 540
            assert [record.state for record in cluster.client.run(["true"])] == ["succeeded"]
            slurm.run("scancel", allocation)
            until(lambda: not (cluster.client.nodes() or slurm.jobs()))


@pytest.mark.parametrize("launcher", [["salloc"], ["srun"]])
def test_a_local_cluster_runs_inside_an_allocation(fleet, slurm, launcher):
    command = [*launcher, "--gres=gpu:1", "--time=5", *BENCHFLEET, "run", "--timeout=1h", "--", "echo", "it ran"]
    assert "it ran" in slurm.run(*command)
    assert fleet.allocations() == {}
