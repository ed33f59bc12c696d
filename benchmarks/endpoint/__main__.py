"""Accuracy against a mock with known timing, and speed beside aiperf: `python -m benchmarks.endpoint`.

With `--server URL --model NAME`, it instead runs both tools in turn on a real server, to see whether they agree.
With `--trace FILE`, both replay the start of a Mooncake trace.
It exits 1 if a target is missed.
"""

import argparse
import os
import shutil
import statistics
from dataclasses import replace
from pathlib import Path

import huggingface_hub

from benchfleet.text.terminal import format_table
from benchmarks.endpoint import mock, replay
from benchmarks.endpoint.clients import Figures, Load, run_aiperf, run_benchfleet, verdict_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TTFT_MS, ITL_MS, OSL = 200, 20, 64
MAX_NOISE_SHARE = 0.25  # past this, any two tools would agree


def accuracy(tokenizer: str) -> bool:
    """The errors are taken against the times that the mock was set to, so they include the mock's own."""
    rows, all_met = [], True
    with mock.running(TTFT_MS, ITL_MS) as url:
        for concurrency, requests, ttft_bound_ms, itl_bound in ((1, 10, 2, 0.02), (256, 1024, TTFT_MS * 0.05, 0.05)):
            load = Load(url, mock.MODEL, tokenizer, concurrency, requests, isl=2000, osl=OSL)
            seen = run_benchfleet(load)
            served = mock.take_served(url)
            ttft = statistics.median(one.first_at - one.asked_at for one in served) * 1000
            itl = statistics.median(one.last_at - one.first_at for one in served) * 1000 / (OSL - 1)
            for name, meant, written, measured, bound in (
                ("TTFT", TTFT_MS, ttft, seen.ttft_ms, ttft_bound_ms),
                ("ITL", ITL_MS, itl, seen.itl_ms, ITL_MS * itl_bound),
            ):
                met = abs(measured - meant) <= bound
                all_met &= met
                error = f"{measured - meant:+.3f} ({measured / meant - 1:+.2%})"
                rows.append(
                    [concurrency, name, meant, f"{written:.3f}", f"{measured:.3f}", error, bound, verdict_of(met)]
                )
    print("\nAccuracy: medians in ms")
    print(format_table(["USERS", "FIGURE", "SET", "WRITTEN", "MEASURED", "ERROR", "ALLOWED", "TARGET"], rows))
    return all_met


def speed(tokenizer: str, aiperf: str | None) -> bool:
    results: dict[str, tuple[Figures, float]] = {}
    with mock.running(0, 0) as url:
        load = Load(url, mock.MODEL, tokenizer, concurrency=32, requests=1000, isl=128, osl=256)
        for name in ["benchfleet", *(["aiperf"] if aiperf else [])]:
            seen = run_aiperf(aiperf, load) if aiperf and name == "aiperf" else run_benchfleet(load)
            results[name] = seen, min(one.asked_at for one in mock.take_served(url)) - seen.launched_at
    print(f"\nSpeed on a mock with no delay: {load.requests} answers of {load.osl} chunks, {load.concurrency} at once")
    rows = [[name, f"{seen.tokens_per_s:,.0f}", f"{wait:.2f}"] for name, (seen, wait) in results.items()]
    print(format_table(["TOOL", "CHUNKS A SECOND", "SECONDS TO THE FIRST MEASURED REQUEST"], rows))
    if not aiperf:
        return True
    (ours, our_wait), (theirs, their_wait) = results.values()
    faster, sooner = ours.tokens_per_s / theirs.tokens_per_s, our_wait / their_wait
    print(f"{faster:.1f} times aiperf's chunks a second (at least 3: {verdict_of(faster >= 3)})")
    print(f"{sooner:.3f} of its time to the first request (under 0.2: {verdict_of(sooner < 0.2)})")
    return faster >= 3 and sooner < 0.2


def agreement(load: Load, aiperf: str, rounds: int) -> bool:
    run_benchfleet(replace(load, requests=load.concurrency or 1))  # so that neither tool meets a cold server
    pairs = [(run_benchfleet(load), run_aiperf(aiperf, load)) for _ in range(rounds)]
    rows, all_met = [], True
    for figure in ("ttft_ms", "itl_ms", "latency_ms", "tokens_per_s"):
        sides = [[getattr(pair[side], figure) for pair in pairs] for side in (0, 1)]
        ours, theirs = map(statistics.median, sides)
        noise = max(max(side) - min(side) for side in sides)
        verdict = "TOO NOISY" if noise > theirs * MAX_NOISE_SHARE else verdict_of(abs(ours - theirs) <= noise)
        all_met &= verdict == verdict_of(True)
        runs = [" ".join(f"{value:.1f}" for value in side) for side in sides]
        rows.append([figure, *runs, f"{ours / theirs - 1:+.1%}", f"{noise / theirs:.1%}", verdict])
    print(f"\nAgreement: {load.requests} requests a run, {load.concurrency} at once, {load.isl} in and {load.osl} out")
    print(format_table(["FIGURE", "BENCHFLEET", "AIPERF", "DIFFERENCE", "RANGE BETWEEN RUNS", "TARGET"], rows))
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endpoint", description=__doc__)
    parser.add_argument("--aiperf", default="aiperf", help="the program; give it a virtual environment of its own")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="a model that is already in the Hugging Face cache")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="a Mooncake trace")
    parser.add_argument("--server", metavar="URL")
    parser.add_argument("--model", default="smol")
    parser.add_argument("--concurrency", type=int, default=2, help="with --server")
    parser.add_argument("--rounds", type=int, default=3, help="with --server")
    args = parser.parse_args()
    cached = isinstance(huggingface_hub.try_to_load_from_cache(args.tokenizer, "tokenizer.json"), str)
    aiperf = shutil.which(args.aiperf) if cached else None
    aiperf = aiperf and os.path.abspath(aiperf)
    if not aiperf:
        print("aiperf is left out: " + ("see --aiperf" if cached else f"first run `hf download {args.tokenizer}`"))
    print(f"{len(os.sched_getaffinity(0))} cores; load average {os.getloadavg()[0]:.2f} at the start")
    if args.trace:
        return 0 if cached and replay.measure(args.trace, args.tokenizer, aiperf) else 1
    if args.server:
        load = Load(args.server, args.model, args.tokenizer, args.concurrency, 4 * args.concurrency, isl=32, osl=16)
        return 0 if aiperf and agreement(load, aiperf, args.rounds) else 1
    tokenizer = args.tokenizer if cached else "usage"
    return 0 if all([accuracy(tokenizer), speed(tokenizer, aiperf)]) else 1


if __name__ == "__main__":
    raise SystemExit(main())
