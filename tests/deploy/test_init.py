import asyncio
import os
import shlex
import ssl
import subprocess
import time
from pathlib import Path

import pytest
from cryptography import x509

from benchfleet.broker import binary as nats_binary
from benchfleet.broker.network import Address, parse_address
from benchfleet.cli.main import main
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS, Connection
from benchfleet_proto.credentials import Credentials, read_credentials
from benchfleet_proto.errors import AccessError, InputError
from tests.support.broker import cluster_nats_server_path, new_nats_server_path
from tests.support.fleet import SecuredFleet
from tests.support.waiting import DEADLINE_SECONDS, eventually


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def opened(url, credentials):
    connection = Connection(url, credentials, name="test", inbox_prefix="_INBOX")
    await connection.open()
    return connection


def test_everything_is_private_whatever_the_umask_and_no_secret_is_printed(tmp_path, capsys):
    earlier = os.umask(0)
    try:
        assert main(["init", str(tmp_path / "f"), "--host", "head.example.org", "--node", "gpu1"]) == 0
    finally:
        os.umask(earlier)
    assert [path for path in [tmp_path / "f", *(tmp_path / "f").rglob("*")] if path.stat().st_mode & 0o077] == []
    node = read_credentials(tmp_path / "f/nodes/gpu1.toml")
    assert (node.server, node.node) == ("tls://head.example.org:4222", "gpu1")
    assert node.password not in "".join(capsys.readouterr())
    authority_key = (tmp_path / "f/fleet.json").read_text().split("BEGIN PRIVATE KEY-----\\n")[1][:64]
    assert [path.name for path, data in contents(tmp_path / "f").items() if authority_key.encode() in data] == [
        "fleet.json"
    ]


def test_the_printed_server_command_works_from_an_awkward_folder(tmp_path, capsys):
    assert main(["init", str(tmp_path / 'my $HOME "é" #1\\'), "--host", "head"]) == 0
    (command,) = [shlex.split(line) for line in capsys.readouterr().out.splitlines() if " -c " in line]
    subprocess.run([*command, "-t"], cwd="/", check=True)


def test_each_write_is_synced_also_where_no_server_is_installed_yet(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setattr(nats_binary, "SYSTEM_FOLDERS", ())
    assert main(["init", str(tmp_path / "f"), "--host", "head"]) == 0
    assert '"sync_interval": "always"' in (tmp_path / "f/nats/nats.conf").read_text()
    assert "must be 2.10.0 or later" in capsys.readouterr().err


def test_running_it_again_keeps_passwords_and_site_settings_and_restores_moved_files(tmp_path):
    command = ["init", str(tmp_path / "f"), "--host", "head", "--node", "gpu1"]
    assert main(command) == 0
    (tmp_path / "f/nats/site.conf").write_text("max_connections: 50\n")
    before = contents(tmp_path / "f")
    (tmp_path / "f/nodes/gpu1.toml").unlink()
    assert main(command) == 0
    assert contents(tmp_path / "f") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--node", "ok", "--node", "../up"], "cannot name a node"),
        (["--node", "gpu.*"], "cannot name a node"),
        (["--node", "ok", "--revoke", "gpu-1"], "did you mean 'gpu1'"),
        (["--host", "a,b,c"], "cannot change"),
        (["--nats-version", "2.9.25"], "2.10.0 or later"),
        (["--node", " "], "is empty"),
        (["--user", "ok,../up"], "cannot name a user"),
        (["--user", "Ann Lee"], "cannot name a user"),
        (["--user", "Operator"], "shared logins"),
        (["--user", "GPU1"], "has a node named"),
        (["--user", "ann", "--node", "Ann"], "has a user named"),
        (["--user", "ann,Ann"], "differ only in case"),
        (["--role", "admin"], "needs --user"),
        (["--user", "ann", "--role", "admin", "--user", "bob", "--role", "viewer"], "once for each role"),
        (["--revoke", "operator"], "--rotate operator"),
        (["--store-size", "1MB"], "64 MiB or more"),
    ],
)
def test_a_bad_change_changes_nothing(tmp_path, capsys, flags, message):
    assert main(["init", str(tmp_path / "f"), "--host", "head", "--node", "gpu1"]) == 0
    before = contents(tmp_path / "f")
    assert main(["init", str(tmp_path / "f"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path / "f") == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "a,b"], "one server or three"),
        (["--host", "a,b,a"], "an address of its own"),
        (["--host", "a,b,c", "--nats-version", "2.10.22"], "2.10.23 or later"),
        (["--revoke", "gpu1"], "holds no fleet"),
    ],
)
def test_a_bad_fleet_is_not_written(tmp_path, capsys, flags, message):
    assert main(["init", str(tmp_path / "f"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "f").exists()


def test_a_user_keeps_their_role_and_password_until_these_are_changed(tmp_path):
    folder, names = tmp_path / "f", ["ann.lee@example.org", "o'brien", "zoë", "अमित"]

    def after(*flags):
        assert main(["init", str(folder), *flags]) == 0
        return {path.stem: read_credentials(path) for path in (folder / "users").iterdir()}

    first = after("--host", "head", "--user", ", ".join(names), "--role", "Viewer")
    assert {name: (login.owner, login.role) for name, login in first.items()} == {one: (one, "viewer") for one in names}
    assert after("--user", "zoe\u0308") == after("--rotate", "operator") == first
    replaced = after("--revoke", "zoë", "--user", "zoë")["zoë"]
    assert (replaced.role, replaced.password == first["zoë"].password) == ("viewer", False)
    promoted = after("--user", "zoë", "--role", "operator")["zoë"]
    assert (promoted.role, promoted.password) == ("operator", replaced.password)
    assert after("--rotate", "operator", "--revoke", "O'Brien,अमित") == {"zoë": promoted, names[0]: first[names[0]]}


def test_a_folder_with_other_files_is_left_alone(tmp_path, capsys):
    (tmp_path / "controller.toml").write_text("mine")
    assert main(["init", str(tmp_path), "--host", "head"]) == 2
    assert "holds other files" in capsys.readouterr().err
    assert list(contents(tmp_path).values()) == [b"mine"]


def test_addresses_as_people_write_them():
    assert parse_address(" tls://Head.Example.org:4333/ ") == Address("head.example.org", 4333)
    assert str(parse_address("fd00::5")) == str(parse_address("[fd00::5]:4222")) == "[fd00::5]:4222"
    for text in ["0.0.0.0", "10.0.0.300", "a:0", "a:99999", "a b", 'a"', "me@a", "a/b", "a..b", "", "é"]:
        with pytest.raises(InputError, match="no address"):
            parse_address(text)


async def test_a_node_is_added_and_another_revoked_while_the_rest_stay_connected(tmp_path):
    with SecuredFleet(tmp_path / "f", nodes=["gpu1", "gpu2"]) as fleet:
        revoked = read_credentials(fleet.creds("gpu1"))
        async with fleet.connect("gpu1") as leaving, fleet.connect("gpu2") as staying:
            fleet.init("--revoke", "gpu1", "--node", "gpu3")
            fleet.reload()
            await eventually(lambda: not leaving.nats.is_connected)
            await staying.nats.flush()
            assert staying.nats.stats["reconnects"] == 0
        assert not fleet.creds("gpu1").exists()
        with pytest.raises(AccessError, match="refused the credentials"):
            await opened(fleet.url, revoked)
        async with fleet.connect("gpu3") as added:
            assert added.nats.is_connected


async def test_a_rotated_password_and_a_renewed_certificate_take_effect_on_reload(tmp_path):
    with SecuredFleet(tmp_path / "f") as fleet:
        old, certificate = read_credentials(fleet.creds("operator")), tmp_path / "f/nats/server.pem"
        serial = x509.load_pem_x509_certificate(certificate.read_bytes()).serial_number
        fleet.init("--rotate", "operator", "--renew")
        fleet.reload()
        assert x509.load_pem_x509_certificate(certificate.read_bytes()).serial_number != serial
        with pytest.raises(AccessError, match="refused the credentials"):
            await opened(fleet.url, old)
        async with fleet.connect("operator") as operator, fleet.connect("gpu1") as agent:
            assert operator.nats.is_connected and agent.nats.is_connected


async def test_tls_is_strictly_valid_and_only_with_the_fleets_authority(tmp_path, monkeypatch):
    default_context = ssl.create_default_context

    def strict_context(**options):
        context = default_context(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict_context)
    stranger = read_credentials(SecuredFleet(tmp_path / "other").creds("operator"))
    with SecuredFleet(tmp_path / "f") as fleet:
        async with fleet.connect("operator") as operator:
            assert operator.nats.is_connected
        for credentials in (stranger, Credentials()):
            with pytest.raises(AccessError, match="TLS with"):
                await opened(fleet.url, credentials)


async def retried(call):
    """JetStream refuses or ignores calls during an election."""
    deadline = time.monotonic() + 2 * DEADLINE_SECONDS
    while True:
        try:
            return await call()
        except BUS_ERRORS:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.1)


async def test_three_servers_keep_a_write_when_the_one_that_leads_is_lost(tmp_path):
    with SecuredFleet(tmp_path / "f", servers=3, binary=cluster_nats_server_path()) as fleet:
        async with fleet.connect("controller") as controller:
            js = controller.nats.jetstream(timeout=1)
            stream = await retried(lambda: js.add_stream(name="J", subjects=[subjects.JOURNAL], num_replicas=3))
            await retried(lambda: js.publish(subjects.JOURNAL, b"1", headers={"Nats-Msg-Id": "1"}))
            leader = fleet.servers[int(stream.cluster.leader.removeprefix("server")) - 1]
            leader.kill()
            leader.wait()
            ack = await retried(lambda: js.publish(subjects.JOURNAL, b"2", headers={"Nats-Msg-Id": "2"}))
            assert ack.seq == 2
        async with fleet.connect("gpu1") as agent:
            assert agent.nats.is_connected


def test_the_nats_unit_runs_the_configuration_that_init_writes(tmp_path):
    unit = (Path(__file__).parents[2] / "systemd/benchfleet-nats.service").read_text()
    assert main(["init", str(tmp_path / "f"), "--host", "head"]) == 0
    check = next(line for line in unit.splitlines() if line.startswith("ExecReload=")).split()[2:]
    flags = [word.replace("/etc/benchfleet/fleet", str(tmp_path / "f")) for word in check]
    subprocess.run([new_nats_server_path(), *flags], check=True)
