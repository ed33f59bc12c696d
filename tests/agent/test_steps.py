"""Jobs of several steps."""

import sys

from benchfleet_proto.messages import Kill
from tests.support.fake_controller import assignment, is_alive
from tests.support.waiting import eventually

URL = "http://127.0.0.1:${BENCHFLEET_PORT}/"
SERVE = {
    "command": f"echo $$; exec {sys.executable} -m http.server -b 127.0.0.1 $BENCHFLEET_PORT >/dev/null 2>&1",
    "background": True,
    "ready": URL,
}
CLEAN = {"command": "echo clean", "always": True}


def states(ending):
    return [step.state for step in ending.steps]


async def test_order_skipping_and_errors(controller, agent):
    ending, logs = await controller.run(
        params={"fa": 1},
        steps=[
            {"command": "echo $A >file", "when": {"fa": ["1"]}, "ranks": "first", "env": {"A": "a"}},
            {"command": "echo no", "when": {"fa": [0]}},
            {"command": "echo no", "ranks": "others"},
            {"command": "exit 4", "on_error": "continue"},
            {"command": ["no-such-program"], "on_error": "continue"},
            {"command": "sleep 300", "timeout": 0.1, "on_error": "continue"},
            {"command": "cat file; exit 5"},
            {"command": "echo no"},
            {"command": "exit 6", "always": True},
            CLEAN,
        ],
    )
    assert " ".join(states(ending)) == "succeeded skipped skipped failed failed stopped failed not_run failed succeeded"
    assert [step.exit_code for step in ending.steps] == [0, None, None, 4, 127, 143, 5, None, 6, 0]
    assert (ending.failed_step, ending.stop, logs[6], logs[9]) == (6, None, b"a\n", b"clean\n")


async def test_cleanup_follows_a_timeout_or_a_cancel(controller, agent, tmp_path):
    stuck = {"command": "sleep 300", "always": True, "timeout": 0.1}
    ending, logs = await controller.run(steps=[{"command": "sleep 300", "timeout": 0.1}, stuck, CLEAN])
    assert (ending.stop, ending.failed_step, logs[2]) == ("timeout", 0, b"clean\n")
    assert ending.detail == "step s0 ran past its timeout of 0.1s"

    job = assignment(steps=[{"command": f"touch {tmp_path}/up; sleep 300"}, {"command": "echo no"}, CLEAN])
    await controller.send(job)
    await eventually((tmp_path / "up").exists)
    await controller.send(Kill(job.token, "cancelled"))
    ending = await controller.exit_of(job)
    assert (ending.stop, states(ending)) == ("cancelled", ["stopped", "not_run", "succeeded"])


async def test_a_server_serves_later_steps_and_ends_with_the_job(controller, agent):
    fetch = [sys.executable, "-c", "import socket; socket.create_connection(('127.0.0.1', ${BENCHFLEET_PORT}))"]
    slow = {"command": "sleep 300", "timeout": 0.1, "on_error": "continue"}
    ending, logs = await controller.run(steps=[SERVE, {"command": fetch}, slow, {"command": fetch}])
    assert (ending.failed_step, states(ending)) == (None, ["stopped", "succeeded", "stopped", "succeeded"])
    assert not is_alive(int(logs[0]))


async def test_a_server_that_dies_or_never_answers_fails_the_job(controller, agent):
    dying = {"command": "until test -e go; do sleep 0.01; done; echo out of memory; exit 9", "background": True}
    for client in ("touch go; sleep 300", "touch go; exit 1"):
        ending, logs = await controller.run(steps=[dying, {"command": client}, CLEAN])
        assert (ending.failed_step, ending.stop, ending.steps[0].exit_code) == (0, None, 9)
        assert (logs[0], logs[2]) == (b"out of memory\n", b"clean\n")

    ending, _ = await controller.run(steps=[SERVE | {"command": "exit 2"}, {"command": "true"}])
    assert (ending.failed_step, ending.stop, states(ending)) == (0, None, ["failed", "not_run"])

    ending, _ = await controller.run(
        steps=[SERVE | {"command": "sleep 300", "ready_timeout": 0.3}, {"command": "true"}]
    )
    assert (ending.failed_step, ending.stop, states(ending)) == (0, "not_ready", ["stopped", "not_run"])


async def test_cleanup_may_shut_the_server_down(controller, agent):
    server = {"command": "echo $$ >pid; exec sleep 300", "background": True}
    shut = "until test -s pid; do sleep 0.01; done; kill $(cat pid); while kill -0 $(cat pid); do sleep 0.01; done"
    ending, _ = await controller.run(steps=[server, {"command": shut, "always": True}])
    assert (ending.failed_step, states(ending)) == (None, ["stopped", "succeeded"])
