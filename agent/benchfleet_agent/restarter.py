"""`python -m benchfleet_agent.restarter COMMAND...` runs an agent, and starts it again after a crash.

It stands in for systemd's `Restart=on-failure` on hosts where the user can have no unit.
"""

import ctypes
import json
import signal
import subprocess
import sys
import time

FIRST_PAUSE_SECONDS = 1.0
LONGEST_PAUSE_SECONDS = 300.0
STEADY_SECONDS = 60.0
"""After so long a run, a crash counts as the first again."""
FINAL_STATUSES = (0, 2, 3, -signal.SIGTERM)
"""The agent was stopped, was removed, or has settings or a login that another start would not mend."""
PR_SET_PDEATHSIG = 1
_AWAITED = {signal.SIGTERM, signal.SIGCHLD}


def keep_running(command: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    pause = FIRST_PAUSE_SECONDS
    while True:
        began = time.monotonic()
        agent = subprocess.Popen(command, preexec_fn=_prepare_agent)
        while agent.poll() is None:
            if signal.sigwait(_AWAITED) == signal.SIGTERM:
                agent.terminate()
                agent.wait()
                return
        if agent.returncode in FINAL_STATUSES:
            return
        if time.monotonic() - began > STEADY_SECONDS:
            pause = FIRST_PAUSE_SECONDS
        print(json.dumps({"event": "crashed", "status": agent.returncode, "restart_in": pause}), flush=True)
        if signal.sigtimedwait({signal.SIGTERM}, pause):
            return
        pause = min(pause * 2, LONGEST_PAUSE_SECONDS)


def _prepare_agent() -> None:
    """Have the agent die with this process, whose id is the only one that `add` and `remove` know."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGKILL, 0, 0, 0)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)


if __name__ == "__main__":
    keep_running(sys.argv[1:])
