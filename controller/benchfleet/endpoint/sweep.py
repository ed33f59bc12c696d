"""A whole run: learn the server, then measure and save each level."""

import contextlib
import resource
import secrets
from dataclasses import replace

import msgspec

from benchfleet.endpoint.load.driver import Driver
from benchfleet.endpoint.load.search import highest_met, next_level, search_range
from benchfleet.endpoint.load.watching import Watch
from benchfleet.endpoint.output.store import Store
from benchfleet.endpoint.output.summary import summarize
from benchfleet.endpoint.output.timeline import moments
from benchfleet.endpoint.output.view import View
from benchfleet.endpoint.plan import DEFAULT_MODEL, MAX_IN_FLIGHT, Load, Plan
from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet.endpoint.protocol.server import Server
from benchfleet.endpoint.protocol.sizing import SHORT_PROBE_WORDS, find_sizing
from benchfleet.endpoint.records import FORMAT_VERSION, Level, Settings
from benchfleet.endpoint.workload.prompts import Count, Prompts, Vocabulary
from benchfleet.endpoint.workload.scripts import Workload
from benchfleet.endpoint.workload.survey import Survey
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.masking import masked
from benchfleet_proto.secrecy import MASK
from benchfleet_proto.text import as_text

SPARE_FILES = 64
WARMUP_USERS_OF_A_REPLAY = 4

_FLAGS = {"concurrency": "--concurrency", "rate": "--rate", "speed": "--replay"}
_UNITS = {"concurrency": "requests", "rate": "req/s", "speed": "x"}


class Sweep:
    def __init__(self, plan: Plan, store: Store, view: View) -> None:
        self._plan, self._store, self._view = plan, store, view
        self._survey = Survey(plan)
        self._server = Server(plan)
        self._metrics_address = plan.metrics_address
        self._recount: Count | None = None

    async def run(self) -> None:
        plan = self._plan
        _allow_connections(plan)
        try:
            for note in self._survey.notes():
                self._view.note(note)
            await self._learn_server()
            self._view.metric(f"::workload {self._survey.digest} benchmark={plan.name}")
            if plan.find_max:
                return await self._search()
            failed = requests = 0
            for number, load in enumerate(plan.levels, start=1):
                level = await self._measure(load, f" ({number} of {len(plan.levels)})")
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
        dataset = self._survey.dataset
        has_own_text = dataset is not None and not dataset.is_trace
        if server.context and (warning := self._survey.too_long_for(server.context)):
            note(f"warning: {warning}")
        needs_isolation = has_own_text and not plan.prefix_tokens
        isolation = await server.find_isolation(probes.make(SHORT_PROBE_WORDS)) if needs_isolation else None
        if isolation == "opening":
            note(
                "each prompt gets four more words at its start, or llama-server's cache would hold it from earlier runs"
            )
        sizing = await find_sizing(plan, server, note)
        if not has_own_text or plan.prefix_tokens:
            note(str(sizing))
        if (watch := self._watch()) and not await watch.read():
            note(f"warning: the run goes on without the server's metrics: {watch.problem}")
            self._metrics_address = None
        self._recount = sizing.count
        # One source for the whole run, so that no level repeats another's prompts. Their first words are new whatever
        # the seed, or a second run would be answered from the server's prefix cache, which few servers report.
        prompts = Prompts(sizing.vocabulary, plan.seed, opening_seed=secrets.randbits(64))
        self._workload = Workload(plan, self._survey, prompts, isolation)
        self._settings = Settings(
            url=str(plan.address),
            model=server.model,
            endpoint_type=plan.api,
            isl=None if dataset else plan.isl,
            std=None if dataset else plan.std,
            osl=plan.forced_osl or (plan.osl if not dataset or (has_own_text and plan.is_osl_given) else None),
            gpus=plan.gpus,
            seed=plan.seed,
            warmup=plan.warmup,
            tokenizer=sizing.source,
            dropped_fields=server.dropped_fields,
            slo_ms=plan.slo_ms,
            slo_share=plan.slo_share,
            workload=self._survey.digest,
            dataset=as_text(dataset.path.name) if dataset else None,
            prefix_tokens=plan.prefix_tokens,
            prefixes=plan.prefixes,
            turns=plan.turns,
            headers=[name for name, _ in plan.headers],
            extra_body={name: _without_secrets(name, value) for name, value in plan.extra_body.items()},
            server_metrics=str(self._metrics_address) if self._metrics_address else None,
        )

    def _watch(self) -> Watch | None:
        return Watch(self._plan, self._metrics_address, self._server.model) if self._metrics_address else None

    async def _send(self, load: Load, is_measured: bool) -> Driver:
        with contextlib.suppress(RequestError):  # the tokenizer's; the answers that are left get an estimate
            await self._workload.read_ahead(load, self._recount)
        # Some servers give each open connection a thread, so idle ones would starve the level.
        if not (is_measured and self._plan.warmup):
            self._server.pool.close_idle()
        measuring = (self._recount, self._watch()) if is_measured else ()
        driver = Driver(load, self._server, self._workload, *measuring)
        await driver.run(self._view.progress)
        return driver

    async def _measure(self, amount: float, position: str = "") -> Level:
        plan, server, view = self._plan, self._server, self._view
        load, cache = plan.load(amount), self._workload.begin_level()
        if load.speed:
            load = replace(load, requests=len(self._survey.timetable(load.speed)))
        first_turns = []
        if plan.warmup:
            view.stage(f"{load.label} warm-up")
            users = WARMUP_USERS_OF_A_REPLAY if load.speed else load.concurrency
            first_turns = (await self._send(Load(users, load.rate, plan.warmup), is_measured=False)).first_turns
        view.stage(load.label + position)
        driver = await self._send(load, is_measured=True)
        server.pool.close_idle()
        cache.mark(first_turns + driver.first_turns)
        alive = not driver.gave_up and (not driver.failed or await server.is_alive())
        level = summarize(plan.name, self._settings, driver, complete=alive)
        gauges = driver.watch.gauges if driver.watch else []
        try:
            self._store.save(level, driver.results, moments(driver.results, gauges, driver.start) if load.speed else [])
        finally:
            view.level(level)
        if not alive:
            raise self._stopped(f"the server stopped answering at {level.label}; see its log")
        return level

    async def _search(self) -> None:
        plan = self._plan
        tried: dict[float, bool] = {}
        (lowest, highest), what = search_range(plan.levels), plan.pace
        while (load := next_level(tried, lowest, highest, what == "concurrency", plan.levels[0])) is not None:
            level = await self._measure(load)
            tried[load] = bool(level.meets_slo)
        best = highest_met(tried)
        self._store.save_search({"version": FORMAT_VERSION, what: best, "limit_reached": best == highest})
        if best is None:
            unknown = [name for name in plan.slo_ms if level.succeeded and getattr(level, f"{name}_ms").mean is None]
            fix = f"no answer gave {unknown[0]}, so leave it out of --slo" if unknown else "lower it, or loosen --slo"
            raise BenchfleetError(f"even {what} {lowest:g} misses the objectives; {fix}")
        more = f"; that is the top of the range, so raise {_FLAGS[what]} to look further" * (best == highest)
        self._view.note(f"the highest {what} that meets the objectives is {best:g}{more}")
        self._view.metric(f"::metric max_{what} {best:g} {_UNITS[what]} better=higher benchmark={plan.name}")

    def _stopped(self, why: str) -> BenchfleetError:
        return BenchfleetError(f"{why}\nthe levels so far are in {self._store.folder}")


def _without_secrets(name: str, value: object) -> object:
    field = msgspec.json.encode({name: value}).decode()
    return value if masked(field) == field else MASK


def _allow_connections(plan: Plan) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (int(plan.levels[-1]) if plan.pace == "concurrency" else MAX_IN_FLIGHT) + SPARE_FILES
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if allowed < wanted and plan.pace == "concurrency":
        raise InputError(f"concurrency {plan.levels[-1]} needs {wanted} open files, but `ulimit -Hn` is {hard}")
    if soft != resource.RLIM_INFINITY and soft < allowed:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
