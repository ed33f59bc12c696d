"""What a stream delivered: when its chunks came, their text, and the server's own counts."""

from typing import Any

import msgspec

# Follows each chunk's text. It is white space, so that a word ends with its chunk, and of a kind that no model writes.
CHUNK_END = "\v"
BYTES_A_TIME = 32  # a float, and its place in a list


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None
    # These take any value, so that an odd one costs the detail and not the request.
    total_tokens: Any = None
    completion_tokens_details: Any = None
    reasoning_tokens: Any = None  # where SGLang puts them

    @property
    def reasoning(self) -> int:
        details = self.completion_tokens_details
        count = (details.get("reasoning_tokens") if isinstance(details, dict) else None) or self.reasoning_tokens
        return max(count, 0) if isinstance(count, int) else 0

    @property
    def generated(self) -> int:
        """How many tokens were made, or 0 if unknown. Some APIs leave reasoning out of `completion_tokens`."""
        completion, reasoning = self.completion_tokens or 0, self.reasoning
        apart = reasoning > completion or self.total_tokens == (self.prompt_tokens or 0) + completion + reasoning
        return completion + reasoning if apart else completion


class Answer:
    """One streamed answer, timed by `perf_counter`. A blank chunk has no text: a special token, or a keep-alive."""

    def __init__(self) -> None:
        self.text = bytearray()  # with CHUNK_END after each chunk
        self.first_text = b""
        self.text_times: list[float] = []
        self.reasoning_chunks = 0  # of those with text
        self.early_blank_times: list[float] = []  # before the first text
        self.later_blank_times: list[float] = []
        self.finish_reason: str | None = None
        self.finished_at = 0.0
        self.usage = Usage()
        self.usage_at_first_text = Usage()
        self.usage_before_finish = Usage()

    @property
    def content(self) -> str:
        """The text without the reasoning before it, which a client does not send back."""
        return self.text.decode().split(CHUNK_END, self.reasoning_chunks)[-1].replace(CHUNK_END, "")

    @property
    def kept_bytes(self) -> int:
        chunks = len(self.text_times) + len(self.early_blank_times) + len(self.later_blank_times)
        return len(self.text) + chunks * BYTES_A_TIME
