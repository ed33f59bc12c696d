"""Works out a request's figures from the chunks of its answer.

A chunk is not always a token: servers bundle tokens, send special ones as blank chunks, and keep reasoning to
themselves. Inter-token latency is a span of time over the tokens made in that span, so the work here is to find when
the last token was made, and how many had been made by the first text.
"""

import bisect
import operator
import statistics
from collections.abc import Sequence
from functools import cached_property

from benchfleet.endpoint.protocol.answer import Answer
from benchfleet.endpoint.protocol.text_tokens import MOST_TOKENS_A_PIECE, TextTokens, estimate, fewest_tokens
from benchfleet.endpoint.records import Request, Withheld

# Chunks came together with the first if they follow it within both of these.
BURST_SECONDS = 0.003
BURST_SHARE_OF_A_GAP = 0.25
# An answer was held back and then sent whole if it is under both of these.
FLUSH_SECONDS_A_TOKEN = 0.001
FLUSH_SHARE_OF_TTFT = 0.02
# So few unseen tokens, such as the tags around reasoning, are never a reason to withhold a figure.
FEW_TOKENS = 4
FEW_SHARE = 0.1
NEARLY_ALL = 0.75  # leaves room for a pace that varies


class Timing:
    """The figures of one answer that ended well. `asked_tokens` is the request's `max_tokens`."""

    def __init__(self, answer: Answer, started_at: float, asked_tokens: int) -> None:
        self.answer = answer
        self.wants_tokenizer = False
        self._started_at, self._asked_tokens = started_at, asked_tokens
        self._tokens = answer.usage.generated
        self._chunks = len(answer.text_times)

    def set_times(self, result: Request) -> None:
        times = self._times
        result.end_s = self._ended_at
        result.latency_ms = milliseconds(self._ended_at - self._started_at)
        result.ttft_ms = milliseconds(self._ttft) if self._chunks else None
        result.longest_gap_ms = milliseconds(max(_gaps(times))) if len(times) > 1 else None

    def set_tokens(self, result: Request, tokenized: TextTokens | None = None) -> None:
        """Fill in the token counts and ITL. If this sets `wants_tokenizer`, call it again with `tokenized`."""
        if self._tokens:
            result.output_tokens, result.counted_by = self._tokens, "usage"
            timed = self._by_usage(tokenized)
        else:
            result.counted_by = "tokenizer" if tokenized else "chunks"
            result.output_tokens, timed = self._without_usage(tokenized)
        result.hidden_tokens = self._hidden_reasoning
        result.itl_ms = result.timed_tokens = result.itl_withheld = None
        if result.output_tokens == 1 and self._tokens:
            return
        if isinstance(timed, str):
            result.itl_withheld = timed
            return
        seconds, tokens = timed
        flushed = seconds < min(tokens * FLUSH_SECONDS_A_TOKEN, self._ttft * FLUSH_SHARE_OF_TTFT)
        if tokens > 0 and seconds > 0 and not flushed:
            result.itl_ms, result.timed_tokens = round(seconds * 1000 / tokens, 6), tokens
        elif self._asked_tokens > 1:
            result.itl_withheld = "at_once"

    @cached_property
    def _fewest_in_text(self) -> int:
        if self._chunks >= (self._tokens or self._asked_tokens):
            return self._chunks
        return fewest_tokens(self.answer.text, self._chunks)

    @cached_property
    def _hidden_reasoning(self) -> int:
        """The reasoning tokens that usage counts and no chunk showed, whether as reasoning or as content."""
        reasoning = self.answer.usage.reasoning
        if self.answer.reasoning_chunks or self._tokens - reasoning < self._fewest_in_text * (1 - FEW_SHARE):
            return 0
        return max(min(reasoning, self._tokens - self._chunks), 0)

    @cached_property
    def _beyond_text(self) -> int:
        """The most tokens that the text and the hidden reasoning leave unexplained."""
        return max((self._tokens or self._asked_tokens) - self._hidden_reasoning - self._fewest_in_text, 0)

    @cached_property
    def _times(self) -> Sequence[float]:
        """When tokens came, from the first text on. Blank chunks are keep-alives if no token is left for them."""
        answer = self.answer
        if not self._chunks:
            return answer.early_blank_times
        if answer.later_blank_times and self._beyond_text:
            return sorted(answer.text_times + answer.later_blank_times)
        return answer.text_times

    @cached_property
    def _ttft(self) -> float:
        return (self._times[0] if self._times else self.answer.finished_at) - self._started_at

    @cached_property
    def _ended_at(self) -> float:
        """When the answer ended: at its last chunk, or at the finish reason if unsent tokens may have followed."""
        answer = self.answer
        if not self._chunks:
            return answer.finished_at
        if self._tokens:
            may_go_on = answer.usage_before_finish.generated < self._tokens
        else:
            may_go_on = answer.finish_reason == "length"
        if may_go_on and self._beyond_text > len(answer.later_blank_times):
            return max(self._times[-1], answer.finished_at)
        return self._times[-1]

    def _by_usage(self, tokenized: TextTokens | None) -> tuple[float, int] | Withheld:
        """The seconds that are timed, and the tokens made in them."""
        answer, times = self.answer, self._times
        if not self._chunks:
            if len(times) < self._tokens * (1 - FEW_SHARE):
                return "no_text"
            return self._after_burst(times[-1], min(len(times), self._tokens) - 1, len(times) - 1)
        # A running count must include the reasoning so far, and leave tokens for the later chunks: some servers only
        # repeat one count on every chunk.
        counted, hidden = answer.usage_at_first_text.generated, self._hidden_reasoning
        if counted > hidden and (later := self._tokens - counted) >= (self._chunks - 1) * NEARLY_ALL:
            return self._after_burst(self._ended_at, later, later)
        text = tokenized or estimate(answer, self._tokens - hidden)
        self.wants_tokenizer = self._beyond_text > len(answer.later_blank_times) + 1
        later_or_none = self._tokens_after_first_chunk(text)
        if later_or_none is not None:
            in_chunks = text.most - text.first + len(times) - self._chunks
            return self._after_burst(self._ended_at, later_or_none, min(later_or_none, in_chunks))
        return self._after_reasoning() or "unplaced"

    def _tokens_after_first_chunk(self, text: TextTokens) -> int | None:
        answer, hidden = self.answer, self._hidden_reasoning
        shown = max(text.least, text.first + self._chunks - 1)
        blanks = _clamp(self._tokens - hidden - shown, len(answer.later_blank_times))
        before = max(hidden, _clamp(self._tokens - shown - blanks, len(answer.early_blank_times)))
        later = self._tokens - before - text.first
        seen = shown - text.first + blanks
        if self._tokens - before - blanks > text.most:
            early = self._made_before_text(later - seen, seen, text)
            return None if early is None else later - early
        if hidden and later > 0 and (pace := self._pace(later)) and not self._fit_before_text(hidden, pace):
            # A model may also reason in the middle of its answer.
            return later + hidden if self._room_in_pauses(later, pace) >= hidden * NEARLY_ALL else later
        return later

    def _made_before_text(self, unseen: int, seen: int, text: TextTokens) -> int | None:
        """How many of the tokens that nothing explains were made before the first text, or None if that is unknown.

        Making a token takes time. So they lie in the stream's pauses, or in the wait for the first text, or else the
        chunks hold more tokens than their text suggests. `seen` tokens are known to follow the first chunk.
        """
        seconds = self._ended_at - self._times[0]
        if len(self._times) == 1:
            if self._ttft <= (self._ttft + seconds) * (1 - NEARLY_ALL):
                return 0
            return unseen if seconds < self._ttft * FLUSH_SHARE_OF_TTFT else None
        pace = self._pace(seen)
        early = _clamp(round(unseen - self._room_in_pauses(seen, pace)), unseen) if pace else 0
        if early <= unseen * (1 - NEARLY_ALL):
            return 0
        if not self._fit_before_text(early, pace):
            in_first = 0 if text.by_tokenizer else round(unseen * text.first / (seen + text.first))
            return in_first if self._fit_before_text(in_first, seconds / (seen + unseen - in_first)) else 0
        if early <= max(FEW_TOKENS, self._tokens * FEW_SHARE):
            return early
        return unseen if text.by_tokenizer and early >= unseen * NEARLY_ALL else None

    def _pace(self, seen: int) -> float:
        """The seconds that a token takes while the stream does not pause."""
        gaps = _gaps(self._times)
        return statistics.median(gaps) * len(gaps) / max(seen, 1) if gaps else 0.0

    def _room_in_pauses(self, seen: int, pace: float) -> float:
        return (self._ended_at - self._times[0]) / pace - seen

    def _fit_before_text(self, tokens: int, pace: float) -> bool:
        return tokens * pace * NEARLY_ALL <= self._ttft

    def _after_reasoning(self) -> tuple[float, int] | None:
        """Time only what follows the reasoning, for a server that counts all of that but streams a summary."""
        answer = self.answer
        times, tokens = answer.text_times[answer.reasoning_chunks :], self._tokens - answer.usage.reasoning
        if answer.reasoning_chunks and answer.usage.reasoning and 1 < len(times) <= tokens:
            return self._ended_at - times[0], tokens - round(tokens / len(times))
        return None

    def _without_usage(self, tokenized: TextTokens | None) -> tuple[int, tuple[float, int] | Withheld]:
        """Count the tokens that were seen, and time them to the last chunk. Blank chunks count up to `max_tokens`."""
        answer = self.answer
        self.wants_tokenizer = True
        first, in_text = (tokenized.first, tokenized.least) if tokenized else (1, self._chunks)
        blanks = min(len(self._times) - self._chunks, _clamp(self._asked_tokens - in_text, self._beyond_text))
        early = _clamp(self._asked_tokens - max(in_text, self._fewest_in_text) - blanks, len(answer.early_blank_times))
        tokens, later = early + in_text + blanks, in_text - first + blanks
        later_words = self._fewest_in_text - fewest_tokens(answer.first_text, 1)
        if not tokenized and later_words > (self._chunks - 1) * MOST_TOKENS_A_PIECE:
            return tokens, "uncounted"
        return tokens, self._after_burst(self._times[-1], later, later)

    def _after_burst(self, ended_at: float, tokens: int, in_chunks: float) -> tuple[float, int]:
        """Leave out the chunks that came together with the first, as their tokens were made before it too.

        `tokens` were made after the first chunk's, and the later chunks hold `in_chunks` of them.
        """
        times = self._times
        window = min(BURST_SECONDS, (ended_at - times[0]) / len(times) * BURST_SHARE_OF_A_GAP)
        together = bisect.bisect_right(times, times[0] + window) - 1
        return ended_at - times[together], tokens - round(in_chunks * together / max(len(times) - 1, 1))


def milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 4)


def _gaps(times: Sequence[float]) -> list[float]:
    return list(map(operator.sub, times[1:], times))


def _clamp(count: int, most: int) -> int:
    return max(0, min(count, most))
