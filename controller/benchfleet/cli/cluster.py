"""What the commands that talk to a cluster share."""

import argparse
import gc
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from benchfleet.text.terminal import say

if TYPE_CHECKING:
    from benchfleet import AsyncClient

SELECTOR_HELP = "an id (17), a range (17-40), a submission (@17), or a name (its latest submission)"


def add_cluster_arguments(parser: argparse.ArgumentParser, json: bool = True) -> None:
    group = parser.add_argument_group("cluster")
    group.add_argument(
        "--server", metavar="URL", help="NATS URLs, comma-separated (default: BENCHFLEET_SERVER, or local)"
    )
    group.add_argument("--creds", metavar="FILE", help="a credentials file (default: BENCHFLEET_CREDS)")
    if json:
        parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def add_fleet_arguments(parser: argparse.ArgumentParser) -> None:
    text = "the folder from `init` (default: the one that holds --creds, or the local cluster)"
    parser.add_argument("--fleet", metavar="DIR", help=text)
    add_cluster_arguments(parser)


def add_selectors(parser: argparse.ArgumentParser, optional: bool = False) -> None:
    parser.add_argument("selectors", nargs="*" if optional else "+", metavar="JOB", help=SELECTOR_HELP)


def with_client(args: argparse.Namespace, work: Callable[["AsyncClient", argparse.Namespace], Awaitable[int]]) -> int:
    # What imports make lives to the end. Collecting it, now and at exit, would be a tenth of a quick command's time.
    gc.disable()
    import asyncio

    from benchfleet_proto.lean_import import import_nats

    import_nats()
    from benchfleet import AsyncClient

    gc.freeze()
    gc.enable()

    async def main() -> int:
        async with AsyncClient(args.server, args.creds, notice=say) as client:
            return await work(client, args)

    return asyncio.run(main())
