import pytest

from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet.endpoint.protocol.stream import Stream
from tests.endpoint.events import DONE, delta, event


def read(*parts):
    """Part N comes at time N."""
    stream = Stream()
    for now, part in enumerate(parts, start=1):
        stream.feed(part, now)
    stream.finish()
    return stream.answer


USAGE = event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 12}})


@pytest.mark.parametrize(
    "first",
    [{"content": "a"}, {"reasoning_content": "a"}, {"reasoning": "a", "content": None}, {"tool_calls": [{"id": "1"}]}],
)
def test_chunks_with_text_are_kept_apart_from_blank_ones(first):
    opening = delta(role="assistant", content=""), delta(content=None)
    answer = read(*opening, delta(**first), delta(), b": ping\n\n", delta(content="c"), delta("stop"), USAGE, DONE)
    assert [*answer.early_blank_times, *answer.text_times, *answer.later_blank_times] == [2, 3, 6, 4]
    assert (answer.finished_at, answer.usage.completion_tokens) == (7, 12)


def test_usage_on_the_finish_chunk_of_completions():
    answer = read(event({"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": 3}}))
    assert (answer.text, answer.usage.completion_tokens) == (b"a\v", 3)


def test_an_endless_answer_is_given_up(monkeypatch):
    monkeypatch.setattr("benchfleet.endpoint.protocol.stream.MAX_ANSWER_BYTES", 1000)
    with pytest.raises(RequestError, match="the answer is over"):
        Stream().feed(delta() * 2000, 1)


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_any_split_of_the_bytes_reads_the_same(ending):
    on_two_lines = b'event: message\ndata:{"choices":\ndata: [{"delta": {"content": "!"}}]}\n\n'
    half_a_character = b'data: {"choices": [{"delta": {"content": "\xe2\x82"}}]}\n\n'
    whole = b"\xef\xbb\xbf" + delta(content="é\u2028") + on_two_lines + half_a_character + USAGE + b"data: [DONE]"
    whole = whole.replace(b"\n", ending)
    for cut in range(len(whole)):
        answer = read(whole[:cut], whole[cut:])
        assert (answer.text.decode(), answer.usage.completion_tokens) == ("é\u2028\v!\v\ufffd\v", 12)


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
        (delta(role="assistant") + delta("stop") + USAGE + DONE, "empty", "no text"),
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
