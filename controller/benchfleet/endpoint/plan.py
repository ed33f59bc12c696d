"""What the user asked for, already checked."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchfleet.endpoint.address import Address, Api
from benchfleet.endpoint.records import level_label

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
DEFAULT_CONCURRENCIES = (1, 2, 5, 10, 50, 100, 250)
REQUESTS_FOR_EACH_USER = 3
FEWEST_REQUESTS = 10
SECONDS_AT_A_RATE = 30
MAX_IN_FLIGHT = 20_000
MAX_REQUESTS = 1_000_000  # in a level
MAX_TOKENS = 10_000_000
MIN_RATE, MAX_RATE = 0.001, 100_000  # also of a replay's speed
ANSWER_LENGTH_FIELDS = ("max_tokens", "max_completion_tokens")

Pace = Literal["concurrency", "rate", "speed"]
"""What a level is: a number of users, arrivals a second, or a multiple of a trace's own speed."""
Headers = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Load:
    """One level: a fixed number of users, arrivals at a rate, or a replay at a speed. It ends at either limit."""

    concurrency: int | None
    rate: float | None
    requests: int
    seconds: float = math.inf
    speed: float | None = None

    @property
    def label(self) -> str:
        return level_label(self.concurrency, self.rate, self.speed)


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    address: Address
    api: Api
    api_key: str = field(repr=False)
    headers: Headers = field(repr=False)
    extra_body: dict[str, Any]
    metrics_address: Address | None
    model: str | None
    tokenizer: str | None
    isl: int
    std: float
    osl: int
    is_isl_given: bool
    is_osl_given: bool
    dataset: Path | None
    max_length: int | None
    prefix_tokens: int
    prefixes: int
    turns: int
    levels: tuple[float, ...]
    pace: Pace
    requests: int | None
    duration: float | None
    warmup: int
    timeout: float
    seed: int
    gpus: int
    slo_ms: dict[str, float]
    slo_share: float
    find_max: bool
    output_dir: Path

    @property
    def forced_osl(self) -> int | None:
        """The length that --extra-body gives every answer."""
        return next(filter(None, map(self.extra_body.get, ANSWER_LENGTH_FIELDS)), None)

    def load(self, level: float) -> Load:
        """The level's load. A replay's count of requests is only an upper limit."""
        seconds = self.duration or math.inf
        if self.pace == "speed":
            return Load(None, None, self.requests or MAX_REQUESTS, seconds, speed=level)
        each = SECONDS_AT_A_RATE / self.turns if self.pace == "rate" else REQUESTS_FOR_EACH_USER
        usual = max(math.ceil(level * each), FEWEST_REQUESTS) * self.turns
        requests = min(self.requests or (MAX_REQUESTS if self.duration else usual), MAX_REQUESTS)
        concurrency, rate = (None, level) if self.pace == "rate" else (int(level), None)
        return Load(concurrency, rate, requests, seconds)
