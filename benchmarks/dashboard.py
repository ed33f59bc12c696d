"""python -m benchmarks.dashboard [--nodes N] [--jobs N]: what the dashboard and /metrics cost the controller."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

import aiohttp
import psutil

from benchfleet.web.cluster import DashboardClient
from benchmarks.fleet.__main__ import Fleet
from benchmarks.rig import BENCHFLEET, Rig, cpu_seconds, memory, percentile, until

SPELL_SECONDS = 15
REQUESTS = 20


async def time_request(name: str, ask: Callable[[], Awaitable[object]], controller: psutil.Process) -> None:
    before, started = cpu_seconds(controller), time.perf_counter()
    for _ in range(REQUESTS):
        await ask()
    cpu, wall = cpu_seconds(controller) - before, time.perf_counter() - started
    print(f"{name}: {wall / REQUESTS * 1000:.1f} ms, {cpu / REQUESTS * 1000:.1f} ms of the controller's CPU")


async def watch(link: str, tabs: int, controller: psutil.Process, dashboard: psutil.Process) -> None:
    waits: list[float] = []
    before, end = (cpu_seconds(controller), cpu_seconds(dashboard)), time.monotonic() + SPELL_SECONDS

    async def tab(session: aiohttp.ClientSession) -> None:
        while time.monotonic() < end:
            started = time.perf_counter()
            for source in ("overview", "fleet"):
                async with session.get(link.replace("/?", f"/data/{source}?")) as response:
                    assert b'"problem":null' in await response.read()
            waits.append((time.perf_counter() - started) * 1000)
            await asyncio.sleep(1)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(asyncio.sleep(SPELL_SECONDS), *(tab(session) for _ in range(tabs)))
    shares = [
        (cpu_seconds(part) - was) / SPELL_SECONDS for part, was in zip((controller, dashboard), before, strict=True)
    ]
    print(f"{tabs} tabs: controller {shares[0]:.1%} of a core, dashboard {shares[1]:.1%}, {memory(dashboard):.0f} MB")
    if waits:
        print(f"  a refresh: median {statistics.median(waits):.0f} ms, p99 {percentile(waits, 0.99):.0f} ms")


async def measure(fleet: Fleet, link: str, dashboard: psutil.Process) -> None:
    async with DashboardClient(fleet.rig.url) as client:
        for name, ask in (
            ("status (the floor)", client.status),
            ("overview", client.overview),
            ("nodes", client.nodes),
        ):
            await time_request(name, ask, fleet.controller)
    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def scrape() -> None:
            async with session.get(fleet.rig.metrics_url) as response:
                await response.read()

        await time_request("/metrics", scrape, fleet.controller)
    for tabs in (0, 1, 20):
        await watch(link, tabs, fleet.controller, dashboard)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=100_000)
    args = parser.parse_args()
    with Rig(metrics=True) as rig:
        fleet = Fleet(rig, args.nodes)
        # Few run at once, so that the scheduler's own work does not drown what is measured.
        for number in range(10):
            rig.client.submit(["bench"], name=f"sweep-{number}", gpus=8, repeat=args.jobs // 10, max_parallel=5)
        dashboard = rig.start("dashboard", [BENCHFLEET, "dashboard", f"--server={rig.url}", "--port=0"])
        log = rig.folder / "dashboard.log"
        until(lambda: "\n" in log.read_text())
        asyncio.run(measure(fleet, log.read_text().split()[0], dashboard))


if __name__ == "__main__":
    main()
