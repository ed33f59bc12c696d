"""What each of the dashboard's pages is drawn from."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from benchfleet.web.cluster import DashboardClient
from benchfleet.web.history import Histories
from benchfleet.web.logs import Logs
from benchfleet.web.readings import FRESH_SECONDS, Answer, Readings
from benchfleet.web.sweeps import JOBS_PER_PAGE, Sweeps, job_rows
from benchfleet_proto import api
from benchfleet_proto.errors import InputError, UnreachableError
from benchfleet_proto.record import AttemptRecord, JobRecord
from benchfleet_proto.workspaces import SETUP_STEP

HISTORY_FRESH_SECONDS = 10.0

Query = Mapping[str, str]


class Pages:
    def __init__(self, client: DashboardClient) -> None:
        self._client = client
        self._readings = Readings()
        self._logs = Logs(client)
        self._histories = Histories(client)
        self._sweeps = Sweeps(client, self._running_jobs)
        self._deletion_changes = 0
        self._nodes: dict[str, api.NodeView] = {}
        self.sources: dict[str, Callable[[Query], Awaitable[object]]] = {
            "overview": self._overview,
            "fleet": self._fleet,
            "node": self._node,
            "sweep": self._sweep,
            "sweeps": self._sweep_list,
            "job": self._job,
            "history": self._history,
        }

    async def answer(self, source: str, query: Query) -> Answer:
        fresh_seconds = HISTORY_FRESH_SECONDS if source == "history" else FRESH_SECONDS
        return await self._readings.read(
            (source, *sorted(query.items())), lambda: self.sources[source](query), fresh_seconds
        )

    async def close(self) -> None:
        await self._readings.close()
        await self._logs.close()

    async def _overview(self, _: Query) -> api.Overview:
        try:
            overview = await self._client.overview()
        except UnreachableError:
            # The local cluster may come back on another port, which a new connection looks up.
            await self._client.close()
            raise
        earlier, self._deletion_changes = self._deletion_changes, overview.deletion_changes
        if earlier != overview.deletion_changes:
            self._histories, self._sweeps = Histories(self._client), Sweeps(self._client, self._running_jobs)
            await self._logs.close()
        return overview

    async def _fleet(self, _: Query) -> object:
        nodes = await self._client.nodes()
        self._nodes = {node.name: node for node in nodes}
        return [_node_in_brief(node) for node in nodes]

    async def _await_nodes(self) -> dict[str, api.NodeView]:
        """Other pages share the fleet's reading, and so may have to wait for the first."""
        while (fleet := await self.answer("fleet", {})).age is None and not fleet.problem:
            await asyncio.sleep(FRESH_SECONDS / 10)
        if fleet.problem:
            raise UnreachableError(fleet.problem)
        return self._nodes

    async def _running_jobs(self) -> set[int]:
        return {job for node in (await self._await_nodes()).values() for job in node.jobs}

    async def _node(self, query: Query) -> object:
        if (node := (await self._await_nodes()).get(query.get("name", ""))) is None:
            raise InputError(f"there is no node {query.get('name', '')!r}")
        jobs = await self._client.existing_jobs(node.jobs[:JOBS_PER_PAGE])
        return {"node": node, "jobs": job_rows(jobs)}

    async def _sweep(self, query: Query) -> object:
        selector = query.get("select", "").strip() or f"@{_number(query, 'id', 0)}"
        state, failure = query.get("state", "").lower(), query.get("failure", "")
        return await self._sweeps.page(selector, state, failure, _number(query, "page", 1))

    async def _sweep_list(self, query: Query) -> object:
        before = _number(query, "before", 0) or None
        return await self._sweeps.listing(before, query.get("filter", ""), query.get("state") == "failed")

    async def _job(self, query: Query) -> object:
        job = await self._client.show(_number(query, "id", 0))
        if job.setups and "attempt" not in query and SETUP_STEP not in job.step_names:
            return {"job": job, "rank": 0, "step": SETUP_STEP, "log": await self._logs.view(job, None, 0, SETUP_STEP)}
        if not job.attempts:
            return {"job": job}
        number = _number(query, "attempt", job.attempts[-1].number)
        attempt = next((found for found in job.attempts if found.number == number), job.attempts[-1])
        cause, steps = attempt.diagnosis, _steps_of(job, attempt)
        rank = _number(query, "rank", (cause and cause.rank) or 0)
        wanted = (query.get("step"), cause and cause.step, *job.step_names, *steps)
        step = next((step for step in wanted if step in steps), None)
        log = None if job.imported_from else await self._logs.view(job, attempt, rank, step)
        return {"job": job, "attempt": attempt.number, "rank": rank, "steps": steps, "step": step, "log": log}

    async def _history(self, query: Query) -> object:
        name, threshold = query.get("name", ""), _number(query, "threshold", 0) / 100
        return await self._histories.history(name, query.get("metric"), query.get("filter", ""), threshold)


def _number(query: Query, key: str, default: int) -> int:
    text = query.get(key, str(default)).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 15):
        raise InputError(f"{key} must be a whole number, not {text[:40]!r}")
    return int(text)


def _node_in_brief(node: api.NodeView) -> object:
    models = Counter(gpu.model or "GPU" for gpu in node.gpus)
    return {
        "name": node.name,
        "state": node.state,
        "reason": node.reason or next((f"GPU {gpu.index}: {gpu.reason}" for gpu in node.gpus if gpu.reason), None),
        "hardware": " + ".join(f"{count} × {model}" for model, count in models.items()) or "no GPU",
        "simulated": node.simulated,
        "jobs": len(node.jobs),
        "gpus": [(gpu.index, gpu.state, gpu.job, gpu.utilisation, gpu.temperature) for gpu in node.gpus],
    }


def _steps_of(job: JobRecord, attempt: AttemptRecord) -> list[str]:
    """The steps that have a log, the set-up included."""
    if SETUP_STEP in job.step_names or not attempt.setups:
        return job.step_names
    return [SETUP_STEP] if attempt.failed_in_setup else [SETUP_STEP, *job.step_names]
