"""How many tokens an answer's text holds: by a tokenizer, or else between what its words and its pieces allow."""

import re
from typing import NamedTuple

from benchfleet.endpoint.protocol.answer import CHUNK_END, Answer
from benchfleet.endpoint.workload.prompts import Count

RECOUNT_DRIFT = 1.05  # a model may spell a text in more tokens than its tokenizer would
MOST_TOKENS_A_PIECE = 1.5
MOST_TOKENS_A_FURTHER_PIECE = 2.5
MOST_BYTES_A_TOKEN = 8  # on average

# Tokenizers split a text at about these places, and then split the rarer pieces further.
_PIECE = re.compile(rb"[!-/:-@\[-`{-~]?[A-Za-z]{1,12}|[0-9]{1,3}|[^\sA-Za-z0-9]{1,12}|\n+ *|[ \t]+(?=\s)")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class TextTokens(NamedTuple):
    first: int  # in the first chunk
    least: int  # in the whole text
    most: float
    by_tokenizer: bool = False


async def tokenize(answer: Answer, count: Count) -> TextTokens:
    async def count_text(text: bytes | bytearray, chunks: int) -> int:
        # A server's tokenizer may refuse a text that has no tokens.
        return await count(text.decode().replace(CHUNK_END, "")) if text.strip() else chunks

    chunks = len(answer.text_times)
    first = max(await count_text(answer.first_text, 1), 1)
    whole = max(await count_text(answer.text, chunks), first)
    return TextTokens(first, whole, whole * RECOUNT_DRIFT if whole > chunks else chunks, by_tokenizer=True)


def estimate(answer: Answer, tokens: int) -> TextTokens:
    """Bound the text's tokens with no tokenizer. `tokens` is how many the server says that it may hold."""
    text, first_text, chunks = answer.text, answer.first_text, len(answer.text_times)
    if tokens <= chunks:
        return TextTokens(1, tokens, tokens)
    least = fewest_tokens(text, chunks)
    most = least if least >= tokens else _most_tokens(text, chunks)
    # The tokens beyond one a chunk go to the first chunk and to the others by how much each looks like a bundle.
    others = text[len(first_text) :]
    in_first, in_others = _size(first_text, 1) - 1, _size(others, chunks - 1) - (chunks - 1)
    if not (in_first or in_others):
        in_first, in_others = _held_back(first_text), _held_back(others)
    first = 1 + round((min(tokens, most) - chunks) * in_first / max(in_first + in_others, 1))
    first = min(first, int(_most_tokens(first_text, 1)))
    return TextTokens(first, max(least, first + chunks - 1), most)


def fewest_tokens(text: bytes | bytearray, chunks: int) -> int:
    """A lower bound on the text's tokens, since no token spans two chunks or two words."""
    return max(chunks, len(text.split()))


def _size(text: bytes | bytearray, chunks: int) -> int:
    """Like `fewest_tokens`, but it also grows with a text that has no spaces."""
    return max(fewest_tokens(text, chunks), len(text) // MOST_BYTES_A_TOKEN)


def _most_tokens(text: bytes | bytearray, chunks: int) -> float:
    pieces = len(_PIECE.findall(text))
    # Chunks of one piece each are taken for one token each. Every further piece is a sign of bundles.
    in_bundles = min(chunks + (pieces - chunks) * MOST_TOKENS_A_FURTHER_PIECE, pieces * MOST_TOKENS_A_PIECE)
    return max(chunks, in_bundles) + _held_back(text)


def _held_back(text: bytes | bytearray) -> int:
    """How many extra tokens multi-byte characters may hide: servers hold bytes back until a character is whole."""
    return len(text) - len(text.translate(None, _CONTINUATION_BYTES))
