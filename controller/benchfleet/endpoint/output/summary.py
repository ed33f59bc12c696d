"""Works out a level's figures and warnings from its requests."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from benchfleet.endpoint.load.driver import Driver
from benchfleet.endpoint.output.server_figures import server_figures
from benchfleet.endpoint.output.spreads import spread
from benchfleet.endpoint.protocol.timing import FEW_TOKENS
from benchfleet.endpoint.records import Level, Request, Settings, Turns, Withheld
from benchfleet_proto.record import timestamp

BUSY_CPU_SHARE = 0.85
NOTABLE_LAG_MS = 10.0
NOTABLE_SHARE = 0.05
SHORTEST_JUDGED_SECONDS = 0.1
TEMPLATE_TOKENS = 100  # what a chat template may add to a prompt without remark

_TOO_LONG = re.compile(r"context (?:length|size|window)|too long|longer than", re.IGNORECASE)
_WHY_NO_ITL: dict[Withheld, str] = {
    "at_once": "they came all at once; is a proxy buffering them?",
    "unplaced": "usage counts tokens that their text does not show, and nothing says when those were made",
    "uncounted": "their chunks hold several tokens, and nothing counts them",
    "no_text": "their tokens were not streamed",
}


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
    server = server_figures(driver.watch) if driver.watch else None
    says_cached = any(request.cached_tokens is not None for request in good)
    first, later = ([request for request in requests if (request.turn > 1) == is_later] for is_later in (False, True))
    level = Level(
        name=name,
        concurrency=driver.load.concurrency,
        rate=driver.load.rate,
        speed=driver.load.speed,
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
        cacheable_share=_cacheable_share(good),
        cached_share=_cached_share(good) if says_cached else server.prefix_hit_share if server else None,
        first_turns=_turns(first, says_cached) if settings.turns > 1 else None,
        later_turns=_turns(later, says_cached) if settings.turns > 1 else None,
        server=server,
        reused_rows=sum(origin.lap > 0 for origin, _ in driver.first_turns),
        late_ms=spread(request.wait_ms for request in good if request.turn == 1 and not driver.load.concurrency),
        client_cpu_share=round(driver.cpu_share, 3),
        client_lag_ms=spread(driver.lags_ms),
        warnings=[],
        settings=settings,
    )
    level.warnings = [
        *_about_requests(level, requests),
        *_about_workload(level, driver),
        *_about_lengths(level, good),
        *_about_streams(level, good),
        *_about_client(level),
    ]
    return level


def _turns(requests: Sequence[Request], says_cached: bool) -> Turns:
    good = [request for request in requests if not request.error]
    return Turns(
        succeeded=len(good),
        failed=len(requests) - len(good),
        ttft_ms=spread(request.ttft_ms for request in good),
        itl_ms=spread(request.itl_ms for request in good),
        latency_ms=spread(request.latency_ms for request in good),
        input_tokens=spread(request.input_tokens for request in good),
        output_tokens=spread(request.output_tokens for request in good),
        cacheable_share=_cacheable_share(good),
        cached_share=_cached_share(good) if says_cached else None,
    )


def _cacheable_share(good: Sequence[Request]) -> float | None:
    return _share_of_prompts(good, sum(request.cacheable_tokens for request in good))


def _cached_share(good: Sequence[Request]) -> float | None:
    """A request with no count had none cached: vLLM leaves out a 0."""
    return _share_of_prompts(good, sum(request.cached_tokens or 0 for request in good))


def _share_of_prompts(good: Sequence[Request], tokens: int) -> float | None:
    lengths = [request.input_tokens or request.asked_input_tokens for request in good]
    return round(tokens / sum(lengths), 6) if lengths and all(lengths) else None


def _about_workload(level: Level, driver: Driver) -> Iterator[str]:
    if level.reused_rows:
        yield f"the dataset ran out, so {level.reused_rows} of {len(driver.first_turns)} rows were reused"
    if driver.abandoned_turns:
        yield f"{driver.abandoned_turns} of the turns were not sent, as a turn before them failed"
    if (watch := driver.watch) and watch.missed:
        yield f"{watch.missed} of the readings of the server's metrics failed: {watch.problem}"


def _about_requests(level: Level, requests: Sequence[Request]) -> Iterator[str]:
    for kind, count in level.errors.items():
        example = next(request.detail for request in requests if request.error == kind)
        yield f"{count} of {level.requests} requests failed with {kind}, and are left out of the latencies: {example}"
        if level.settings.dataset and _TOO_LONG.search(example or ""):
            yield "some rows are too long for the server; raise its context, or leave them out with --max-length"
    if resent := sum(request.resent for request in requests):
        yield f"{resent} of the requests had to be sent again, as the server closed a kept connection without an answer"
    started = sum(request.turn == 1 for request in requests)
    if level.complete and level.concurrency and started < level.concurrency:
        what = "conversations" if level.later_turns else "requests"
        yield f"{started} {what} cannot keep {level.concurrency} users busy; raise --requests"


def _about_lengths(level: Level, good: Sequence[Request]) -> Iterator[str]:
    if not good:
        return
    osl, counted = level.settings.osl, Counter(request.counted_by for request in good)
    if counted["chunks"]:
        yield f"{counted['chunks']} of the answers had no usage, so their chunks stand for tokens; give --tokenizer"
    if counted["tokenizer"]:
        yield f"{counted['tokenizer']} of the answers had no usage, so their text was tokenized again, which is inexact"
    short = [request for request in good if _is_short(request)]
    if short and level.settings.extra_body.get("ignore_eos", True):
        length = f"--osl {osl}" if osl else "their length"
        yield (
            f"{len(short)} of {len(good)} answers stopped short of {length} (the mean is "
            f"{level.output_tokens.mean:.1f} tokens): the server does not obey ignore_eos, or its context is full"
        )
    if cached := sum(map(_was_cached_before, good)):
        yield f"{cached} of the prompts were in the server's cache, which shortens TTFT"
    if sized := [request for request in good if request.asked_input_tokens and request.input_tokens]:
        asked = statistics.fmean(request.asked_input_tokens for request in sized)
        reached = statistics.fmean(request.input_tokens or 0 for request in sized)
        if not asked * (1 - NOTABLE_SHARE) - 1 <= reached <= asked * (1 + NOTABLE_SHARE) + TEMPLATE_TOKENS:
            fix = "check --tokenizer" + ", and that its context holds them" * (reached < asked)
            yield f"the server counted {reached:.0f} tokens a prompt where {asked:.0f} were meant; {fix}"


def _is_short(request: Request) -> bool:
    """Only usage is exact. Without it, the finish reason tells."""
    is_sure = request.counted_by == "usage" or request.finish_reason != "length"
    return is_sure and (request.output_tokens or 0) < request.asked_output_tokens


def _was_cached_before(request: Request) -> bool:
    """Whether the server had half of what no request of this level had sent, beyond the chat template."""
    if not (request.input_tokens and request.cached_tokens) or request.turn > 1:
        return False
    new = (request.asked_input_tokens or request.input_tokens - TEMPLATE_TOKENS) - request.cacheable_tokens
    return new > 0 and request.cached_tokens > request.input_tokens - new / 2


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
    late = level.late_ms.p99 or 0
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
    elif late > max(NOTABLE_LAG_MS, NOTABLE_SHARE * (level.ttft_ms.p50 or math.inf)):
        yield f"requests were sent up to {late:.0f} ms (p99) after they were due, connecting included; TTFT counts that"
