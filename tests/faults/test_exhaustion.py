"""Disks, the log stream and memory run out."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from benchfleet.bus import jetstream
from benchfleet_proto import subjects
from benchfleet_proto.errors import BenchfleetError
from benchfleet_proto.units import MIB
from tests.support.broker import Broker
from tests.support.gated import GatedJob, on_bus
from tests.support.waiting import until


@pytest.fixture
def small_disk(tmp_path):
    """A real file system of 64 MiB, reached through the process whose mount namespace holds it."""
    point = tmp_path / "disk"
    point.mkdir()
    script = f"mount -t tmpfs -o size=64m none {point} && echo mounted && exec cat"
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script], stdin=-1, stdout=-1) as holder:
        if not holder.stdout.readline():
            pytest.skip("no mount namespaces here")
        yield Path(f"/proc/{holder.pid}/root{point}")


def noise(size):
    """A command whose output does not pack."""
    return f"base32 /dev/urandom | head -c {size}"


def fill(disk):
    filler = disk / "filler"
    with filler.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space left"):
        while True:
            file.write(bytes(MIB))
    return filler


def log_bytes(cluster):
    return on_bus(cluster.url, lambda bus: jetstream.stream_info(bus, subjects.LOGS_STREAM)).state.bytes


def test_the_brokers_disk_fills(small_disk, cluster_on, tmp_path):
    broker = Broker(tmp_path / "broker")
    broker.store = small_disk / "store"
    cluster = cluster_on(broker)
    controller = cluster.add_controller("--node-timeout=5s")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    earlier = GatedJob(cluster)
    earlier.succeeds()
    ends, goes_on = GatedJob(cluster).started(), GatedJob(cluster).started()

    filler = fill(small_disk)
    ends.end()
    controller.await_event("interrupted", timeout=60)
    filler.unlink()
    # After a failed write, a stream of 2.9.10 hangs until the server is killed.
    broker.kill()
    broker.start()
    for job in (ends, goes_on, earlier):
        job.succeeds()


def test_the_brokers_storage_limit_is_reached(cluster_on, tmp_path):
    broker = Broker(tmp_path / "broker", "jetstream { max_file_store: 8MB }")
    cluster = cluster_on(broker)
    controller = cluster.add_controller("--node-timeout=5s")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    job = GatedJob(cluster).started()

    async def crowd(bus):
        await jetstream.call(bus, "STREAM.CREATE.OTHER", {"name": "OTHER", "subjects": ["other"]})
        with pytest.raises(jetstream.JetStreamError):
            for _ in range(100):
                await jetstream.append(bus, "other", bytes(MIB // 2), {})

    on_bus(cluster.url, crowd)
    until(lambda: "the broker's storage is full; raise its max_file_store" in controller.log)
    job.end()
    on_bus(cluster.url, lambda bus: jetstream.call(bus, "STREAM.DELETE.OTHER"))
    job.succeeds()


def test_a_node_with_a_full_disk_takes_no_jobs_and_its_failures_move(small_disk, cluster):
    cluster.add_controller()
    cluster.add_agent("full", state_dir=small_disk / "agent")
    cluster.await_nodes("full")
    script = f"[ $BENCHFLEET_NODE = roomy ] || cat /dev/zero > {small_disk}/filler"
    receipt = cluster.client.submit(["sh", "-c", script])
    until(lambda: cluster.node("full").state == "unhealthy")
    cluster.add_agent("roomy")
    (record,) = cluster.client.wait(receipt, timeout=60)
    first, second = record.attempts
    assert (record.state, first.diagnosis.category, second.nodes[0].node) == ("succeeded", "disk_full", "roomy")
    (small_disk / "filler").unlink()
    until(lambda: cluster.node("full").state == "ready")
    GatedJob(cluster, on="full").succeeds()


def test_a_flood_evicts_no_other_log_and_no_result(cluster):
    controller = cluster.add_controller("--log-storage=8MiB")
    cluster.add_agent("n1", "pcie-4", "--max-log-size=24MiB")
    cluster.add_agent("capped", "pcie-4", "--max-log-size=64KiB")
    cluster.await_nodes("n1", "capped")

    (record,) = cluster.client.run(["seq", "3000000"], on="capped")
    head, marker, tail = cluster.client.logs(record.id).partition(b" bytes left out here: the log is over its cap]\n")
    assert marker and head.startswith(b"1\n2\n") and tail.endswith(b"2999999\n3000000\n")
    assert len(head + tail) < 66_000 and "left out" in record.warnings[0]

    unread, beside = GatedJob(cluster, on="n1"), GatedJob(cluster, on="n1")
    unread.end()
    script = f"{noise(40 * MIB)}; echo; echo 'CUDA out of memory.'; exit 1"
    flood = cluster.client.submit(["sh", "-c", script], on="n1", max_attempts=1)
    controller.await_event("logs_purged")
    assert beside.succeeds().warnings == []
    (record,) = cluster.client.wait(flood, timeout=90)
    assert record.attempts[0].diagnosis.category == "gpu_oom", "the controller read it to the end"
    with pytest.raises(BenchfleetError, match="are not stored"):
        cluster.client.logs(record.id)
    unread.succeeds()
    assert len(cluster.stored_results()) == 4


def test_a_log_counts_by_the_room_that_it_takes_once_packed(cluster):
    cluster.add_controller("--log-storage=8MiB")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    (record,) = cluster.client.run(["sh", "-c", f"yes 'all is well' | head -c {24 * MIB}"])
    assert log_bytes(cluster) < 4 * MIB
    pieces = list(cluster.client.iter_logs(record))
    assert b"".join(pieces) == b"all is well\n" * (2 * MIB)
    assert max(map(len, pieces)) < 2 * MIB


def test_failures_logs_outlast_successes_and_a_flood(cluster):
    cluster.add_controller("--log-storage=8MiB")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    (small,), (large,) = (
        cluster.client.run(["sh", "-c", f"{noise(size)}; exit 1"], max_attempts=1) for size in (66, MIB)
    )
    cluster.client.run(["sh", "-c", noise(MIB)], repeat=8)
    cluster.client.run(["sh", "-c", noise(12 * MIB)])
    assert (len(cluster.client.logs(small.id)), len(cluster.client.logs(large.id))) == (66, MIB)


def test_the_oldest_logs_make_room_but_not_for_a_large_one(cluster):
    controller = cluster.add_controller("--log-storage=8MiB")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    running = GatedJob(cluster).started()
    ordinary = ["sh", "-c", noise(229_000)]
    old = cluster.client.run(ordinary, repeat=14)
    (large,) = cluster.client.run(["sh", "-c", noise(3_400_000)])
    # The next controller has to find out for itself which log is large.
    controller.kill()
    controller.start()
    cluster.await_nodes("n1")
    cluster.client.run(ordinary, repeat=6)
    until(lambda: log_bytes(cluster) < 6 * MIB)
    with pytest.raises(BenchfleetError, match="are not stored"):
        cluster.client.logs(large.id)
    assert {len(cluster.client.logs(record.id)) for record in old} == {229_000}

    new = cluster.client.run(ordinary, repeat=30)
    with pytest.raises(BenchfleetError, match="purged when their room ran out"):
        cluster.client.logs(old[0].id)
    assert len(cluster.client.logs(new[-1].id)) == 229_000
    assert not any(record.warnings for record in new)
    running.succeeds()
    assert len(cluster.stored_results()) == 52


def test_a_log_stream_without_room_does_not_hold_back_a_result(cluster):
    cluster.add_controller("--node-timeout=10s")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")

    async def shrink(bus):
        config = (await jetstream.stream_info(bus, subjects.LOGS_STREAM)).config
        await jetstream.call(bus, f"STREAM.UPDATE.{subjects.LOGS_STREAM}", config | {"max_bytes": 1000})

    on_bus(cluster.url, shrink)
    (record,) = cluster.client.wait(cluster.client.submit(["seq", "10000"]), timeout=45)
    assert record.state == "succeeded" and "the broker did not store the last" in " ".join(record.warnings)


def test_the_kernel_would_pick_the_job_and_the_node_goes_on(cluster):
    """Memory is not really exhausted, which would hit the whole machine. The kernel's own ranking picks the victim."""
    cluster.add_controller()
    agent = cluster.add_agent("n1")
    cluster.await_nodes("n1")
    job = GatedJob(cluster, max_attempts=1).started()
    pid = int(job.starts[0][1])
    keeper = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
    scores = {each: int(Path(f"/proc/{each}/oom_score").read_text()) for each in (agent.process.pid, keeper, pid)}
    assert scores[pid] > max(scores[keeper], scores[agent.process.pid])
    os.kill(pid, signal.SIGKILL)
    (record,) = cluster.client.wait(job.id, timeout=30)
    assert (record.state, record.attempts[0].diagnosis.category) == ("failed", "host_oom")
    GatedJob(cluster).succeeds()
