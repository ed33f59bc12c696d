"""What is stored and printed. Readers ignore fields that they do not know."""

from typing import Any, Literal

import msgspec

from benchfleet.endpoint.address import Api

FORMAT_VERSION = 1

# Why an answer gives no inter-token latency.
Withheld = Literal["at_once", "unplaced", "uncounted", "no_text"]


class Request(msgspec.Struct, kw_only=True, gc=False):
    """A line of requests.jsonl. A failed request has no latencies."""

    start_s: float = 0.0  # from the level's start, to when it was sent or due
    end_s: float = 0.0
    wait_ms: float = 0.0  # before it was sent: for a connection, or for a late client
    line: int | None = None  # of the dataset
    conversation: int = 0
    turn: int = 1
    asked_input_tokens: int = 0  # 0 for a dataset's own text and for later turns
    asked_output_tokens: int = 0
    input_tokens: int | None = None
    cacheable_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int | None = None
    counted_by: str | None = None
    hidden_tokens: int = 0  # of reasoning, which usage counts and the server did not stream
    timed_tokens: int | None = None  # made in the span that `itl_ms` covers
    chunks: int = 0  # with text
    ttft_ms: float | None = None
    itl_ms: float | None = None
    itl_withheld: Withheld | None = None
    latency_ms: float | None = None
    longest_gap_ms: float | None = None
    finish_reason: str | None = None
    resent: bool = False
    error: str | None = None
    detail: str | None = None


class Spread(msgspec.Struct, frozen=True):
    """A figure's distribution. Its fields are null if nothing was measured, as 0 ms would look like a result."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    min: float | None = None
    max: float | None = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    url: str
    model: str
    endpoint_type: Api
    isl: int | None  # null where a dataset gives the lengths
    std: float | None
    osl: int | None
    gpus: int
    seed: int
    warmup: int
    tokenizer: str
    dropped_fields: list[str]
    slo_ms: dict[str, float]
    slo_share: float
    workload: str | None = None  # its digest
    dataset: str | None = None
    prefix_tokens: int = 0
    prefixes: int = 0
    turns: int = 1
    headers: list[str] = []  # only their names
    extra_body: dict[str, Any] = {}
    server_metrics: str | None = None


class Turns(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of the conversations' first turns, or of all their later ones."""

    succeeded: int
    failed: int
    ttft_ms: Spread
    itl_ms: Spread
    latency_ms: Spread
    input_tokens: Spread
    output_tokens: Spread
    cacheable_share: float | None
    cached_share: float | None


class ServerFigures(msgspec.Struct, frozen=True, kw_only=True):
    """What the server's metrics page said during a level. A figure that it lacks is null."""

    readings: int
    queue: Spread
    running: Spread
    kv_cache_share: Spread
    preemptions: int | None
    prefix_hit_share: float | None
    prefix_hit_gauge: float | None  # older servers' own rate, over a span that they choose
    cause: str | None  # of waiting, if there was any


class Moment(msgspec.Struct, frozen=True, kw_only=True):
    """A line of timeline.jsonl: one slice of a level's time. Requests count in the slice in which they were due."""

    start_s: float
    end_s: float
    arrivals_per_s: float
    in_flight: float
    failed: int
    ttft_p50_ms: float | None
    ttft_max_ms: float | None
    queue: float | None
    running: float | None
    kv_cache_share: float | None


class Level(msgspec.Struct, kw_only=True):
    """The figures of one level of load, as saved in summary.json and printed by --json."""

    version: int = FORMAT_VERSION
    name: str
    concurrency: int | None
    rate: float | None
    speed: float | None = None
    complete: bool
    started_at: str
    duration_s: float
    requests: int
    succeeded: int
    failed: int
    errors: dict[str, int]
    mean_in_flight: float
    ttft_ms: Spread
    itl_ms: Spread
    latency_ms: Spread
    longest_gap_ms: Spread
    input_tokens: Spread
    output_tokens: Spread
    requests_per_s: float
    output_tokens_per_s: float
    output_tokens_per_s_per_gpu: float
    output_tokens_per_s_per_user: Spread
    goodput_per_s: float | None
    good_share: float | None
    meets_slo: bool | None
    cacheable_share: float | None = None
    cached_share: float | None = None
    first_turns: Turns | None = None
    later_turns: Turns | None = None
    server: ServerFigures | None = None
    reused_rows: int = 0
    late_ms: Spread = Spread()
    client_cpu_share: float
    client_lag_ms: Spread
    warnings: list[str]
    settings: Settings

    @property
    def load(self) -> float:
        return self.concurrency or self.rate or self.speed or 0

    @property
    def label(self) -> str:
        return level_label(self.concurrency, self.rate, self.speed)


def level_label(concurrency: int | None, rate: float | None, speed: float | None) -> str:
    return f"c{concurrency}" if concurrency else f"x{speed:g}" if speed else f"r{rate:g}"
