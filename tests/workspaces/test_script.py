"""`show --script`: each script is run, and must do what the attempt did."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchfleet import InputError
from tests.support.waiting import until
from tests.workspaces.engines import Engine, push

TOKEN = "hf_" + "a1B2c3D4e5" * 3 + "wxyz"


def by_hand(fleet, job, *flags, shell="/bin/sh", **variables):
    shown = fleet.cli("show", job.id, "--script", *flags)
    assert shown.returncode == 0, shown.stderr
    Path("again.sh").write_bytes(shown.stdout)
    command, environment = [shell, os.path.abspath("again.sh")], {"PATH": "/usr/bin:/bin", "TMPDIR": os.getcwd()}
    done = subprocess.run(command, cwd="/", env=environment | variables, capture_output=True, text=True, timeout=60)
    return shown.stdout.decode(), done


def run(fleet, **keys):
    (record,) = fleet.client.run({"max_attempts": 1} | keys)
    return record


@pytest.mark.parametrize("wrapper", [[], ["env", "-i", "WRAPPED=yes"]])
@pytest.mark.parametrize("as_string", [True, False])
def test_the_script_prints_what_the_attempt_did_and_ends_alike(fleet, wrapper, as_string):
    text = 'it\'s $(touch pwned) `x`\n"é" # END'
    shell = 'pwd; echo "$CUDA_VISIBLE_DEVICES $MODE $WRAPPED"; printf "%s\\n" "$text"; (exit 7) | cat'
    command = shell if as_string else ["sh", "-c", f"text=$1; {shell}", "sh", "${text}"]
    os.mkdir("a folder")
    keys = {"matrix": {"text": [text], "n": [3]}, "env": {"MODE": "fast-${n}"}, "workdir": "a folder"}
    job = run(fleet, command=command, resources={"gpus": 2}, **keys, **({"wrapper": wrapper} if wrapper else {}))
    _, done = by_hand(fleet, job)
    assert (done.returncode, done.stdout, done.stderr) == (7, fleet.client.logs(job).decode(), "")
    assert done.stdout.startswith(f"{os.getcwd()}/a folder\n") and "fast-3" in done.stdout and text in done.stdout
    assert not list(Path().rglob("pwned"))


@pytest.mark.parametrize("wrapper", [{}, {"wrapper": ["env", "-i"]}])
def test_secrets_stay_names_and_reach_the_command(fleet, wrapper):
    declared = "it's a\nlong secret"
    (fleet.agents[0].state_dir / "secrets" / "DB_LOGIN").write_text(f"\ufeff {declared} \r\n")
    command = ["sh", "-c", 'printf "%s|%s|%s" "$DB_LOGIN" "$HF_TOKEN" "$2"', "sh", "--api-key", "${k}"]
    keys = {"secrets": ["DB_LOGIN"], "env": {"HF_TOKEN": TOKEN}, "matrix": {"k": ["9f8e7d6c5b4a3f2e"]}}
    job = run(fleet, command=command, resources={"on": "n1"}, **keys, **wrapper)
    script, done = by_hand(fleet, job, HF_TOKEN=TOKEN, k="given")
    assert done.stdout == f"{declared}|{TOKEN}|given"
    assert not any(secret in script for secret in (TOKEN, "long secret", "9f8e7d6c5b4a3f2e"))
    _, done = by_hand(fleet, job)
    assert (done.returncode, done.stdout) == (2, "") and "set it to the secret" in done.stderr


def test_shipped_files_are_as_they_were_shipped_on_every_run(fleet):
    Path("data.txt").write_text("first\n")
    job = run(
        fleet, command='cat data.txt; echo spoiled > data.txt; [ "$PWD" = "$BENCHFLEET_SCRATCH" ]', files=["data.txt"]
    )
    Path("data.txt").write_text("changed\n")
    for _ in range(2):
        _, done = by_hand(fleet, job)
        assert (done.returncode, done.stdout) == (0, "first\n")


def test_steps_keep_their_order_and_rules_and_a_server_is_ended(fleet):
    server = f"echo $$ > pid; exec {sys.executable} -m http.server -b 127.0.0.1 $BENCHFLEET_PORT >/dev/null 2>&1"
    steps = [
        {"name": "server", "command": server, "background": True, "ready": "http://127.0.0.1:${BENCHFLEET_PORT}/"},
        {"name": "may-fail", "command": "echo one $WHO; exit 9", "on_error": "continue", "env": {"WHO": "me"}},
        {"name": "skipped", "command": "echo no", "when": {"n": 2}},
        {"name": "fails", "command": "echo two $WHO; exit 5"},
        {"name": "not-run", "command": "echo no"},
        {"name": "last", "command": "echo three; exit 6", "always": True},
    ]
    (job, _) = fleet.client.run({"steps": steps, "matrix": {"n": [1, 2]}, "max_attempts": 1})
    _, done = by_hand(fleet, job)
    assert (done.returncode, done.stdout) == (5, "one me\ntwo\nthree\n")
    until(lambda: not os.path.exists(f"/proc/{Path('pid').read_text().strip()}/cwd"))


@pytest.mark.parametrize(("ending", "status"), [("exit 4", 4), ("true", 1)])
def test_a_background_step_that_ends_fails_the_script_too(fleet, ending, status):
    steps = [
        {"name": "server", "command": f"echo $$ > pid; {ending}", "background": True},
        {"name": "client", "command": "until [ -s pid ] && [ ! -e /proc/$(cat pid)/cwd ]; do sleep 0.05; done"},
        {"name": "not-run", "command": "echo no"},
    ]
    job = run(fleet, steps=steps)
    os.remove("pid")
    _, done = by_hand(fleet, job)
    assert (job.state, done.returncode, done.stdout) == ("failed", status, "")


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_a_jobs_variables_neither_disturb_the_script_nor_are_changed_by_it(fleet, shell, tmp_path):
    (tmp_path / "show").symlink_to(shutil.which("printenv"))
    env = {"status": "a", "background": "b", "UID": "77", "RANDOM": "5", "OPTIND": "c", "PATH": str(tmp_path)}
    steps = [{"name": "first", "command": ["show", "status"]}, {"name": "second", "command": ["show", *env]}]
    job = run(fleet, steps=steps, env=env)
    _, done = by_hand(fleet, job, shell=shell)
    assert (done.returncode, done.stdout, done.stderr) == (0, fleet.client.logs(job).decode(), "")


def test_the_script_has_the_tuning_that_the_job_inherited_from_its_agent(cluster, monkeypatch):
    with monkeypatch.context() as agents:
        for name, value in {"HF_HOME": "/models", "OMP_NUM_THREADS": "3", "NOTE": "private"}.items():
            agents.setenv(name, value)
        agents.setenv("VLLM_API_KEY", TOKEN)
        cluster.add_agent("n1")
    cluster.await_nodes("n1")
    job = run(cluster, command="echo $HF_HOME $OMP_NUM_THREADS", env={"OMP_NUM_THREADS": "5"})
    script, done = by_hand(cluster, job)
    assert done.stdout == cluster.client.logs(job).decode() == "/models 5\n"
    assert "private" not in script and TOKEN not in script


def test_a_gangs_ranks_agree_on_where_to_meet(fleet):
    job = run(fleet, command="echo $NODE_RANK $BENCHFLEET_NODES $MASTER_ADDR:$MASTER_PORT", resources={"nodes": 2})
    first, second = (by_hand(fleet, job, "--rank", rank)[1].stdout.split() for rank in "01")
    assert (first[0], second[0], first[1:]) == ("0", "1", second[1:])
    with pytest.raises(InputError, match="no rank 2"):
        fleet.client.script(job, rank=2)


def test_a_built_workspace_is_used_and_a_failed_set_up_is_repeated(fleet, repository):
    repository().commit(name="from git\n")
    keys = {"source": {"git": "project"}, "command": 'cat "$BENCHFLEET_SOURCE/built"'}
    assert by_hand(fleet, run(fleet, setup="cp name built", **keys))[1].stdout == "from git\n"
    _, done = by_hand(fleet, run(fleet, setup="cat name; exit 3", **keys))
    assert done.returncode == 3 and done.stdout.endswith("from git\n")


def test_an_image_is_run_with_the_attempts_gpus_and_then_removed(cluster):
    image_id, _ = push(cluster, "base")
    engine = Engine(cluster, "n1", "podman")
    cluster.await_nodes("n1")
    job = run(cluster, image="base", command="echo $IMAGE_ID $CUDA_VISIBLE_DEVICES; exit 4", resources={"gpus": 2})
    _, done = by_hand(cluster, job)
    assert (done.returncode, done.stdout) == (4, f"{image_id} 0,1\n")
    *_, attempts, scripts = engine.lines("runs")
    assert scripts["--device"] == attempts["--device"] and not engine.containers


def test_a_folder_that_has_gone_stops_the_script(fleet, monkeypatch, tmp_path):
    os.mkdir("gone")
    monkeypatch.chdir("gone")
    job = run(fleet, command="echo ran")
    monkeypatch.chdir(tmp_path)
    os.rmdir("gone")
    _, done = by_hand(fleet, job)
    assert (done.returncode, done.stdout) == (2, "")


def test_a_job_that_never_ran_has_no_script(fleet):
    fleet.client.cancel(receipt := fleet.client.submit(["true"], on="nowhere"))
    with pytest.raises(InputError, match="has not run on any node"):
        fleet.client.script(receipt)
