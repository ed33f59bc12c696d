"""`benchfleet topo`."""

import argparse
import os
import sys
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.cli.network_view import render_network
from benchfleet.cli.topology_view import render
from benchfleet.text.terminal import print_json, say
from benchfleet_proto.errors import InputError

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet topo", "benchfleet topo gpu-7", "benchfleet topo --network"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("node", nargs="?", metavar="NODE", help="default: every node")
    parser.add_argument("--network", action="store_true", help="show only the switches and NVLink domains")
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    nodes = [node for node in await client.nodes() if args.node in (None, node.name)]
    if not nodes and args.node:
        raise InputError(f"there is no node {args.node!r}; `benchfleet nodes` lists them")
    if args.json:
        for node in nodes:
            print_json(node)
    elif nodes and args.network:
        if network := render_network(nodes):
            print(network)
        else:
            say("no place in the network is known; start benchfleet-agent with --network")
    elif nodes:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        network = "" if args.node else render_network(nodes)
        print("\n\n".join(filter(None, [*(render(node, colour) for node in nodes), network])))
    else:
        say("no node has joined; run `benchfleet add HOST`, or start benchfleet-agent on a host")
    return 0
