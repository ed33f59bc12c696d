"""The keeper's loop. It ends once it has no attempts and no agent."""

import contextlib
import ctypes
import json
import math
import os
import signal
import socket
from time import monotonic
from typing import Any

from benchfleet_agent.keeper.host import Host
from benchfleet_agent.keeper.layout import Layout
from benchfleet_agent.keeper.lookout import Lookout
from benchfleet_agent.keeper.protocol import VERSION, Outcome
from benchfleet_agent.keeper.run import Run

PR_SET_CHILD_SUBREAPER = 36
NOTICE_SECONDS = 0.005
"""The least time between notices of new output, so that a chatty job's lines are shipped in batches."""
SAVE_RETRY_SECONDS = 2.0
LONGEST_SLEEP_SECONDS = 86400.0
RECEIVE_BYTES = 64 * 1024


class Server:
    def __init__(self, state_dir: str, name: str, listener: int) -> None:
        self._host = Host(Layout(state_dir))
        self._socket_path = f"{self._host.layout.keepers}/{name}"
        self._listener = socket.socket(fileno=listener)
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self._agent: socket.socket | None = None
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._congested = False
        self._runs: dict[str, Run] = {}
        self._last_plan: Any = {}
        self._follows_others = True
        """Whether an earlier agent's keeper may be left. Once a later one exists, nothing more starts here."""
        self._lookout = Lookout(self._host)
        self._grown: set[Run] = set()
        self._notice_at = 0.0
        self._unsaved: dict[str, Outcome] = {}
        """Outcomes that a full disk has no room for."""
        self._save_at = 0.0
        self._quitting = False
        self._ends_with_agent = False
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def serve(self) -> None:
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        # Handlers, because jobs would inherit a signal that is ignored, as under nohup.
        for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        self._host.watch(self._signals, self._handle_signals)
        self._host.watch(self._listener.fileno(), self._accept)
        self._accept()
        while self._runs or (not self._quitting and (self._agent or self._unsaved)):
            self._host.poll(self._sleep())
            self._advance()
            self._lookout.look_if_due()
            self._retry_saves()
            self._announce_output()
            self._flush()
        self._host.scratches.remove_spares()
        with contextlib.suppress(OSError):
            os.unlink(self._socket_path)
        # At once, so that the socket closes with the process: whoever waits for our end waits on that.
        os._exit(0)

    def note_output(self, run: Run) -> None:
        self._grown.add(run)

    def note_disk_error(self) -> None:
        if not self._congested:
            self._send(type="disk_full")

    def _sleep(self) -> float | None:
        times = [run.wake_at for run in self._runs.values()]
        times.append(self._lookout.look_at)
        if self._grown and not self._congested:
            times.append(self._notice_at)
        if self._unsaved:
            times.append(self._save_at)
        earliest = min(times)
        return None if earliest == math.inf else min(max(0.0, earliest - monotonic()), LONGEST_SLEEP_SECONDS)

    def _advance(self) -> None:
        now = monotonic()
        for run in [run for run in self._runs.values() if run.wake_at <= now]:
            if not run.has_begun:
                self._flush()  # Ends are told together, but do not wait for a process to start.
            if not run.resume():
                del self._runs[run.token]
                self._grown.discard(run)
                self._lookout.note_end(run.token)
                outcome = run.outcome()
                self._save(run.token, outcome)
                self._send(type="ended", token=run.token, outcome=outcome)

    def _save(self, token: str, outcome: Outcome) -> None:
        self._unsaved.pop(token, None)
        try:
            self._host.layout.save_outcome(token, outcome)
        except FileNotFoundError:
            pass  # It never started, or the controller already has its end.
        except OSError:
            self._unsaved[token] = outcome
            self._save_at = monotonic() + SAVE_RETRY_SECONDS
            self.note_disk_error()

    def _retry_saves(self) -> None:
        if self._unsaved and monotonic() >= self._save_at:
            for token, outcome in list(self._unsaved.items()):
                self._save(token, outcome)

    def _announce_output(self) -> None:
        if self._grown and not self._congested and monotonic() >= self._notice_at:
            self._notice_at = monotonic() + NOTICE_SECONDS
            for run in self._grown:
                self._send(type="output", token=run.token, lengths=run.lengths())
            self._grown.clear()

    def _handle_signals(self) -> None:
        numbers = os.read(self._signals, 4096)
        if signal.SIGTERM in numbers or signal.SIGINT in numbers:
            self._quit("the keeper on the node was told to end")
        self._host.reap()

    def _quit(self, detail: str) -> None:
        self._quitting = True
        for run in self._runs.values():
            run.stop("lost", detail)

    def _accept(self) -> None:
        try:
            agent, _ = self._listener.accept()
        except OSError:
            return
        # What the last agent asked for before it died must show in the greeting.
        while self._receive():
            pass
        self._hang_up()
        self._advance()
        agent.setblocking(False)
        self._agent = agent
        self._host.watch(agent.fileno(), self._receive)
        self._send(type="hello", version=VERSION, tokens=[*self._runs, *self._unsaved])
        for token, outcome in self._unsaved.items():
            self._send(type="ended", token=token, outcome=outcome)
        self._grown.update(self._runs.values())
        self._flush()

    def _receive(self) -> bool:
        if not self._agent:
            return False
        try:
            data = self._agent.recv(RECEIVE_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        if not data:
            self._hang_up()
            if self._ends_with_agent:
                self._quit("the agent was killed, and its Slurm allocation ends with it")
            return False
        self._incoming += data
        if b"\n" in data:
            *lines, self._incoming = self._incoming.split(b"\n")
            for line in lines:
                self._obey(json.loads(line))
        return True

    def _obey(self, message: dict[str, Any]) -> None:
        if message["type"] == "start":
            plan = self._last_plan = self._last_plan | message["plan"]
            self._follows_others = self._follows_others and self._host.has_other_keepers()
            new = Run(self._host, self, plan, message["record"])
            new.alone = not self._follows_others
            for other in self._runs.values():
                other.alone = new.alone = False
            self._runs[new.token] = new
            self._lookout.watch(new, message["stop_mark"], message["folders"], plan["user"])
            if self._quitting:
                new.stop("lost", "the keeper on the node was told to end")
        elif message["type"] == "stop" and (run := self._runs.get(message["token"])):
            run.stop(message["reason"], message["detail"], message["quiet_at"])
        elif message["type"] == "confine" and (run := self._runs.get(message["token"])):
            run.confine(message["cpus"])
        elif message["type"] == "quit":
            self._quit(message["detail"])
        elif message["type"] == "end_with_agent":
            self._ends_with_agent = True

    def _send(self, **message: object) -> None:
        if self._agent:
            self._outgoing += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        if not (self._agent and self._outgoing):
            return
        try:
            del self._outgoing[: self._agent.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # The agent is gone, which reading will show.
        if self._congested != bool(self._outgoing):
            self._congested = bool(self._outgoing)
            self._host.watch(self._agent.fileno(), self._receive, writable=self._congested)

    def _hang_up(self) -> None:
        if self._agent:
            self._host.unwatch(self._agent.fileno())
            self._agent.close()
        self._agent, self._congested = None, False
        self._incoming.clear()
        self._outgoing.clear()
