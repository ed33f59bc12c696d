"""An OpenAI-compatible server whose habits a test can set. It shares no HTTP code with the client."""

import contextlib
import itertools
import json
import operator
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEMPLATE_TOKENS = 30


class MockServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.models = ["tiny"]
        self.count = lambda text: len(text.split())
        self.tokenize_field = "prompt"
        self.usage = self.chunked = self.keeps_streams = True
        self.refuses = {}
        self.key = None
        self.ttft = 0
        self.tokens_in_a_chunk = 1
        self.stops_at = None
        self.hidden_tokens = self.gap = 0
        self.running_usage = False  # sent when it is asked for
        self.fault = lambda number: None  # called for each request that is not a probe
        self.requests, self.paths, self.headers = [], [], []
        self.listing = {}  # more fields of each model
        self.page = None  # a function that gives the text of /metrics
        self.caches = False  # prefixes, word by word and for ever, and says so in usage
        self.context = None
        self.thinks = False
        self.cached = []
        self.released = threading.Event()
        self.lock = threading.Lock()

    @property
    def prompts(self):
        return [prompt_of(request) for request in self.requests]

    def look_up(self, request):
        """How many words of the request's start the cache holds. It then holds them all."""
        words = [request.get("cache_salt"), *prompt_of(request).split()]
        with self.lock:
            known = max(
                (sum(itertools.takewhile(bool, map(operator.eq, words, other))) for other in self.cached), default=0
            )
            self.cached.append(words + ["word"] * request.get("max_tokens", 0))
        return max(known - 1, 0)

    def die(self):
        self.shutdown()
        self.server_close()


def prompt_of(request):
    return request["prompt"] if "prompt" in request else " ".join(str(one["content"]) for one in request["messages"])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        server = self.server
        if not self.admitted():
            return
        if self.path.endswith("/metrics"):
            self.reply(*((200, server.page().encode()) if server.page else (501, "no metrics")))
        else:
            listed = [{"id": name, **server.listing} for name in server.models]
            self.reply(*((200, {"data": listed}) if listed else (404, "Not Found")))

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.admitted():
            return
        fields = request | request.get("stream_options", {})
        if self.path.endswith("/tokenize"):
            self.reply(200, {"tokens": [0] * server.count(request.get(server.tokenize_field, ""))})
        elif complaint := next((text for field, text in server.refuses.items() if field in fields), None):
            self.reply(400, {"error": {"message": complaint}})
        elif server.context and server.count(prompt_of(request)) > server.context:
            self.reply(400, {"error": {"message": "the request exceeds the available context size"}})
        else:
            self.complete(request)

    def admitted(self):
        self.server.paths.append(self.path)
        self.server.headers.append(self.headers)
        given = self.headers["Authorization"]
        if self.server.key and given != f"Bearer {self.server.key}":
            self.reply(401, {"error": {"message": f"wrong key: {given}"}})
            return False
        return True

    def reply(self, status, value):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.wfile.write(b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

    def complete(self, request):
        server, fault = self.server, None
        tokens = request.get("max_tokens") or request["max_completion_tokens"]
        if tokens > 1:
            with server.lock:
                server.requests.append(request)
                number = len(server.requests)
            fault = server.fault(number)
        if isinstance(fault, int):
            return self.reply(
                fault, {"error": {"message": f"busy \x1b[2J {self.headers['Authorization']} {self.headers['X-Team']}"}}
            )
        self.close_connection = fault in ("drop", "cut") or not (server.chunked and server.keeps_streams)
        if fault == "drop":
            return None
        self.wfile.write(b"HTTP/1.1 200 OK\r\n" + b"Transfer-Encoding: chunked\r\n" * server.chunked + b"\r\n")
        chat = "messages" in request
        if chat:
            self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        details = {"prompt_tokens_details": {"cached_tokens": server.look_up(request)}} if server.caches else {}
        if server.thinks:
            self.event({"choices": [{"delta": {"reasoning_content": "hmm"}}]})
        time.sleep(server.ttft)
        sent = min(tokens, server.stops_at or tokens)
        running = server.running_usage and request.get("stream_options", {}).get("continuous_usage_stats")
        for start in range(server.hidden_tokens if tokens > 1 else 0, sent, server.tokens_in_a_chunk):
            size = min(server.tokens_in_a_chunk, sent - start)
            choice = {"delta": {"content": " word" * size}} if chat else {"text": " word" * size}
            time.sleep(server.gap)
            self.event({"choices": [choice], "usage": {"completion_tokens": start + size} if running else None})
        if fault == "cut":
            return None
        if fault == "hang":
            server.released.wait()
        if fault == "error":
            self.event({"error": {"message": "the engine died"}})
        if fault != "unfinished":
            self.event({"choices": [{"finish_reason": "length" if sent == tokens else "stop"}]})
            if server.usage and "stream_options" in request:
                asked = server.count(prompt_of(request)) + TEMPLATE_TOKENS * chat
                self.event({"choices": [], "usage": {"prompt_tokens": asked, "completion_tokens": sent} | details})
            self.send(b"data: [DONE]\n\n")
        if fault == "linger":
            server.released.wait()
        return self.send(b"")

    def event(self, value):
        self.send(f"data: {json.dumps(value)}\n\n".encode())

    def send(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if self.server.chunked else data)
