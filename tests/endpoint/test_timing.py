"""A simulated server makes 50 tokens, one each 20 ms, and delivers them in many ways. The figures must not change."""

import asyncio
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet.endpoint.protocol.stream import Stream
from benchfleet.endpoint.protocol.text_tokens import tokenize
from benchfleet.endpoint.protocol.timing import Timing
from benchfleet.endpoint.records import Request
from tests.endpoint.events import DONE, delta, event

TOKENS, GAP = 50, 0.02
LAST = TOKENS - 1


def each(start=0, stop=TOKENS, size=1, word=" word", field="content"):
    """Chunks of `size` tokens, as (the number of the chunk's last token, its delta)."""
    ends = [min(first + size, stop) for first in range(start, stop, size)]
    return [(end - 1, {field: word * (end - first)}) for first, end in zip([start, *ends], ends, strict=False)]


def blank(start, stop, **fields):
    return [(number, {"content": ""} | fields) for number in range(start, stop)]


def reasoning(count):
    return {"completion_tokens_details": {"reasoning_tokens": count}}


def call(**function):
    return {"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]}


async def count_words(text):
    return len(text.split())


def measure(chunks, usage=(), *, wait=0.1, running=False, count=None, api="chat", late=0.0, made_at=None):
    """`usage` adds to the last usage, and None leaves that out. `late` delays everything after the last chunk."""
    made_at = made_at or (lambda number: wait + number * GAP)
    stream = Stream()

    def send(now, fields, finish=None, counts=None):
        choice = {"delta": fields} if api == "chat" else {"text": fields.get("content", "")}
        stream.feed(event({"choices": [choice | {"finish_reason": finish}], "usage": counts}), now)

    if api == "chat":
        send(0.001, {"role": "assistant", "content": ""}, counts={"completion_tokens": 0} if running else None)
    for number, fields in chunks:
        send(made_at(number), fields, counts={"completion_tokens": number + 1} if running else None)
        stream.feed(b": keep-alive\n\n", made_at(number))
    end = made_at(LAST) + late + 1e-5
    send(end, {}, "length")
    if usage is not None:
        stream.feed(delta(usage={"prompt_tokens": 9, "completion_tokens": TOKENS} | dict(usage)), end + 0.5)
    stream.feed(DONE, end + 0.5)
    stream.finish()
    result, timing = Request(), Timing(stream.answer, 0.0, TOKENS)
    timing.set_times(result)
    timing.set_tokens(result)
    if count and timing.wants_tokenizer:
        timing.set_tokens(result, asyncio.run(tokenize(stream.answer, count)))
    return result


def assert_true_figures(result, wait=0.1):
    assert (result.output_tokens, result.itl_withheld) == (TOKENS, None)
    assert (result.itl_ms, result.latency_ms) == pytest.approx((20, wait * 1000 + 980), rel=1e-3)


# A tokenizer or running usage must give the same figures for these, and neither is needed.
DELIVERIES = {
    "a token a chunk": (each(), {}),
    "a first bundle": (each(0, 20, 20) + each(20), {}),
    "even bundles": (each(size=5), {}),
    "two bundles": (each(size=25), {}),
    "one token and then the rest": (each(0, 1) + each(1, size=49), {}),
    "speculative decoding": (each(0, 1) + each(1, 13, 4) + each(13, 20) + each(20, size=3), {}),
    "a blank tail": (each(0, 10) + blank(10, 50), {}),
    "a blank start": (blank(0, 40) + each(40), {}),
    "a blank start that repeats the role": (blank(0, 40, role="assistant") + each(40), {}),
    "a blank middle": (each(0, 5) + blank(5, 45) + each(45), {}),
    "an unsent tail": (each(0, 10), {}),
    "an unsent middle": (each(0, 5) + each(45), {}),
    "an unsent last token": (each(0, 49), {}),
    "an unsent tail with keep-alives": (each(0, 10) + blank(20, 21) + blank(35, 36), {}),
    "an unsent opening tag": (each(2), {}),
    "hidden reasoning": (each(40), reasoning(40)),
    "hidden reasoning as SGLang counts it": (each(40), {"reasoning_tokens": 40}),
    "hidden reasoning as blank chunks": (blank(0, 40) + each(40), reasoning(40)),
    "hidden reasoning and then bundles": (each(20, size=3), reasoning(20)),
    "hidden reasoning and an unsent tail": (each(20, 30), reasoning(20)),
    "reasoning left out of the completion": (each(10), reasoning(10) | {"completion_tokens": 40, "total_tokens": 59}),
    "reasoning streamed and counted": (each(0, 40, field="reasoning_content") + each(40), reasoning(40)),
    "reasoning in bundles and counted": (each(0, 40, 4, field="reasoning") + each(40, size=4), reasoning(40)),
    "reasoning streamed as content": (each(), reasoning(40)),
    "a summary of the reasoning": (each(36, 40, field="reasoning") + each(40), reasoning(40)),
    "details that make no sense": (each(), {"completion_tokens_details": [], "reasoning_tokens": "many"}),
    "a streamed tool call": ([(0, call(name="f"))] + [(n, call(arguments=" a")) for n in range(1, 50)], {}),
    "text and then a whole tool call": ([*each(0, 10), (LAST, call(name="f", arguments=" a" * 39))], {}),
    "content in parts": ([(n, {"content": [{"type": "text", "text": " a" * 5}]}) for n in range(4, 50, 5)], {}),
}


@pytest.mark.parametrize("wait", [0.1, 5])
@pytest.mark.parametrize(
    "help_", [{}, {"running": True}, {"count": count_words}], ids=["alone", "running", "tokenizer"]
)
@pytest.mark.parametrize("name", DELIVERIES)
def test_the_figures_do_not_depend_on_the_delivery(name, help_, wait):
    assert_true_figures(measure(*DELIVERIES[name], wait=wait, **help_), wait)


@pytest.mark.parametrize(
    "name", ["a token a chunk", "a first bundle", "a blank tail", "a blank start", "an unsent tail"]
)
def test_the_completions_api(name):
    assert_true_figures(measure(*DELIVERIES[name], api="completions"))


def test_ttft_waits_for_text():
    assert measure(blank(0, 40) + each(40)).ttft_ms == 900
    hidden = measure(each(40), reasoning(40))
    assert (hidden.ttft_ms, hidden.hidden_tokens, hidden.timed_tokens) == (900, 40, 9)


def test_reasoning_that_is_hidden_in_the_middle():
    assert_true_figures(measure(each(0, 5) + each(45), reasoning(40)))
    assert_true_figures(measure(each(0, 5) + each(45), reasoning(40), running=True))


def test_hidden_tokens_with_no_details_need_a_tokenizer_or_running_usage():
    """Ten chunks could as well hold five tokens each, after a long wait in a queue."""
    alone = measure(each(40))
    assert (alone.itl_ms, alone.itl_withheld, alone.output_tokens) == (None, "unplaced", TOKENS)
    assert alone.latency_ms == pytest.approx(1080, rel=1e-3)
    assert_true_figures(measure(each(40), count=count_words))
    assert_true_figures(measure(each(40), running=True))


def test_tokens_hidden_both_before_and_after_the_text_need_running_usage():
    assert measure(each(20, 30), count=count_words).itl_withheld == "unplaced"
    assert_true_figures(measure(each(20, 30), running=True))


def test_bundles_whose_text_does_not_show_them():
    assert_true_figures(measure([(number, {"content": "x"}) for number in range(4, 50, 5)]))


def test_characters_that_take_several_tokens():
    assert_true_figures(measure(each(0, 2) + [(n, {"content": "𝄞"}) for n in range(5, 50, 4)], wait=5), wait=5)
    assert_true_figures(measure([(n, {"content": "é"}) for n in range(1, 50, 2)]))


def test_a_first_bundle_with_no_spaces():
    assert_true_figures(measure(each(0, 20, 20, word="你好") + each(20, word="你好")))


@pytest.mark.parametrize("spacing", [0, 0.00005])
def test_chunks_that_a_proxy_held_back_and_sent_together(spacing):
    def held_until(token):
        return lambda number: 0.1 + max(number * GAP, token * GAP - (token - number) * spacing)

    assert_true_figures(measure(each(), made_at=held_until(19)))
    assert measure(each(), made_at=held_until(LAST)).itl_withheld == "at_once"


@pytest.mark.parametrize("help_", [{}, {"running": True}, {"count": count_words}])
@pytest.mark.parametrize("fields", [{"content": " word" * 50}, {"content": "x"}, call(name="f", arguments="{}")])
def test_everything_in_one_chunk(fields, help_):
    result = measure([(LAST, fields)], **help_)
    assert (result.itl_ms, result.itl_withheld, result.output_tokens) == (None, "at_once", TOKENS)
    assert result.latency_ms == pytest.approx(1080, rel=1e-3)


@pytest.mark.parametrize("chunks", [each(), each(size=5), each(0, 10) + blank(10, 50)])
def test_a_late_finish_is_not_timed_once_every_token_has_come(chunks):
    assert_true_figures(measure(chunks, late=0.3))


def test_keep_alives_are_not_tokens_and_do_not_hide_a_stall():
    def stalling(number):
        return 0.1 + number * GAP + min(max(number - 24, 0), 1)

    alive = [(number, {}) for number in (-3, -1, 24.3, 24.6, 55)]
    result = measure(sorted(each() + alive, key=lambda chunk: chunk[0]), made_at=stalling, late=0.3)
    assert (result.ttft_ms, result.latency_ms, result.longest_gap_ms) == pytest.approx((100, 2080, 1020))
    assert result.itl_ms == pytest.approx(1980 / 49)


@pytest.mark.parametrize("constant", [0, TOKENS])
def test_usage_on_every_chunk_that_does_not_run(constant):
    """Ollama's completions carry a usage of zeros until the last."""
    stream = Stream()
    for number in range(TOKENS):
        stream.feed(delta(content=" a", usage={"completion_tokens": constant}), 0.1 + number * GAP)
    stream.feed(delta("length", usage={"completion_tokens": TOKENS}), 1.08)
    result = Request()
    Timing(stream.answer, 0.0, TOKENS).set_tokens(result)
    assert result.itl_ms == pytest.approx(20)


def test_an_answer_with_tokens_and_no_text_keeps_what_can_be_known():
    blanks, hidden = measure(blank(0, 50)), measure([], reasoning(50))
    assert_true_figures(blanks)
    assert (blanks.ttft_ms, hidden.ttft_ms, hidden.itl_withheld, hidden.output_tokens) == (None, None, "no_text", 50)
    assert hidden.latency_ms == pytest.approx(1080, rel=1e-3)


@pytest.mark.parametrize("count", [None, count_words])
@pytest.mark.parametrize("name", ["a token a chunk", "a blank tail", "a blank start", "a blank middle"])
def test_with_no_usage_blank_chunks_are_tokens(name, count):
    assert_true_figures(measure(DELIVERIES[name][0], None, count=count))


def test_with_no_usage_only_what_was_seen_is_counted():
    unsent = measure(each(0, 10), None)
    assert (unsent.output_tokens, unsent.itl_ms, unsent.latency_ms) == pytest.approx((10, 20, 1080), rel=1e-3)
    assert measure(each(size=5), None).itl_withheld == "uncounted"
    assert_true_figures(measure(each(size=5), None, count=count_words))
    assert_true_figures(measure(each(0, 20, 20) + each(20), None, count=count_words))


@pytest.mark.parametrize("seed", range(30))
def test_an_uneven_stream_of_one_token_a_chunk_has_the_plain_definition(seed):
    chance = random.Random(seed)
    times = [chance.uniform(0.01, 10)]
    for _ in range(LAST):
        times.append(times[-1] + chance.uniform(0.004, 0.05) + (chance.random() < 0.05))
    chunks = [(n, {"content": chance.choice(["ing", " the", "\n\n", " é", "7", '": "'])}) for n in range(TOKENS)]
    result = measure(chunks, made_at=times.__getitem__)
    assert result.itl_ms == pytest.approx((times[-1] - times[0]) * 1000 / LAST)


TEXTS = st.sampled_from(["", " ", "x", " a b c d", "你好", "\v", None, [{}], 7])
FIELDS = st.dictionaries(st.sampled_from(["content", "reasoning", "tool_calls", "role"]), TEXTS, max_size=2)
USAGES = st.fixed_dictionaries(
    {"completion_tokens": st.integers(0, 60), "reasoning_tokens": st.integers(0, 60) | st.none()}
)


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.tuples(st.integers(0, LAST), FIELDS), max_size=12), st.none() | USAGES, st.booleans(), st.booleans())
def test_any_stream_gives_figures_that_agree_with_each_other(chunks, usage, running, tokenizer):
    try:
        result = measure(sorted(chunks, key=lambda c: c[0]), usage, running=running, count=tokenizer and count_words)
    except RequestError as error:
        result = Request(error=error.kind)
    assert result.error in (None, "empty")
    assert (result.ttft_ms or 0) <= (result.latency_ms or 0) < 1081
    if result.itl_ms is not None:
        assert 0 < result.timed_tokens < result.output_tokens
        assert 0 < result.itl_ms * result.timed_tokens <= result.latency_ms - (result.ttft_ms or 0) + 0.001
    elif not result.error:
        assert result.itl_withheld or result.output_tokens == 1
