"""Learning how long a text is in the model's tokens: from the server's tokenizer, else its own, else from `usage`."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from benchfleet.endpoint.plan import Plan
from benchfleet.endpoint.protocol.connection import RequestError
from benchfleet.endpoint.protocol.server import Server
from benchfleet.endpoint.protocol.tokenizer_files import NoTokenizerError, load_tokenizer
from benchfleet.endpoint.workload.prompts import Count, Prompts, Vocabulary, measure_vocabulary
from benchfleet_proto.errors import InputError

SHORT_PROBE_WORDS = 8
MIDDLE_PROBE_WORDS = 40
MAX_PROBE_TOKENS = 2000

_CHOICES = "tokenizer.json, its folder, a model's name on the hub, `server` or `usage`"


@dataclass(frozen=True)
class Sizing:
    source: str  # the tokenizer's name, or server, usage or none
    vocabulary: Vocabulary
    count: Count | None = None

    def __str__(self) -> str:
        return {
            "server": "prompt lengths come from the server's tokenizer",
            "usage": f"prompt lengths are calibrated from usage: {self.vocabulary.tokens_per_word:.3g} tokens a word",
            "none": "prompt lengths assume a token a word, as there is no tokenizer and no usage; give --tokenizer",
        }.get(self.source, f"prompt lengths come from the model's tokenizer, {self.source}")


async def find_sizing(plan: Plan, server: Server, note: Callable[[str], None]) -> Sizing:
    """Find a way to count tokens. The server comes first, as asking the hub may reveal a private model's name."""
    if plan.tokenizer in (None, "server") and (sizing := await _from_server(plan, server)):
        return sizing
    if plan.tokenizer == "server":
        raise InputError("--tokenizer server: the server has no working /tokenize; leave the flag out")
    if plan.tokenizer != "usage":
        # A name with no slash is the server's own alias, which the hub cannot know.
        guesses = [name for name in dict.fromkeys([server.model_root, server.model]) if name and "/" in name]
        for name in [plan.tokenizer] if plan.tokenizer else guesses:
            try:
                count = await load_tokenizer(name)
            except NoTokenizerError as error:
                if plan.tokenizer:
                    raise InputError(f"--tokenizer {name}: {error}\ngive a {_CHOICES}") from None
                note(f"no tokenizer for {name}: {error}")
            else:
                return Sizing(name, await measure_vocabulary(count), count)
    return await _from_usage(plan, server)


class _Tokens(msgspec.Struct):
    tokens: list[msgspec.Raw] | None = None
    count: int | None = None


async def _from_server(plan: Plan, server: Server) -> Sizing | None:
    def counter(field: str, others: dict[str, object]) -> Count:
        async def count(text: str) -> int:
            answer = await server.ask(plan.address.base.removesuffix("/v1") + "/tokenize", {field: text, **others})
            with contextlib.suppress(ValueError, RecursionError):
                found = msgspec.json.decode(answer.body, type=_Tokens)
                # llama-server answers the other dialect with 200 and no tokens.
                if answer.status == 200 and (tokens := found.count or len(found.tokens or ())):
                    return tokens
            raise RequestError("protocol", "/tokenize gave no tokens")

        return count

    vllm = counter("prompt", {"model": server.model, "add_special_tokens": False})
    for count in (vllm, counter("content", {"model": server.model})):
        with contextlib.suppress(RequestError):
            return Sizing("server", await measure_vocabulary(count), count)
    return None


async def _from_usage(plan: Plan, server: Server) -> Sizing:
    """Estimate tokens a word from the usage of a short and a longer prompt, so that the chat template cancels."""
    prompts = Prompts(Vocabulary(), f"calibration {plan.seed}")
    short = (await server.probe(prompts.make(SHORT_PROBE_WORDS))).input_tokens

    async def slope(words: int) -> float | None:
        longer = short and (await server.probe(prompts.make(words))).input_tokens
        return (longer - short) / (words - SHORT_PROBE_WORDS) if short and longer and longer > short else None

    rough = await slope(MIDDLE_PROBE_WORDS)
    if rough is None:
        return Sizing("none", Vocabulary())
    # Half of the asked length, so that a prompt that is too long fails as a request and not as a probe.
    words = round(min(plan.isl / 2, MAX_PROBE_TOKENS) / max(rough, 0.5))
    finer = await slope(words) if words > MIDDLE_PROBE_WORDS else None
    return Sizing("usage", Vocabulary(tokens_per_word=max(finer or rough, 0.1)))
