"""Prompts of a known length in tokens, of which no two start alike."""

import asyncio
import hashlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

import numpy

from benchfleet.endpoint.workload.words import WORDS

Count = Callable[[str], Awaitable[int]]

FEWEST_WORDS = 64  # of one token each. With fewer, lengths follow from an average instead
SAMPLE_WORDS = 2000
COUNTS_AT_ONCE = 4
SERIAL_WORDS = 4  # enough to tell 16 million prompts apart


@dataclass(frozen=True)
class Vocabulary:
    words: Sequence[str] = WORDS
    openers: Sequence[str] = WORDS  # a prompt's first word has no space before it, and so is another token
    tokens_per_word: float = 1.0


class _Speller:
    """Turns every two random bytes into a space and a word, several times as fast as `random.choices` and `join`."""

    def __init__(self, words: Sequence[str]) -> None:
        self._padded = numpy.array([f" {word}".encode() for word in words], dtype="S8")

    def spell(self, noise: bytes) -> str:
        chosen = self._padded.take(numpy.frombuffer(noise, "<u2") % len(self._padded))
        return str(chosen.tobytes().translate(None, b"\0"), "ascii")


class Prompts:
    """Makes prompts. `seed` decides their lengths and words, and `opening_seed`, if given, their first words."""

    def __init__(self, vocabulary: Vocabulary, seed: int | str, opening_seed: int | None = None) -> None:
        self._random = random.Random(seed)
        self._seeds, self._tokens_per_word = (seed, opening_seed), vocabulary.tokens_per_word
        self._words, self._first_words = _Speller(vocabulary.words), _Speller(vocabulary.openers)
        opening = random.Random(f"opening {seed}" if opening_seed is None else opening_seed)
        self._openers = opening.sample(vocabulary.openers, len(vocabulary.openers))
        self._digits = opening.sample(vocabulary.words, len(vocabulary.words))
        self._serial = 0

    def length(self, mean: int, deviation: float) -> int:
        return max(1, round(self._random.gauss(mean, deviation)))

    def make(self, tokens: int) -> str:
        """Make a prompt. It starts with a serial number spelled in words, so that no cache holds its prefix."""
        length = self._in_words(tokens)
        rest, digit = divmod(self._serial, len(self._openers))
        self._serial += 1
        words = [self._openers[digit]]
        for _ in range(SERIAL_WORDS - 1):
            rest, higher = divmod(rest, len(self._digits))
            digit += higher + 1
            words.append(self._digits[digit % len(self._digits)])
        return " ".join(words[:length]) + self._words.spell(self._random.randbytes(2 * max(0, length - SERIAL_WORDS)))

    def go_on(self, tokens: int) -> str:
        """Make more words for a prompt that has its start."""
        return self._words.spell(self._random.randbytes(2 * self._in_words(tokens)))[1:]

    def block(self, name: str, tokens: int) -> str:
        """Make the words that a name stands for in this run. A shorter block is the start of a longer one."""
        length = self._in_words(tokens)
        rest, opening = (hashlib.shake_128(f"{seed} {name}".encode(errors="replace")) for seed in self._seeds)
        first = self._first_words.spell(opening.digest(2 * min(length, SERIAL_WORDS)))
        return first[1:] + self._words.spell(rest.digest(2 * max(0, length - SERIAL_WORDS)))

    def _in_words(self, tokens: int) -> int:
        return max(1, round(tokens / self._tokens_per_word))


async def measure_vocabulary(count: Count) -> Vocabulary:
    """Keep the words that are one token each. Then a prompt's length is exact, and costs nothing to know."""
    alone = await count("the")
    vocabulary, added = Vocabulary(), 0
    if await count("the the") - alone == 1:
        added = alone - 1  # such as a start-of-text token
        words = await _single_tokens(WORDS, count, alone)
        openers: list[str] = []
        for start in range(0, len(words), COUNTS_AT_ONCE):
            batch = words[start : start + COUNTS_AT_ONCE]
            counts = await asyncio.gather(*map(count, batch))
            openers += [word for word, tokens in zip(batch, counts, strict=True) if tokens == alone]
        if len(words) >= FEWEST_WORDS:
            vocabulary = Vocabulary(words, openers if len(openers) >= FEWEST_WORDS else words)
    tokens = await count(Prompts(vocabulary, 0).make(SAMPLE_WORDS)) - added
    return replace(vocabulary, tokens_per_word=max(tokens, 1) / SAMPLE_WORDS)


async def _single_tokens(words: Sequence[str], count: Count, alone: int) -> list[str]:
    if await count(" ".join(["the", *words])) - alone == len(words):
        return list(words)
    if len(words) == 1:
        return []
    half = len(words) // 2
    return await _single_tokens(words[:half], count, alone) + await _single_tokens(words[half:], count, alone)
