"""`benchfleet init`."""

import argparse
import os
import shlex
import socket
import unicodedata
from pathlib import Path

from benchfleet.broker import binary as nats_binary
from benchfleet.broker.binary import OLDEST_VERSION, REPLICATION_VERSION, NatsServer, dotted
from benchfleet.broker.fleet import Fleet
from benchfleet.broker.fleet_folder import FleetFolder
from benchfleet.broker.network import parse_address
from benchfleet.broker.roles import STAFF_ROLES
from benchfleet.broker.store import room_for_store
from benchfleet.deploy.fleet_changes import change_servers
from benchfleet.local.cluster import default_home
from benchfleet.text.terminal import print_json, printable, say
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.logins import USER_ROLES, UserRole
from benchfleet_proto.units import MIB, format_size, parse_size

EXAMPLES = [
    "benchfleet init fleet --host head.example.org --node gpu1 --node gpu2",
    "benchfleet init fleet --host 10.0.0.1,10.0.0.2,10.0.0.3      # three servers",
    "benchfleet init fleet --node gpu3                            # add a node",
    "benchfleet init fleet --user ann,bob                         # logins of their own",
    "benchfleet init fleet --user carol --role admin",
    "benchfleet init fleet --revoke gpu1,bob",
    "benchfleet init /srv/fleet --host new-head.example.org       # after a move",
]

_MIN_STORE_BYTES = 64 * MIB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="a new folder, or one that `init` made, to change that fleet")
    for flag, metavar, text in [
        ("--host", "HOST[:PORT]", "where nodes reach nats-server: one, or three (default: this host's name)"),
        ("--node", "NAME", "write credentials for this node"),
        ("--user", "NAME", "write credentials for this person, or change their role"),
        ("--revoke", "NAME", "withdraw this node's or user's credentials; with --node or --user too, replace them"),
    ]:
        parser.add_argument(flag, action="extend", type=_listed, default=[], metavar=metavar, help=text)
    parser.add_argument(
        "--role",
        action="append",
        default=[],
        type=str.lower,
        choices=USER_ROLES,
        help="of each --user: a viewer changes nothing, an operator (the default) their own jobs, an admin anything",
    )
    parser.add_argument(
        "--rotate", action="append", default=[], choices=STAFF_ROLES, help="give a shared login a new password"
    )
    parser.add_argument("--renew", action="store_true", help="give the servers a new certificate")
    parser.add_argument("--store-dir", type=Path, metavar="DIR", help="where the servers keep their data")
    parser.add_argument(
        "--store-size",
        type=_size,
        metavar="SIZE",
        help="the most that a server stores (default: 3/4 of what is free here)",
    )
    parser.add_argument("--nats-version", metavar="X.Y.Z", help="the servers' version (default: the one on this host)")
    parser.add_argument("--json", action="store_true", help="print the paths as JSON")


def main(args: argparse.Namespace) -> int:
    folder = FleetFolder(args.folder)
    try:
        installed = nats_binary.find_nats_server(default_home())
    except UnreachableError as error:
        installed, lack = None, str(error)
    is_new, logins = not folder.exists(), folder.logins()
    fleet, changes = (_create(folder, args, installed), []) if is_new else _change(folder, args, installed)
    if args.json:
        print_json(
            {
                "server": fleet.url,
                "nats_configs": list(map(str, folder.configs(fleet))),
                "creds": {role: str(folder.credentials(role)) for role in STAFF_ROLES},
                "nodes": {node: str(folder.node_credentials(node)) for node in fleet.nodes},
                "users": {name: str(folder.user_credentials(name)) for name in fleet.people},
                "roles": {name: user.role for name, user in fleet.people.items()},
            }
        )
    else:
        if is_new:
            lines = _first_steps(folder, fleet, installed)
        else:
            lines = _next_steps(folder, fleet, args, changes, logins_changed=folder.logins() != logins)
        print("\n".join(map(printable, lines)))
    for change in changes if args.json else ():
        say(change)
    if is_new and not installed:
        say(f"note: the server must be {dotted(fleet.nats_version)} or later, but on this host {lack}")
    if len(fleet.servers) > 1 and installed and installed.version < REPLICATION_VERSION:
        say(f"note: three servers need {dotted(REPLICATION_VERSION)} or later, which {installed.path} is not")
    return 0


def _listed(text: str) -> list[str]:
    if not (items := [item.strip() for item in text.split(",") if item.strip()]):
        raise argparse.ArgumentTypeError("is empty")
    return items


def _size(text: str) -> int:
    if (size := parse_size(text)) < _MIN_STORE_BYTES:
        raise argparse.ArgumentTypeError(f"must be {format_size(_MIN_STORE_BYTES)} or more, with its unit")
    return size


def _create(folder: FleetFolder, args: argparse.Namespace, installed: NatsServer | None) -> Fleet:
    if args.revoke or args.rotate or args.renew:
        raise InputError(f"{folder.path} holds no fleet that you can read; name the folder that `init` made")
    servers = [parse_address(host) for host in args.host or [socket.gethostname()]]
    default = REPLICATION_VERSION if len(servers) > 1 else installed.version if installed else OLDEST_VERSION
    store = os.path.abspath(args.store_dir.expanduser() if args.store_dir else folder.default_store())
    size = args.store_size or room_for_store(Path(store))
    fleet = Fleet.new(servers, store, size, _version(args.nats_version, len(servers)) or default)
    fleet.store_is_chosen = bool(args.store_dir)
    fleet.add_nodes(args.node)
    fleet.change_people(args.user, _role(args), revoked=[])
    folder.create(fleet)
    return fleet


def _change(folder: FleetFolder, args: argparse.Namespace, installed: NatsServer | None) -> tuple[Fleet, list[str]]:
    """Apply the flags to an existing fleet. Returns it, and a line for each change that needs a server restart."""
    with folder.editing() as fleet:
        changes = change_servers(
            folder,
            fleet,
            servers=list(map(parse_address, args.host)),
            store=args.store_dir and Path(os.path.abspath(args.store_dir.expanduser())),
            store_size=args.store_size,
            version=_version(args.nats_version, len(fleet.servers)),
            installed=installed,
        )
        fleet.revoke_nodes(fleet.nodes_among(args.revoke))
        fleet.change_people(args.user, _role(args), args.revoke)
        fleet.add_nodes(args.node)
        fleet.rotate(args.rotate)
        if args.renew:
            fleet.renew_certificate()
    return fleet, changes


def _role(args: argparse.Namespace) -> UserRole | None:
    if args.role and not args.user:
        raise InputError("--role needs --user NAME")
    if len(set(args.role)) > 1:
        raise InputError("--role is for every --user of the command; run `init` once for each role")
    return next(iter(args.role), None)


def _version(text: str | None, servers: int) -> nats_binary.Version | None:
    if text is None:
        return None
    version = nats_binary.parse_version(f"{text.strip()}.0")
    oldest = REPLICATION_VERSION if servers > 1 else OLDEST_VERSION
    if not version or version < oldest:
        raise InputError(f"--nats-version must be {dotted(oldest)} or later for {servers} server(s), not {text!r}")
    return version


def _first_steps(folder: FleetFolder, fleet: Fleet, installed: NatsServer | None) -> list[str]:
    suits = installed and installed.version >= fleet.nats_version
    binary = installed.path if installed and suits else "nats-server"
    lines = [f"wrote the fleet at {fleet.url} to {folder.path}; it holds secrets, so keep it private", ""]
    lines += folder.start_steps(fleet, binary)
    lines += _node_steps(folder, fleet.nodes) or [
        "add a node over ssh, or get a login for one that you start yourself:",
        _command("benchfleet", "add", "HOST", "--fleet", folder.path),
        _command("benchfleet", "init", folder.path, "--node", "NAME"),
    ]
    lines += ["then:", _command("benchfleet", "doctor", "--creds", folder.credentials("operator"))]
    return lines + (_user_steps(folder, fleet, list(fleet.people)) or ["--user NAME gives a person their own login"])


def _next_steps(
    folder: FleetFolder, fleet: Fleet, args: argparse.Namespace, changes: list[str], *, logins_changed: bool
) -> list[str]:
    lines = [f"the fleet at {fleet.url} has {len(fleet.nodes)} node(s) and {len(fleet.people)} user(s)"]
    lines += [f"  {role}s: {', '.join(names)}" for role in USER_ROLES if (names := _having(fleet, role))]
    lines += changes
    if changes or logins_changed or args.node or args.user or args.renew:
        verb = "restart" if changes else "reload"
        lines.append(f"NOT IN FORCE until you {verb} nats-server:")
        if len(fleet.servers) > 1:
            lines.append(f"  copy {folder.nats} to each server, and there:")
        lines.append(
            f"  systemctl {verb} benchfleet-nats" + ("    # or: kill -HUP its pid" if verb == "reload" else "")
        )
    lines += [f"hand {folder.credentials(role)} out again" for role in args.rotate]
    return lines + _node_steps(folder, args.node) + _user_steps(folder, fleet, args.user)


def _having(fleet: Fleet, role: UserRole) -> list[str]:
    return sorted(name for name, user in fleet.people.items() if user.role == role)


def _user_steps(folder: FleetFolder, fleet: Fleet, names: list[str]) -> list[str]:
    given = {unicodedata.normalize("NFC", name) for name in names}
    return [
        f"give {folder.user_credentials(name)} to {name} ({user.role}), for BENCHFLEET_CREDS or --creds"
        for name, user in fleet.people.items()
        if name in given
    ]


def _node_steps(folder: FleetFolder, nodes: list[str]) -> list[str]:
    if not nodes:
        return []
    path = folder.node_credentials(nodes[0])
    others = ", and likewise for the others" if len(nodes) > 1 else ""
    return [
        f"copy {path} to {nodes[0]}{others}, and there:",
        _command("benchfleet-agent", "--creds", path.name, "--state-dir", "agent"),
    ]


def _command(*words: str | Path) -> str:
    return "  " + shlex.join(map(str, words))
