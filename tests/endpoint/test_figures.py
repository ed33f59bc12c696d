from types import SimpleNamespace

import msgspec
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchfleet.endpoint.load.search import highest_met, next_level
from benchfleet.endpoint.output.spreads import spread
from benchfleet.endpoint.output.summary import summarize
from benchfleet.endpoint.plan import Load
from benchfleet.endpoint.records import Request, Settings, Spread

SETTINGS = Settings(
    url="",
    model="m",
    endpoint_type="chat",
    isl=100,
    std=0,
    osl=11,
    gpus=2,
    seed=0,
    warmup=0,
    tokenizer="server",
    dropped_fields=[],
    slo_ms={"ttft": 100, "itl": 20},
    slo_share=0.95,
)


def answer(start, ttft, itl, **others):
    latency = ttft + 10 * itl
    times = {"start_s": start, "end_s": start + latency / 1000, "ttft_ms": ttft, "itl_ms": itl, "latency_ms": latency}
    lengths = {"asked_input_tokens": 100, "input_tokens": 130, "output_tokens": 11, "chunks": 11, "counted_by": "usage"}
    return Request(**times | lengths | others, asked_output_tokens=11)


def level_of(*requests, cpu_share=0.1, lags_ms=(0.5,)):
    driver = SimpleNamespace(results=requests, load=Load(1, None, 4), started_at=1.5, cpu_share=cpu_share)
    vars(driver).update(lags_ms=lags_ms, watch=None, first_turns=[], abandoned_turns=0)
    return summarize("run", SETTINGS, driver, complete=True)


def test_a_level_worked_by_hand():
    failed = Request(start_s=1.5, end_s=1.6, error="http_500", detail="busy")
    level = level_of(answer(1, 100, 10), answer(1.2, 100, 20), failed, answer(2.2, 400, 40))
    assert (level.duration_s, level.succeeded, level.errors) == (2, 3, {"http_500": 1})
    assert level.ttft_ms == Spread(mean=200, p50=100, p90=340, p99=394, min=100, max=400)
    assert (level.requests_per_s, level.output_tokens_per_s, level.output_tokens_per_s_per_gpu) == (1.5, 16.5, 8.25)
    assert level.output_tokens_per_s_per_user.mean == pytest.approx((100 + 50 + 25) / 3)
    assert (level.goodput_per_s, level.good_share, level.meets_slo) == (1, 0.5, False)
    assert (level.mean_in_flight, level.started_at) == (0.7, "1970-01-01T00:00:01.500Z")


def test_a_withheld_figure_misses_its_objective_and_says_why():
    level = level_of(answer(0, 100, 10, itl_ms=None, itl_withheld="at_once"), answer(1, 100, 10))
    assert (level.good_share, level.meets_slo, level.itl_ms.mean) == (0.5, False, 10)
    why, objective = level.warnings
    assert why.startswith("1 of 2 answers give no inter-token latency or speed per user: they came all at once")
    assert objective == "the objective on itl cannot be checked for 1 of 2 answers, so they miss it"


@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=50))
def test_percentiles_are_numpys(values):
    expected = [numpy.mean(values), *numpy.percentile(values, [50, 90, 99, 0, 100])]
    assert msgspec.structs.astuple(spread(values)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("request_fields", "client", "warning"),
    [
        ({"cached_tokens": 25}, {}, None),
        ({"cached_tokens": 129}, {}, "in the server's cache"),
        ({"input_tokens": 60}, {}, "counted 60 tokens a prompt where 100"),
        ({"output_tokens": 10}, {}, "stopped short of --osl 11"),
        ({"hidden_tokens": 2}, {}, None),
        ({"hidden_tokens": 8}, {}, "reasoning that was not streamed"),
        ({}, {"cpu_share": 0.97}, "the client is the bottleneck"),
        ({}, {"lags_ms": [1, 80, 90]}, "the client may be the bottleneck"),
    ],
)
def test_warnings(request_fields, client, warning):
    warnings = level_of(answer(0, 100, 10, **request_fields), **client).warnings
    assert [warning in text for text in warnings] == [True] * bool(warning)


def search(limit, lowest, highest, whole):
    tried = {}
    while (level := next_level(tried, lowest, highest, whole)) is not None:
        assert level not in tried
        assert lowest <= level <= highest
        tried[level] = level <= limit
    assert len(tried) <= 22
    return highest_met(tried)


@given(st.integers(0, 1200), st.integers(1, 9))
def test_the_search_finds_the_exact_concurrency(limit, lowest):
    assert search(limit, lowest, 1000, whole=True) == (min(limit, 1000) if limit >= lowest else None)


@given(st.floats(0.5, 500))
def test_the_search_finds_the_rate_within_a_twentieth(limit):
    assert limit / 1.0501 <= search(limit, 0.5, 500, whole=False) <= limit
