"""The blocking client: `AsyncClient` on a thread of its own, so that its connection stays alive between calls."""

import asyncio
import functools
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from benchfleet.client.asynchronous import AsyncClient

P = ParamSpec("P")
T = TypeVar("T")

_END: Any = object()


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._run(method(self._client, *args, **kwargs))

    functools.update_wrapper(call, method)
    return call


def _iterating(
    method: Callable[Concatenate[AsyncClient, P], AsyncIterator[T]],
) -> Callable[Concatenate["Client", P], Iterator[T]]:
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        items = method(self._client, *args, **kwargs)

        async def advance() -> T:
            return await anext(items, _END)

        while (item := self._run(advance())) is not _END:
            yield item

    functools.update_wrapper(call, method)
    return call


class Client:
    """The methods of `AsyncClient`, as blocking calls. Use it in a `with` block, or `close` it."""

    def __init__(
        self,
        server: str | None = None,
        creds: str | Path | None = None,
        *,
        owner: str | None = None,
        notice: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._client = AsyncClient(server, creds, owner=owner, notice=notice)
        self.owner = self._client.owner
        self._closing = asyncio.Event()
        runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = runner.get_loop()
        self._thread = threading.Thread(target=self._serve, args=[runner], name="benchfleet client", daemon=True)
        self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    submit = _blocking(AsyncClient.submit)
    preview = _blocking(AsyncClient.preview)
    run = _blocking(AsyncClient.run)
    ab = _blocking(AsyncClient.ab)
    bisect = _blocking(AsyncClient.bisect)
    tune = _blocking(AsyncClient.tune)
    import_logs = _blocking(AsyncClient.import_logs)
    reparse = _blocking(AsyncClient.reparse)
    history = _blocking(AsyncClient.history)
    accept = _blocking(AsyncClient.accept)
    artifacts = _blocking(AsyncClient.artifacts)
    wait = _blocking(AsyncClient.wait)
    as_finished = _iterating(AsyncClient.as_finished)
    resolve = _blocking(AsyncClient.resolve)
    jobs = _blocking(AsyncClient.jobs)
    iter_jobs = _iterating(AsyncClient.iter_jobs)
    show = _blocking(AsyncClient.show)
    script = _blocking(AsyncClient.script)
    logs = _blocking(AsyncClient.logs)
    iter_logs = _iterating(AsyncClient.iter_logs)
    follow = _iterating(AsyncClient.follow)
    cancel = _blocking(AsyncClient.cancel)
    pause = _blocking(AsyncClient.pause)
    unpause = _blocking(AsyncClient.unpause)
    change = _blocking(AsyncClient.change)
    usage = _blocking(AsyncClient.usage)
    plan_deletion = _blocking(AsyncClient.plan_deletion)
    delete = _blocking(AsyncClient.delete)
    retry = _blocking(AsyncClient.retry)
    nodes = _blocking(AsyncClient.nodes)
    check = _blocking(AsyncClient.check)
    drain = _blocking(AsyncClient.drain)
    resume = _blocking(AsyncClient.resume)
    add = _blocking(AsyncClient.add)
    add_slurm = _blocking(AsyncClient.add_slurm)
    remove = _blocking(AsyncClient.remove)
    forget = _blocking(AsyncClient.forget)
    backup = _blocking(AsyncClient.backup)
    restore = _blocking(AsyncClient.restore)
    status = _blocking(AsyncClient.status)
    events = _iterating(AsyncClient.events)
    subscribe = _iterating(AsyncClient.subscribe)
    create_consumer = _blocking(AsyncClient.create_consumer)

    def _serve(self, runner: asyncio.Runner) -> None:
        async def until_closed() -> None:
            async with self._client:
                await self._closing.wait()

        with runner:
            runner.run(until_closed())

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()
