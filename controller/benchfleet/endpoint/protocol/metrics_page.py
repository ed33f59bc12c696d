"""Reading the queue, the cache and the pre-emptions from the Prometheus page of vLLM, SGLang or llama-server."""

import contextlib
import math
import re
from collections import defaultdict

Labels = frozenset[tuple[str, str]]
Page = dict[str, dict[Labels, float]]
"""For each of `_NAMES` that a page has, the value of each series."""

# Each figure's names, the best first. Servers renamed some, and some releases show both the old and the new.
_NAMES = {
    "queue": ("vllm:num_requests_waiting", "sglang:num_queue_reqs", "llamacpp:requests_deferred"),
    "running": ("vllm:num_requests_running", "sglang:num_running_reqs", "llamacpp:requests_processing"),
    "kv_cache_share": (
        *("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
        *("sglang:token_usage", "llamacpp:kv_cache_usage_ratio"),
    ),
    "preemptions": (
        "vllm:num_preemptions",
        *("sglang:num_retracted_requests", "sglang:total_retracted_reqs", "sglang:num_retracted_reqs"),
    ),
    "prefix_hits": ("vllm:prefix_cache_hits", "vllm:gpu_prefix_cache_hits", "sglang:cached_tokens"),
    "prefix_queries": ("vllm:prefix_cache_queries", "vllm:gpu_prefix_cache_queries", "sglang:prompt_tokens"),
    "prefix_hit_gauge": ("vllm:gpu_prefix_cache_hit_rate", "sglang:cache_hit_rate"),
}
_RANK_LABELS = ("tp_rank", "pp_rank", "moe_ep_rank")
"""The ranks of one SGLang engine all report the same requests."""

_ANY_NAME = "|".join(name.replace(":", "[:_]") for names in _NAMES.values() for name in names)
# prometheus_client's parser would read the thousands of histogram lines too, and hold up the streams meanwhile.
_SAMPLE = re.compile(rf"\n({_ANY_NAME})(?:_total)?(?:\{{(.*)\}}[ \t]*|[ \t]+)(\S+)")
_LABEL = re.compile(r'(\w{1,100})="((?:\\.|[^"\\])*+)"')


def parse_page(text: str, model: str) -> Page:
    found: defaultdict[str, dict[Labels, float]] = defaultdict(dict)
    for name, written, number in _SAMPLE.findall("\n" + text):
        labels = {key: value for key, value in _LABEL.findall(written) if key not in _RANK_LABELS}
        with contextlib.suppress(ValueError):
            if math.isfinite(value := float(number)) and value >= 0:
                series, key = found[name.replace(":", "_")], frozenset(labels.items())
                series[key] = max(value, series.get(key, 0))
    # A page may cover other models too.
    ours = ("model_name", model)
    is_named = any(ours in labels for series in found.values() for labels in series)
    page = {}
    for figure, names in _NAMES.items():
        series = next(filter(None, (found[name.replace(":", "_")] for name in names)), {})
        # With priorities, SGLang shows each one's share beside a total.
        total = {labels: value for labels, value in series.items() if ("priority", "") in labels}
        series = total if total and figure in ("queue", "running") else series
        if series := {
            at: value for at, value in series.items() if not is_named or dict(at).get(ours[0], model) == model
        }:
            page[figure] = series
    return page
