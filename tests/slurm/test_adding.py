import os
import re
import stat
import tomllib

import psutil

from tests.support.cluster import BENCHFLEET, Part
from tests.support.fleet import SecuredFleet
from tests.support.waiting import until

REPORT = 'echo "cpus $(grep Cpus_allowed_list /proc/self/status | cut -f2) gpus $CUDA_VISIBLE_DEVICES ${LEAK-}."'


def test_two_allocations_on_one_host_are_two_nodes_with_their_own_gpus_and_cpus(fleet, monkeypatch):
    monkeypatch.setenv("LEAK", "from the shell")
    added = fleet.lines("add", "--slurm", "-p gpu --gres=gpu:2 -t 30", "--count", 2)
    assert [(line["state"], line["gpus"]) for line in added] == [("ready", 2)] * 2
    nodes = fleet.allocations()
    assert sorted([gpu["index"] for gpu in node["gpus"]] for node in nodes.values()) == [[0, 1], [2, 3]]
    assert all(1700 < node["seconds_left"] <= 1800 for node in nodes.values())
    seen = [
        re.search(r"cpus (\d+) gpus (\S+) \.", fleet("run", "--on", name, "--gpus", 2, "--", "sh", "-c", REPORT).stdout)
        for name in nodes
    ]
    assert len({found[1] for found in seen}) == 2 and {found[2] for found in seen} == {"0,1", "2,3"}
    (job,) = fleet.lines("submit", "--timeout", "1h", "--", "true")
    assert "no node that fits stays that long" in fleet("why", job["submission"]).stdout


def test_an_allocation_without_gpus_offers_none(fleet, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert [line["gpus"] for line in fleet.lines("add", "--slurm", "--time=5")] == [0]


def test_a_login_is_in_no_command_line_script_or_open_file(fleet, slurm):
    (added,) = fleet.lines("add", "--slurm", "--gres=gpu:1")
    password = tomllib.loads((fleet.home / "nodes" / f"{added['node']}.toml").read_text())["password"]
    shown = slurm.run("scontrol", "write", "batch_script", added["allocation"], "-")
    shown += slurm.run("scontrol", "show", "job", added["allocation"])
    shown += str([process.info["cmdline"] for process in psutil.process_iter(["cmdline"])])
    assert password not in shown
    files = [path for folder in (fleet.home / "slurm", slurm.folder) for path in folder.rglob("*") if path.is_file()]
    (holder,) = (path for path in files if password.encode() in path.read_bytes())
    assert stat.S_IMODE(holder.stat().st_mode) == 0o600


def test_idle_nodes_leave_and_their_logins_do_not_pile_up(fleet, slurm):
    for _ in range(2):
        (added,) = fleet.lines("add", "--slurm", "--gres=gpu:1", "--idle-exit", "2s")
        assert fleet.logins() == [added["node"]]
        until(lambda: not slurm.jobs())
        assert fleet.allocations() == {}
        assert "JobState=COMPLETED" in slurm.run("scontrol", "show", "job", added["allocation"])
    assert "lost" not in fleet("doctor").stdout
    assert "removed" in fleet("remove", added["node"]).stdout
    assert fleet.logins() == []
    assert {path.suffix for path in fleet.home.glob("slurm/*/*")} == {".log"}


def test_remove_cancels_running_and_pending_allocations(fleet, slurm):
    added = fleet.lines("add", "--slurm", "--gres=gpu:4", "--count", 2)
    assert [(line["state"], line["pending"]) for line in added] == [("ready", None), (None, "Resources")]
    fleet("remove", "slurm-*")
    until(lambda: not slurm.jobs())
    assert fleet.allocations() == {} and fleet.logins() == []


def test_a_job_waits_for_a_pending_allocations_gpus_and_does_not_run_on_the_login_node(fleet, slurm):
    (added,) = fleet.lines("add", "--slurm", "--gres=gpu:1 --hold")
    (job,) = fleet.lines("submit", "--", "true")
    slurm.run("scontrol", "release", added["allocation"])
    fleet("wait", job["submission"])
    (record,) = fleet.lines("show", job["submission"])
    assert record["attempts"][0]["nodes"][0]["node"] == added["node"]


def test_sbatchs_error_is_shown_and_nothing_is_left(fleet):
    assert "invalid partition specified: nowhere" in fleet("add", "--slurm", "-p nowhere", status=2).stderr
    assert fleet.logins() == []


def test_a_node_that_cannot_reach_the_broker_says_why_and_gives_its_allocation_back(fleet, slurm):
    (added,) = fleet.lines("add", "--slurm", "--export=ALL,BENCHFLEET_SERVER=tls://192.0.2.1:9", status=1)
    assert "localhost has no route to the broker: cannot reach" in added["error"]
    until(lambda: not slurm.jobs())
    assert fleet.logins() == []


def test_an_agents_error_is_shown(fleet):
    assert "--slots is 0" in fleet("add", "--slurm", "-t 5", "--agent-flags", "--slots 0", status=1).stdout


def test_a_home_folder_with_odd_characters_works(fleet, monkeypatch, tmp_path):
    monkeypatch.setenv("BENCHFLEET_HOME", os.fspath(tmp_path / "it's 100%j $HOME"))
    assert [line["state"] for line in fleet.lines("add", "--slurm", "-t 5")] == ["ready"]


def test_a_fleet_from_init_takes_an_allocation_and_remove_waits_for_its_job(fleet, slurm, tmp_path):
    with SecuredFleet(tmp_path / "fleet", nodes=["gpu1"]) as secured:
        controller = Part(
            [*BENCHFLEET, "controller", f"--creds={secured.creds('controller')}"], tmp_path / "controller"
        )
        try:
            controller.start().await_event("active")
            (added,) = fleet.lines("add", "--slurm", "--gres=gpu:1", "--fleet", secured.folder)
            admin = f"--creds={secured.creds('operator')}"
            (job,) = fleet.lines("submit", admin, "--", "sleep", 4)
            fleet("remove", added["allocation"], admin)
            (record,) = fleet.lines("show", job["submission"], admin)
            assert (record["state"], len(record["attempts"])) == ("succeeded", 1)
            assert slurm.jobs() == {} and [path.stem for path in secured.folder.glob("nodes/*")] == ["gpu1"]
        finally:
            controller.kill()


def test_a_job_that_slurm_would_never_start_is_not_left_pending(fleet, slurm):
    # Slurm gives PartitionConfig or PartitionTimeLimit, from one run to the next.
    assert "never start it (Partition" in fleet("add", "--slurm", "-p urgent -t 60", status=1).stdout
    assert slurm.jobs() == {} and fleet.logins() == []
