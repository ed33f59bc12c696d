"""`benchfleet nodes`."""

import argparse
from collections import Counter
from typing import TYPE_CHECKING

from benchfleet.cli.cluster import add_cluster_arguments, with_client
from benchfleet.text import ranges
from benchfleet.text.terminal import format_table, print_json, say
from benchfleet_proto.api import NodeView
from benchfleet_proto.units import format_size

if TYPE_CHECKING:
    from benchfleet import AsyncClient

EXAMPLES = ["benchfleet nodes", "benchfleet nodes --json"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_cluster_arguments(parser)


def main(args: argparse.Namespace) -> int:
    return with_client(args, _work)


async def _work(client: "AsyncClient", args: argparse.Namespace) -> int:
    nodes = await client.nodes()
    if args.json:
        for node in nodes:
            print_json(node)
    elif nodes:
        header = ["NODE", "STATE", "GPUS", "USE", "JOBS", "NETWORK", "LABELS", "NOTE"]
        print(format_table(header, map(_row, nodes), fold=True))
    else:
        say("no node has joined; run `benchfleet add HOST`, or start benchfleet-agent on a host")
    return 0


def _row(node: NodeView) -> list[str]:
    kinds = Counter(f"{gpu.model or 'GPU'} ({format_size(gpu.memory) if gpu.memory else '?'})" for gpu in node.gpus)
    gpus = ", ".join(f"{count} × {kind}" for kind, count in kinds.items()) or "none"
    notes = [node.reason] if node.reason else []
    notes += [f"GPU {gpu.index} {gpu.state}: {gpu.reason}" for gpu in node.gpus if gpu.reason]
    return [
        node.name,
        node.state,
        gpus + (", simulated" if node.simulated else ""),
        ", ".join(f"{count} {state}" for state, count in Counter(gpu.state for gpu in node.gpus).items()),
        ranges.format_ranges(ranges.ranges_of(node.jobs)),
        node.network or "",
        ",".join(f"{key}={value}" for key, value in node.labels.items()),
        "; ".join(notes),
    ]
