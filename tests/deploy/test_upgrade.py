"""Both promises: what release 0.2 stored or started comes through an upgrade, and programs written for it still run.

The archive holds that release's three packages (commit cbb5676), less `web/` and `endpoint/`.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import benchfleet
from benchfleet.cli.main import main
from benchfleet.local.cluster import LocalCluster
from tests.deploy.test_moving import running
from tests.support.cluster import BENCHFLEET
from tests.support.fleet import loopback_address
from tests.support.waiting import until

STORED = Path(__file__).with_name("stored")
GATED = "echo $PPID >> keepers; echo before; until [ -e go ]; do sleep 0.1; done; echo ::metric speed 9 t/s"
PRINTED_BY_0_2 = """\
preview [{'n': 1}, {'n': 2}]
speeds ann succeeded {'n': 1} 1 1.0 t/s higher
speeds ann succeeded {'n': 2} 1 2.0 t/s higher
speeds ann succeeded {'n': 1} 2 1.0 t/s higher
speeds ann succeeded {'n': 2} 2 2.0 t/s higher
resumed 0
failed 3 [] b'two\\n'
artifacts ['two\\n']
drained queued
['cancelled'] ready
imported [({'model': 'm1'}, 5.0)]
refused True
awaited succeeded
{'n': 1} {'speed': 1.0}
{'n': 2} {'speed': 2.0}
inconclusive
"""


@pytest.fixture
def local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield LocalCluster()
    LocalCluster().down()


@pytest.fixture
def last_release(tmp_path):
    """Runs a command of release 0.2."""
    source = tmp_path / "release"
    source.mkdir()
    subprocess.run(["tar", "-xf", STORED / "benchfleet-0.2-source.tar.xz", "-C", source], check=True)
    environment = os.environ | {"PYTHONPATH": str(source)}
    return lambda *words: subprocess.run([*BENCHFLEET, *words], env=environment, capture_output=True, text=True)


def test_the_store_and_a_running_job_of_the_last_release_come_through(local, last_release, tmp_path):
    source = tmp_path / "release"
    done = last_release("run", "--json", "--", "sh", "-c", "seq 200000; echo ::metric speed 7 t/s")
    finished = json.loads(done.stdout)
    assert last_release("submit", "--exclusive", "--repeat=2", "--", "sh", "-c", GATED).returncode == 0
    keepers = tmp_path / "keepers"
    old_keeper = int(until(lambda: keepers.exists() and keepers.read_text()))
    assert str(source) in Path(f"/proc/{old_keeper}/cmdline").read_text()

    with benchfleet.Client() as client:
        assert [job.state for job in client.jobs()] == ["succeeded", "running", "queued"]
        assert [(node.state, node.agent_version) for node in client.nodes()] == [("ready", benchfleet.__version__)]
        assert client.show(1).attempts[0].ended_at == finished["attempts"][0]["ended_at"]
        assert client.logs(1).split()[:200_000] == [b"%d" % number for number in range(1, 200_001)]
        (tmp_path / "go").touch()
        ended = client.wait("1-3", timeout=60)
        assert [(job.state, len(job.attempts), job.metrics[0].value) for job in ended] == [
            ("succeeded", 1, value) for value in (7, 9, 9)
        ]
        assert client.logs(2) == b"before\n::metric speed 9 t/s\n"
        client.backup(tmp_path / "needs the admin's new rights")
    first, second = map(int, keepers.read_text().split())
    assert first == old_keeper != second
    assert not local.is_outdated()
    assert "upgrade this client" in last_release("jobs").stderr


def test_the_operators_file_of_the_last_releases_fleet_is_an_admins(last_release, tmp_path, capsys):
    folder, kept = tmp_path / "fleet", tmp_path / "operator.toml"
    assert last_release("init", folder, "--host", loopback_address()).returncode == 0
    kept.write_text((folder / "credentials/operator.toml").read_text())
    with running(folder, tmp_path), benchfleet.Client(creds=kept, owner="ann") as before_init:
        queued = before_init.submit(["true"])
        with pytest.raises(benchfleet.AccessError, match="once `benchfleet init` has run"):
            before_init.backup(tmp_path / "saved")
    assert main(["init", str(folder)]) == 0
    assert "NOT IN FORCE until you reload" in capsys.readouterr().out
    assert main(["init", str(folder), "--user", "ann,bob"]) == 0
    with (
        running(folder, tmp_path),
        benchfleet.Client(creds=kept) as admin,
        benchfleet.Client(creds=folder / "users/ann.toml") as ann,
        benchfleet.Client(creds=folder / "users/bob.toml") as bob,
    ):
        with pytest.raises(benchfleet.InputError, match="belongs to ann"):
            bob.cancel(queued)
        assert ann.cancel(queued) and admin.cancel(bob.submit(["true"]))
        admin.backup(tmp_path / "saved")


def test_a_program_written_from_the_last_releases_manual_prints_the_same(local):
    assert subprocess.check_output([sys.executable, STORED / "program_of_0_2.py"], text=True) == PRINTED_BY_0_2
