"""`benchfleet controller`."""

import argparse
import gc
import os
from pathlib import Path
from typing import TYPE_CHECKING

from benchfleet.server.settings import DEFAULT_NODE_TIMEOUT_SECONDS, Settings
from benchfleet_proto.errors import InputError
from benchfleet_proto.lean_import import import_nats
from benchfleet_proto.logging_setup import configure_logging
from benchfleet_proto.settings import declare_settings, fill_settings
from benchfleet_proto.units import MIB, format_duration, parse_duration, parse_size

if TYPE_CHECKING:
    from benchfleet.server.monitoring.exporter import Monitor
    from benchfleet.server.monitoring.webhook import Webhook

EXAMPLES = [
    "benchfleet controller --server nats://127.0.0.1:4222 --state-dir ./controller",
    "benchfleet controller --config /etc/benchfleet/controller.toml --metrics-port 9470",
]
MIN_NODE_TIMEOUT_SECONDS = 0.5
COLLECTION_THRESHOLDS = (20_000, 10, 10)
"""Thresholds for the garbage collector. With Python's defaults, it walks a long queue's jobs again and again."""
DEFAULT_METRICS_ADDRESS = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--server", metavar="URL", help="the NATS server, or several, comma-separated")
    add("--creds", metavar="FILE", help="the controller's credentials")
    add("--state-dir", metavar="DIR", type=Path, help="for its index, which can be deleted at any time")
    add(
        "--node-timeout",
        metavar="TIME",
        type=parse_duration,
        default=DEFAULT_NODE_TIMEOUT_SECONDS,
        help=f"the silence after which a node is lost (default: {format_duration(DEFAULT_NODE_TIMEOUT_SECONDS)})",
    )
    add("--replicas", type=int, choices=[1, 3, 5], help="copies of each stream (default: 3 on a NATS cluster, else 1)")
    add(
        "--log-storage",
        metavar="SIZE",
        type=parse_size,
        help="a fixed room for logs in the broker (default: they share what it has with artifacts)",
    )
    add(
        "--broker-disk",
        metavar="DIR",
        type=Path,
        help="a folder on the disk of the broker's store: logs and artifacts give way as other files fill that disk",
    )
    add("--rules", metavar="FILE", type=Path, action="append", help="a file of the site's diagnosis rules; repeatable")
    add("--metrics-port", metavar="PORT", type=int, help="serve /metrics for Prometheus, and /health (default: off)")
    add("--metrics-address", metavar="ADDRESS", help=f"where that port listens (default: {DEFAULT_METRICS_ADDRESS})")
    add("--max-gpus-per-owner", metavar="N", type=int, help="the most GPUs that one owner holds at once (default: all)")
    add(
        "--notify",
        metavar="URL",
        help="a webhook for finished submissions, quarantines and lost nodes. `ps` shows flags, so prefer --config",
    )
    declare_settings(parser)


def main(args: argparse.Namespace) -> int:
    fill_settings(args)
    configure_logging()
    import_nats()
    import uvloop

    from benchfleet.diagnosis import RuleBook
    from benchfleet.metrics import MetricReader
    from benchfleet.server.daemon import Controller
    from benchfleet_proto.connection import server_urls
    from benchfleet_proto.credentials import read_credentials

    credentials = read_credentials(args.creds) if args.creds else None
    servers = args.server or (credentials and credentials.server)
    if not servers or not args.state_dir:
        raise InputError("the controller needs --server and --state-dir; for a local cluster use `benchfleet up`")
    server_urls(servers)
    if args.node_timeout < MIN_NODE_TIMEOUT_SECONDS:
        raise InputError(f"--node-timeout must be at least {format_duration(MIN_NODE_TIMEOUT_SECONDS)}")
    if args.log_storage is not None and args.log_storage < MIB:
        raise InputError("--log-storage must be at least 1MiB")
    if args.max_gpus_per_owner is not None and args.max_gpus_per_owner < 1:
        raise InputError("--max-gpus-per-owner must be at least 1; leave it out for no cap")
    broker_disk = args.broker_disk and args.broker_disk.expanduser()
    if broker_disk and not os.path.isdir(broker_disk):
        raise InputError(f"--broker-disk names {broker_disk}, which is no folder that this user can see")
    settings = Settings(
        state_dir=args.state_dir.expanduser(),
        node_timeout=args.node_timeout,
        replicas=args.replicas,
        log_storage=args.log_storage,
        broker_disk=broker_disk,
        max_gpus_per_owner=args.max_gpus_per_owner,
    )
    # The first reader compiles its patterns, which would otherwise delay the first job.
    MetricReader().feed(b"\n")
    book = RuleBook.load(args.rules or ())
    controller = Controller(servers, credentials, settings, book, _monitor(args), _webhook(args.notify))
    gc.freeze()
    gc.set_threshold(*COLLECTION_THRESHOLDS)
    uvloop.run(controller.run())
    return 0


def _monitor(args: argparse.Namespace) -> "Monitor | None":
    if args.metrics_port is None:
        if args.metrics_address:
            raise InputError("--metrics-address needs --metrics-port")
        return None
    if not 1 <= args.metrics_port <= 65535:
        raise InputError(f"--metrics-port must be from 1 to 65535, not {args.metrics_port}")
    from benchfleet.server.monitoring.exporter import Monitor

    return Monitor((args.metrics_address or "").strip(" []") or DEFAULT_METRICS_ADDRESS, args.metrics_port)


def _webhook(url: str | None) -> "Webhook | None":
    if not url:
        return None
    from benchfleet.server.monitoring.webhook import Webhook

    return Webhook(url)
