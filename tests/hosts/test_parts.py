"""The parts of `add` that need no sshd."""

import asyncio
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from msgspec.structs import replace
from packaging.requirements import Requirement

from benchfleet import Client
from benchfleet.client.hosts import packages
from benchfleet.client.hosts.adding import sharing_gpus
from benchfleet.client.hosts.carrier import Carrier
from benchfleet.client.hosts.destinations import MAX_HOSTS, parse_targets
from benchfleet.client.hosts.on_host import installs
from benchfleet.client.hosts.on_host.service import Service, unit_text
from benchfleet.client.hosts.session import open_session
from benchfleet.client.shell_variables import shell_variables
from benchfleet.jobfile import load_job
from benchfleet.local.cluster import LocalCluster
from benchfleet.local.plan import Plan
from benchfleet_proto.api import GpuView, NodeView
from benchfleet_proto.errors import BenchfleetError, InputError


@pytest.mark.parametrize(
    ("text", "node", "destination"),
    [
        ("gpu1", "gpu1", "gpu1"),
        ("me@gpu2.example.org", "gpu2.example.org", "me@gpu2.example.org"),
        ("me@corp.org@10.0.0.5:2222", "10.0.0.5", "ssh://me@corp.org@10.0.0.5:2222"),
        ("big=ssh://me@gpu3:22/", "big", "ssh://me@gpu3:22"),
        ("me@fd00::5", "fd00--5", "me@fd00::5"),
        ("[::1]:2222", "1", "ssh://[::1]:2222"),
        ("\ufeff gpu1\r\n\r\ngpu1,", "gpu1", "gpu1"),
    ],
)
def test_ways_to_write_a_host(text, node, destination):
    assert parse_targets([text]) == [(node, destination)]


@pytest.mark.parametrize(
    "text",
    ["-oProxyCommand=x", "a=-F", "me@-x", "-l@x", "a b", "a;b", "$(x)", "`x`", "a%h", "a:0", "../x=a", "=a", "é"],
)
def test_what_ssh_or_a_shell_could_misread_is_no_host(text):
    with pytest.raises(InputError):
        parse_targets([text])


def test_two_hosts_need_two_names_and_there_is_a_limit():
    with pytest.raises(InputError, match="would both be the node gpu1"):
        parse_targets(["ann@gpu1", "bob@gpu1"])
    with pytest.raises(InputError, match="at most"):
        parse_targets(f"gpu{number}" for number in range(MAX_HOSTS + 1))


def test_the_agents_libraries_are_those_of_its_own_package():
    project = tomllib.loads((Path(__file__).parents[2] / "agent/pyproject.toml").read_text())["project"]
    assert {Requirement(text).name for text in project["dependencies"]} == set(packages.AGENT_LIBRARIES)


def test_the_full_install_has_what_benchfleet_needs_and_no_tool_of_its_developers():
    libraries = packages.installed_libraries(packages.direct_needs(full=True)).keys()
    assert libraries >= {"numpy", "pynacl", "yarl"}
    assert not libraries & {"pytest", "mypy", "benchfleet"}


def test_another_processor_with_no_index_to_fetch_from_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)

    async def carry():
        async with open_session(None, folder=str(tmp_path)) as session:
            session.survey = replace(session.survey, machine="riscv64", extension=".cpython-riscv64.so")
            with Carrier() as carrier:
                await carrier.carry(session, "cluster/node")

    with pytest.raises(BenchfleetError, match=r"on riscv64, and this is Python .* let pip reach an index"):
        asyncio.run(carry())


def test_an_install_that_has_no_room_is_refused_before_it_is_sent(tmp_path):
    with pytest.raises(BenchfleetError, match=r"is full: .* --dir"):
        installs.claim(tmp_path, tmp_path / "cluster/node", "new", size=2**60)


def test_an_install_stays_while_a_node_or_an_older_keeper_uses_it(tmp_path):
    one, two = tmp_path / "cluster/one", tmp_path / "cluster/two"
    for holder, name in [(one, "shared"), (two, "shared"), (one, "busy"), (one, "idle"), (one, "new")]:
        if not installs.claim(tmp_path, holder, name, size=0):
            (python := installs.python_of(tmp_path, name)).parent.mkdir(parents=True)
            python.symlink_to(Path(sys.executable).resolve())

    def left():
        return {path.name for path in tmp_path.glob("installs/*")}

    command = [installs.python_of(tmp_path, "busy"), "-c", "print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
        keeper.stdout.readline()
        installs.release(tmp_path, one, keep="new")
        keeper.communicate(b"\n")
    assert left() == {"shared", "busy", "new"}
    installs.release(tmp_path, one, keep=None)
    assert left() == {"shared"}


@pytest.mark.parametrize(
    ("loginctl", "is_unit"),
    [("echo Linger=yes", True), ('[ "$1" != show-user ] || echo Linger=no', True), ("echo Linger=no; exit 1", False)],
)
def test_a_user_unit_is_used_only_if_it_outlives_the_login(tmp_path, monkeypatch, loginctl, is_unit):
    for program, text in {"systemctl": f'echo "$2" >>{tmp_path}/calls', "loginctl": loginctl}.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    service = Service(tmp_path)
    try:
        assert service.start([sys.executable, "-c", "import signal; signal.pause()"]) == is_unit
        assert service.is_running()
        assert len(list(tmp_path.glob("systemd/user/*.service"))) == is_unit
    finally:
        service.stop()
    assert not service.is_running()
    assert ({"enable", "restart", "disable"} <= set((tmp_path / "calls").read_text().split())) == is_unit


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_reads_the_user_unit_whatever_its_words_hold(tmp_path):
    odd = 'a "b" 100%z $HOME \\q'
    text = unit_text(["/bin/true", odd], {"ODD": odd, "BASH_FUNC_f%%": "() {\n}"}, tmp_path / "100%z.log")
    (unit := tmp_path / "agent.service").write_text(text)
    assert f"ConditionHost={os.uname().nodename}\n" in text
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, [line for line in result.stderr.splitlines() if unit.name in line]) == (0, [])


def test_two_names_of_one_machine_are_seen_to_share_its_cards():
    def node(name, uuid, state="ready", simulated=False):
        return NodeView(name=name, state=state, gpus=[GpuView(index=0, uuid=uuid, simulated=simulated)])

    nodes = [node("new", "a"), node("twin", "a"), node("old", "a", "lost"), node("other", "b")]
    assert list(sharing_gpus(nodes[0], nodes)) == ["twin"]
    assert not list(sharing_gpus(node("sim", "a", simulated=True), nodes))


def test_what_is_about_this_host_still_goes_to_a_local_cluster_with_other_hosts():
    shell = {"OMP_NUM_THREADS": "2", "HF_HOME": "/data", "CUDA_VISIBLE_DEVICES": "0"}
    carried = shell_variables(shell, load_job(["true"]), is_local=True, has_guests=True)
    assert (carried.tuning | carried.visibility, carried.local_tuning) == (shell, ["HF_HOME"])
    assert carried.notices[1] == "not for added hosts, as they are about this one: CUDA_VISIBLE_DEVICES, HF_HOME"


@pytest.mark.skipif(not shutil.which("ssh"), reason="ssh is not installed")
def test_adding_only_this_machines_own_name_says_so_and_starts_nothing():
    with Client() as client:
        (report,) = client.add(Plan.new().node.upper())
    assert "this machine's own node" in report.error
    assert not LocalCluster().plan()
