import asyncio
import json
import os
import select
import socket
import statistics
import subprocess
import sys

import pytest

from benchfleet.endpoint.workload.prompts import SERIAL_WORDS, Prompts, Vocabulary, measure_vocabulary
from benchfleet.endpoint.workload.words import WORDS

ONE = ("--concurrency", 1, "--requests", 3)


def uneven(text):
    """Long words are two tokens, and some are only when no space stands before them."""
    words = text.split()
    return sum(1 + (len(word) > 4) for word in words) + (text[:1] in ("b", "c", "s"))


@pytest.fixture
def tokenizer_folder(tmp_path):
    """Splits the words that start with s in two, and would cut a text at 8 tokens."""
    pieces = ["[UNK]", "s", *(f"##{word[1:]}" if word[0] == "s" else word for word in WORDS)]
    model = {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 99,
    }
    content = dict.fromkeys(["padding", "normalizer", "post_processor", "decoder"]) | {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 8, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model | {"vocab": {piece: number for number, piece in enumerate(pieces)}},
    }
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "tokenizer.json").write_text(json.dumps(content))
    return tmp_path / "model"


@pytest.mark.parametrize("added", [0, 1])
def test_lengths_are_exact(added):
    async def count(text):
        return uneven(text) + added

    prompts = Prompts(asyncio.run(measure_vocabulary(count)), 1)
    lengths = [1, 2, 3, 4, 5, 100, 5000] * 20
    assert [uneven(prompts.make(length)) for length in lengths] == lengths


def test_prompts_share_no_prefix():
    prompts = Prompts(Vocabulary(), 1)
    made = [tuple(prompts.make(10).split()) for _ in range(20_000)]
    assert len({words[0] for words in made[: len(WORDS)]}) == len(WORDS)
    assert len({words[:2] for words in made}) == len(made)


def test_lengths_spread_as_asked():
    prompts = Prompts(Vocabulary(), 1)
    lengths = [prompts.length(200, 10) for _ in range(5000)]
    assert (statistics.mean(lengths), statistics.stdev(lengths)) == pytest.approx((200, 10), abs=0.5)


@pytest.mark.parametrize("tokenizer", ["server", "usage"])
def test_a_seed_repeats_the_workload_but_no_prefix(bench, server, tokenizer):
    runs = []
    for seed in (["--seed", 5], ["--seed", 5], []):
        server.requests.clear()
        bench("--concurrency", "1", "--requests", 3, "--warmup", 2, "--std", 4, "--tokenizer", tokenizer, *seed)
        runs.append([prompt.split() for prompt in server.prompts])
    first, again, other = ([words[SERIAL_WORDS:] for words in run] for run in runs)
    assert first == again != other
    assert len({tuple(words[:SERIAL_WORDS]) for run in runs for words in run}) == 3 * 5


def test_no_level_or_warm_up_repeats_a_prefix(bench, server):
    bench("--concurrency", "1,2", "--requests", 3, "--warmup", 2, "--seed", 5)
    assert len({prompt.split()[0] for prompt in server.prompts}) == 10


@pytest.mark.parametrize("field", ["prompt", "content"])
def test_the_servers_tokenizer_in_either_dialect(bench, server, field):
    server.count, server.tokenize_field = uneven, field
    done = bench(*ONE)
    assert [uneven(prompt) for prompt in server.prompts] == [20] * 3
    assert "from the server's tokenizer" in done.err
    assert done.levels[0]["input_tokens"]["mean"] == 50


@pytest.mark.parametrize(("field", "source"), [("neither", "usage"), ("prompt", "server")])
def test_lengths_are_near_where_no_word_is_one_token(bench, server, field, source):
    server.count, server.tokenize_field = len, field
    done = bench(*ONE, "--isl", 4000, "--seed", 1)
    assert done.levels[0]["settings"]["tokenizer"] == source
    assert [len(prompt) for prompt in server.prompts] == pytest.approx([4000] * 3, rel=0.03)


@pytest.mark.parametrize("given", [True, False])
def test_the_models_tokenizer_is_used_if_named_or_if_the_server_has_none(bench, server, tokenizer_folder, given):
    server.tokenize_field = "prompt" if given else "neither"
    server.models = ["tiny" if given else str(tokenizer_folder)]
    done = bench(*ONE, "--isl", 300, *["--tokenizer", tokenizer_folder / "tokenizer.json"] * given)
    assert "from the model's tokenizer" in done.err
    assert [len(prompt.split()) + f" {prompt}".count(" s") for prompt in server.prompts] == [300] * 3
    assert ("/tokenize" in server.paths) is not given


@pytest.mark.parametrize(("content", "message"), [(None, "there is no file"), ("{}", "is not a tokenizer.json")])
def test_a_named_tokenizer_must_load(bench, tmp_path, content, message):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    done = bench(*ONE, "--tokenizer", tmp_path)
    assert (done.status, message in done.err) == (2, True)


@pytest.mark.parametrize("server_tokenizes", [True, False])
def test_the_hub_is_asked_last_and_given_up_if_silent(server, results, tmp_path, server_tokenizes):
    server.models, server.tokenize_field = ["acme/private-7b"], "prompt" if server_tokenizes else "neither"
    with socket.create_server(("127.0.0.1", 0)) as hub:
        env = {name: value for name, value in os.environ.items() if not name.upper().endswith("_PROXY")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0"}
        env |= {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "CONCURRENCIES": "1"}
        flags = ["--benchmark-name", "run", "--endpoint-url", server.url, "--output-dir", results, "--no-plots"]
        done = subprocess.run([sys.executable, "-m", "benchfleet", "endpoint", *flags], env=env, capture_output=True)
        hub_was_asked = bool(select.select([hub], [], [], 0)[0])
    assert done.returncode == 0
    assert hub_was_asked is (b"hub did not answer in time" in done.stderr) is not server_tokenizes
    assert (b"from the server's tokenizer" if server_tokenizes else b"calibrated from usage") in done.stderr
    assert done.stdout.split()[:3] == [b"LEVEL", b"OK", b"FAILED"]
