"""`benchfleet endpoint`: load-test an OpenAI-compatible server."""

import argparse
import re
from pathlib import Path

from benchfleet.endpoint.flags import (
    DEFAULT_ISL,
    DEFAULT_KEY_VARIABLE,
    DEFAULT_OSL,
    DEFAULT_OUTPUT_DIR,
    DEFAULT_STD,
    make_plan,
)
from benchfleet.endpoint.output.saved import Runs, read_runs, summaries_in, summaries_under
from benchfleet.endpoint.output.store import Store
from benchfleet.endpoint.plan import DEFAULT_MODEL
from benchfleet.text.terminal import say
from benchfleet_proto.errors import InputError

EXAMPLES = [
    "benchfleet endpoint --benchmark-name vllm --endpoint-url http://localhost:8000",
    "benchfleet endpoint --benchmark-name open --endpoint-url gpu1:8000 --rate 2,4,8 --duration 1m",
    "benchfleet endpoint --benchmark-name limit --endpoint-url gpu1:8000 --slo ttft=500ms,itl=50ms --find-max",
    "benchfleet endpoint --benchmark-name day --endpoint-url gpu1:8000 --dataset day.jsonl --replay 2 --server-metrics",
    "benchfleet endpoint --benchmark-name chat --endpoint-url gpu1:8000 --prefix-tokens 1000 --prefixes 8 --turns 4",
    "benchfleet endpoint --plot-only tp1/ tp2/ --output-dir compared",
]

_STRAY_HEADER = re.compile(r"^(unrecognized arguments: .*?):(?!//).*", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # What follows a mistyped flag is quoted, and may be a header.
    fail = parser.error
    parser.error = lambda message: fail(_STRAY_HEADER.sub(r"\1: ***", message))  # type: ignore[method-assign]

    add = parser.add_argument_group("the server").add_argument
    add("--endpoint-url", metavar="URL", help="required: http(s)://host[:port][/path], or the same with no scheme")
    add("--endpoint-type", type=str.lower, choices=["chat", "completions"], help="the API to call (default: chat)")
    add("--model", metavar="NAME", help=f"default: {DEFAULT_MODEL}, or else the server's only model")
    key_help = f"the variable that holds the API key (default: {DEFAULT_KEY_VARIABLE}, for OpenAI and loopback only)"
    add("--api-key-env", metavar="NAME", help=key_help)
    header_help = "a header for each request; repeat it for more. Its value is never stored or shown"
    add("--header", action="append", nargs="+", default=[], metavar="'NAME: VALUE'", help=header_help)
    metrics_help = "read its queue, cache use and pre-emptions from its Prometheus page (default: its /metrics)"
    add("--server-metrics", nargs="?", const="", metavar="URL", help=metrics_help)
    add("--gpus", metavar="N", help="the GPUs that it uses, for the figures per GPU (default: the job's, or 1)")

    add = parser.add_argument_group("the requests").add_argument
    add("--isl", metavar="N", help=f"a prompt's mean length in tokens (default: {DEFAULT_ISL})")
    add("--std", metavar="N", help=f"its standard deviation (default: {DEFAULT_STD})")
    add("--osl", metavar="N", help=f"an answer's length in tokens (default: the dataset's, or {DEFAULT_OSL})")
    add(
        "--dataset",
        metavar="FILE",
        help="a Mooncake, BurstGPT or Azure trace, ShareGPT, JSON lines, or a prompt a line",
    )
    add("--max-length", metavar="N", help="leave out the dataset's rows whose prompt and answer have more tokens")
    add("--prefix-tokens", metavar="N", help="put a shared system prompt of this length before each prompt")
    add("--prefixes", metavar="N", help="how many different system prompts there are (default: 1)")
    add("--turns", default="1", metavar="N", help="hold conversations, each turn with the real answers before it")
    add(
        "--extra-body", action="append", default=[], metavar="JSON", help="more fields for each request; null drops one"
    )
    add("--tokenizer", metavar="NAME", help="a tokenizer.json, its folder, a name on the hub, `server` or `usage`")
    add("--seed", metavar="N", help="repeat the arrivals, and the prompts but for their first words (default: new)")
    add("--timeout", default="10m", metavar="TIME", help="the longest that a request may take (default: %(default)s)")

    load = parser.add_argument_group("the load")
    add = load.add_mutually_exclusive_group().add_argument
    add("--concurrency", metavar="LIST", help="users at once (default: $CONCURRENCIES, or 1,2,5,10,50,100,250)")
    add("--rate", metavar="LIST", help="Poisson arrivals a second, each timed from when it was due")
    add(
        "--replay",
        nargs="?",
        const="1",
        metavar="SPEED",
        help="keep the dataset's timetable, or at speeds such as 1,2,4",
    )
    add = load.add_argument
    add("--requests", metavar="N", help="at each level (default: $REQUEST_COUNT, or 3 a user and at least 10)")
    add("--duration", metavar="TIME", help="start requests for this long at each level")
    add("--warmup", default="0", metavar="N", help="unmeasured requests before each level (default: %(default)s)")
    add("--slo", action="append", default=[], metavar="LIST", help="for goodput: ttft=500ms,itl=50ms,latency=10s")
    add("--slo-percent", default="95", metavar="P", help="of a level's requests must meet them (default: %(default)s)")
    add("--find-max", action="store_true", help="search the levels' range for the highest load that meets --slo")

    add = parser.add_argument_group("the results").add_argument
    add("--benchmark-name", metavar="NAME", help="required: the results' folder, and their name in the plots")
    add("--output-dir", metavar="DIR", help=f"default: {DEFAULT_OUTPUT_DIR}")
    add("--json", action="store_true", help="print one JSON object for each level")
    add("--no-plots", action="store_true", help="draw nothing")
    add("--plot-only", nargs="+", metavar="DIR", help="send nothing, and plot the results found under these folders")


def main(args: argparse.Namespace) -> int:
    if args.plot_only:
        return _plot_only(args)
    plan = make_plan(args)

    import uvloop

    from benchfleet.endpoint.output.view import View
    from benchfleet.endpoint.sweep import Sweep

    view = View(args.json)
    with Store(plan.output_dir / plan.name, view.note) as store:
        try:
            uvloop.run(Sweep(plan, store, view).run())
        finally:
            # Also after a dead server or Ctrl-C, for the levels that were finished.
            if store.saved and not args.no_plots and (runs := read_runs(summaries_in(plan.output_dir), say)):
                _draw(runs, plan.output_dir)
    say(f"results are in {store.folder}")
    return 0


def _plot_only(args: argparse.Namespace) -> int:
    if args.endpoint_url or args.no_plots:
        raise InputError("--plot-only only draws; leave out --endpoint-url and --no-plots")
    roots = [Path(folder).expanduser() for folder in args.plot_only]
    runs = read_runs([path for root in roots for path in summaries_under(root)], say)
    if not runs:
        raise InputError(
            f"--plot-only: no finished level (NAME/c<N>/summary.json) is under {', '.join(args.plot_only)}"
        )
    _draw(runs, Path(args.output_dir or (roots[0] if len(roots) == 1 else DEFAULT_OUTPUT_DIR)).expanduser())
    return 0


def _draw(runs: Runs, output_dir: Path) -> None:
    from benchfleet.endpoint.output.plots import draw

    folder = draw(runs, output_dir / "plots", say)
    say(f"plots are in {folder}")
