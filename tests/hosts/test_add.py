"""`add` and `remove`, through a real sshd."""

import asyncio
import json
import os
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchfleet import AccessError, Client, InputError
from benchfleet.cli.main import main
from benchfleet.local.cluster import LocalCluster
from benchfleet.local.daemon import Daemon
from benchfleet.local.members import read_members
from benchfleet.local.tunnels import close_tunnels
from benchfleet_proto import subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.credentials import read_credentials
from tests.support.fleet import SecuredFleet
from tests.support.waiting import until


def lines_of(capsys, *words, status=0):
    capsys.readouterr()
    assert main([*map(str, words), "--json"]) == status, capsys.readouterr()
    return {line["node"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}


def start_gated(client, gate, node):
    """A job that runs on the node until the file `gate` exists."""
    job = client.submit(["sh", "-c", f"echo begun; until [ -e {gate} ]; do sleep 0.1; done; echo ended"], on=node)
    until(lambda: client.logs(job.submission))
    return job


def assert_ran_once(client, job):
    (record,) = client.wait(job, timeout=60)
    assert (record.state, len(record.attempts), client.logs(record)) == ("succeeded", 1, b"begun\nended\n")


def agents(sshd, node):
    return [one for one in sshd.processes(f"--node={node} ") if "benchfleet_agent.restarter" not in one.cmdline()]


def states(client):
    return {node.name: node.state for node in client.nodes()}


def assert_is_refused(login):
    connection = Connection(login.server, login, name="test", inbox_prefix=subjects.node_inbox(login.node))
    with pytest.raises(AccessError):
        asyncio.run(connection.open())


def test_a_running_local_cluster_takes_in_hosts_upgrades_them_and_lets_them_go(sshd, tmp_path, capsys, monkeypatch):
    cluster, gate = LocalCluster(), tmp_path / "gate"
    (sshd.home / ".bashrc").write_text(
        "printf 'a greeting with no end of line'\nexport BENCHFLEET_SERVER=127.0.0.1:1\n"
    )
    with Client() as client, ThreadPoolExecutor() as threads:
        own_job = start_gated(client, gate, "*")
        own = cluster.plan().node
        waiting = threads.submit(assert_ran_once, client, own_job)

        added = lines_of(capsys, "add", "gpu1", f"two=gpu2:{sshd.port}", "closed:1", own, status=1)
        assert "this machine's own node" in added[own]["error"]
        assert [added[node]["state"] for node in ("gpu1", "two", "closed")] == ["ready", "ready", None]
        assert "Connection refused" in added["closed"]["error"]
        assert not added["gpu1"]["tunnel"]
        assert cluster.guests() == ["gpu1", "two"]
        gate.touch()
        waiting.result()
        gate.unlink()
        assert states(client) == {own: "ready", "gpu1": "ready", "two": "ready"}

        with socket.create_connection(("127.0.0.1", cluster.plan().port)) as link:
            assert b'"tls_required":true' in link.recv(4096)
        creds = os.path.join(added["gpu1"]["folder"], "creds.toml")
        login = read_credentials(creds)
        assert stat.S_IMODE(os.stat(creds).st_mode) == 0o600
        assert not any(login.password in " ".join(process.cmdline()) for process in sshd.processes())
        (install,) = sshd.home.glob(".local/state/benchfleet-agents/installs/*")
        assert not list(install.glob("lib/*/site-packages/benchfleet"))

        # The hosts have neither the submitter's folder nor its PATH.
        client.drain("gpu1")
        client.drain("two")
        (folder := tmp_path / "project").mkdir()
        monkeypatch.chdir(folder)
        monkeypatch.setenv("HF_HOME", "/here")
        job = client.submit(["sh", "-c", "echo $HF_HOME$PATH"], on="gpu[1]")
        monkeypatch.chdir(tmp_path)
        folder.rmdir()
        client.resume("gpu1")
        client.resume("two")
        (record,) = client.wait(job, timeout=60)
        assert client.logs(record).decode().startswith(f"{sshd.host_bin}:")
        assert client.logs(client.run(["printenv", "HF_HOME"], on=own)[0]) == b"/here\n"

        job = start_gated(client, gate, "two")
        (before,) = agents(sshd, "two")
        refused = lines_of(capsys, "add", "two", "--agent-flags=--slots=0", status=1)
        assert "--slots is 0" in refused["two"]["error"]
        assert before.is_running()
        refused = lines_of(capsys, "add", "two", "--agent-flags=--simulate=nonsense", status=1)
        assert "nonsense" in refused["two"]["error"]
        (before,) = agents(sshd, "two")
        again = lines_of(capsys, "add", "TWO", "--agent-flags", "--label 'rack=a $b'")["two"]
        assert again["upgraded"]
        assert again["host"] == added["two"]["host"]
        assert agents(sshd, "two") != [before]
        until(lambda: [node for node in client.nodes() if node.labels == {"rack": "a $b"}])

        said = []
        with Client(notice=said.append) as remover:
            removing = threads.submit(remover.remove, "two")
            until(lambda: said)
            assert states(client)["two"] == "draining"
            gate.touch()
            assert [report.revoked for report in removing.result()] == [True]
        assert_ran_once(client, job)
        until(lambda: not sshd.processes("/two/"))
        assert not os.path.exists(again["folder"])
        assert install.exists()

        lines_of(capsys, "remove", own.upper())
        assert not cluster.up()
        assert [record.state for record in client.run(["true"], each="node")] == ["succeeded"]
        assert main(["doctor", "--json"]) == 0
        assert "lost" not in capsys.readouterr().out

        with pytest.raises(InputError, match="no node 'gpu9', so nothing was removed"):
            client.remove("gpu1", "gpu9")
        with pytest.raises(InputError, match="name a node"):
            client.remove("")
        assert states(client) == {"gpu1": "ready"}
        lines_of(capsys, "remove", "gpu1")
        assert_is_refused(login)
        assert not (sshd.home / ".local/state/benchfleet-agents").exists()
    cluster.down()
    cluster.up(reset=True)
    assert (list(cluster.plan().hosts), cluster.plan().interface) == ([own], "127.0.0.1")


def test_a_job_outlasts_a_crash_of_its_agent_and_a_move_of_the_brokers_port(sshd, tmp_path, capsys):
    cluster, gate = LocalCluster(), tmp_path / "gate"
    assert not lines_of(capsys, "add", "gpu1")["gpu1"]["tunnel"]
    with Client() as client:
        job = start_gated(client, gate, "gpu1")
    (crashed,) = agents(sshd, "gpu1")
    cluster.down()
    with socket.create_server(("127.0.0.1", cluster.plan().port)):
        crashed.kill()
        cluster.up()
        gate.touch()
        with Client() as client:
            assert_ran_once(client, job)


def test_a_tunnel_comes_back_after_a_drop_and_after_a_restart(sshd, tmp_path, capsys):
    cluster, gate = LocalCluster(), tmp_path / "gate"
    assert lines_of(capsys, "add", "far", "--tunnel")["far"]["tunnel"]
    assert cluster.plan().interface == "127.0.0.1"
    with Client() as client:
        job = start_gated(client, gate, "far")
        assert not client.nodes()[0].address.startswith("127.")

    (login,) = sshd.logins()
    for process in [*login.children(), login]:
        process.kill()
    first_port = read_members(cluster.home).nodes["far"].tunnel_ports[0]
    until(lambda: [new for new in sshd.logins() if new != login and new.net_connections()[1:]])

    capsys.readouterr()
    main(["down", "--json"])
    assert json.loads(capsys.readouterr().out) == {"stopped": True, "interrupted_jobs": 0}
    until(lambda: not sshd.logins())
    gate.touch()
    # As when the host's sshd still holds the port of a connection that it has not seen drop.
    with socket.create_server(("127.0.0.1", first_port)):
        cluster.up()
        with Client() as client:
            assert_ran_once(client, job)

    sshd.configure("Host far\nPort 1")
    note = lines_of(capsys, "remove", "far")["far"]["notes"][0]
    assert "its files stay" in note
    until(lambda: not sshd.processes() and not sshd.logins())
    assert not Daemon(cluster.home, "tunnels").pid()


@pytest.mark.parametrize("sshd", [["AllowTcpForwarding no"]], indirect=True)
def test_each_failure_is_explained_and_leaves_nothing(sshd, tmp_path, capsys, monkeypatch):
    sshd.configure(
        f"Host stranger\nUserKnownHostsFile {tmp_path}/known_hosts\n"
        f"Host impostor\nHostKeyAlias impostor\nUserKnownHostsFile {tmp_path}/changed\n"
        f"Host keyless\nPubkeyAuthentication no"
    )
    (tmp_path / "changed").write_text(f"impostor {(sshd.folder / 'user_key.pub').read_text()}")
    failed = lines_of(capsys, "add", "stranger,impostor", "keyless", "walled", "--tunnel", status=1)
    assert "accept its host key" in failed["stranger"]["error"]
    assert "host key has changed" in failed["impostor"]["error"]
    assert "ssh-copy-id keyless" in failed["keyless"]["error"]
    assert "no route back" in failed["walled"]["error"]
    assert "AllowTcpForwarding" in failed["walled"]["error"]
    assert not (sshd.home / ".local/state/benchfleet-agents").exists()
    until(lambda: not sshd.logins())

    def error_of(*words):
        return lines_of(capsys, "add", *words, "--tunnel", status=1)[words[0]]["error"]

    (tmp_path / "file").touch()
    assert "another folder with --dir" in error_of("gpu1", "--dir", tmp_path / "file" / "below")
    (sshd.host_bin / "python3").rename(tmp_path / "python3")
    assert "its PATH has no Python 3.11 or later" in error_of("gpu1")

    # Where a person can answer, ssh asks about the host key as it always does.
    sshd.script(tmp_path / "askpass", "echo yes")
    monkeypatch.setenv("SSH_ASKPASS", str(tmp_path / "askpass"))
    monkeypatch.setenv("SSH_ASKPASS_REQUIRE", "force")
    assert "no Python" in error_of("stranger")
    assert "ssh-ed25519" in (tmp_path / "known_hosts").read_text()
    assert (LocalCluster().guests(), read_members(LocalCluster().home).nodes) == ([], {})


def test_a_fleet_from_init_takes_in_hosts_and_lets_go_of_any_node(sshd, tmp_path, capsys):
    with SecuredFleet(tmp_path / "fleet", nodes=["manual", "unused"]) as fleet:
        assert main(["add", "gpu1", "--fleet", str(fleet.folder)]) == 3
        assert f"benchfleet controller --creds {fleet.creds('controller')}" in capsys.readouterr().err
        python = [sys.executable, "-m"]
        commands = [
            [*python, "benchfleet", "controller", f"--creds={fleet.creds('controller')}", f"--state-dir={tmp_path}/c"],
            [*python, "benchfleet_agent.main", f"--creds={fleet.creds('manual')}", f"--state-dir={tmp_path}/a"],
        ]
        controller, manual = (subprocess.Popen(command, stderr=subprocess.DEVNULL) for command in commands)
        try:
            with Client(creds=fleet.creds("operator")) as client:
                until(lambda: main(["nodes", "--creds", fleet.creds("operator")]) == 0 and client.nodes())
                added = lines_of(capsys, "add", "gpu1", "manual", "--fleet", fleet.folder, status=1)
                assert added["gpu1"]["state"] == "ready"
                assert "another agent is the node manual" in added["manual"]["error"]

                gate = tmp_path / "gate"
                client.drain("gpu1")
                job = start_gated(client, gate, "*")
                client.resume("gpu1")
                logins = [read_credentials(fleet.creds(node)) for node in ("manual", "unused")]
                reports = client.remove("manual", "unused", now=True)
                assert [report.moved for report in reports] == [[job.submission], []]
                assert manual.wait(30) == 2
                for login in logins:
                    assert_is_refused(login)
                gate.touch()
                (record,) = client.wait(job, timeout=60)
                assert (record.state, record.attempts[-1].nodes[0].node) == ("succeeded", "gpu1")

                agents(sshd, "gpu1")[0].parent().kill()
                lines_of(capsys, "remove", "gpu1", "--creds", fleet.creds("operator"))
                assert client.nodes() == []
                until(lambda: not sshd.processes())
        finally:
            close_tunnels(fleet.folder)
            for process in (controller, manual):
                process.kill()
                process.wait()
