"""A level's figures as a table's row, and as a job's metrics."""

from collections.abc import Callable, Iterator
from typing import Literal

from benchfleet.endpoint.records import Level, Turns
from benchfleet_proto.record import Metric

_TURN_COLUMNS: dict[str, Callable[[Level | Turns], float | None]] = {
    "TTFT p50": lambda part: part.ttft_ms.p50,
    "TTFT p99": lambda part: part.ttft_ms.p99,
    "ITL p50": lambda part: part.itl_ms.p50,
    "ITL p99": lambda part: part.itl_ms.p99,
    "E2E p50": lambda part: part.latency_ms.p50,
    "ISL": lambda part: part.input_tokens.mean,
    "OSL": lambda part: part.output_tokens.mean,
    "CACHEABLE %": lambda part: _percent(part.cacheable_share),
    "CACHED %": lambda part: _percent(part.cached_share),
}
_LEVEL_COLUMNS: dict[str, Callable[[Level], float | None]] = {
    **_TURN_COLUMNS,
    "REQ/S": lambda level: level.requests_per_s,
    "TOK/S": lambda level: level.output_tokens_per_s,
    "/USER": lambda level: level.output_tokens_per_s_per_user.mean,
    "/GPU": lambda level: level.output_tokens_per_s_per_gpu,
    "GOOD/S": lambda level: level.goodput_per_s,
    "GOOD %": lambda level: _percent(level.good_share),
    "QUEUE": lambda level: level.server.queue.mean if level.server else None,
    "KV %": lambda level: _percent(level.server.kv_cache_share.max) if level.server else None,
    "PREEMPT": lambda level: level.server.preemptions if level.server else None,
}
_USUAL = ("TTFT p50", "TTFT p99", "ITL p50", "ITL p99", "E2E p50", "REQ/S", "TOK/S", "/USER", "/GPU", "ISL", "OSL")
UNITS = "times are in ms; /USER and /GPU are output tokens a second; ISL and OSL are the mean lengths reached"


def header(level: Level) -> str:
    return _line("LEVEL", "OK", "FAILED", {title: title for title in _titles(level)})


def rows(level: Level) -> Iterator[str]:
    """The level's row, and below it those of its first and its later turns."""
    titles = _titles(level)
    cells = {title: _figure(_LEVEL_COLUMNS[title](level)) for title in titles}
    yield _line(level.label, level.succeeded, level.failed, cells)
    for name, turns in _turns_of(level):
        cells = {title: _figure(_TURN_COLUMNS[title](turns) if title in _TURN_COLUMNS else None) for title in titles}
        yield _line(name, turns.succeeded, turns.failed, cells)


def remarks(level: Level) -> Iterator[str]:
    if level.server and level.server.cause:
        yield f"{level.label}: {level.server.cause}"
    yield from (f"warning: {level.label}: {warning}" for warning in level.warnings)


def _titles(level: Level) -> list[str]:
    settings = level.settings
    return [
        *_USUAL,
        *["GOOD/S", "GOOD %"] * bool(settings.slo_ms),
        *["CACHEABLE %", "CACHED %"] * _may_share(level),
        *["QUEUE", "KV %", "PREEMPT"] * bool(settings.server_metrics),
    ]


def _may_share(level: Level) -> bool:
    return bool(level.settings.dataset or level.settings.prefix_tokens or level.settings.turns > 1)


def _turns_of(level: Level) -> list[tuple[str, Turns]]:
    return [(name, turns) for name, turns in (("first", level.first_turns), ("later", level.later_turns)) if turns]


def _line(label: str, succeeded: int | str, failed: int | str, cells: dict[str, str]) -> str:
    """Lay out a row in fixed widths, since each row is printed before the later ones are known."""
    figures = (cell.rjust(max(len(title), 7)) for title, cell in cells.items())
    return "  ".join([f"{label:<5}  {succeeded:>5}  {failed:>6}", *figures])


def _percent(share: float | None) -> float | None:
    return None if share is None else share * 100


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return str(value)
    return f"{value:.{0 if value >= 1000 else 1 if value >= 100 else 2 if value >= 1 else 3}f}"


def metric_lines(level: Level) -> Iterator[str]:
    for metric in metrics_of(level):
        labels = " ".join(f"{key}={value}" for key, value in metric.labels.items())
        yield f"::metric {metric.name} {metric.value:.7g} {metric.unit} better={metric.better} {labels}"


def metrics_of(level: Level) -> Iterator[Metric]:
    """A level's figures. They are named as vLLM's results are, where they mean the same."""
    pace = "concurrency" if level.concurrency else "speed" if level.speed else "request_rate"
    labels = {"benchmark": level.name, pace: f"{level.load:g}"}
    figures: list[tuple[str, float | None, str, Literal["higher", "lower"]]] = [
        ("output_token_throughput", level.output_tokens_per_s, "tok/s", "higher"),
        ("output_token_throughput_per_gpu", level.output_tokens_per_s_per_gpu, "tok/s", "higher"),
        ("output_token_throughput_per_user", level.output_tokens_per_s_per_user.mean, "tok/s", "higher"),
        ("request_throughput", level.requests_per_s, "req/s", "higher"),
        ("request_goodput", level.goodput_per_s, "req/s", "higher"),
        ("failed_requests", level.failed, "requests", "lower"),
    ]
    if _may_share(level):
        figures += [("cached_prompt_tokens", _percent(level.cached_share), "%", "higher")]
        figures += [("cacheable_prompt_tokens", _percent(level.cacheable_share), "%", "higher")]
    if server := level.server:
        figures += [("mean_server_queue", server.queue.mean, "requests", "lower")]
        figures += [("peak_kv_cache_use", _percent(server.kv_cache_share.max), "%", "lower")]
        figures += [("preemptions", server.preemptions, "requests", "lower")]
    spreads = {"ttft": level.ttft_ms, "tpot": level.itl_ms, "e2el": level.latency_ms}
    spreads |= {f"ttft_{name}_turn": turns.ttft_ms for name, turns in _turns_of(level)}
    for name, spread in spreads.items():
        values = {"mean": spread.mean, "median": spread.p50, "p90": spread.p90, "p99": spread.p99}
        figures += [(f"{statistic}_{name}", value, "ms", "lower") for statistic, value in values.items()]
    for name, value, unit, better in figures:
        if value is not None:
            yield Metric(name=name, value=value, unit=unit, better=better, labels=labels)
