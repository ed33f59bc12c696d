"""python -m benchmarks.node [--rounds N] [--nats-server PATH]. It needs `pip install hyperqueue`."""

import argparse
import compileall
import random
import re
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

import benchfleet
import benchfleet_proto
from benchmarks.node.runners import SLOTS, Benchfleet, Floor, HyperQueue, Runner
from benchmarks.rig import BENCHFLEET, Rig, cpu_seconds, memory, peak_memory, percentile

BATCH_JOBS = 2000
START_SAMPLES = 60
LOG_BYTES = 200_000_000
LOG_LINE = "step 1200 | loss 2.3141 | lr 3.0e-04 | 48211 tokens a second | grad norm 0.93 | 412 ms"
IDLE_SECONDS = 20


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def start_delay(runner: Runner) -> float:
    time.sleep(random.uniform(0.005, 0.03))
    submitted = time.time()
    return (float(b"".join(runner.output(["date", "+%s.%N"]))) - submitted) * 1000


def big_log(runner: Runner) -> None:
    size = sum(map(len, runner.output(["sh", "-c", f"yes '{LOG_LINE}' | head -c {LOG_BYTES}"])))
    assert size == LOG_BYTES


def compare(runners: dict[str, Runner], rounds: int) -> None:
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, runner in runners.items():
            runner.batch(SLOTS)
            figures[name, "rate"].append(BATCH_JOBS / timed(lambda: runner.batch(BATCH_JOBS)))  # noqa: B023
            figures[name, "start"] += [start_delay(runner) for _ in range(START_SAMPLES)]
            figures[name, "log"].append(timed(lambda: big_log(runner)))  # noqa: B023
    median = {key: statistics.median(values) for key, values in figures.items()}
    print(f"{'':26}{'jobs a second':>26}{'submit to start':>20}{'p99':>9}{'200 MB log':>18}")
    for name in runners:
        rate, start, log = (median[name, what] for what in ("rate", "start", "log"))
        ratios = [f"({median[name, what] / median['HyperQueue', what]:.2f}×)" for what in ("rate", "start", "log")]
        spread = f"{min(figures[name, 'rate']):.0f}-{max(figures[name, 'rate']):.0f}"
        p99 = percentile(figures[name, "start"], 0.99)
        print(
            f"{name:26}{rate:7.0f} {ratios[0]} {spread:>10}"
            f"{start:9.1f} ms {ratios[1]}{p99:6.1f} ms{log:8.2f} s {ratios[2]}"
        )


def line_delay(rig: Rig) -> None:
    script = "sleep 1; for i in $(seq 100); do date +%s.%N; sleep 0.03; done"
    job = rig.client.submit(["sh", "-c", script]).submission
    with subprocess.Popen([BENCHFLEET, "logs", "-f", f"--server={rig.url}", str(job)], stdout=subprocess.PIPE) as logs:
        delays = [(time.time() - float(line)) * 1000 for line in logs.stdout or ()]
    print(
        f"a printed line reaches `logs -f` in {statistics.median(delays):.1f} ms "
        f"(worst of {len(delays)}: {max(delays):.1f})"
    )


def idle(agent: psutil.Process) -> None:
    parts = [agent, *agent.children()]
    before = cpu_seconds(*parts)
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds(*parts) - before) / IDLE_SECONDS
    print(f"idle agent and keeper ({len(parts)} processes): {memory(*parts):.1f} MB, {share:.3%} of a core")


def growth(rig: Rig, parts: dict[str, psutil.Process]) -> None:
    before = {name: memory(process) for name, process in parts.items()}
    big_log(Benchfleet(rig))
    grown = (f"{name} {peak_memory(process) - before[name]:.0f} MB" for name, process in parts.items())
    print(f"peak growth over a 200 MB log: {', '.join(grown)}")


def start_up(rig: Rig) -> None:
    connect = (
        f"import asyncio, nats\nasync def main(): await (await nats.connect('{rig.url}')).close()\nasyncio.run(main())"
    )
    commands = {
        "python": [sys.executable, "-c", ""],
        "benchfleet --help": [BENCHFLEET, "--help"],
        # As benchfleet does, or the floor would pay for aiohttp and flatter us.
        "connecting with nats-py": [sys.executable, "-c", f"import sys; sys.modules['aiohttp'] = None\n{connect}"],
        "benchfleet jobs": [BENCHFLEET, "jobs", f"--server={rig.url}"],
    }
    seconds = defaultdict(list)
    for _ in range(15):
        for name, command in commands.items():
            seconds[name].append(timed(lambda: subprocess.run(command, capture_output=True, check=True)))  # noqa: B023
    print("; ".join(f"{name} {statistics.median(values) * 1000:.0f} ms" for name, values in seconds.items()))


def bring_up(rig: Rig) -> dict[str, psutil.Process]:
    parts = {
        "nats-server": rig.start_broker(),
        "controller": rig.start_controller(),
        "agent": rig.start_agent(f"--slots={SLOTS}"),
    }
    rig.await_nodes(1)
    rig.client.run(["echo"])
    return parts | {"keeper": parts["agent"].children()[0], "client": psutil.Process()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--nats-server", default="nats-server", help="2.10 or later, to measure sync_interval too")
    parser.add_argument("--only-peers", action="store_true", help="leave out memory, idle cost and start-up")
    args = parser.parse_args()
    # As an install would. Otherwise PYTHONDONTWRITEBYTECODE makes every start compile the source.
    for package in (benchfleet, benchfleet_proto):
        compileall.compile_dir(package.__path__[0], quiet=1)
    version = subprocess.check_output([args.nats_server, "-v"], text=True).strip()
    print(f"{version}, {psutil.cpu_count()} cores, load {psutil.getloadavg()[0]:.1f}; medians of {args.rounds} rounds")
    with Rig(args.nats_server) as rig, Rig(args.nats_server, sync_always=True) as syncing:
        parts = bring_up(rig)
        if not args.only_peers:
            idle(parts["agent"])
            growth(rig, parts)
            line_delay(rig)
        runners: dict[str, Runner] = {
            "no scheduler": Floor(rig.folder),
            "HyperQueue": HyperQueue(rig),
            "benchfleet": Benchfleet(rig),
        }
        if not re.search(r"v2\.9\.", version):
            bring_up(syncing)
            runners["benchfleet, syncing always"] = Benchfleet(syncing)
        compare(runners, args.rounds)
        if not args.only_peers:
            start_up(rig)


if __name__ == "__main__":
    main()
