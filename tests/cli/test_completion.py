"""Each shell's own completion, with the script loaded."""

import os
import pty
import select
import shutil
import subprocess
import sys
import time

import pytest

from tests.support.waiting import DEADLINE_SECONDS

# What is typed before the tab key, and the only word that completes it.
CASES = [
    ("dashb", "dashboard"),
    ("run --max-att", "--max-attempts"),
    ("run nightly-", "nightly-sweep.toml"),
    ("classify nightly-", "nightly-sweep.toml"),
    ("completion fi", "fish"),
    ("controller --state-dir stat", "state-folder"),
]
INTERACTIVE = {
    "bash": (["bash", "--norc", "--noprofile", "-i"], "source ./script"),
    "zsh": (["zsh", "-f", "-i"], "autoload -U compinit; compinit -u -D; source ./script"),
}


def prepare(shell, folder):
    if not shutil.which(shell):
        pytest.skip(f"no {shell} on PATH")
    (folder / "script").write_bytes(subprocess.check_output([sys.executable, "-m", "benchfleet", "completion", shell]))
    (folder / "nightly-sweep.toml").touch()
    (folder / "state-folder").mkdir()
    return {"cwd": folder, "env": {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "xterm"}}


@pytest.mark.parametrize("shell", INTERACTIVE)
def test_the_tab_key(shell, tmp_path):
    options, (command, loading) = prepare(shell, tmp_path), INTERACTIVE[shell]
    ours, theirs = pty.openpty()
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True, **options)
    os.close(theirs)
    lines = [loading, 'benchfleet() { echo "$@" >>typed; }', *(f"benchfleet {typed}\t" for typed, _ in CASES)]
    try:
        for number, line in enumerate(lines):
            # A tab that is typed before the prompt is drawn would be taken as a plain one.
            os.write(ours, f"PS1=ready$(({number}))%\n".encode())
            read_until(ours, f"ready{number}".encode())
            os.write(ours, f"{line}\n".encode())
        os.write(ours, b"echo done$((0))\n")
        read_until(ours, b"done0")
    finally:
        process.kill()
        process.wait()
        os.close(ours)
    completed = [line.split()[-1].rstrip("/") for line in (tmp_path / "typed").read_text().splitlines()]
    assert completed == [word for _, word in CASES]


def read_until(terminal, wanted):
    seen, deadline = b"", time.monotonic() + DEADLINE_SECONDS
    while wanted not in seen:
        assert select.select([terminal], [], [], max(deadline - time.monotonic(), 0))[0], seen
        seen += os.read(terminal, 65536)


def test_fish(tmp_path):
    options = prepare("fish", tmp_path)
    script = "; ".join(["source ./script", *(f"complete -C 'benchfleet {typed}' | head -n 1" for typed, _ in CASES)])
    done = subprocess.run(["fish", "--no-config", "-c", script], capture_output=True, text=True, **options)
    assert done.stderr == ""
    assert [line.split("\t")[0].rstrip("/") for line in done.stdout.splitlines()] == [word for _, word in CASES]
