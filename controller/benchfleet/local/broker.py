"""Configuring and starting the local cluster's nats-server."""

import contextlib
import os
import random
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from benchfleet.broker.binary import find_nats_server
from benchfleet.broker.config_text import as_json, authorization_settings, credentials_text, jetstream_settings
from benchfleet.broker.roles import User, new_user, staff
from benchfleet.local.daemon import POLL_SECONDS, Daemon
from benchfleet.local.guests import Guests
from benchfleet.local.plan import Plan
from benchfleet.plumbing.private_files import locked, private_folder, write_private
from benchfleet_proto.credentials import read_credentials
from benchfleet_proto.errors import InputError, UnreachableError

PORTS = range(20_000, 32_768)
"""The ports to choose from. Linux gives higher ones to outgoing connections, so ours is likely to stay free."""
PORT_TRIES = 100
PORTS_IN_A_GROUP = 3
START_SECONDS = 120
"""How long nats-server gets to start. After an unclean stop it first reads its whole store."""
RELOAD_SECONDS = 30


def with_spare_ports(port: int) -> list[int]:
    """The port, and those to which the broker moves if it is taken. Added hosts know them all, and so follow it."""
    first = port - (port - PORTS.start) % PORTS_IN_A_GROUP
    return list(dict.fromkeys([port, *range(first, first + PORTS_IN_A_GROUP)]))


def choose_port(earlier: int, interface: str) -> int:
    # The system's randomness, as two programs that seeded `random` alike must not choose alike.
    for port in [*(with_spare_ports(earlier) if earlier else ()), *random.SystemRandom().sample(PORTS, PORT_TRIES)]:
        with contextlib.suppress(OSError), socket.create_server((interface, port)):
            return port
    raise UnreachableError("no port on 127.0.0.1 can be listened on; check that the loopback interface is up")


def start_broker(broker: Daemon, home: Path, plan: Plan, before_start: Callable[[], None]) -> None:
    server = find_nats_server(home)
    folder = private_folder(home / "nats")
    try:
        # nats-server does not lock its store, and a pid means nothing on another host that mounts this folder.
        with locked(folder / "store.lock", wait=False) as store_lock:
            _write_config(home, plan)
            before_start()
            broker.start([server.path, "-c", folder / "nats.conf"], holding=[store_lock])
    except BlockingIOError as error:
        raise InputError(
            f"the local cluster in {home} runs on another host or in another container; "
            "run `benchfleet down` there, or set BENCHFLEET_HOME to a folder for this host"
        ) from error
    deadline = time.monotonic() + START_SECONDS
    while "Server is ready" not in broker.output():
        if not broker.pid():
            raise broker.failure("did not start")
        if time.monotonic() > deadline:
            raise broker.failure(f"is not ready after {START_SECONDS} s")
        time.sleep(POLL_SECONDS)


def reload_broker(broker: Daemon, home: Path, plan: Plan) -> None:
    """Write the logins again, and wait until nats-server has them. Only a connection that lost its login is closed."""
    _write_config(home, plan)
    if not (pid := broker.pid()):
        return
    broker.skip_output()
    os.kill(pid, signal.SIGHUP)
    deadline = time.monotonic() + RELOAD_SECONDS
    while "Reloaded server configuration" not in (output := broker.output()):
        if "Failed to reload" in output or not broker.pid() or time.monotonic() > deadline:
            raise broker.failure("did not read its settings again")
        time.sleep(POLL_SECONDS)


def _write_config(home: Path, plan: Plan) -> None:
    guests = Guests(home)
    users = _write_credentials(private_folder(home / "credentials"), plan, guests.authority())
    settings = {
        "listen": f"{plan.interface}:{plan.port}",
        "jetstream": jetstream_settings(home / "nats", plan.store_size),
        "authorization": authorization_settings([*users, *guests.users()]),
    }
    if plan.tls:
        settings["tls"] = guests.tls_settings()
    write_private(private_folder(home / "nats") / "nats.conf", as_json(settings))


def _write_credentials(folder: Path, plan: Plan, ca: str | None) -> list[User]:
    """Write each user's credentials file. Passwords stay as they were, so that clients reconnect after a restart."""
    users = []
    for fresh in [*staff(), *(new_user("agent", node) for node in plan.hosts)]:
        path = folder / f"{fresh.name}.toml"
        try:
            stored = read_credentials(path)
        except InputError:
            stored = None
        user = User(fresh.role, stored.password, fresh.node) if stored and stored.password else fresh
        if stored != (credentials := user.credentials(plan.url, ca if plan.tls else None)):
            write_private(path, credentials_text(credentials))
        users.append(user)
    return users
