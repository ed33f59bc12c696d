"""A chat server with known timing. It keeps its own account of when it wrote, as its timers can run late too."""

import asyncio
import contextlib
import json
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, cast

import httptools
import uvloop

MODEL = "mock"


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
    def __init__(self, ttft: float, itl: float, served: list[tuple[float, float, float]]) -> None:
        self._ttft, self._itl, self._served = ttft, itl, served
        self._body: list[bytes] = []
        self.on_body = self._body.append
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._asked_at = time.monotonic()
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path = url

    def on_message_complete(self) -> None:
        body = b"".join(self._body)
        self._body.clear()
        if self._path == b"/v1/chat/completions":
            self._begin(json.loads(body))
        elif self._path == b"/served":
            self._reply(self._served)
            self._served.clear()
        else:
            self._reply({"data": [{"id": MODEL}]})

    def _reply(self, value: object) -> None:
        body = json.dumps(value).encode()
        self._transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

    def _begin(self, request: dict[str, Any]) -> None:
        self._tokens = request.get("max_tokens") or request["max_completion_tokens"]
        usage = {"prompt_tokens": request["messages"][-1]["content"].count(" ") + 1, "completion_tokens": self._tokens}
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
        if self._tokens > 1:  # a request for one token is a probe, not load
            self._served.append((self._asked_at, self._first_at, last_at))


async def _serve(ttft: float, itl: float) -> None:
    served: list[tuple[float, float, float]] = []
    server = await asyncio.get_running_loop().create_server(
        lambda: _Chat(ttft, itl, served), "127.0.0.1", 0, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # so that it cannot outlive the benchmark


@contextlib.contextmanager
def running(ttft_ms: float, itl_ms: float) -> Iterator[str]:
    """The URL of a mock in its own process."""
    command = [sys.executable, "-P", __file__, str(ttft_ms / 1000), str(itl_ms / 1000)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def take_served(url: str) -> list[tuple[float, float, float]]:
    """For each request since the last call: when it came, and when its first and last tokens were written."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{url}/served") as answer:
        return [tuple(times) for times in json.load(answer)]


if __name__ == "__main__":
    uvloop.run(_serve(float(sys.argv[1]), float(sys.argv[2])))
