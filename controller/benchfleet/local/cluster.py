"""The private cluster that one user gets with no set-up: nats-server, a controller and agents."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from benchfleet.local.daemon import Daemon, daemon_environment
from benchfleet.local.members import members_file
from benchfleet.local.plan import Plan, read_plan
from benchfleet.plumbing.private_files import locked, private_folder, write_private
from benchfleet_proto.errors import BenchfleetError, InputError, UnreachableError
from benchfleet_proto.protocol import PROTOCOL

STOP_JOBS_SECONDS = 60
_PYTHON = (sys.executable, "-P", "-m")
_AGENT = (*_PYTHON, "benchfleet_agent.main")


def default_home() -> Path:
    if named := os.environ.get("BENCHFLEET_HOME"):
        return Path(named).expanduser().absolute()
    state = Path(os.environ.get("XDG_STATE_HOME", ""))
    return (state if state.is_absolute() else Path.home() / ".local" / "state") / "benchfleet"


class LocalCluster:
    def __init__(self, home: Path | None = None) -> None:
        self.home = (home or default_home()).absolute()
        self._plan_file = self.home / "cluster.json"
        self._broker = Daemon(self.home, "nats-server")
        self._controller = Daemon(self.home, "controller")

    def credentials(self, user: str) -> Path:
        """The path of the credentials file of `operator`, `subscriber` or `controller`."""
        return self.home / "credentials" / f"{user}.toml"

    def url_and_creds(self) -> tuple[str, Path] | None:
        """The server's URL and the operator's credentials, if its nats-server runs."""
        with self._explaining_file_errors():
            plan = read_plan(self._plan_file) if self._broker.pid() else None
        return (plan.url, self.credentials("operator")) if plan else None

    def plan(self) -> Plan | None:
        with self._explaining_file_errors():
            return read_plan(self._plan_file)

    def up(self, simulate: Sequence[str] = (), slots: int | None = None, *, reset: bool = False) -> bool:
        """Start whatever is not running, and wait until the controller has heard every agent. False if all ran.

        `simulate` and `slots` are remembered. `reset` forgets the earlier ones.
        """
        with self._lock():
            upgraded = self._upgrade()
            earlier = read_plan(self._plan_file)
            base = earlier or Plan.new()
            plan = base.changed(simulate, slots, reset=reset)
            self._check_names(plan.hosts, self.guests())
            was_running = any(part.pid() for part in self._parts())
            if was_running and plan != earlier:
                if running := self.running_jobs():
                    raise InputError(
                        f"the local cluster runs {running} job(s) with other settings than these; "
                        "wait for them, or run `benchfleet down` first"
                    )
                self._stop_parts()
                was_running = False
            if plan.exposed and not (was_running or self.guests()):
                plan = msgspec.structs.replace(plan, exposed=False)
            for part in self._parts():
                part.trim_log()
            if all(part.pid() for part in (self._broker, self._controller, *map(self._agent, plan.hosts))):
                self._supervise_tunnels(plan)
                return upgraded
            try:
                self._start(plan)
            except (BenchfleetError, KeyboardInterrupt):
                if not was_running:
                    # Half a cluster would take jobs and never run them, and bad settings must not be remembered.
                    self._stop_parts()
                    if failed := read_plan(self._plan_file):
                        self._save(msgspec.structs.replace(failed, simulate=base.simulate, slots=base.slots))
                raise
            return True

    def up_broker(self) -> None:
        """Start only nats-server. A restore needs no more, and no controller serves while one is unfinished."""
        with self._lock():
            self._start_broker(read_plan(self._plan_file) or Plan.new())

    def guests(self) -> list[str]:
        """The nodes on other hosts that have a login."""
        if not os.path.isdir(self.home / "nodes"):
            return []
        from benchfleet.local.guests import Guests

        return Guests(self.home).nodes()

    def admit(self, nodes: Sequence[str], *, direct: bool) -> bool:
        """Start the cluster, and give nodes on other hosts a login. With `direct`, listen on every interface.

        Turning on TLS, or listening more widely, restarts every part. Jobs go on, under their keepers. Returns
        True if that happened.
        """
        from benchfleet.local.broker import reload_broker
        from benchfleet.local.guests import Guests, own_names

        with self._lock():
            self._upgrade()
            earlier = read_plan(self._plan_file) or Plan.new()
            self._check_names(earlier.own_names, nodes)
            guests, names = Guests(self.home), own_names()
            plan = msgspec.structs.replace(earlier, tls=True, exposed=earlier.exposed or direct)
            guests.certify(names)
            if is_changed := plan != earlier:
                self._stop_parts()
            plan = self._start_broker(plan)
            guests.admit(nodes, ",".join(f"tls://{name}:{plan.port}" for name in names) or plan.url)
            reload_broker(self._broker, self.home, plan)
            self._start(plan)
            return is_changed

    def dismiss(self, nodes: Sequence[str]) -> None:
        """Take away these nodes' logins. Those that are the cluster's own are stopped, and not started again."""
        from benchfleet.local.broker import reload_broker
        from benchfleet.local.guests import Guests

        with self._lock():
            if not (plan := read_plan(self._plan_file)):
                return
            own = [node for node in nodes if node in plan.hosts]
            self._save(plan := msgspec.structs.replace(plan, removed=(*plan.removed, *own)))
            for node in own:
                self._agent(node).stop()
                self._stop_jobs(node)
                self.credentials(f"agent.{node}").unlink(missing_ok=True)
            Guests(self.home).revoke(nodes)
            reload_broker(self._broker, self.home, plan)

    def is_outdated(self) -> bool:
        """True if an earlier release, of another protocol, started what runs. `up` then replaces it."""
        plan = self.plan()
        return plan is not None and plan.protocol < PROTOCOL and any(part.pid() for part in self._parts())

    def down(self) -> bool:
        """Stop every part here, and its jobs' processes. Jobs and results stay stored. False if nothing ran."""
        if not os.path.isdir(self.home / "run"):
            return False
        with self._lock():
            stopped = [self._agent(node).stop() for node in self._nodes()]
            try:
                for node in self._nodes():
                    self._stop_jobs(node)
            finally:
                stopped += [self._controller.stop(), self._broker.stop(), self._close_tunnels()]
            return any(stopped)

    def running_jobs(self) -> int | None:
        """How many jobs are running, on any host. None if the controller cannot say."""
        from benchfleet.local.waiting import count_running_jobs

        access = self.url_and_creds()
        return count_running_jobs(*access) if access and self._controller.pid() else None

    def _upgrade(self) -> bool:
        """Restart an outdated controller and its agents as this release. Their jobs go on, under their keepers."""
        if not (self.is_outdated() and (plan := self.plan())):
            return False
        from benchfleet.local.broker import reload_broker

        # A nats-server 2.9 cannot read today's settings. It runs on with its old ones, which lack only newer rights.
        with contextlib.suppress(UnreachableError):
            reload_broker(self._broker, self.home, plan)
        for part in self._parts():
            if part is not self._broker:
                part.stop()
        self._start(plan)
        self._save(msgspec.structs.replace(self.plan() or plan, protocol=PROTOCOL))
        return True

    def _start(self, plan: Plan) -> None:
        from benchfleet.local.waiting import wait_until_heard

        if gone := [shape for shape in plan.simulate if os.path.isabs(shape) and not os.path.exists(shape)]:
            raise InputError(f"the local cluster simulates {gone[0]}, which is gone; run `benchfleet up --reset`")
        plan = self._start_broker(plan)
        self._supervise_tunnels(plan)
        if not self._controller.pid():
            state = private_folder(self.home / "controller")
            flags = [*self._flags(plan, "controller", state), f"--broker-disk={self.home / 'nats'}"]
            self._controller.start([*_PYTHON, "benchfleet", "controller", *flags])
            # An agent whose first beat is missed waits a whole period before the next.
            wait_until_heard(plan.url, self.credentials("operator"), self._broker, self._controller, {})
        for node, shape in plan.hosts.items():
            if not self._agent(node).pid():
                state = private_folder(self._agent_state(node))
                command = [*_AGENT, *self._flags(plan, f"agent.{node}", state), f"--node={node}"]
                command += [f"--simulate={shape}"] if shape else []
                command += [f"--slots={plan.slots}"] if plan.slots else []
                command += self._address_flags() if plan.exposed else []
                self._agent(node).start(command)
        agents = {node: self._agent(node) for node in plan.hosts}
        wait_until_heard(plan.url, self.credentials("operator"), self._broker, self._controller, agents)

    def _start_broker(self, plan: Plan) -> Plan:
        """Start nats-server unless it runs. Returns the plan, with its port and size."""
        from benchfleet.broker.store import room_for_store
        from benchfleet.local.broker import choose_port, start_broker

        if not self._broker.pid():
            port = choose_port(plan.port, plan.interface)
            if port != plan.port:
                # They would call the old port for ever. Jobs outlive their agent.
                self._stop_parts()
            store_size = max(plan.store_size, room_for_store(self.home / "nats"))
            plan = msgspec.structs.replace(plan, port=port, store_size=store_size, protocol=PROTOCOL)
            start_broker(self._broker, self.home, plan, before_start=lambda: self._save(plan))
        return plan

    def _check_names(self, own: Iterable[str], guests: Sequence[str]) -> None:
        if clash := sorted(set(own).intersection(guests)):
            raise InputError(
                f"{clash[0]} names one of the local cluster's own nodes; "
                f"add the other host under a name of its own, as in `benchfleet add other={clash[0]}`"
            )

    def _address_flags(self) -> list[str]:
        """An agent here would give a gang's other hosts its address on the way to the broker, which is 127.0.0.1."""
        from benchfleet.local.guests import own_addresses

        settings = self.home / "agent.toml"
        is_set = settings.exists() and re.search(rb"(?im)^\W*address\W*=", settings.read_bytes())
        return [] if is_set else [f"--address={address}" for address in own_addresses()[:1]]

    def _supervise_tunnels(self, plan: Plan) -> None:
        if members_file(self.home).exists():
            from benchfleet.local.tunnels import supervise

            supervise(self.home, [f"127.0.0.1:{plan.port}"])

    def _close_tunnels(self) -> bool:
        from benchfleet.local.tunnels import close_tunnels

        return close_tunnels(self.home)

    def _stop_parts(self) -> None:
        for part in self._parts():
            part.stop()

    def _stop_jobs(self, node: str) -> None:
        import subprocess

        command = [*_AGENT, f"--state-dir={self._agent_state(node)}", "--stop-jobs"]
        try:
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env=daemon_environment(),
                timeout=STOP_JOBS_SECONDS,
                check=True,
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            cause = (error.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2] or "no answer"
            raise BenchfleetError(f"the cluster is down, but jobs on {node} may still run: {cause}") from error

    def _flags(self, plan: Plan, user: str, state: Path) -> list[str]:
        flags = [f"--server={plan.url}", f"--creds={self.credentials(user)}", f"--state-dir={state}"]
        settings = self.home / f"{user.partition('.')[0]}.toml"
        return [*flags, f"--config={settings}"] if settings.exists() else flags

    def _agent(self, node: str) -> Daemon:
        return Daemon(self.home, f"agent.{node}")

    def _agent_state(self, node: str) -> Path:
        return self.home / "agents" / node

    def _nodes(self) -> list[str]:
        """Every node that ever ran here."""
        return sorted(path.name for path in (self.home / "agents").iterdir() if path.is_dir())

    def _parts(self) -> list[Daemon]:
        """The cluster's processes, in the order in which they are stopped."""
        return [*map(self._agent, self._nodes()), self._controller, self._broker]

    def _save(self, plan: Plan) -> None:
        write_private(self._plan_file, msgspec.json.encode(plan))

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with self._explaining_file_errors():
            self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self.home.stat().st_uid != os.geteuid():
                raise InputError(f"{self.home} belongs to another user; set BENCHFLEET_HOME to a folder of your own")
            for name in ("run", "logs", "agents"):
                private_folder(self.home / name)
            with locked(self.home / "run" / "cluster.lock"):
                yield

    @contextlib.contextmanager
    def _explaining_file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnreachableError(
                f"the local cluster cannot use {error.filename or self.home}: {error.strerror}; "
                "mend that, or set BENCHFLEET_HOME to another folder"
            ) from error
