"""`benchfleet install-nats`."""

import argparse
import re
from pathlib import Path

from benchfleet.deploy import nats_install
from benchfleet.deploy.local import LocalCluster
from benchfleet.deploy.nats_binary import NatsServer, dotted
from benchfleet.terminal import print_json, printable, say
from benchfleet_proto.errors import BenchfleetError, InputError

EXAMPLES = [
    "benchfleet install-nats",
    "benchfleet install-nats --from release",
    "benchfleet install-nats --version 2.10.29",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="source",
        choices=["package", "release"],
        help="the distribution's package or the official release (default: the package, where apt has one)",
    )
    parser.add_argument("--version", help=f"the release to fetch (default: {nats_install.RELEASE_VERSION})")
    parser.add_argument("--mirror", metavar="URL", help="fetch the release from URL/vVERSION/ instead of GitHub")
    parser.add_argument("--json", action="store_true", help="print the path and version as JSON")


def main(args: argparse.Namespace) -> int:
    cluster = LocalCluster()
    server = _install(args, cluster.home)
    if args.json:
        print_json({"path": str(server.path), "version": dotted(server.version)})
    else:
        print(printable(f"installed nats-server {dotted(server.version)} as {server.path}"))
    if cluster.url_and_creds():
        say("the local cluster uses it after `benchfleet down` and `benchfleet up`")
    return 0


def _install(args: argparse.Namespace, home: Path) -> NatsServer:
    version = (args.version or nats_install.RELEASE_VERSION).strip().removeprefix("v")
    if not re.fullmatch(r"\d+\.\d+\.\d+", version):
        raise InputError(f"{version!r} is no version; write it like {nats_install.RELEASE_VERSION}")
    wants_release = args.source == "release" or args.version or args.mirror
    if args.source == "package":
        if wants_release:
            raise InputError("--version and --mirror choose a release, so they do not go with --from package")
        if not nats_install.has_apt():
            raise InputError("this host has no apt-get; use --from release")
        return nats_install.install_package(home)
    if not wants_release and nats_install.has_apt():
        try:
            return nats_install.install_package(home)
        except BenchfleetError as error:
            say(f"{error}; fetching the official release instead")
    return nats_install.install_release(home, version, args.mirror or nats_install.RELEASES_URL)
