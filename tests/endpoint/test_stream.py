import json

import pytest

from benchfleet.endpoint.connection import RequestError
from benchfleet.endpoint.records import Request
from benchfleet.endpoint.server import set_output_tokens
from benchfleet.endpoint.stream import Stream


def event(value):
    return f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish}]})


def read(*parts):
    """Part N comes at time N."""
    stream = Stream(keep_text=True)
    for now, part in enumerate(parts, start=1):
        stream.feed(part, now)
    stream.finish()
    return stream


USAGE = event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 12}})
DONE = b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    "first",
    [{"content": "a"}, {"reasoning_content": "a"}, {"reasoning": "a", "content": None}, {"tool_calls": [{"id": "1"}]}],
)
def test_only_chunks_with_text_are_timed(first):
    roles = delta(role="assistant", content=""), delta(role="assistant", content=None)
    stream = read(
        *roles, delta(**first), delta(content="b"), b": ping\n\n", delta(content="c"), delta("stop"), USAGE, DONE
    )
    assert (stream.first_at, stream.last_at, stream.chunks, stream.longest_gap) == (3, 6, 3, 2)
    assert stream.usage.completion_tokens == 12


def test_usage_on_the_finish_chunk_of_completions():
    stream = read(event({"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 3}}))
    assert (stream.chunks, stream.usage.completion_tokens) == (1, 3)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_any_split_of_the_bytes_reads_the_same(ending):
    on_two_lines = b'event: message\ndata:{"choices":\ndata: [{"delta": {"content": "!"}}]}\n\n'
    half_a_character = b'data: {"choices": [{"delta": {"content": "\xe2\x82"}}]}\n\n'
    whole = b"\xef\xbb\xbf" + delta(content="é\u2028") + on_two_lines + half_a_character + USAGE + b"data: [DONE]"
    whole = whole.replace(b"\n", ending)
    for cut in range(len(whole)):
        stream = read(whole[:cut], whole[cut:])
        assert (stream.text, stream.usage.completion_tokens) == (["é\u2028", "!", "\ufffd"], 12)


@pytest.mark.parametrize(
    ("body", "kind", "detail"),
    [
        (delta(content="a"), "cut_off", "neither a finish reason"),
        (delta(content="a") + b'data: {"cho', "cut_off", "inside an event"),
        (delta(content="a") + event({"error": {"message": "no memory"}}) + DONE, "stream_error", "no memory"),
        (event({"object": "error", "message": "too long"}), "stream_error", "too long"),
        (b'error: {"message": "no slot"}\n\n', "stream_error", "no slot"),
        (b"event: error\ndata: it broke\n\n", "stream_error", "it broke"),
        (delta("abort", content="a") + DONE, "stream_error", "abort"),
        (delta(role="assistant") + delta("stop") + DONE, "empty", "no text"),
        (b'{"choices": [{"message": {"content": "a"}}]}', "protocol", "not a stream"),
        (b"data: nonsense\n\n" + DONE, "protocol", "nonsense"),
        (event({"usage": {"completion_tokens": -1}}), "protocol", "impossible"),
        pytest.param(b"data: " + b"a" * 5_000_000, "protocol", "over 4 MiB", id="endless"),
    ],
)
def test_a_bad_stream_is_a_failure_of_a_named_kind(body, kind, detail):
    with pytest.raises(RequestError, match=detail) as raised:
        read(body)
    assert raised.value.kind == kind


@pytest.mark.parametrize(("tokens", "chunks", "itl"), [(12, 4, 10), (1, 1, None), (12, 1, None)])
def test_inter_token_latency_divides_by_tokens_and_not_chunks(tokens, chunks, itl):
    request = Request(chunks=chunks, ttft_ms=50, latency_ms=160)
    set_output_tokens(request, tokens, "usage")
    assert request.itl_ms == itl
