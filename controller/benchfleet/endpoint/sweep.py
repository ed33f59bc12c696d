"""A whole run: learn the server, then measure and save each level."""

import contextlib
import resource
import secrets

from benchfleet.endpoint.load.driver import Driver
from benchfleet.endpoint.load.search import highest_met, next_level
from benchfleet.endpoint.output.store import Store
from benchfleet.endpoint.output.summary import summarize
from benchfleet.endpoint.output.view import View
from benchfleet.endpoint.plan import DEFAULT_MODEL, MAX_IN_FLIGHT, Load, Plan
from benchfleet.endpoint.protocol.server import Server
from benchfleet.endpoint.protocol.sizing import SHORT_PROBE_WORDS, find_sizing
from benchfleet.endpoint.records import FORMAT_VERSION, Level, Settings
from benchfleet.endpoint.workload.prompts import Count, Prompts, Vocabulary
from benchfleet_proto.errors import BenchfleetError, InputError

SPARE_FILES = 64


class Sweep:
    def __init__(self, plan: Plan, store: Store, view: View) -> None:
        self._plan, self._store, self._view = plan, store, view
        self._server = Server(plan)
        self._recount: Count | None = None

    async def run(self) -> None:
        plan = self._plan
        _allow_connections(plan)
        try:
            await self._learn_server()
            if plan.find_max:
                return await self._search()
            failed = requests = 0
            for number, load in enumerate(plan.levels, start=1):
                level = await self._measure(plan.load(load), f" ({number} of {len(plan.levels)})")
                if not level.succeeded:
                    raise self._stopped(f"every request at {level.label} failed")
                failed, requests = failed + level.failed, requests + level.requests
            if failed > requests / 2:
                raise self._stopped(f"most requests failed: {failed} of {requests}; the warnings above say why")
        finally:
            self._server.pool.close_idle()
            self._view.clear()

    async def _learn_server(self) -> None:
        plan, server, note = self._plan, self._server, self._view.note
        await server.choose_model()
        if not plan.model and server.model != DEFAULT_MODEL:
            note(f"using the model {server.model}, the only one that the server offers")
        probes = Prompts(Vocabulary(), f"probe {plan.seed}")
        await server.probe(probes.make(SHORT_PROBE_WORDS))
        await server.learn_connection_habit()
        await server.ask_for_running_usage(probes.make(SHORT_PROBE_WORDS))
        if server.dropped_fields:
            note(f"the server refused the request until these were left out: {', '.join(server.dropped_fields)}")
        sizing = await find_sizing(plan, server, note)
        note(str(sizing))
        self._recount = sizing.count
        # One source for the whole run, so that no level repeats another's prompts. Their first words are new whatever
        # the seed, or a second run would be answered from the server's prefix cache, which few servers report.
        self._prompts = Prompts(sizing.vocabulary, plan.seed, opening_seed=secrets.randbits(64))
        self._settings = Settings(
            url=str(plan.address),
            model=server.model,
            endpoint_type=plan.api,
            isl=plan.isl,
            std=plan.std,
            osl=plan.osl,
            gpus=plan.gpus,
            seed=plan.seed,
            warmup=plan.warmup,
            tokenizer=sizing.source,
            dropped_fields=server.dropped_fields,
            slo_ms=plan.slo_ms,
            slo_share=plan.slo_share,
        )

    async def _measure(self, load: Load, position: str = "") -> Level:
        plan, server, view = self._plan, self._server, self._view
        # Some servers give each open connection a thread, so idle ones would starve the level.
        server.pool.close_idle()
        if plan.warmup:
            view.stage(f"{load.label} warm-up")
            await Driver(plan, Load(load.concurrency, load.rate, plan.warmup), server, self._prompts).run(view.progress)
        view.stage(load.label + position)
        driver = Driver(plan, load, server, self._prompts, self._recount)
        await driver.run(view.progress)
        server.pool.close_idle()
        alive = not driver.gave_up and (not driver.failed or await server.is_alive())
        level = summarize(plan.name, self._settings, driver, complete=alive)
        try:
            self._store.save(level, driver.results)
        finally:
            view.level(level)
        if not alive:
            raise self._stopped(f"the server stopped answering at {level.label}; see its log")
        return level

    async def _search(self) -> None:
        plan = self._plan
        tried: dict[float, bool] = {}
        while (load := next_level(tried, plan.levels[0], plan.levels[-1], not plan.open_loop)) is not None:
            level = await self._measure(plan.load(load))
            tried[load] = bool(level.meets_slo)
        best, what = highest_met(tried), "rate" if plan.open_loop else "concurrency"
        self._store.save_search({"version": FORMAT_VERSION, what: best, "limit_reached": best == plan.levels[-1]})
        if best is None:
            unknown = [name for name in plan.slo_ms if level.succeeded and getattr(level, f"{name}_ms").mean is None]
            fix = f"no answer gave {unknown[0]}, so leave it out of --slo" if unknown else "lower it, or loosen --slo"
            raise BenchfleetError(f"even {what} {plan.levels[0]:g} misses the objectives; {fix}")
        more = f"; that is the top of the range, so raise --{what} to look further" * (best == plan.levels[-1])
        self._view.note(f"the highest {what} that meets the objectives is {best:g}{more}")
        unit = "req/s" if plan.open_loop else "requests"
        self._view.metric(f"::metric max_{what} {best:g} {unit} better=higher benchmark={plan.name}")

    def _stopped(self, why: str) -> BenchfleetError:
        return BenchfleetError(f"{why}\nthe levels so far are in {self._store.folder}")


def _allow_connections(plan: Plan) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (MAX_IN_FLIGHT if plan.open_loop else int(plan.levels[-1])) + SPARE_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if allowed < wanted and not plan.open_loop:
        raise InputError(f"concurrency {plan.levels[-1]} needs {wanted} open files, but `ulimit -Hn` is {hard}")
    if soft != resource.RLIM_INFINITY and soft < allowed:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
