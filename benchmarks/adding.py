"""python -m benchmarks.adding [--hosts N] [--tunnel] [--full]: from nothing to a first result on hosts, by ssh.

The hosts are sshds on loopback, each with an empty home folder of its own, so each is sent the install.
The floor is the same command through plain ssh, on all of them at once.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.rig import BENCHFLEET
from tests.support.sshd import Sshd

TARGET_SECONDS = 60
COMMAND = ["true"]


def timed(*words: str | Path) -> tuple[float, str]:
    started = time.perf_counter()
    output = subprocess.run([BENCHFLEET, *words], stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - started, output


def measure(folder: Path, names: list[str], flags: list[str]) -> None:
    started = time.perf_counter()
    logins = [subprocess.Popen(["ssh", name, *COMMAND], stdout=subprocess.DEVNULL) for name in names]
    assert not any(login.wait() for login in logins)
    floor = time.perf_counter() - started

    (job := folder / "job.toml").write_text(f'command = {json.dumps(COMMAND)}\n[resources]\neach = "node"\non = "gpu*"')
    adding, _ = timed("add", *names, *flags)
    running, output = timed("run", job, "--json")
    assert [json.loads(line)["state"] for line in output.splitlines()] == ["succeeded"] * len(names)
    upgrading, _ = timed("add", "--all")
    removing, _ = timed("remove", *names)
    print(f"nothing to a result on {len(names)} hosts: {adding + running:.1f} s (target on 3: {TARGET_SECONDS} s)")
    print(f"add {adding:.1f} s, run {running:.1f} s; add again {upgrading:.1f} s; remove {removing:.1f} s")
    print(f"floor, the command through plain ssh: {floor:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--tunnel", action="store_true")
    parser.add_argument("--full", action="store_true")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="benchfleet-benchmark-")))
        hosts = {f"gpu{n}": stack.enter_context(Sshd(folder / f"gpu{n}")) for n in range(1, args.hosts + 1)}
        first = hosts["gpu1"]
        first.config.write_text("".join(host.config.read_text().replace("*", name) for name, host in hosts.items()))
        for name in [name for name in os.environ if name.startswith("BENCHFLEET_")]:
            del os.environ[name]
        os.environ.update(BENCHFLEET_HOME=str(folder / "home"), BENCHFLEET_ENGINE="none")
        os.environ["PATH"] = f"{first.bin}:{os.environ['PATH']}"
        stack.callback(timed, "down")
        measure(folder, list(hosts), ["--tunnel"] * args.tunnel + ["--full"] * args.full)


if __name__ == "__main__":
    main()
