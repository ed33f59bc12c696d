import json
import re
from datetime import timedelta

import pytest

from benchfleet.broker import certificates
from benchfleet.cli.main import main
from benchfleet.deploy.doctor import cluster, host
from benchfleet.deploy.doctor.broker import Greeting, _check_access, _check_version, check_sync
from benchfleet.deploy.doctor.nodes import check_fleet
from benchfleet_proto import __version__
from benchfleet_proto.api import GpuView, NodeView, Status
from benchfleet_proto.credentials import read_credentials
from tests.support.broker import free_port
from tests.support.fleet import SecuredFleet


@pytest.fixture
def doctor(capsys, monkeypatch):
    """The exit status, and what is not ok, by check. This host's own GPUs are left out."""
    monkeypatch.setattr(host, "check_drivers", list)

    def run(*flags):
        status = main(["doctor", "--json", *map(str, flags)])
        findings = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert all(finding["fix"] for finding in findings if finding["status"] != "ok")
        return status, {f["check"]: f"{f['status']}: {f['detail']}; {f['fix']}" for f in findings if f["fix"]}

    return run


def test_no_server(doctor):
    status, problems = doctor("--server", f"127.0.0.1:{free_port()}")
    assert (status, list(problems)) == (3, ["server"])


def test_an_open_server_without_a_controller(doctor, broker, monkeypatch):
    monkeypatch.setattr(cluster, "ANSWER_SECONDS", 0.5)
    status, problems = doctor("--server", broker.url)
    assert (status, list(problems)) == (3, ["access", "sync", "controller"])
    assert "start `benchfleet controller`" in problems["controller"]


def test_a_nodes_credentials_sound_readable_and_wrong(doctor, tmp_path):
    with SecuredFleet(tmp_path / "f") as fleet:
        creds = fleet.creds("gpu1")
        status, problems = doctor("--creds", creds)
        assert (status, list(problems)) == (0, [])
        creds.chmod(0o644)
        creds.write_text(creds.read_text().replace(read_credentials(creds).password, "wrong"))
        status, problems = doctor("--creds", creds)
    assert status == 3
    assert f"chmod 600 {creds}" in problems["credentials"]
    assert "refused the credentials" in problems["login"]


@pytest.mark.parametrize(("days", "verdict"), [(10, "warn: .* 9 more days"), (-1, "fail: .*expired")])
def test_a_certificate_near_or_past_its_end(doctor, tmp_path, monkeypatch, days, verdict):
    monkeypatch.setattr(certificates, "SERVER_LIFE", timedelta(days=days))
    with SecuredFleet(tmp_path / "f") as fleet:
        assert re.match(f"{verdict}.*--renew", doctor("--creds", fleet.creds("gpu1"))[1]["tls"])


@pytest.mark.parametrize(
    ("greeting", "status"),
    [
        (Greeting("2.10.0", jetstream=True), "ok"),
        (Greeting("2.10.27"), "fail"),
        (Greeting("2.10.22", jetstream=True, cluster="c"), "fail"),
        (Greeting("2.11.0-RC.1", jetstream=True, cluster="c"), "ok"),
    ],
)
def test_server_versions(greeting, status):
    assert _check_version("nats://a", greeting).status == status


def test_an_open_server_off_the_loopback_is_a_failure():
    assert [finding.status for finding in _check_access("nats://head", "head", Greeting("2.10.0"))] == ["fail", "warn"]


@pytest.mark.parametrize(
    ("version", "text", "status"),
    [
        ("2.10.0", "jetstream { sync_interval: always }", "ok"),
        ("2.10.0", '{"jetstream": {"sync": "Always"}}', "ok"),
        ("2.10.0", 'include "js.conf"', "ok"),
        ("2.10.0", "include nats.conf\njetstream {\r\n # sync_interval: always\r\n sync_interval: 2m }", "warn"),
        ("2.9.10", "jetstream { sync_interval: always }", "warn"),
    ],
)
def test_the_sync_setting(tmp_path, version, text, status):
    (tmp_path / "js.conf").write_text("jetstream {\n  sync_interval = always\n}")
    (tmp_path / "nats.conf").write_text(text)
    assert check_sync([Greeting(version)], tmp_path / "nats.conf").status == status
    ours = check_sync([Greeting(version)], tmp_path / "nats.conf", ours=True)
    assert ours.status == ("ok" if status == "ok" else "fail")


def test_the_fleets_troubles_are_each_named():
    def node(name, state="ready", driver="550", gpu="free", **fields):
        gpus = [GpuView(index=3, vendor="nvidia", driver=driver, state=gpu, reason="Xid 79")]
        return NodeView(name=name, state=state, gpus=gpus, **{"agent_version": __version__, **fields})

    status = Status(controller_version=__version__, cluster="c", epoch=1, jobs={}, nodes_heard=[], dropped_messages=0)
    assert {finding.status for finding in check_fleet(status, [node("a", disk_free=2**40)], local=False)} == {"ok"}
    assert "no agent has joined" in list(check_fleet(status, [], local=False))[1].detail
    nodes = [
        node("a", gpu="quarantined", disk_free=2**30),
        node("b", "lost", driver="1", agent_version="0.0.0", disk_free=0),
        node("c", "unhealthy", driver="570", reason="NVML hangs", agent_version="0.0.1"),
    ]
    assert [(f.status, f.detail) for f in check_fleet(status, nodes, local=False) if f.status != "ok"] == [
        ("warn", "GPU a:3 is quarantined: Xid 79"),
        ("warn", "b is lost"),
        ("fail", "c is unhealthy: NVML hangs"),
        ("warn", "the nvidia drivers differ: 550 (a); 570 (c)"),
        ("warn", "1 GiB free on a"),
        ("warn", f"benchfleet's versions differ: 0.0.1 (c); {__version__} (this command, the controller, a)"),
    ]


@pytest.mark.parametrize(
    ("vendor", "driver", "smi", "status", "words"),
    [
        ("0x10de", "nvidia", "echo 'GPU 0: H100'; echo '  MIG 1g'; echo 'GPU 1: H100'", "ok", "2 GPU(s)"),
        ("0x10de", "nvidia", "echo 'Driver/library version mismatch'; exit 18", "fail", "load the upgraded driver"),
        ("0x10de", "nvidia", None, "warn", "unchecked"),
        ("0x10de", "nouveau", None, "fail", "nouveau"),
        ("0x10de", "vfio-pci", None, "ok", "no NVIDIA or AMD GPU"),
        ("0x1002", None, None, "fail", "modprobe amdgpu"),
        ("0x1002", "amdgpu", None, "warn", "render"),
        ("0x1a03", "ast", None, "ok", "no NVIDIA or AMD GPU"),
    ],
)
def test_this_hosts_driver(tmp_path, monkeypatch, vendor, driver, smi, status, words):
    device = tmp_path / "sys/bus/pci/devices/0000:3b:00.0"
    device.mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text("0x030200\n")
    if driver:
        (device / "driver").symlink_to(f"../../drivers/{driver}")
    if smi:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    (finding,) = host.check_drivers(tmp_path)
    assert finding.status == status
    assert words in f"{finding.detail} {finding.fix}"
