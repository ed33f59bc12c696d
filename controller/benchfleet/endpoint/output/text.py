"""A level's figures as a table's row, and as a job's metrics."""

from collections.abc import Callable, Iterator

from benchfleet.endpoint.records import Level

_COLUMNS: dict[str, Callable[[Level], float | None]] = {
    "TTFT p50": lambda level: level.ttft_ms.p50,
    "TTFT p99": lambda level: level.ttft_ms.p99,
    "ITL p50": lambda level: level.itl_ms.p50,
    "ITL p99": lambda level: level.itl_ms.p99,
    "E2E p50": lambda level: level.latency_ms.p50,
    "REQ/S": lambda level: level.requests_per_s,
    "TOK/S": lambda level: level.output_tokens_per_s,
    "/USER": lambda level: level.output_tokens_per_s_per_user.mean,
    "/GPU": lambda level: level.output_tokens_per_s_per_gpu,
    "ISL": lambda level: level.input_tokens.mean,
    "OSL": lambda level: level.output_tokens.mean,
}
UNITS = "times are in ms; /USER and /GPU are output tokens a second; ISL and OSL are the mean lengths reached"


def header(level: Level) -> str:
    return _line("LEVEL", ["OK", "FAILED", *_COLUMNS, *(["GOOD/S", "GOOD %"] if level.settings.slo_ms else [])])


def row(level: Level) -> str:
    figures = [read(level) for read in _COLUMNS.values()]
    if level.good_share is not None:
        figures += [level.goodput_per_s, level.good_share * 100]
    return _line(level.label, [str(level.succeeded), str(level.failed), *map(_figure, figures)])


def _line(label: str, cells: list[str]) -> str:
    """Lay out a row in fixed widths, since each row is printed before the later ones are known."""
    widths = [5, 6, 8, 8, *[7] * len(cells)]
    return "  ".join([label.ljust(5), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=False))])


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 1000 else 1 if value >= 100 else 2 if value >= 1 else 3}f}"


def metric_lines(level: Level) -> Iterator[str]:
    """A level's figures as `::metric` lines. They are named as vLLM's results are, where they mean the same."""
    load = f"concurrency={level.concurrency}" if level.concurrency else f"request_rate={level.rate:g}"
    figures: list[tuple[str, float | None, str, str]] = [
        ("output_token_throughput", level.output_tokens_per_s, "tok/s", "higher"),
        ("output_token_throughput_per_gpu", level.output_tokens_per_s_per_gpu, "tok/s", "higher"),
        ("output_token_throughput_per_user", level.output_tokens_per_s_per_user.mean, "tok/s", "higher"),
        ("request_throughput", level.requests_per_s, "req/s", "higher"),
        ("request_goodput", level.goodput_per_s, "req/s", "higher"),
        ("failed_requests", level.failed, "requests", "lower"),
    ]
    for name, spread in (("ttft", level.ttft_ms), ("tpot", level.itl_ms), ("e2el", level.latency_ms)):
        values = {"mean": spread.mean, "median": spread.p50, "p90": spread.p90, "p99": spread.p99}
        figures += [(f"{statistic}_{name}", value, "ms", "lower") for statistic, value in values.items()]
    for name, value, unit, better in figures:
        if value is not None:
            yield f"::metric {name} {value:.7g} {unit} better={better} benchmark={level.name} {load}"
