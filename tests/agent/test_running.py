"""One command, from assignment to exit."""

import asyncio
import os
import sys

from benchfleet_agent.keeper.host import Host
from benchfleet_agent.keeper.layout import Layout
from benchfleet_proto.messages import Forget, Gang, Kill
from benchfleet_proto.spec import Origin
from tests.support.fake_controller import assignment, is_alive
from tests.support.waiting import eventually


def variables(log):
    return dict(line.split("=", 1) for line in log.decode().splitlines() if "=" in line)


async def test_output_is_kept_byte_for_byte(controller, agent):
    ending, logs = await controller.run(r"printf 'a\r\377'; printf b >&2; printf c >/dev/stdout; cat; exit 3")
    assert logs == [b"a\r\xffbc"]
    assert (ending.stop, ending.failed_step) == (None, 0)
    assert (ending.steps[0].state, ending.steps[0].exit_code, ending.steps[0].log_bytes) == ("failed", 3, 5)

    ending, _ = await controller.run("kill -SEGV $$")
    assert ending.steps[0].exit_code == 139

    ending, _ = await controller.run([sys.executable, "-c", "b'x' * int(100e6)"])
    assert (ending.failed_step, ending.steps[0].state) == (None, "succeeded")
    assert 100e6 < ending.steps[0].peak_memory < 200e6


async def test_a_job_starts_clean(controller, agent):
    _, logs = await controller.run("ls /proc/$$/fd; yes | head -1; chmod 755 .")
    assert logs == [b"0\n1\n2\ny\n"]
    for script in ("true", "touch left", "ls -A; stat -c %a ."):
        _, logs = await controller.run(script)
    assert logs == [b"700\n"]


def test_cpus_are_pinned_for_the_job_alone(tmp_path):
    cpus, host = os.sched_getaffinity(0), Host(Layout(str(tmp_path)))
    pinned = host.spawn(["sleep", "300"], lambda: None, env={}, cpus=[max(cpus), 10_000], cgroup=str(tmp_path))
    try:
        assert (os.sched_getaffinity(pinned.pid), os.sched_getaffinity(0)) == ({max(cpus)}, cpus)
        assert (tmp_path / "cgroup.procs").read_text() == f"{pinned.pid}\n"
    finally:
        os.kill(pinned.pid, 9)
        os.waitpid(pinned.pid, 0)


async def test_environment(controller, make_agent, tmp_path):
    private = {"BENCHFLEET_CREDS": "", "NOTIFY_SOCKET": str(tmp_path / "none"), "HOME": str(tmp_path), "KEPT": "1"}
    (tmp_path / "bin").mkdir()
    await controller.meet(make_agent("--simulate", "nvswitch-8", env=private))
    ending, logs = await controller.run(
        "env; cat /proc/self/oom_score_adj",
        job=17,
        attempt=2,
        rank=1,
        gpus=(2, 3),
        gang=Gang(["a", "b"], 29500, ["gpu1", "gpu2"]),
        params={"model": "$(x) ${fa}", "fa": True},
        origin=Origin(owner="me", folder=str(tmp_path), search_env={"PATH": "/usr/bin:/bin"}),
        spec={"env": {"CACHE": "~/c/${model}/${BENCHFLEET_JOB_ID}/${other}"}, "path": ["~/bin"]},
    )
    seen = variables(logs[0])
    expected = {
        "BENCHFLEET_JOB_ID": "17",
        "BENCHFLEET_ATTEMPT": "2",
        "BENCHFLEET_NODE": "n1",
        "BENCHFLEET_GPUS": "2,3",
        "BENCHFLEET_GPU_COUNT": "2",
        "BENCHFLEET_HOSTS": "a,b",
        "BENCHFLEET_NODES": "gpu1,gpu2",
        "MASTER_ADDR": "a",
        "MASTER_PORT": "29500",
        "NNODES": "2",
        "NODE_RANK": "1",
        "model": "$(x) ${fa}",
        "fa": "true",
        "CACHE": f"{tmp_path}/c/$(x) ${{fa}}/17/${{other}}",
        "KEPT": "1",
        "PWD": str(tmp_path),
    }
    assert {name: seen.get(name) for name in expected} == expected
    assert seen["PATH"].startswith(f"{tmp_path}/bin:/usr/bin:/bin:")
    assert len(seen["CUDA_VISIBLE_DEVICES"].split(",")) == 2
    assert not {"BENCHFLEET_CREDS", "BENCHFLEET_HOME", "NOTIFY_SOCKET"} & seen.keys()
    assert logs[0].endswith(b"\n1000\n")
    assert (ending.workdir, ending.steps[0].rank) == (str(tmp_path), 1)


async def test_arguments_folder_and_path(controller, agent):
    command = ["printf", "[%s]", "${args}", "x${args}", "$HOME", "${HOME}", "${BENCHFLEET_ATTEMPT}", "${none}"]
    _, logs = await controller.run(command, params={"args": ["-d", 1], "none": []})
    assert logs == [b"[-d][1][x-d 1][$HOME][${HOME}][1]"]

    elsewhere = Origin(owner="me", folder="/no/such/folder", search_env={"PATH": "/usr/bin:/bin"})
    script = (
        'test "$PWD" = "$BENCHFLEET_SCRATCH" && mkdir -p a/b && chmod 500 a && benchfleet --version; ls ${PATH##*:}'
    )
    ending, logs = await controller.run(script, origin=elsewhere)
    assert logs[0].startswith(b"benchfleet 0.") and logs[0].endswith(b"\nbenchfleet\n")
    assert os.path.isdir(ending.workdir)
    await controller.send(Forget(ending.token))
    await eventually(lambda: not list(agent.state.glob(f"*/{ending.token}*")))


async def test_what_cannot_start_says_why(controller, agent, tmp_path):
    (tmp_path / "plain").write_text("echo")
    (tmp_path / "dos").write_bytes(b"#!/bin/sh\r\necho\r\n")
    (tmp_path / "dos").chmod(0o755)
    for command, spec, exit_code, words in [
        (["no-such-program"], {}, 127, "'no-such-program': command not found"),
        (["true"], {"workdir": "/no/such/folder"}, 127, "workdir '/no/such/folder' does not exist"),
        ([str(tmp_path / "plain")], {}, 126, "Permission denied"),
        ([str(tmp_path / "dos")], {}, 127, "CRLF"),
        (["echo", "a\0b"], {}, 126, "not valid"),
        (["echo", "a" * 200_000], {}, 126, "too long"),
        (["${none}"], {}, 126, "empty"),
        (["true"], {"secrets": ["ABSENT"]}, 126, "the secret ABSENT is not on this node"),
        (["true"], {"secrets": ["../id"]}, 126, "cannot name a secret"),
    ]:
        ending, logs = await controller.run(command, spec=spec, params={"none": []})
        assert (ending.stop, ending.failed_step, ending.steps[0].exit_code) == ("start_failed", 0, exit_code)
        assert words in ending.detail and words in logs[0].decode()


async def test_every_descendant_ends_and_no_other(controller, agent, tmp_path):
    def detaching(name, then):
        daemon = f"(setsid env -i /bin/sh -c 'echo $$ >{tmp_path}/{name}; exec sleep 300' >/dev/null 2>&1 &)"
        return f"{daemon}; until test -s {tmp_path}/{name}; do sleep 0.01; done; {then}"

    def pid(name):
        return (tmp_path / name).exists() and (tmp_path / name).read_text().strip()

    bystander = assignment(detaching("bystander", "sleep 300"))
    await controller.send(bystander)
    await eventually(lambda: pid("bystander"))

    ending, _ = await controller.run(detaching("left", "true"))
    assert ending.steps[0].state == "succeeded"
    assert not is_alive(pid("left")) and is_alive(pid("bystander"))

    await controller.send(Kill(bystander.token, "cancelled"))
    ending = await controller.exit_of(bystander)
    assert (ending.stop, ending.failed_step, ending.survivors) == ("cancelled", 0, False)
    assert (ending.steps[0].state, ending.steps[0].exit_code) == ("stopped", 143)
    assert not is_alive(pid("bystander"))


async def test_limits_on_time_and_silence(controller, agent, tmp_path):
    hung, working = assignment("echo hang; sleep 300"), assignment("echo hang; while sleep 0.2; do echo on; done")
    await controller.send(hung, working, Kill(hung.token, "hung", 5), Kill(working.token, "hung", 5))
    (deaf, _), (silent, _), (flood, _) = await asyncio.gather(
        controller.run("trap '' TERM; sleep 300", spec={"timeout": 1}),
        controller.run("echo once; sleep 300", spec={"stall_timeout": 0.5}),
        controller.run("while :; do echo more; done", spec={"timeout": 0.3, "stall_timeout": 20}),
    )
    assert (deaf.stop, deaf.steps[0].exit_code) == ("timeout", 137)
    assert (silent.stop, silent.detail) == ("stalled", "the job printed nothing for 0.5s")
    assert flood.stop == "timeout"
    ending = await controller.exit_of(hung)
    assert ending.stop == "hung" and ending.seconds >= 5
    await controller.next_beat()
    assert working.token not in controller.exits
