"""What the user asked for, already checked."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from benchfleet.endpoint.address import Address, Api
from benchfleet.endpoint.records import level_label

DEFAULT_MODEL = "Qwen/Qwen3-0.6B"
DEFAULT_CONCURRENCIES = (1, 2, 5, 10, 50, 100, 250)
REQUESTS_FOR_EACH_USER = 3
FEWEST_REQUESTS = 10
SECONDS_AT_A_RATE = 30
MAX_IN_FLIGHT = 20_000
MAX_REQUESTS = 1_000_000  # in a level


@dataclass(frozen=True)
class Load:
    """One level: a fixed number of users, or else arrivals at a rate. It ends at either limit."""

    concurrency: int | None
    rate: float | None
    requests: int
    seconds: float = math.inf

    @property
    def label(self) -> str:
        return level_label(self.concurrency, self.rate)


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    address: Address
    api: Api
    api_key: str = field(repr=False)
    model: str | None
    tokenizer: str | None
    isl: int
    std: float
    osl: int
    levels: tuple[float, ...]
    open_loop: bool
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

    def load(self, level: float) -> Load:
        usual = max(
            math.ceil(level * (SECONDS_AT_A_RATE if self.open_loop else REQUESTS_FOR_EACH_USER)), FEWEST_REQUESTS
        )
        requests = min(self.requests or (MAX_REQUESTS if self.duration else usual), MAX_REQUESTS)
        concurrency, rate = (None, level) if self.open_loop else (int(level), None)
        return Load(concurrency, rate, requests, self.duration or math.inf)
