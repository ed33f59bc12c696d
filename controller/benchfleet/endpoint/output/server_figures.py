"""What the server's own metrics say of a level, and of why requests waited."""

import itertools
import statistics

from benchfleet.endpoint.load.watching import SHORTEST_PAUSE_SECONDS, Gauges, Watch
from benchfleet.endpoint.output.spreads import spread
from benchfleet.endpoint.records import ServerFigures, Spread
from benchfleet.text.wording import counted

FULL_CACHE_SHARE = 0.9
NOTABLE_QUEUE = 0.5  # on average


def server_figures(watch: Watch) -> ServerFigures:
    gauges, increases = _evenly_spaced(watch.gauges), watch.increases
    queue, running = spread(at.queue for at in gauges), spread(at.running for at in gauges)
    cache = spread(at.kv_cache_share for at in gauges)
    hit_rates = [at.prefix_hit_gauge for at in gauges if at.prefix_hit_gauge is not None]
    preemptions, queries = increases.get("preemptions"), increases["prefix_queries"]
    return ServerFigures(
        readings=len(watch.gauges),
        queue=queue,
        running=running,
        kv_cache_share=cache,
        preemptions=preemptions,
        prefix_hit_share=round(increases["prefix_hits"] / queries, 6)
        if queries and "prefix_hits" in increases
        else None,
        prefix_hit_gauge=round(statistics.fmean(hit_rates), 6) if hit_rates else None,
        cause=_cause(queue, running, cache, preemptions),
    )


def _evenly_spaced(gauges: list[Gauges]) -> list[Gauges]:
    """Repeat each reading for the time since the one before, since a level's start is read most often."""
    later = (
        [now] * max(round((now.at - before.at) / SHORTEST_PAUSE_SECONDS), 1)
        for before, now in itertools.pairwise(gauges)
    )
    return list(itertools.chain(gauges[:1], *later))


def _cause(queue: Spread, running: Spread, cache: Spread, preemptions: int | None) -> str | None:
    use = "" if cache.max is None else f"; the KV cache was up to {cache.max:.0%} full"
    if preemptions:
        return f"the server ran out of KV cache, and pre-empted {counted(preemptions, 'request')}{use}"
    if (queue.mean or 0) < NOTABLE_QUEUE:
        return None
    waited = f"{queue.mean:.1f} requests waited on average"
    if (cache.max or 0) >= FULL_CACHE_SHARE:
        return f"{waited}, for room in the cache{use}"
    return waited + (f", while the server ran at most {running.max:.0f} at once" if running.max else "") + use
