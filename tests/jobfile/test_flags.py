import argparse
import shlex

import pytest

from benchfleet.cli.job_flags import add_job_arguments, job_from_arguments
from benchfleet.jobfile import load_job
from benchfleet_proto.errors import InputError
from benchfleet_proto.matrix import cells
from benchfleet_proto.spec import Resources

FILE = """
command = "x"
timeout = 5
env = { A = "file", B = "file" }
matrix.backend = [{ name = "rocm", box = "a" }]
resources = { gpus = { min = 2, prefer = 4 }, exclusive = true, on = "old" }
"""


@pytest.fixture(autouse=True)
def job_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(FILE)


def spec_of(line):
    parser = argparse.ArgumentParser()
    add_job_arguments(parser)
    before, dashes, after = f" {line} ".partition(" -- ")
    args = parser.parse_intermixed_args(shlex.split(before))
    if dashes:
        args.command = shlex.split(after)
    return load_job(*job_from_arguments(args))


def test_no_flags_change_nothing():
    assert spec_of("job.toml") == load_job("job.toml")


def test_flags_override_the_file():
    spec = spec_of(
        "--name n --gpus 0 --vram 1GiB --timeout 2m job.toml --queue-timeout 1h --max-attempts 1 --priority -5 "
        "--repeat 4 --env A=x=y --env C= --on a,b --on c --on-drained"
    )
    assert (spec.name, spec.timeout, spec.queue_timeout) == ("n", 120, 3600)
    assert (spec.max_attempts, spec.priority, spec.repeat) == (1, -5, 4)
    assert spec.env == {"A": "x=y", "B": "file", "C": ""}
    assert spec.resources == Resources(gpus=0, vram=2**30, on=("a", "b", "c"), exclusive=True, on_drained=True)


def test_a_command_with_a_sweep():
    spec = spec_of(r"--set 'n=1, 2' --set 'n=3\,4' --exclusive -- echo -- ${n} --name")
    assert spec.steps[0].command == ["echo", "--", "${n}", "--name"]
    assert (spec.name, spec.resources.exclusive, cells(spec.matrix)) == (
        "echo",
        True,
        [{"n": 1}, {"n": 2}, {"n": "3,4"}],
    )


def test_python_may_override_any_key():
    spec = load_job("job.toml", {"workdir": "/data", "link": "switch", "timeout": None, "resources": {"nodes": 2}})
    assert (spec.workdir, spec.resources.link, spec.timeout, spec.resources.nodes) == ("/data", "switch", 5, 2)
    with pytest.raises(InputError, match=r"^a job has no option 'gpu'; did you mean 'gpus'"):
        load_job("job.toml", {"gpu": 1})
    with pytest.raises(InputError, match=r"^option expect: counts the jobs"):
        load_job("job.toml", {"expect": 1})


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "nothing to run"),
        ("--", "nothing follows --"),
        ("job.toml -- echo", "give a job file or a command after --, not both"),
        ("job.toml job.toml", "give one job file at a time"),
        (".", "'.' is a folder"),
        (
            "echo 'a b'",
            "'echo' is not a job file (.toml, .yaml, .yml or .json)\nto run a command, put -- before it: -- echo 'a b'",
        ),
        ("gone.toml", "gone.toml: no such file"),
        ("job.toml --queue-timeout soon", "--queue-timeout: 'soon' is not a duration"),
        ("job.toml --gpus=-1", "--gpus: expected a count of GPUs"),
        ("job.toml --gpus ${tp}", "--gpus: the matrix has no key 'tp'"),
        ("job.toml --name a/b", "--name: 'a/b' is not a name"),
        ("job.toml --env A", "--env: expected NAME=VALUE"),
        ("job.toml --env 1A=b", "--env 1A: '1A' cannot name a variable"),
        ("job.toml --set a=1,", "--set a: a value is empty"),
        ("job.toml --set a=1,1", "--set a: lists '1' twice"),
        ("job.toml --set PATH=a", "--set PATH: a string command"),
        ("job.toml --set backend=rcom", "--set backend: no table is named 'rcom'; did you mean 'rocm'?"),
    ],
)
def test_an_error_names_the_flag(line, expected):
    with pytest.raises(InputError) as caught:
        spec_of(line)
    assert str(caught.value).startswith(expected)
