"""Nodes that freeze, are cut off, reboot, or share a name."""

import subprocess
import time

from tests.support.cluster import AGENT
from tests.support.gated import GatedJob
from tests.support.waiting import until

NODE_TIMEOUT = 4


def test_jobs_move_off_silent_nodes_and_stale_attempts_change_nothing(cluster, proxy):
    cluster.add_controller(f"--node-timeout={NODE_TIMEOUT}s")
    frozen = cluster.add_agent("frozen", "pcie-4", "--slots=2")
    cluster.add_agent("cut-off", "pcie-4", "--slots=2", server=proxy.url)
    cluster.await_nodes("frozen", "cut-off")
    jobs = [GatedJob(cluster).started() for _ in range(4)]
    jobs.sort(key=lambda job: job.starts[0][0])
    ending, running = jobs[::2], jobs[1::2]
    cluster.add_agent("sound")
    cluster.await_nodes("sound")

    silent_since = time.monotonic()
    frozen.freeze()
    proxy.partition()
    for job in ending:
        job.end(attempt=1)
    until(lambda: any(len(job.starts) > 1 for job in jobs))
    assert time.monotonic() - silent_since > NODE_TIMEOUT * 3 / 4, "a beat may be a sixth of the timeout old"
    assert [job.started(2).starts[1][0] for job in jobs] == ["sound"] * 4
    assert [cluster.node(name).state for name in ("frozen", "cut-off")] == ["lost", "lost"]
    # One of each kind has its result before its node returns.
    before = [job.succeeds(starts=2) for job in ending[:1]]
    running[0].end(attempt=2)
    before += cluster.client.wait(running[0].id, timeout=30)

    frozen.thaw()
    proxy.heal()
    until(lambda: not any(job.is_alive(start=0) for job in running))
    for agent in cluster.agents[:2]:
        until(lambda agent=agent: not list(agent.state_dir.rglob("*.record")))
    assert [cluster.client.show(job.id).state for job in (ending[1], running[1])] == ["running", "running"]
    assert [cluster.client.show(record.id) for record in before] == before
    for job in jobs:
        lost, _ = job.succeeds(starts=2).attempts
        assert (lost.diagnosis.category, lost.free) == ("node_lost", True)
    assert {(node.state, gpu.state) for node in cluster.client.nodes() for gpu in node.gpus} == {("ready", "free")}


def test_a_second_agent_of_one_name_is_refused_and_a_rebooted_one_is_not(cluster):
    cluster.add_controller("--node-timeout=10m")
    agent = cluster.add_agent("n1")
    cluster.await_nodes("n1")
    undisturbed, rebooted = GatedJob(cluster).started(), GatedJob(cluster).started()

    twin = cluster.add_agent("n1")
    assert twin.process.wait(30) == 2
    assert "already runs as 'n1'; give this one another --node" in twin.log
    undisturbed.succeeds()

    # A reboot ends every process, and changes the boot id, which counts like the state folder's own.
    agent.kill()
    subprocess.run([*AGENT, f"--state-dir={agent.state_dir}", "--stop-jobs"], check=True)
    (agent.state_dir / "id").write_text("afterthereboot")
    agent.start()
    lost, _ = rebooted.started(2).succeeds(starts=2).attempts
    assert lost.diagnosis.category == "node_lost" and "rebooted" in lost.diagnosis.evidence
