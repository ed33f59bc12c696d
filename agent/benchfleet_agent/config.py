"""The agent's settings, and the checks on them that need no network."""

import argparse
import math
import os
import pwd
import socket
import stat
from collections.abc import Sequence
from datetime import datetime
from typing import NoReturn
from urllib.parse import urlsplit

from msgspec import Struct

from benchfleet_agent import slurm
from benchfleet_agent.network import network_place
from benchfleet_agent.until import seconds_until
from benchfleet_proto import __version__
from benchfleet_proto.connection import server_urls, without_password
from benchfleet_proto.credentials import Credentials, read_credentials
from benchfleet_proto.errors import InputError
from benchfleet_proto.hosts import is_loopback
from benchfleet_proto.settings import declare_settings, fill_settings
from benchfleet_proto.subjects import check_node_name
from benchfleet_proto.units import GIB, KIB, parse_idle_time, parse_size

MAX_SLOTS = 4096
MAX_LABELS = 256
MAX_LABEL_LENGTH = 512
MIN_LOG_BYTES = 4 * KIB


class Config(Struct, frozen=True, kw_only=True):
    server: str
    credentials: Credentials | None
    node: str
    slots: int | None
    simulate: str | None
    gpus: str | None
    labels: dict[str, str]
    address: str | None
    network: str | None
    start_drained: bool
    remote: bool = False
    idle_seconds: float = math.inf
    stay_seconds: float = math.inf
    """How long the agent may go without work, and how long it may stay in all."""
    allocation: str | None = None
    """The id of the Slurm job in which it runs."""
    health: str | None
    recover: str | None
    job_user: pwd.struct_passwd | None
    """None if jobs run as the agent does."""
    engine: str
    secrets_dir: str
    max_log_bytes: int
    max_kept_bytes: int | None
    max_workspace_bytes: int | None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\nsee `benchfleet-agent --help`")


def argument_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="benchfleet-agent",
        description="Run benchfleet's jobs on this host. A flag such as --state-dir can also be\n"
        "BENCHFLEET_STATE_DIR, or state_dir in the --config file.",
        epilog="""examples:
  benchfleet-agent --creds gpu1.toml --state-dir /var/lib/benchfleet-agent
  benchfleet-agent --server localhost --state-dir state --simulate mesh-8""",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--server", metavar="URL", help="the NATS server, or several with commas (default: the one in --creds)")
    add("--creds", metavar="FILE", help="this node's credentials")
    add("--state-dir", metavar="DIR", help="where logs and scratch folders lie; one agent at a time can use it")
    add("--node", metavar="NAME", help="this node's name (default: the one in --creds, else the host name)")
    add("--slots", metavar="N", type=int, help="the most jobs at a time (default: the GPU count, or 1)")
    add("--simulate", metavar="SHAPE", help="simulated GPUs: a preset, or a saved topology")
    add("--gpus", metavar="LIST", help="use only these GPUs, such as 0,1")
    add("--label", metavar="KEY=VALUE", action="append", help="a label that jobs can ask for; may be repeated")
    add("--address", metavar="HOST", help="where a gang's other ranks reach this host")
    add("--network", metavar="PLACE", help="the switches above it, such as dc1/spine2/leaf7 (default: Slurm's)")
    add("--start-drained", action="store_true", help="join drained, until `benchfleet resume`")
    add("--remote", action="store_true", help="ignore the PATH and the like that a local cluster's jobs bring along")
    add("--idle-exit", metavar="SPAN", type=parse_idle_time, help="leave the fleet after so long without a job")
    add("--until", metavar="TIME", help="leave the fleet then, such as 18:00 or 4h (default: the end of a Slurm job)")
    add("--health", metavar="CMD", help="a shell command that checks the host after a failed attempt")
    add("--recover", metavar="CMD", help="a shell command that mends the host when --health fails")
    add("--job-user", metavar="USER", help="run jobs as this user; the agent must be root")
    add("--default-job-user", metavar="USER", help="--job-user, unless that is set anywhere; for a service's unit")
    add(
        "--engine",
        metavar="NAME",
        default="auto",
        help="for jobs with an image: podman, docker or none (default: auto)",
    )
    add("--secrets-dir", metavar="DIR", help="one file for each secret (default: secrets in the state folder)")
    add("--max-log-size", metavar="SIZE", type=parse_size, default=GIB, help="each attempt's log cap (default: 1GiB)")
    add(
        "--max-kept-size", metavar="SIZE", type=parse_size, help="a cap on kept output (default: as much as stays free)"
    )
    add(
        "--max-workspaces-size",
        metavar="SIZE",
        type=parse_size,
        help="a cap on built workspaces (default: 100GiB, or a quarter of the disk if that is less)",
    )
    add("--allow-insecure", action="store_true", help="use a server off this host without credentials or TLS")
    declare_settings(parser)
    add("--stop-jobs", action="store_true", help="end the jobs that a stopped agent left running, and exit")
    add("--version", action="version", version=f"benchfleet-agent {__version__}")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    args = fill_settings(argument_parser().parse_args(argv))
    if not args.state_dir:
        raise InputError("the agent needs a folder for its state; name one with --state-dir")
    args.state_dir = _absolute(args.state_dir)
    return args


def check_config(args: argparse.Namespace) -> Config:
    credentials = read_credentials(args.creds) if args.creds else None
    server = args.server or (credentials and credentials.server)
    if not server:
        raise InputError("no server is named; give --server nats://host:4222, or --creds that name one")
    if not args.allow_insecure:
        _check_security(server, credentials or Credentials())
    own_name = credentials.node if credentials else None
    if args.node and own_name and args.node != own_name:
        raise InputError(f"the credentials are for the node {own_name!r}, not {args.node!r}; leave --node out")
    if args.slots is not None and not 1 <= args.slots <= MAX_SLOTS:
        raise InputError(f"--slots is {args.slots}; give a number from 1 to {MAX_SLOTS}")
    if args.max_log_size < MIN_LOG_BYTES:
        raise InputError(f"--max-log-size is {args.max_log_size} bytes; give at least 4KiB, with its unit")
    if args.engine not in ("auto", "podman", "docker", "none"):
        raise InputError(f"--engine is {args.engine!r}; give podman, docker, none, or auto for the first that works")
    if args.recover and not args.health:
        raise InputError("--recover runs only when --health fails; give --health too")
    job_user = _job_user(name) if (name := args.job_user or args.default_job_user) else None
    if job_user:
        for path in _files_with_logins(args, credentials or Credentials()):
            _check_hidden(_absolute(path), job_user)
    allocation = slurm.own_allocation()
    default_name = socket.gethostname() + (f"-{allocation}" if allocation else "")
    return Config(
        server=server,
        credentials=credentials,
        node=check_node_name(args.node or own_name or default_name),
        slots=args.slots,
        simulate=args.simulate,
        gpus=slurm.keep_to(allocation, args.gpus, simulated=bool(args.simulate)) if allocation else args.gpus,
        labels=_labels(args.label or []),
        address=args.address,
        network=network_place(args.network, os.environ),
        start_drained=args.start_drained,
        remote=args.remote,
        idle_seconds=args.idle_exit or math.inf,
        stay_seconds=math.inf if args.until is None else seconds_until(args.until, datetime.now()),
        allocation=allocation,
        health=args.health,
        recover=args.recover,
        job_user=job_user,
        engine=args.engine,
        secrets_dir=_absolute(args.secrets_dir or f"{args.state_dir}/secrets"),
        max_log_bytes=args.max_log_size,
        max_kept_bytes=args.max_kept_size,
        max_workspace_bytes=args.max_workspaces_size,
    )


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _check_security(servers: str, credentials: Credentials) -> None:
    """Require credentials and TLS off the loopback. nats-py then sends no credentials to a server without TLS."""
    for text in server_urls(servers):
        url = urlsplit(text)
        if is_loopback(url.hostname or ""):
            continue
        identity = (credentials.password, credentials.token, credentials.nkey_seed, credentials.creds_file)
        missing = []
        if not (url.username or any(identity) or credentials.cert_file):
            missing.append("credentials (--creds)")
        if not (url.scheme == "tls" or credentials.ca or credentials.ca_file or credentials.cert_file):
            missing.append("TLS (a tls:// URL, or a CA in --creds)")
        if missing:
            raise InputError(
                f"{without_password(text)} is not on this host's loopback, so it needs {' and '.join(missing)}\n"
                "whoever can reach it could run commands here; `benchfleet init` sets both up, "
                "or pass --allow-insecure"
            )


def _labels(pairs: list[str]) -> dict[str, str]:
    if len(pairs) > MAX_LABELS or any(len(pair) > MAX_LABEL_LENGTH for pair in pairs):
        raise InputError(f"a node has at most {MAX_LABELS} labels, of {MAX_LABEL_LENGTH} characters each")
    labels = {}
    for pair in pairs:
        key, equals, value = map(str.strip, pair.partition("="))
        if not (key and equals):
            raise InputError(f"{pair!r} is no label; write it like rack=a")
        labels[key] = value
    return labels


def _job_user(name: str) -> pwd.struct_passwd | None:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        raise InputError(f"there is no user {name!r} on this host; create it, or change --job-user") from None
    if user.pw_uid == os.geteuid():
        return None
    if os.geteuid() != 0:
        raise InputError(f"only root can run jobs as {name!r}; run the agent as root, or leave --job-user out")
    return user


def _files_with_logins(args: argparse.Namespace, credentials: Credentials) -> list[str]:
    paths = [args.creds, credentials.creds_file, credentials.key_file or credentials.cert_file]
    if args.server and any(urlsplit(url).username for url in server_urls(args.server)):
        paths.append(args.config)
    return [path for path in paths if path]


def _check_hidden(path: str, user: pwd.struct_passwd) -> None:
    try:
        file = os.stat(path)
    except OSError as error:
        raise InputError(f"cannot read the credentials in {path}: {error.strerror}") from error
    by_group = file.st_mode & stat.S_IRGRP and file.st_gid in os.getgrouplist(user.pw_name, user.pw_gid)
    if file.st_uid == user.pw_uid or by_group or file.st_mode & stat.S_IROTH:
        raise InputError(f"jobs, as {user.pw_name}, could read the credentials; give {path} to root, with mode 600")
