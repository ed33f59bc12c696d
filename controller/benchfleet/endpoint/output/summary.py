"""Works out a level's figures and warnings from its requests."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from benchfleet.endpoint.load.driver import Driver
from benchfleet.endpoint.protocol.timing import FEW_TOKENS
from benchfleet.endpoint.records import Level, Request, Settings, Spread, Withheld
from benchfleet_proto.record import timestamp

BUSY_CPU_SHARE = 0.85
NOTABLE_LAG_MS = 10.0
NOTABLE_SHARE = 0.05
SHORTEST_JUDGED_SECONDS = 0.1
TEMPLATE_TOKENS = 100  # what a chat template may add to a prompt without remark

_WHY_NO_ITL: dict[Withheld, str] = {
    "at_once": "they came all at once; is a proxy buffering them?",
    "unplaced": "usage counts tokens that their text does not show, and nothing says when those were made",
    "uncounted": "their chunks hold several tokens, and nothing counts them",
    "no_text": "their tokens were not streamed",
}


def spread(values: Iterable[float | None]) -> Spread:
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return Spread()
    # Before Python 3.13, `quantiles` refuses a single value.
    cuts = statistics.quantiles(ordered, n=100, method="inclusive") if len(ordered) > 1 else ordered * 99
    figures = statistics.fmean(ordered), cuts[49], cuts[89], cuts[98], ordered[0], ordered[-1]
    return Spread(*(round(figure, 6) for figure in figures))


def _meets(request: Request, slo_ms: dict[str, float]) -> bool:
    """Whether a request meets every objective. Bounds are inclusive, and a missing figure fails."""
    figures = ((getattr(request, f"{name}_ms"), bound) for name, bound in slo_ms.items())
    return all(figure is not None and figure <= bound for figure, bound in figures)


def summarize(name: str, settings: Settings, driver: Driver, complete: bool) -> Level:
    requests = driver.results
    good = [request for request in requests if not request.error]
    duration = max(max(r.end_s for r in requests) - min(r.start_s for r in requests), 1e-6)
    tokens_per_s = sum(request.output_tokens or 0 for request in good) / duration
    within = sum(_meets(request, settings.slo_ms) for request in good) if settings.slo_ms else None
    level = Level(
        name=name,
        concurrency=driver.load.concurrency,
        rate=driver.load.rate,
        complete=complete,
        started_at=timestamp(driver.started_at),
        duration_s=round(duration, 7),
        requests=len(requests),
        succeeded=len(good),
        failed=len(requests) - len(good),
        errors=dict(Counter(request.error for request in requests if request.error).most_common()),
        mean_in_flight=round(sum(r.end_s - r.start_s for r in requests) / duration, 3),
        ttft_ms=spread(request.ttft_ms for request in good),
        itl_ms=spread(request.itl_ms for request in good),
        latency_ms=spread(request.latency_ms for request in good),
        longest_gap_ms=spread(request.longest_gap_ms for request in good),
        input_tokens=spread(request.input_tokens for request in good),
        output_tokens=spread(request.output_tokens for request in good),
        requests_per_s=len(good) / duration,
        output_tokens_per_s=tokens_per_s,
        output_tokens_per_s_per_gpu=tokens_per_s / settings.gpus,
        output_tokens_per_s_per_user=spread(1000 / request.itl_ms for request in good if request.itl_ms),
        goodput_per_s=None if within is None else within / duration,
        good_share=None if within is None else within / len(requests),
        meets_slo=None if within is None else complete and within / len(requests) >= settings.slo_share,
        client_cpu_share=round(driver.cpu_share, 3),
        client_lag_ms=spread(driver.lags_ms),
        warnings=[],
        settings=settings,
    )
    level.warnings = [
        *_about_requests(level, requests),
        *_about_lengths(level, good),
        *_about_streams(level, good),
        *_about_client(level),
    ]
    return level


def _about_requests(level: Level, requests: Sequence[Request]) -> Iterator[str]:
    for kind, count in level.errors.items():
        example = next(request.detail for request in requests if request.error == kind)
        yield f"{count} of {level.requests} requests failed with {kind}, and are left out of the latencies: {example}"
    if resent := sum(request.resent for request in requests):
        yield f"{resent} of the requests had to be sent again, as the server closed a kept connection without an answer"
    if level.complete and level.concurrency and level.requests < level.concurrency:
        yield f"{level.requests} requests cannot keep {level.concurrency} users busy; raise --requests"


def _about_lengths(level: Level, good: Sequence[Request]) -> Iterator[str]:
    if not good:
        return
    osl, counted = level.settings.osl, Counter(request.counted_by for request in good)
    if counted["chunks"]:
        yield f"{counted['chunks']} of the answers had no usage, so their chunks stand for tokens; give --tokenizer"
    if counted["tokenizer"]:
        yield f"{counted['tokenizer']} of the answers had no usage, so their text was tokenized again, which is inexact"
    # Only usage is exact. Without it, the finish reason tells.
    short = sum((r.output_tokens or 0) < osl and (r.counted_by == "usage" or r.finish_reason != "length") for r in good)
    if short:
        yield (
            f"{short} of {len(good)} answers stopped short of --osl {osl} (the mean is {level.output_tokens.mean:.1f} "
            "tokens): the server does not obey ignore_eos, or its context is full"
        )
    if cached := sum((r.cached_tokens or 0) > (r.input_tokens or math.inf) - r.asked_input_tokens / 2 for r in good):
        yield f"{cached} of the prompts were in the server's cache, which shortens TTFT"
    asked, reached = sum(request.asked_input_tokens for request in good) / len(good), level.input_tokens.mean
    if reached and not asked * (1 - NOTABLE_SHARE) - 1 <= reached <= asked * (1 + NOTABLE_SHARE) + TEMPLATE_TOKENS:
        yield f"the server counted {reached:.0f} tokens a prompt where {asked:.0f} were meant; check --tokenizer"


def _about_streams(level: Level, good: Sequence[Request]) -> Iterator[str]:
    for why, count in Counter(request.itl_withheld for request in good if request.itl_withheld).items():
        would_help = why == "unplaced" and level.settings.tokenizer in ("usage", "none")
        yield (
            f"{count} of {len(good)} answers give no inter-token latency or speed per user: {_WHY_NO_ITL[why]}"
            + "; the model's --tokenizer may tell" * would_help
        )
    if textless := sum(request.ttft_ms is None for request in good):
        yield f"{textless} of {len(good)} answers have tokens but no text, and so no TTFT; a higher --osl may reach it"
    if hidden := [request.hidden_tokens for request in good if request.hidden_tokens > FEW_TOKENS and request.chunks]:
        yield (
            f"{len(hidden)} of {len(good)} answers have reasoning that was not streamed (the mean is "
            f"{statistics.fmean(hidden):.0f} tokens), and TTFT includes any that came before their text"
        )
    for name in level.settings.slo_ms:
        if unknown := sum(getattr(request, f"{name}_ms") is None for request in good):
            yield f"the objective on {name} cannot be checked for {unknown} of {len(good)} answers, so they miss it"


def _about_client(level: Level) -> Iterator[str]:
    lag = level.client_lag_ms.p99 or 0
    if level.client_cpu_share >= BUSY_CPU_SHARE and level.duration_s >= SHORTEST_JUDGED_SECONDS:
        yield (
            f"the client is the bottleneck: it used {level.client_cpu_share:.0%} of a core, so the server may be "
            "faster than these figures; split the load over several clients"
        )
    elif lag > max(NOTABLE_LAG_MS, NOTABLE_SHARE * (level.ttft_ms.p50 or math.inf)):
        yield (
            f"the client may be the bottleneck: it ran up to {lag:.0f} ms late (p99), which adds to the latencies; "
            "give it a core of its own"
        )
