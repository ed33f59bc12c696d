"""A fleet's folder, its store and its head move, and it loses nothing."""

import contextlib
import json
import shutil
import subprocess

import pytest

import benchfleet
from benchfleet.broker import binary as nats_binary
from benchfleet.broker.fleet_folder import FleetFolder
from benchfleet.cli.main import main
from benchfleet.deploy.doctor.folder import check_folder
from benchfleet_proto.credentials import read_credentials
from tests.support.broker import new_nats_server_path
from tests.support.cluster import AGENT, BENCHFLEET, Part
from tests.support.fleet import loopback_address
from tests.support.old_store import assert_is_whole, unpack_old_store
from tests.support.waiting import until


def init(folder, *flags):
    return main(["init", str(folder), *map(str, flags)])


def used_fleet(folder, *flags, release="this", store=None):
    """With three jobs in its store."""
    flags = [*flags, "--store-dir", store] if store else flags
    assert init(folder, "--host", loopback_address(), "--node", "later", "--store-size", "40GiB", *flags) == 0
    unpack_old_store((store or folder / "store") / "server1")
    if release == "0.2":
        as_release_0_2_wrote_it(folder)
    return folder


def as_release_0_2_wrote_it(folder, **changes):
    state = json.loads((folder / "fleet.json").read_text()) | {"nats_version": [2, 9, 10]} | changes
    keys = ["version", "servers", "store", "store_size", "nats_version", "users", "authority", "certificate"]
    (folder / "fleet.json").write_text(json.dumps({key: state[key] for key in keys}))
    (folder / "nats/nats.conf").write_text(
        f'tls {{\n  cert_file: "{folder}/nats/server.pem"\n  key_file: "{folder}/nats/server.key"\n}}\n'
        f'jetstream {{\n  store_dir: "{state["store"]}/server1"\n  max_file_store: {state["store_size"]}\n'
        '  # From nats-server 2.10 on: sync_interval: always\n}\ninclude "users.conf"\ninclude "site.conf"\n'
    )


def store_of(folder):
    (line,) = [line for line in (folder / "nats/nats.conf").read_text().splitlines() if "store_dir" in line]
    return json.loads(line.partition(": ")[2].rstrip(",")).removesuffix("/server1")


def problems(folder):
    return {finding.check: finding.detail for finding in check_folder(FleetFolder(folder)) if finding.status != "ok"}


@contextlib.contextmanager
def running(folder, scratch):
    log = scratch / "nats.log"
    with log.open("w") as output:
        server = subprocess.Popen([new_nats_server_path(), "-c", folder / "nats/nats.conf"], stderr=output)
    controller = Part([*BENCHFLEET, "controller", f"--creds={folder}/credentials/controller.toml"], scratch / "index")
    try:
        until(lambda: "Server is ready" in log.read_text())
        controller.start().await_event("active")
        with benchfleet.Client(creds=folder / "credentials/operator.toml") as client:
            yield client
    finally:
        if controller.process:
            controller.kill()
        server.kill()
        server.wait()


def test_the_last_releases_fleet_moves_to_another_folder_and_name(tmp_path, capsys):
    old, new = used_fleet(tmp_path / "old", release="0.2"), tmp_path / "srv/new"
    before = read_credentials(old / "nodes/later.toml")
    new.parent.mkdir()
    old.rename(new)
    capsys.readouterr()
    main(["doctor", "--creds", str(new / "credentials/operator.toml")])
    assert f"fail  folder       {new} has moved, and its settings still name {old}" in capsys.readouterr().out

    address = loopback_address()
    assert init(new, "--host", address) == 0
    assert "NOT IN FORCE until you restart" in capsys.readouterr().out
    assert '"sync_interval": "always"' in (new / "nats/nats.conf").read_text()
    after = read_credentials(new / "nodes/later.toml")
    assert (after.server, after.password, after.ca) == (f"tls://{address}", before.password, before.ca)
    with running(new, tmp_path) as client:
        assert_is_whole(client, tmp_path / "artifacts")
        agent = Part([*AGENT, f"--creds={new}/nodes/later.toml", "--simulate=single"], tmp_path / "agent").start()
        try:
            client.wait(3, timeout=60)
            assert client.logs(3) == b"waited\n"
            assert client.run(["true"])[0].id == 4
        finally:
            agent.kill()
            subprocess.run([*AGENT, f"--state-dir={agent.state_dir}", "--stop-jobs"], check=True)
    assert (problems(new), old.exists()) == ({}, False)


@pytest.mark.parametrize("release", ["this", "0.2"])
@pytest.mark.parametrize("how", [shutil.move, shutil.copytree])
def test_a_store_in_the_folder_goes_with_it(tmp_path, release, how):
    new = how(used_fleet(tmp_path / "old", release=release), tmp_path / "new")
    assert "has moved" in problems(new)["folder"]
    assert init(new) == 0
    assert (store_of(new), problems(new)) == (f"{new}/store", {})


def test_a_store_that_was_not_taken_along_stays_in_use(tmp_path, capsys):
    old, new = used_fleet(tmp_path / "old"), tmp_path / "new"
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("store"))
    assert init(new) == 0
    assert store_of(new) == f"{old}/store"
    assert "which has not moved" in capsys.readouterr().out
    shutil.rmtree(old)
    assert "now holds none" in problems(new)["store"]


def test_a_store_elsewhere_is_moved_by_naming_its_new_place(tmp_path, capsys):
    folder = used_fleet(tmp_path / "fleet", store=tmp_path / "small")
    assert init(folder, "--store-dir", tmp_path / "large") == 2
    assert f"mv -T {tmp_path}/small {tmp_path}/large" in capsys.readouterr().err
    assert store_of(folder) == f"{tmp_path}/small"
    (tmp_path / "small").rename(tmp_path / "large")
    assert init(folder, "--store-dir", tmp_path / "large") == 0
    moved = folder.rename(tmp_path / "moved")
    assert init(moved) == 0
    assert (store_of(moved), problems(moved)) == (f"{tmp_path}/large", {})


@pytest.mark.parametrize("was_started", [False, True])
def test_a_store_that_the_last_release_lost_in_a_move_is_found(tmp_path, capsys, was_started):
    folder, stale = used_fleet(tmp_path / "new"), tmp_path / "old/store"
    as_release_0_2_wrote_it(folder, store=str(stale))
    if was_started:
        unpack_old_store(stale / "server1")
    assert str(stale) in problems(folder)["folder"]
    if was_started:
        assert init(folder) == 2
        assert f"--store-dir {folder}/store" in capsys.readouterr().err
    assert init(folder, *(["--store-dir", folder / "store"] if was_started else [])) == 0
    assert (store_of(folder), problems(folder)) == (f"{folder}/store", {})


def test_three_servers_keep_their_stores_and_their_order(tmp_path, capsys):
    assert init(tmp_path / "old", "--host", "a,b,c") == 0
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert init(new, "--host", "b,c,d") == 2
    assert "keep the order" in capsys.readouterr().err
    assert init(new, "--host", "d,b,c") == 0
    settings = (new / "nats/server2.conf").read_text()
    assert f"{tmp_path}/old/store/server2" in settings and "nats-route://d:6222" in settings


def test_a_copy_that_lost_its_modes_is_made_private_again(tmp_path):
    folder = used_fleet(tmp_path / "fleet", store=tmp_path / "store")
    subprocess.run(["chmod", "-R", "go+rX", tmp_path], check=True)
    assert "other users may read" in problems(folder)["folder"]
    assert init(folder) == 0
    secrets = [folder, folder / "fleet.json", *folder.glob("*/*.toml"), tmp_path / "store/server1"]
    assert [path for path in secrets if path.stat().st_mode & 0o077] == []


def test_a_fleet_on_2_9_is_not_given_settings_that_stop_its_server(tmp_path, monkeypatch, capsys):
    folder = used_fleet(tmp_path / "fleet", release="0.2")
    before = (folder / "nats/nats.conf").read_text()
    monkeypatch.setenv("PATH", "/nonexistent")
    monkeypatch.setattr(nats_binary, "SYSTEM_FOLDERS", ())
    assert init(folder, "--node", "gpu2") == 2
    assert "benchfleet install-nats" in capsys.readouterr().err
    assert (folder / "nats/nats.conf").read_text() == before
    assert init(folder, "--node", "gpu2", "--nats-version", "2.10") == 0


def test_a_store_size_below_what_the_streams_have_reserved_is_refused(tmp_path, capsys):
    assert init(used_fleet(tmp_path / "fleet"), "--store-size", "10GiB") == 2
    assert "have reserved 17.5 GiB" in capsys.readouterr().err
