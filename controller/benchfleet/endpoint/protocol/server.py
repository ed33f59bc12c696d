"""Speaking the OpenAI API to one server."""

import contextlib
import re
import time
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from benchfleet.endpoint.address import ROUTES
from benchfleet.endpoint.datasets.rows import Message, text_of
from benchfleet.endpoint.plan import ANSWER_LENGTH_FIELDS, DEFAULT_MODEL, Plan
from benchfleet.endpoint.protocol.backlog import Backlog
from benchfleet.endpoint.protocol.connection import Exchange, Pool, RequestError
from benchfleet.endpoint.protocol.stream import Stream, error_text
from benchfleet.endpoint.protocol.timing import Timing, milliseconds
from benchfleet.endpoint.records import Request
from benchfleet.endpoint.workload.scripts import Isolation
from benchfleet.text.wording import first_few
from benchfleet_proto.errors import BenchfleetError, InputError
from benchfleet_proto.masking import masked
from benchfleet_proto.secrecy import MASK, MIN_SECRET_CHARACTERS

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
        self.pool = Pool(plan.address, plan.api_key, plan.headers)
        self.pool.backlog = None if plan.pace == "concurrency" else Backlog()
        self.model = plan.model or DEFAULT_MODEL
        self.model_root: str | None = None  # what vLLM loaded, where it serves that under another name
        self.context: int | None = None  # the most tokens that a request may have, where the server says
        self._is_llama_server = False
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
        if listed := offered.get(self.model):
            self.model_root, self.context = listed.root, listed.context
            self._is_llama_server = listed.owned_by == "llamacpp"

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

    async def find_isolation(self, prompt: str) -> Isolation:
        """How to keep a dataset's text, which is the same in every run, from being found in the server's cache.

        vLLM and SGLang keep requests with different `cache_salt` apart. llama-server ignores that field.
        """
        if self._is_llama_server:
            return "opening"
        if "cache_salt" in self._plan.extra_body:
            return None
        result, _ = await self.complete(self.request(prompt, 1, {"cache_salt": "probe"}))
        return "salt" if result.error in (None, "empty") else None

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

    def request(self, prompt: str | list[Message], tokens: int, fields: Mapping[str, Any] = {}) -> bytes:
        plan = self._plan
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        body: dict[str, Any] = {"model": self.model, **fields}
        body |= {"messages": messages} if plan.api == "chat" else {"prompt": _as_one_text(messages)}
        body |= {"stream": True, "stream_options": self._stream_options}
        body |= {"max_tokens": tokens, "min_tokens": tokens, "ignore_eos": True}
        for name in self.dropped_fields:
            del body[name]
        if "max_tokens" not in body:
            body["max_completion_tokens"] = tokens
        if plan.extra_body:
            body = _with_extras(body, plan.extra_body, tokens)
        return self.pool.request(plan.address.base + ROUTES[plan.api], msgspec.json.encode(body))

    async def complete(
        self, request: bytes, due: float | None = None, tokens: int = 1
    ) -> tuple[Request, Timing | None]:
        """Time a request from `due`, or else from when it is written. Its start and end are on `perf_counter`."""
        stream = Stream()
        exchange = Exchange(request, stream)
        began = due or time.perf_counter()
        result = Request(asked_output_tokens=tokens)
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
        timing = Timing(answer, result.start_s, tokens)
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
            sent = ["the API key"] * bool(self._plan.api_key) + ["--header"] * bool(self._plan.headers)
            fix = f"check {' and '.join(sent)}" if sent else _NO_KEY_ADVICE
        elif kind.startswith("http_3"):
            fix = "redirects are not followed, as they would be timed; give --endpoint-url the final address"
        else:
            fix = f"check {'--extra-body, ' * bool(self._plan.extra_body)}--endpoint-url, --model and --endpoint-type"
        return InputError(f"{self._plan.address} refused the request with HTTP {kind[5:]}: {detail}\n{fix}")

    def _detail(self, text: str) -> str:
        """Some servers quote the key or the headers that they were given, or a part of one."""
        # Most servers read a header as Latin-1.
        read = (value.encode().decode(codec) for _, value in self._plan.headers for codec in ("utf-8", "latin-1"))
        values = [" ".join(value.split()) for value in read]
        parts = [part for value in values for part in re.split(r"[\s;,=]+", value)]
        long = [secret for secret in values + parts if len(secret) >= MIN_SECRET_CHARACTERS]
        text = masked(text, (self._plan.api_key, self._plan.address.query, *long))
        # A short value is masked only as a whole word, or `1` would spoil every number.
        for value in {*values, *(value.split()[-1] for value in values)}.difference(long):
            text = re.sub(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", MASK, text)
        return text[:MAX_DETAIL_CHARACTERS].encode(errors="replace").decode()


def _as_one_text(messages: list[Message]) -> str:
    """A conversation for the completions API. An answer follows its prompt directly, as it did when it was made."""
    parts = (("\n" if at and one["role"] != "assistant" else "") + text_of(one) for at, one in enumerate(messages))
    return "".join(parts)


def _with_extras(body: dict[str, Any], extras: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """Lay --extra-body over a request. A null takes a field out, and `stream_options` are added to."""
    merged = body | dict(extras)
    if isinstance(options := extras.get("stream_options"), dict):
        merged["stream_options"] = body.get("stream_options", {}) | options
    if not merged.get("ignore_eos", True) and "min_tokens" not in extras:
        merged["min_tokens"] = None  # it would force the same length
    if extras.keys() & ANSWER_LENGTH_FIELDS:  # `tokens` is that length, except in a probe
        merged |= {name: tokens if name in extras else None for name in ANSWER_LENGTH_FIELDS}
    return {name: value for name, value in merged.items() if value is not None}


def _as_listed(name: str, offered: Collection[str]) -> str:
    """The model's name as the server lists it. Ollama takes `name` for `name:latest`, in any letter case."""
    if name in offered:
        return name
    spellings = name.lower(), f"{name.lower()}:latest"
    return next((listed for listed in offered if ":" in listed and listed.lower() in spellings), name)


class _Model(msgspec.Struct):
    id: str
    root: str | None = None
    owned_by: Any = None
    max_model_len: Any = None  # from vLLM and SGLang
    meta: Any = None  # from llama-server

    @property
    def context(self) -> int | None:
        tokens = self.max_model_len or (self.meta.get("n_ctx") if isinstance(self.meta, dict) else None)
        return tokens if isinstance(tokens, int) and tokens > 0 else None


class _Models(msgspec.Struct):
    data: list[_Model]


def _models(answer: Exchange) -> dict[str, _Model]:
    """The listed models by name. It is empty if the server lists none, though it may still serve."""
    try:
        return {model.id: model for model in msgspec.json.decode(answer.body, type=_Models).data}
    except (ValueError, RecursionError):
        return {}
