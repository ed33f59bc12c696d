"""`benchfleet doctor`."""

import argparse
import asyncio
import os
from collections.abc import Iterable
from pathlib import Path

from benchfleet.cli.cluster import add_cluster_arguments
from benchfleet.cli.output import print_json, printable
from benchfleet.client.cluster_address import named_cluster
from benchfleet.deploy.doctor import host
from benchfleet.deploy.doctor.cluster import ClusterCheck
from benchfleet.deploy.doctor.finding import Finding
from benchfleet.deploy.local import LocalCluster
from benchfleet_proto.errors import InputError, UnreachableError

EXAMPLES = [
    "benchfleet doctor",
    "benchfleet doctor --creds fleet/credentials/operator.toml",
    "benchfleet doctor --creds gpu1.toml                # on a node, before its agent starts",
    "benchfleet doctor --server nats://head --creds me.creds --nats-config /etc/nats-server.conf",
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)
    parser.add_argument(
        "--nats-config", type=Path, metavar="FILE", help="the server's configuration, to check its sync setting"
    )


def main(args: argparse.Namespace) -> int:
    if args.nats_config and not (args.nats_config.is_file() and os.access(args.nats_config, os.R_OK)):
        raise InputError(f"cannot read {args.nats_config}; --nats-config takes nats-server's configuration file")
    statuses = set()

    def show(findings: Iterable[Finding]) -> None:
        for finding in findings:
            statuses.add(finding.status)
            if args.json:
                print_json(finding)
                continue
            print(f"{finding.status:<6}{finding.check:<13}{printable(finding.detail)}", flush=True)
            if finding.fix:
                print(f"{'':<19}fix: {printable(finding.fix)}", flush=True)

    async def examine(cluster: ClusterCheck) -> None:
        async for finding in cluster.run():
            show([finding])

    cluster = _named_cluster(args)
    if cluster is None:
        local = LocalCluster()
        show([host.check_binary(local.home), host.check_disk(local.home)])
        if endpoint := local.endpoint():
            cluster = ClusterCheck(*endpoint, args.nats_config or local.home / "nats" / "nats.conf", local=True)
        else:
            show([Finding("server", "ok", "the local cluster is not running; `run` and `submit` start it")])
    show(host.check_drivers())
    if cluster:
        asyncio.run(examine(cluster))
        if not cluster.reached:
            return UnreachableError.exit_status
    return int("fail" in statuses)


def _named_cluster(args: argparse.Namespace) -> ClusterCheck | None:
    named = args.creds or os.environ.get("BENCHFLEET_CREDS", "").strip()
    creds = Path(os.path.abspath(os.path.expanduser(named))) if named else None
    if not (endpoint := named_cluster(args.server, creds)):
        return None
    config = args.nats_config
    # Credentials that still lie in the folder of `init` have their server's configuration beside them.
    if not config and creds and endpoint.credentials and endpoint.servers == endpoint.credentials.server:
        beside = [creds.parent.parent / "nats" / name for name in ("nats.conf", "server1.conf")]
        config = next(filter(os.path.isfile, beside), None)
    return ClusterCheck(endpoint.servers, creds, config, local=False)
