import itertools
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from benchfleet.endpoint.load.watching import Gauges
from benchfleet.endpoint.output.server_figures import server_figures
from benchfleet.endpoint.protocol.metrics_page import parse_page

ONE = ("--concurrency", 1, "--requests", 1)

VLLM = """# HELP vllm:num_requests_waiting Waiting.
vllm:num_requests_waiting{engine="0",model_name="tiny"} 2.0
vllm:num_requests_waiting{engine="1",model_name="tiny"} 3.0 1700000000000
vllm:num_requests_waiting{engine="0",model_name="a \\"b\\"} c"} 50.0
vllm:num_requests_waiting_by_reason{engine="0",model_name="tiny",reason="capacity"} 2.0
vllm:num_requests_running{engine="0",model_name="tiny"} NaN
vllm:gpu_cache_usage_perc{engine="0",model_name="tiny"} 0.1
vllm:kv_cache_usage_perc{engine="0",model_name="tiny"} 9.5e-01
vllm:num_preemptions_created{engine="0",model_name="tiny"} 1.7e+09
vllm:num_preemptions_total{engine="0",model_name="tiny"} 4.0
"""
OLD_VLLM = "vllm:num_requests_waiting 5\r\nvllm:gpu_cache_usage_perc 0.95\r\nvllm:num_preemptions_total 4\r\n"
SGLANG = """sglang:num_queue_reqs{model_name="/models/x",tp_rank="0"} 5
sglang:num_queue_reqs{model_name="/models/x",tp_rank="1"} 5
sglang:token_usage{model_name="/models/x",tp_rank="0"} 0.95
sglang:num_retracted_reqs{model_name="/models/x",tp_rank="0"} 1
sglang:num_retracted_requests_total{model_name="/models/x",tp_rank="0"} 4
"""


@pytest.mark.parametrize("text", [VLLM, OLD_VLLM, SGLANG, SGLANG.replace("sglang:", "sglang_")])
def test_pages(text):
    totals = {figure: sum(series.values()) for figure, series in parse_page(text, "tiny").items()}
    assert totals == {"queue": 5, "kv_cache_share": 0.95, "preemptions": 4}


def serve(server, pages):
    """Show these pages during the level, after two of the first. The request waits until the last has been read."""
    last_was_read = threading.Event()
    upcoming = itertools.chain(pages[:1] * 2, pages[1:], pages[-1:])

    def page():
        if (text := next(upcoming, None)) is None:
            last_was_read.set()
        return text or pages[-1]

    server.page, server.fault = page, lambda number: None if last_was_read.wait(60) else 500


def test_counters_are_the_levels_own_even_across_a_reset(bench, server, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_JOB_ID", "7")
    form = "vllm:num_preemptions_total {}\nvllm:prefix_cache_hits_total {}\nvllm:prefix_cache_queries_total {}\n"
    gauges = 'vllm:kv_cache_usage_perc{engine="0"} 0.2\nvllm:kv_cache_usage_perc{engine="1"} 0.97\n'
    serve(server, [gauges + form.format(*counts) for counts in ((100, 900, 900), (103, 910, 1000), (2, 40, 100))])
    done = bench(*ONE, "--server-metrics")
    figures = done.levels[0]["server"]
    assert (figures["preemptions"], figures["prefix_hit_share"], figures["kv_cache_share"]["max"]) == (5, 0.25, 0.97)
    assert (figures["queue"]["mean"], done.levels[0]["cached_share"]) == (None, 0.25)
    assert "c1: the server ran out of KV cache, and pre-empted 5 requests" in done.err
    assert "::metric preemptions 5 " in done.err


def test_a_queue_comes_with_its_cause(bench, server):
    serve(server, ["llamacpp:requests_deferred 6\nllamacpp:requests_processing 2\n"])
    figures = bench(*ONE, "--server-metrics", "/metrics").levels[0]["server"]
    assert (figures["queue"]["max"], figures["preemptions"], figures["prefix_hit_share"]) == (6, None, None)
    assert figures["cause"] == "6.0 requests waited on average, while the server ran at most 2 at once"


def test_a_missing_page_costs_only_its_figures(bench):
    done = bench(*ONE, "--server-metrics")
    assert (done.status, done.levels[0]["server"], "llama-server needs --metrics" in done.err) == (0, None, True)


def test_the_key_and_the_headers_go_only_to_the_server_under_test(bench, server, other_server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "right")
    server.key = "right"
    server.page = other_server.page = lambda: OLD_VLLM
    for page in (server.url, other_server.url):
        assert bench(*ONE, "--header", "X-Team: a", "--server-metrics", page).levels[0]["server"]["preemptions"] == 0
    assert {(headers["X-Team"], headers["Authorization"]) for headers in other_server.headers} == {(None, None)}
    assert {headers["X-Team"] for headers in server.headers} == {"a"}


def test_the_mean_queue_is_over_time_and_not_over_readings():
    gauges = [Gauges(at / 10, 0, 1, None, None) for at in range(1, 11)] + [Gauges(2, 8, 1, None, None)]
    assert server_figures(SimpleNamespace(gauges=gauges, increases=Counter())).queue.mean == 4
