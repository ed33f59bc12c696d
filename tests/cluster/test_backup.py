"""`backup` and `restore`, between real brokers."""

import contextlib
import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path
from random import Random

import nats.js.api
import pytest

from benchfleet import InputError, UnreachableError
from benchfleet.client.backups.file import Head, check, writing
from tests.support.broker import Broker, BrokerCluster
from tests.support.cluster import BENCHFLEET, Cluster, json_lines
from tests.support.gated import GatedJob, on_bus
from tests.support.waiting import until

RESULTS = "BENCHFLEET_RESULTS"
SWEEP = {
    "name": "sweep",
    "command": 'cat in.txt; echo "::metric speed $n t/s"; echo $n > out.txt',
    "matrix": {"n": [1, 2, 3]},
    "artifacts": ["out.txt"],
}


def started(cluster):
    cluster.add_controller()
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    return cluster


@pytest.fixture
def target(tmp_path):
    with contextlib.closing(Cluster(tmp_path / "target")) as parts:
        yield parts


def pull(url, count, consumer="dashboard"):
    """Declare a durable consumer as a subscriber does at each start, and take its next results."""

    async def work(connection):
        stream = connection.jetstream()
        await stream.add_consumer(RESULTS, durable_name=consumer, ack_policy=nats.js.api.AckPolicy.EXPLICIT)
        results, ids = await stream.pull_subscribe_bind(consumer, RESULTS), []
        while len(ids) < count:
            (message,) = await results.fetch(1, timeout=30)
            await message.ack_sync()
            ids.append(json.loads(message.data)["id"])
        return ids

    return on_bus(url, work)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A backup with finished, running and queued jobs, and the ids that were given out after it."""
    folder = tmp_path_factory.mktemp("source")
    with contextlib.closing(Cluster(folder)) as source, contextlib.chdir(folder):
        Path("in.txt").write_text("shipped\n")
        source.records = started(source).client.run(SWEEP | {"files": ["in.txt"]})
        source.client.accept("sweep")
        source.seen = pull(source.url, 2)
        source.running = GatedJob(source, exclusive=True).started()
        source.queued = source.client.submit(["echo", "waited"], gpus=1).submission
        source.file = Path(source.client.backup(f"{folder}/backups/").path)
        source.running.succeeds()
        source.later = source.client.run(["true"], repeat=5)
    return source


def has_streams(cluster):
    return bool(on_bus(cluster.url, lambda connection: connection.jetstream().streams_info()))


@pytest.mark.parametrize("has_controller", [False, True])
def test_a_restored_cluster_is_the_saved_one_and_goes_on(saved, target, tmp_path, has_controller):
    if has_controller:
        started(target)
    (shown,) = json_lines(target.cli("restore", saved.file.parent, "--json", check=True))
    assert shown["results"] == 3 and stat.S_IMODE(saved.file.stat().st_mode) == 0o600
    client = target.client if has_controller else started(target).client
    assert client.jobs("sweep") == saved.records
    assert client.logs(2) == b"shipped\n::metric speed 2 t/s\n"
    client.artifacts(3, folder=tmp_path / "out")
    assert (tmp_path / "out/3/out.txt").read_text() == "3\n"
    moved, waited = client.wait(saved.running.id, saved.queued, timeout=60)
    assert (moved.state, moved.attempts[0].free, waited.state) == ("succeeded", True, "succeeded")
    assert moved.attempts[0].ended_at == shown["saved_at"]  # Or `usage` would count the backup's age as GPU time.
    with pytest.raises(InputError, match="no job"):
        client.show(saved.later[0].id)
    (again,) = client.wait(client.retry(1, all=True), timeout=60)
    assert again.id > saved.later[-1].id + 1_000_000 and client.logs(again).startswith(b"shipped\n")
    assert sorted(saved.seen + pull(target.url, 4)) == [1, 2, 3, moved.id, waited.id, again.id]
    assert len(target.stored_results()) == 6


def test_a_backup_moves_to_three_servers_and_back(saved, target, tmp_path):
    with contextlib.closing(Cluster(tmp_path, BrokerCluster(tmp_path / "three").start())) as three:
        three.add_controller().await_event("active", timeout=60)
        three.client.restore(saved.file)
        info = on_bus(three.url, lambda connection: connection.jetstream().stream_info(RESULTS))
        assert info.config.num_replicas == 3
        target.client.restore(three.client.backup(tmp_path / "three.backup").path)
    assert started(target).client.jobs("sweep") == saved.records
    assert sorted(saved.seen + pull(target.url, 1)) == [1, 2, 3]


def test_ids_differ_between_two_restores_and_outlast_a_restart(saved, cluster, target):
    ids = []
    for one in (cluster, target):
        one.client.restore(saved.file)
        controller = one.add_controller()
        ids.append(one.client.submit(["true"]).submission)
        controller.kill()
        controller.start()
        assert one.client.submit(["true"]).submission == ids[-1] + 1
    assert ids[1] > ids[0] + 1


def test_a_damaged_or_partial_backup_is_refused_before_anything_is_written(saved, target, tmp_path):
    whole, chance = saved.file.read_bytes(), Random(1)
    cut = [whole[:size] for size in (0, 5, len(whole) // 2, len(whole) - 1)]
    flipped = [
        whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :] for at in chance.sample(range(10, len(whole)), 30)
    ]
    for data in (*cut, *flipped, whole + b"more", b"id,name\n"):
        (tmp_path / "bad").write_bytes(data)
        with pytest.raises(InputError, match=r"damaged|cut short"):
            target.client.restore(tmp_path / "bad")
    assert not has_streams(target)


def test_only_an_empty_cluster_is_filled_and_no_file_is_replaced(saved, cluster):
    (own,) = started(cluster).client.run(["echo", "own"])
    refused = cluster.cli("restore", saved.file)
    assert refused.returncode == 2 and b"only an empty one" in refused.stderr
    assert cluster.client.jobs() == [own]
    before = saved.file.read_bytes()
    with pytest.raises(InputError, match="there already"):
        cluster.client.backup(saved.file)
    assert saved.file.read_bytes() == before


def test_a_broker_without_room_is_left_empty(cluster, tmp_path):
    started(cluster).client.run({"command": "head -c 3000000 /dev/urandom"})
    backup = cluster.client.backup(tmp_path / "big.backup")
    broker = Broker(tmp_path / "small", "jetstream { max_file_store: 2MB }").start()
    with contextlib.closing(Cluster(tmp_path / "small", broker)) as small:
        with pytest.raises(InputError, match="no room"):
            small.client.restore(backup.path)
        assert not has_streams(small)


def test_a_backup_under_load_holds_each_job_once(cluster, target, tmp_path):
    started(cluster)
    for _ in range(8):
        cluster.client.submit(["true"], repeat=25, gpus=0)
    until(lambda: cluster.client.show(20).ended_at)
    backup = cluster.client.backup(tmp_path / "busy.backup")
    target.client.restore(backup.path)
    assert {job.state for job in started(target).client.wait("1-200", timeout=90)} == {"succeeded"}
    until(lambda: not target.client.status().unpublished)
    assert sorted(result["id"] for result in target.stored_results()) == list(range(1, 201))


def test_a_restore_that_was_killed_keeps_the_controller_away_and_is_completed(saved, target):
    controller = target.add_controller()
    controller.await_event("active")
    controller.freeze()  # The restore then waits a moment for it, with its mark in place.
    restoring = subprocess.Popen([*BENCHFLEET, "restore", saved.file, f"--server={target.url}"])
    until((target.broker.store / "jetstream/$G/streams/BENCHFLEET_RESTORE/meta.inf").exists)
    restoring.kill()
    restoring.wait()
    controller.thaw()
    until(lambda: b"run `benchfleet restore` again" in target.cli("jobs").stderr)
    for _ in range(2):
        target.cli("restore", saved.file, check=True)
    assert target.client.jobs("sweep") == saved.records


@pytest.mark.parametrize("is_controller_first", [False, True])
def test_a_running_subscriber_goes_on_after_a_restore(cluster, tmp_path, is_controller_first):
    (before,) = started(cluster).client.run(["true"])
    command = cluster.command("subscribe", "steady", "--json")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as subscriber:
        try:
            assert json.loads(subscriber.stdout.readline())["id"] == before.id
            until(lambda: not cluster.client.create_consumer("steady").waiting)
            backup = cluster.client.backup(tmp_path / "saved.backup")
            cluster.controllers[0].kill()
            cluster.broker.kill()
            shutil.rmtree(cluster.broker.store / "jetstream")
            cluster.broker.start()
            if is_controller_first:
                cluster.controllers[0].start()
                assert any(b"new store" in line for line in subscriber.stderr)
            cluster.client.restore(backup.path)
            if not is_controller_first:
                cluster.controllers[0].start()
            cluster.await_nodes("n1")
            (after,) = cluster.client.run(["true"])
            assert json.loads(subscriber.stdout.readline())["id"] == after.id
        finally:
            subscriber.kill()


def test_no_consumer_is_opened_while_the_results_are_filled(saved, target, monkeypatch):
    async def cut_short(filling):
        raise InputError("cut short")

    monkeypatch.setattr("benchfleet.client.backups.filling.Filling.finish", cut_short)
    with pytest.raises(InputError, match="cut short"):
        target.client.restore(saved.file)
    with pytest.raises(UnreachableError, match="a restore is under way"):
        next(target.client.subscribe("dashboard"))


def test_the_next_backup_removes_the_draft_of_a_killed_one_and_not_of_a_running_one(tmp_path):
    folder = tmp_path / "backups"
    killed = "import os, sys, pathlib, benchfleet.client.backups.file as f\n"
    killed += "with f.writing(pathlib.Path(sys.argv[1])): os._exit(0)"
    subprocess.run([sys.executable, "-c", killed, folder / "killed"], check=True)
    assert len(os.listdir(folder)) == 1
    with writing(folder / "first") as first, writing(folder / "second") as second:
        first(Head("1", 0))
        second(Head("2", 0))
    assert {path.name: check(path)[0].id for path in folder.iterdir()} == {"first": "1", "second": "2"}


@pytest.mark.parametrize("path", ["", "-"])
def test_an_empty_path_or_a_dash_is_refused(cluster, path):
    with pytest.raises(InputError, match="goes into a file"):
        cluster.client.backup(path)


def test_a_backup_is_restored_as_a_local_cluster(saved, tmp_path):
    def cli(*arguments):
        return subprocess.run([*BENCHFLEET, *arguments], capture_output=True, text=True, check=True).stdout

    try:
        assert "with 3 results" in cli("restore", saved.file)
        assert "shipped" in cli("logs", "1")
        cli("backup", tmp_path / "again.backup")
    finally:
        cli("down")
    assert os.path.getsize(tmp_path / "again.backup")
