"""Shipped files and artifacts."""

import asyncio
import hashlib
import os
import random
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nats
import pytest
from msgspec.structs import replace

from benchfleet import InputError
from benchfleet.client.artifacts import save_artifacts
from benchfleet.jobfile import load_job
from benchfleet_proto import subjects
from benchfleet_proto.record import Artifact, AttemptRecord, NodeShare
from benchfleet_proto.spec import ShippedFile
from benchfleet_proto.transfer import CHUNK_BYTES, MAX_ARTIFACT_BYTES, MAX_SHIPPED_BYTES
from tests.support.cluster import BENCHFLEET, json_lines
from tests.support.records import job as job_record
from tests.support.waiting import until


def write(path, data, mode=0o644):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(mode)
    return data


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def with_streams(cluster, work):
    async def run():
        async with await nats.connect(cluster.url) as connection:
            return await work(connection.jetstream())

    return asyncio.run(run())


def stream_state(cluster, name):
    return with_streams(cluster, lambda streams: streams.stream_info(name)).state


def test_files_go_out_once_and_artifacts_come_back(fleet):
    data = write("job/data/deep/x [1].bin", noise(2 * CHUNK_BYTES + 5))
    write("job/data/empty", b"")
    write("job/go.sh", b"#!/bin/sh\nmkdir out$1; cp -r data go.sh out$1; echo spoilt >data/deep/x*\n", 0o755)
    write(
        "job/job.toml",
        b'command = ["./go.sh", "${n}"]\nfiles = ["*.sh", "data/"]\nartifacts = ["out${n}"]\nmatrix.n = [1, 2]\n',
    )
    records = fleet.client.run("job/job.toml", on="n1")
    assert [record.state for record in records] == ["succeeded"] * 2
    cached = fleet.agents[0].state_dir / "files" / hashlib.sha256(data).hexdigest()
    before = cached.stat().st_ino, stream_state(fleet, subjects.FILES_STREAM).last_seq
    fleet.client.run("job/job.toml", on="n1")
    assert (cached.stat().st_ino, stream_state(fleet, subjects.FILES_STREAM).last_seq) == before

    shutil.rmtree("job")
    (again,) = fleet.client.wait(fleet.client.retry(records[1].id))
    done = fleet.cli("artifacts", records[0].id, again.id, "-o", "got", "--json")
    assert done.returncode == 0 and len(json_lines(done)) == 6
    for folder in (Path(f"got/{records[0].id}/out1"), Path(f"got/{again.id}/out2")):
        assert (folder / "data/deep/x [1].bin").read_bytes() == data
        assert (folder / "data/empty").read_bytes() == b""
        assert os.access(folder / "go.sh", os.X_OK) and not (folder / "data/empty").stat().st_mode & 0o111
    assert b"out2/go.sh" in fleet.cli("show", again.id).stdout


def test_each_failed_attempt_keeps_its_artifacts(fleet):
    job = {"command": "echo $BENCHFLEET_ATTEMPT >core; exit 3", "artifacts": ["core", "absent"]}
    (record,) = fleet.client.run(job)
    assert record.state == "failed" and "no artifact matches 'absent'" in record.warnings
    for attempt, content in ((1, "1\n"), (None, "2\n")):
        (saved,) = fleet.client.artifacts(record.id, attempt=attempt)
        assert Path(saved.file).read_text() == content
    with pytest.raises(InputError, match="no attempt 7"):
        fleet.client.artifacts(record.id, attempt=7)


def test_saving_artifacts_replaces_nothing_of_the_users(fleet):
    job = {"command": "for name in a b c d; do echo $name >$name; done", "artifacts": ["?"]}
    (record,) = fleet.client.run(job, workdir="${BENCHFLEET_SCRATCH}")
    assert fleet.cli("artifacts", record.id).returncode == 0
    a, b, c, d = (Path(f"artifacts/{record.id}/{name}") for name in "abcd")
    a.write_text("annotated")
    b.unlink()
    b.symlink_to("elsewhere")
    c.unlink()
    done = fleet.cli("artifacts", record.id)
    assert done.returncode == 1 and done.stderr.count(b"is there already and differs") == 2
    assert done.stdout.decode().split() == [str(c), str(d)]
    assert (a.read_text(), os.readlink(b), c.read_text()) == ("annotated", "elsewhere", "c\n")


def test_each_rank_of_a_cancelled_gang_has_its_own_artifacts(fleet):
    write("in", b"rank ")
    script = "(cat in; echo $NODE_RANK) >out; echo written; sleep 60"
    receipt = fleet.client.submit({"command": script, "files": ["in"], "artifacts": ["out"]}, nodes=2)
    until(lambda: all(fleet.client.logs(receipt, rank=rank) for rank in (0, 1)))
    fleet.client.cancel(receipt)
    fleet.client.wait(receipt)
    fleet.client.artifacts(receipt)
    texts = [Path(f"artifacts/{receipt.submission}/rank{rank}/out").read_text() for rank in (0, 1)]
    assert texts == ["rank 0\n", "rank 1\n"]


def test_no_artifact_comes_from_outside_the_folder(fleet, tmp_path):
    write("outside/private", b"x")
    Path("work").mkdir()
    script = "ln -s ../outside/private link; ln -s ../outside folder; mkfifo pipe; echo >fine; ln -s fine alias"
    job = {
        "command": f"{script}; truncate -s {MAX_ARTIFACT_BYTES + 1} huge",
        "workdir": "work",
        "matrix": {"up": ["../outside"], "top": [str(tmp_path)]},
        "artifacts": ["*", "folder/private", "${up}/private", "${top}/outside/private"],
    }
    (record,) = fleet.client.run(job)
    assert [artifact.path for artifact in record.attempts[0].artifacts] == ["alias", "fine"]
    assert record.state == "succeeded" and sum("left out" in warning for warning in record.warnings) == 7


@pytest.mark.parametrize("path", ["../escaped", "/escaped", "link/escaped"])
async def test_no_artifact_is_saved_outside_the_folder(tmp_path, path):
    Path("got/1").mkdir(parents=True)
    Path("got/1/link").symlink_to(tmp_path)
    artifact = Artifact(path=path, size=0, sha256=hashlib.sha256().hexdigest())
    attempt = AttemptRecord(number=1, token="ab" * 8, nodes=[NodeShare(node="n")], started_at="", artifacts=[artifact])
    (saved,) = await save_artifacts(None, job_record(id=1, attempts=[attempt]), attempt, Path("got"))
    assert "leads out" in saved.error and not list(tmp_path.glob("escaped")) + list(tmp_path.glob("got/escaped"))


def test_files_that_cannot_be_shipped_are_refused(fleet):
    write("job/job.toml", b'command = "true"\nmatrix.up = ["../private"]')
    write("private", b"x")
    Path("job/link").symlink_to("../private")
    os.mkfifo("job/pipe")
    with open("job/huge", "wb") as file:
        file.truncate(MAX_SHIPPED_BYTES + 1)
    problems = {"link": "leads out", "pipe": "regular", "huge": "limit", "no*": "matches no", "${up}": "inside"}
    for path, problem in problems.items():
        with pytest.raises(InputError, match=problem):
            fleet.client.submit("job/job.toml", files=[path])
    spec = replace(load_job(["true"]), shipped=[ShippedFile(path="../x", size=0, sha256="0" * 64)])
    with pytest.raises(InputError, match="inside"):
        fleet.client.submit(spec)


def test_a_file_that_is_gone_fails_the_job_and_says_so(fleet):
    spec = replace(load_job(["true"]), max_attempts=1, shipped=[ShippedFile(path="x", size=1, sha256="0" * 64)])
    diagnosis = fleet.client.run(spec)[0].attempts[0].diagnosis
    assert diagnosis.category == "download" and "no longer has the shipped file 'x'" in diagnosis.evidence


def test_transfers_ride_out_restarts(cluster):
    controller, agent = cluster.add_controller(), cluster.add_agent("n1")
    cluster.await_nodes("n1")
    data = write("big", noise(100 * CHUNK_BYTES))
    agent.freeze()
    with ThreadPoolExecutor() as pool:
        job = {"command": "mv big out; echo ran", "files": ["big"], "artifacts": ["out"]}
        submitting = pool.submit(cluster.client.submit, job)
        until(lambda: stream_state(cluster, subjects.FILES_STREAM).messages)
        cluster.broker.kill()
        cluster.broker.start()
        receipt = submitting.result()
    agent.thaw()

    def restart_everything():
        for part in (agent, controller, cluster.broker):
            part.kill()
        for part in (cluster.broker, controller, agent):
            part.start()

    draft = agent.state_dir / "files" / "draft"
    until(lambda: draft.parent.exists() and any(draft.parent.iterdir()))
    restart_everything()
    until(lambda: stream_state(cluster, subjects.ARTIFACTS_STREAM).messages)
    restart_everything()
    (record,) = cluster.client.wait(receipt)
    assert (record.state, len(record.attempts), cluster.client.logs(receipt)) == ("succeeded", 1, b"ran\n")
    assert Path(cluster.client.artifacts(receipt)[0].file).read_bytes() == data
    until(lambda: not [*(agent.state_dir / "attempts").iterdir(), *(agent.state_dir / "scratch").iterdir()])


def test_a_job_that_is_adopted_keeps_its_files(cluster, tmp_path):
    controller = cluster.add_controller("--node-timeout=12s")  # Nodes then beat, and are found again, every 2 s.
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    data = write("in", b"shipped")
    script = f"echo waiting; until test -e {tmp_path}/go; do sleep 0.05; done; cp in out"
    job = cluster.client.submit({"command": script, "files": ["in"], "artifacts": ["out"]}).submission
    until(lambda: cluster.client.logs(job))
    controller.kill()
    cluster.broker.kill()
    shutil.rmtree(cluster.broker.store)
    cluster.broker.start()
    controller.start()
    cluster.await_nodes("n1")
    until(cluster.client.jobs)
    write("go", b"")
    records = cluster.client.wait(job) + cluster.client.wait(cluster.client.retry(job))
    assert records[0].attempts[0].placement.code == "adopted"
    assert [Path(saved.file).read_bytes() for saved in cluster.client.artifacts(records)] == [data, data]


def test_full_stores_drop_the_oldest_but_not_what_jobs_need(cluster):
    cluster.add_controller()
    cluster.add_agent("n1")
    cluster.await_nodes("n1")

    async def shrink(streams):
        for name in (subjects.FILES_STREAM, subjects.ARTIFACTS_STREAM):
            await streams.update_stream((await streams.stream_info(name)).config, max_bytes=5 * CHUNK_BYTES)

    def job(seed, **options):
        write("data", noise(2 * CHUNK_BYTES, seed))
        return cluster.client.submit({"command": "touch data", "files": ["data"], "artifacts": ["data"]}, **options)

    with_streams(cluster, shrink)
    waiting, first = job(1, on="later"), job(2)
    cluster.client.wait(first)
    with pytest.raises(InputError, match="no room"):
        job(3)
    cluster.controllers[0].kill(signal.SIGTERM)  # It forgets which uploads are recent.
    cluster.controllers[0].start()
    cluster.add_agent("later", "single", "--start-drained")
    cluster.await_nodes("n1", "later")
    last = job(3)
    cluster.client.resume("later")
    assert [record.state for record in cluster.client.wait(waiting, last)] == ["succeeded"] * 2
    # The controller makes room a moment after the stream has filled.
    until(lambda: cluster.cli("artifacts", first.submission).returncode)
    done = cluster.cli("artifacts", first.submission)
    assert done.returncode == 1 and b"no longer stored" in done.stderr


def test_the_roles_of_a_secured_cluster_allow_every_transfer():
    def cli(*arguments):
        return subprocess.run([*BENCHFLEET, *arguments], capture_output=True, check=True, timeout=90).stdout

    data = write("in/a.log", b"::metric rate 1 t/s\n")
    write("job.toml", b'command = "touch in/*"\nfiles = ["in"]\nartifacts = ["in"]\nresources.gpus = 0')
    try:
        cli("run", "job.toml")
        assert Path(cli("artifacts", "job").decode().strip()).read_bytes() == data
        cli("import", "in", "--name=old", "--pattern={model}.log")
        assert cli("logs", "old") == data
    finally:
        cli("down")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run jobs as another user")
def test_another_user_gets_its_files_and_no_more_rights(cluster):
    with tempfile.TemporaryDirectory() as readable:
        os.chmod(readable, 0o755)
        cluster.add_controller()
        cluster.folder = Path(readable)
        cluster.add_agent("n1", "single", "--job-user=nobody")
        cluster.await_nodes("n1")
        write("in/data", b"1", 0o600)
        (record,) = cluster.client.run({"command": "echo 2 >>in/data", "files": ["in"], "artifacts": ["in"]})
        assert Path(cluster.client.artifacts(record)[0].file).read_text() == "12\n"

        write(f"{readable}/job/private", b"x", 0o600)
        write(f"{readable}/job/closed/model", b"x")
        os.chmod(f"{readable}/job", 0o777)
        os.chmod(f"{readable}/job/closed", 0o700)
        job = {
            "command": "mv private moved; : closed/model; test -e closed/model || true",
            "workdir": f"{readable}/job",
        }
        (record,) = cluster.client.run(job, artifacts=["moved"])
        assert "file.closed/model" not in record.environment
        assert not record.attempts[0].artifacts and "Permission denied" in record.warnings[0]
        cluster.agents[0].kill(15)
