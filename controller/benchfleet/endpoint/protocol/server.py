"""Speaking the OpenAI API to one server."""

import contextlib
import time
from collections.abc import Collection
from typing import Any

import msgspec

from benchfleet.endpoint.address import ROUTES
from benchfleet.endpoint.plan import DEFAULT_MODEL, Plan
from benchfleet.endpoint.protocol.connection import Exchange, Pool, RequestError
from benchfleet.endpoint.protocol.stream import Stream, error_text
from benchfleet.endpoint.protocol.timing import Timing, milliseconds
from benchfleet.endpoint.records import Request
from benchfleet.text.wording import first_few
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.masking import masked

QUESTION_SECONDS = 15.0  # for anything but a completion
MAX_DETAIL_CHARACTERS = 300
MAX_MODELS_LISTED = 20
PROBE_TRIES = 3

_NO_KEY_ADVICE = (
    "no key was sent; put the server's in a variable, and name that with --api-key-env\n"
    "without the flag, OPENAI_API_KEY goes only to OpenAI and to loopback"
)
_OPTIONAL_FIELDS = ("min_tokens", "ignore_eos", "stream_options")


class Server:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.pool = Pool(plan.address, plan.api_key)
        self.model = plan.model or DEFAULT_MODEL
        self.model_root: str | None = None  # what vLLM loaded, where it serves that under another name
        self.dropped_fields: list[str] = []
        self._stream_options = {"include_usage": True}

    async def ask(self, path: str, body: object = None, patient: bool = False) -> Exchange:
        exchange = Exchange(self.pool.request(path, None if body is None else msgspec.json.encode(body)))
        await self.pool.perform(exchange, QUESTION_SECONDS if patient else min(QUESTION_SECONDS, self._plan.timeout))
        return exchange

    async def choose_model(self) -> None:
        address = self._plan.address
        try:
            answer = await self.ask(f"{address.base}/models")
        except RequestError as error:
            raise BenchfleetError(
                f"cannot reach {address}: {error}\nstart the server, or mend --endpoint-url"
            ) from None
        if answer.status == 401:
            raise self._refusal("http_401", self._detail(error_text(answer.body)))
        offered = _models(answer)
        self.model = _as_listed(self.model, offered)
        if offered and self.model not in offered:
            if self._plan.model or len(offered) > 1:
                names = first_few(list(offered), MAX_MODELS_LISTED)
                raise InputError(f"the server has no model {self.model!r}; give --model one of: {names}")
            self.model = next(iter(offered))
        self.model_root = offered.get(self.model)

    async def is_alive(self) -> bool:
        try:
            # A proxy answers 502 for a server that has gone.
            return (await self.ask(f"{self._plan.address.base}/models", patient=True)).status != 502
        except RequestError as error:
            return error.kind == "client_limit"

    async def learn_connection_habit(self) -> None:
        """Learn, right after a completion, if its connection was kept. llama-server says so, and then closes it."""
        opened = self.pool.opened
        with contextlib.suppress(RequestError):
            await self.ask(f"{self._plan.address.base}/models")
        self.pool.reuse_after_streams = self.pool.opened == opened

    async def ask_for_running_usage(self, prompt: str) -> None:
        """Have each chunk say how many tokens are made, as vLLM and SGLang can, unless the server refuses that.

        It has a request of its own, so that a refusal that names no field cannot cost a field that matters more.
        """
        if "stream_options" in self.dropped_fields:
            return
        self._stream_options["continuous_usage_stats"] = True
        result, _ = await self.complete(self.request(prompt, 1))
        if result.error not in (None, "empty") or result.input_tokens is None:
            del self._stream_options["continuous_usage_stats"]

    async def probe(self, prompt: str) -> Request:
        """Ask for one token, and learn which fields the server refuses. Raises where no request could succeed."""
        failures = 0
        while True:
            result, _ = await self.complete(self.request(prompt, 1))
            kind, detail = result.error, result.detail or ""
            if kind is None or kind == "empty":
                return result
            if kind in ("http_400", "http_422") and self._drop_a_field(detail):
                continue
            if kind.startswith(("http_3", "http_4")) and kind not in ("http_408", "http_429"):
                raise self._refusal(kind, detail)
            if kind == "timeout":
                raise BenchfleetError(f"a request for one token got {detail}; see the server's log, or raise --timeout")
            if (failures := failures + 1) == PROBE_TRIES:
                return result

    def request(self, prompt: str, tokens: int) -> bytes:
        plan = self._plan
        body: dict[str, Any] = {"model": self.model}
        body |= {"messages": [{"role": "user", "content": prompt}]} if plan.api == "chat" else {"prompt": prompt}
        body |= {"stream": True, "stream_options": self._stream_options}
        body |= {"max_tokens": tokens, "min_tokens": tokens, "ignore_eos": True}
        for name in self.dropped_fields:
            del body[name]
        if "max_tokens" not in body:
            body["max_completion_tokens"] = tokens
        return self.pool.request(plan.address.base + ROUTES[plan.api], msgspec.json.encode(body))

    async def complete(self, request: bytes, due: float | None = None) -> tuple[Request, Timing | None]:
        """Time a request from `due`, or else from when it is written. Its start and end are on `perf_counter`."""
        stream = Stream()
        exchange = Exchange(request, stream)
        began = due or time.perf_counter()
        result = Request()
        try:
            await self.pool.perform(exchange, self._plan.timeout)
            if exchange.status != 200:
                raise RequestError(f"http_{exchange.status}", error_text(exchange.body))
            stream.finish()
        except RequestError as error:
            result.error, result.detail = error.kind, self._detail(str(error))
        result.end_s = time.perf_counter()
        result.start_s = due or exchange.sent_at or began
        result.wait_ms = milliseconds((exchange.sent_at or result.end_s) - began)
        answer, usage = stream.answer, stream.answer.usage
        result.resent, result.chunks, result.finish_reason = (
            exchange.resent,
            len(answer.text_times),
            answer.finish_reason,
        )
        result.input_tokens = usage.prompt_tokens or None
        result.cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        if result.error:
            return result, None
        timing = Timing(answer, result.start_s, self._plan.osl)
        timing.set_times(result)
        timing.set_tokens(result)
        return result, timing

    def _drop_a_field(self, complaint: str) -> bool:
        left = [name for name in _OPTIONAL_FIELDS if name not in self.dropped_fields]
        named = [name for name in left if name in complaint]
        if "max_completion_tokens" in complaint and "max_tokens" not in self.dropped_fields:
            named = ["max_tokens"]
        # One at a time, the least needed first: a complaint may name no field, or quote the whole request.
        self.dropped_fields += (named or left)[:1]
        return bool(named or left)

    def _refusal(self, kind: str, detail: str) -> InputError:
        if kind in ("http_401", "http_403"):
            fix = "check the API key" if self._plan.api_key else _NO_KEY_ADVICE
        elif kind.startswith("http_3"):
            fix = "redirects are not followed, as they would be timed; give --endpoint-url the final address"
        else:
            fix = "check --endpoint-url, --model and --endpoint-type"
        return InputError(f"{self._plan.address} refused the request with HTTP {kind[5:]}: {detail}\n{fix}")

    def _detail(self, text: str) -> str:
        """Some servers quote the key that they were given."""
        text = masked(text, (self._plan.api_key, self._plan.address.query))
        return text[:MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()


def _as_listed(name: str, offered: Collection[str]) -> str:
    """The model's name as the server lists it. Ollama takes `name` for `name:latest`, in any letter case."""
    if name in offered:
        return name
    spellings = name.lower(), f"{name.lower()}:latest"
    return next((listed for listed in offered if ":" in listed and listed.lower() in spellings), name)


class _Model(msgspec.Struct):
    id: str
    root: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def _models(answer: Exchange) -> dict[str, str | None]:
    """The listed models, each with its root. It is empty if the server lists none, though it may still serve."""
    try:
        return {model.id: model.root for model in msgspec.json.decode(answer.body, type=_Models).data}
    except (ValueError, RecursionError):
        return {}
