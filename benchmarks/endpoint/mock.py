"""A chat server with known timing. It keeps its own account of when it wrote, as its timers can run late too."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import httptools
import uvloop

MODEL = "mock"
LONGEST_PROBE = 100  # characters
MAX_PROMPTS_KEPT = 300


class Served(NamedTuple):
    asked_at: float
    first_at: float
    last_at: float
    tokens: int
    prompt: str  # only of the first requests


def _chunk(data: str) -> bytes:
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def _event(**fields: object) -> bytes:
    return _chunk(json.dumps({"id": "0", "object": "chat.completion.chunk", "created": 1, "model": MODEL, **fields}))


def _delta(finish: str | None = None, **delta: str) -> bytes:
    return _event(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])


_START = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
_ROLE, _TOKEN, _FINISH = _delta(role="assistant", content=""), _delta(content=" word"), _delta("length")
_END = _chunk("[DONE]") + b"0\r\n\r\n"


class _Chat(asyncio.Protocol):
    def __init__(self, ttft: float, itl: float, served: list[Served], asked: "Asked", keeps_prompts: bool) -> None:
        self._asked, self._keeps_prompts = asked, keeps_prompts
        self._ttft, self._itl, self._served = ttft, itl, served
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._asked_at = time.monotonic()

    def on_url(self, url: bytes) -> None:
        self._path = url

    def on_message_complete(self) -> None:
        body = b"".join(self._body)
        self._body.clear()
        if self._path == b"/v1/chat/completions":
            self._asked.put_nowait((self, body))
        elif self._path == b"/served":
            self._reply(self._served)
            self._served.clear()
        else:
            self._reply({"data": [{"id": MODEL}]})

    def _reply(self, value: object) -> None:
        body = json.dumps(value).encode()
        self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def begin(self, request: dict[str, Any]) -> None:
        self._tokens = request.get("max_tokens") or request["max_completion_tokens"]
        self._prompt = request["messages"][-1]["content"]
        usage = {"prompt_tokens": self._prompt.count(" ") + 1, "completion_tokens": self._tokens}
        self._ending = _FINISH + _event(choices=[], usage=usage) + _END
        self._first_at = self._asked_at
        if self._ttft:
            self._transport.write(_START + _ROLE)
            self._schedule(0)
        else:
            self._transport.write(_START + _ROLE + _TOKEN * self._tokens)
            self._end(time.monotonic())

    def _schedule(self, number: int) -> None:
        wait = self._asked_at + self._ttft + number * self._itl - time.monotonic()
        asyncio.get_running_loop().call_later(wait, self._write, number)

    def _write(self, number: int) -> None:
        if self._transport.is_closing():
            return
        now = time.monotonic()
        self._transport.write(_TOKEN)
        if number == 0:
            self._first_at = now
        if number + 1 < self._tokens:
            self._schedule(number + 1)
        else:
            self._end(now)

    def _end(self, last_at: float) -> None:
        self._transport.write(self._ending)
        if self._tokens > 1 or (self._keeps_prompts and len(self._prompt) > LONGEST_PROBE):
            prompt = self._prompt if self._keeps_prompts and len(self._served) < MAX_PROMPTS_KEPT else ""
            self._served.append(Served(self._asked_at, self._first_at, last_at, self._tokens, prompt))


Asked = asyncio.Queue[tuple[_Chat, bytes]]


async def _answer(asked: Asked) -> None:
    """Answer one request in each turn of the loop, so that those of a burst are noted as they come."""
    while True:
        chat, body = await asked.get()
        chat.begin(json.loads(body))
        await asyncio.sleep(0)


async def _serve(ttft: float, itl: float, keeps_prompts: bool) -> None:
    served: list[Served] = []
    asked: Asked = asyncio.Queue()
    answering = asyncio.create_task(_answer(asked))
    server = await asyncio.get_running_loop().create_server(
        lambda: _Chat(ttft, itl, served, asked, keeps_prompts), "127.0.0.1", 0, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it cannot outlive the benchmark
    answering.cancel()


@contextlib.contextmanager
def running(ttft_ms: float, itl_ms: float, keeps_prompts: bool = False) -> Iterator[str]:
    """The URL of a mock in its own process."""
    command = [sys.executable, "-P", __file__, str(ttft_ms / 1000), str(itl_ms / 1000), "keep" * keeps_prompts]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def take_served(url: str) -> list[Served]:
    """The requests since the last call, less the probes for one token."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/served") as answer:
        return [Served(*fields) for fields in json.load(answer)]


if __name__ == "__main__":
    # Or the kernel would wake it on the core of the client that wrote to it, and hold that client up.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    uvloop.run(_serve(float(sys.argv[1]), float(sys.argv[2]), bool(sys.argv[3])))
