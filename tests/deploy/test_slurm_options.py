"""What `add --slurm` checks before it asks Slurm. tests/slurm has the rest, against a real one."""

import pytest

from benchfleet.cli.main import main, parse_arguments
from benchfleet.client.hosts.slurm.commands import asks_for_gpus, parse_options


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", []),
        ("sbatch -p gpu \\\n  -N1\r\n--exclusive", ["-p", "gpu", "-N1", "--exclusive"]),
        ("--comment 'a; $b' --export ALL,A=1 --nodes=1", ["--comment", "a; $b", "--export", "ALL,A=1", "--nodes=1"]),
    ],
)
def test_options_are_split_as_a_shell_would(text, words):
    assert parse_options(text) == words


@pytest.mark.parametrize(
    ("text", "asks"), [("--gres gpu:a100:2", True), ("-G2", True), ("--gpus-per-node=8", True), ("-p gpu", False)]
)
def test_whether_options_ask_for_gpus(text, asks):
    assert asks_for_gpus(parse_options(text)) == asks


def test_a_lone_option_is_the_value_of_slurm():
    assert parse_arguments("add", ["--slurm", "--gres=gpu:8", "--count", "2"]).slurm == "--gres=gpu:8"


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["--slurm", "-p gpu job.sh"], "'job.sh' is no option of sbatch"),
        (["--slurm", "-N 4"], "give --count for more"),
        (["--slurm", "--array=0-3"], "give --count for more"),
        (["--slurm", "--wrap hostname"], "benchfleet run"),
        (["--slurm", "-p 'gpu"], "no closing quotation"),
        (["--slurm", "-p", "gpu"], "quote all of sbatch's options"),
        (["--slurm", "--count", "2"], "expected one argument"),
        (["--slurm", "", "--count", "0"], "from 1 to 1000"),
        (["--slurm", "", "--idle-exit", "soon"], "not a duration"),
        (["--slurm", "", "--tunnel"], "over ssh"),
        (["gpu1", "--count", "2"], "go with --slurm"),
        (["--slurm", "-p gpu"], "there is no sbatch on this host"),
    ],
)
def test_a_mistake_is_named_and_starts_nothing(arguments, problem, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["add", *arguments]) == 2
    assert problem in capsys.readouterr().err
    assert not (tmp_path / "home" / "run").exists()
