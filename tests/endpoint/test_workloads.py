"""Datasets, replays, shared prefixes and conversations, as a server receives them."""

import json
import threading
from collections import Counter

import pytest

from benchfleet.endpoint.load import preparing
from benchfleet.endpoint.workload import scripts, survey
from tests.endpoint.mock_server import TEMPLATE_TOKENS


def trace(*rows):
    return [dict(zip(("timestamp", "input_length", "output_length", "hash_ids"), row, strict=False)) for row in rows]


TRACE = trace((0, 1100, 3, [0, 1, 2]), (200, 600, 4, [0, 1]), (400, 1024, 5, [7, 1]), (400, 9000, 2, [0]))
PROMPTS = "".join(f"prompt {number}\n" for number in range(8))


def test_equal_hash_ids_give_equal_blocks(bench, server, saved, stored_requests):
    server.caches = True
    done = bench("--dataset", saved(TRACE), "--concurrency", 1, "--requests", 4)
    a, b, c, d = (prompt.split() for prompt in server.prompts)
    assert [len(words) for words in (a, b, c, d)] == [1100, 600, 1024, 9000]
    assert [request["max_tokens"] for request in server.requests] == [3, 4, 5, 2]
    assert (b, c[512:], d[:512]) == (a[:600], a[512:1024], a[:512])
    assert c[:4] != a[:4] and d[512:516] != a[512:516]
    assert [(one["line"], one["cacheable_tokens"]) for one in stored_requests("c1")] == [
        (1, 0),
        (2, 600),
        (3, 0),
        (4, 512),
    ]
    [level] = done.levels
    assert level["cacheable_share"] == pytest.approx(1112 / (11724 + 4 * TEMPLATE_TOKENS), abs=1e-6)
    assert level["cached_share"] == pytest.approx(level["cacheable_share"], abs=0.001)
    assert "in place of --isl and --osl" in done.err


def test_no_warm_up_level_or_run_warms_the_cache_for_the_next(bench, server, saved):
    for _ in range(2):
        bench("--dataset", saved(TRACE[:1]), "--replay", "1,2", "--warmup", 2, "--seed", 1)
    assert len({tuple(prompt.split()[:4]) for prompt in server.prompts}) == len(server.prompts) == 2 * 2 * 3


def test_a_replay_keeps_its_timetable_while_the_server_stalls(bench, server, saved, stored_requests, results):
    everyone = threading.Barrier(4, timeout=60)
    server.fault = lambda number: None if everyone.wait() >= 0 else 500
    done = bench("--dataset", saved(TRACE[::-1]), "--replay", "4x", plots=True)
    [level] = done.levels
    assert (level["speed"], level["rate"], level["concurrency"], level["succeeded"]) == (4, None, None, 4)
    sent = stored_requests("x4")
    assert [request["start_s"] for request in sent] == pytest.approx([0, 0.05, 0.1, 0.1], abs=1e-6)
    assert sent[0]["ttft_ms"] >= 100
    assert all(0 <= request["wait_ms"] <= request["ttft_ms"] for request in sent)
    moments = [json.loads(line) for line in (results / "run/x4/timeline.jsonl").read_text().splitlines()]
    assert sum(at["arrivals_per_s"] * (at["end_s"] - at["start_s"]) for at in moments) == pytest.approx(4, rel=0.01)
    assert (results / "plots/run_x4_over_time.png").read_bytes().startswith(b"\x89PNG")
    bench("--dataset", saved(TRACE), "--replay", "8", plots=True)
    assert [path.name for path in results.glob("plots/*over_time.png")] == ["run_x8_over_time.png"]


@pytest.mark.parametrize(
    ("speeds", "failing", "tried", "best"),
    [
        ("100", [3, 4, 5, 6, 7, 8], [100, 200, 400, 300, 250, 225, 212, 206], 200),
        ("100", [1, 3, 4, 5, 6, 7], [100, 50, 75, 62.5, 56.2, 53.1, 51.5], 50),
        ("100,300", [], [100, 200, 300], 300),
        ("100", [1, 2, 3, 4], [100, 50, 25, 12.5], None),
    ],
)
def test_finding_the_highest_speed(bench, server, saved, results, speeds, failing, tried, best):
    server.fault = dict.fromkeys(failing, 503).get
    done = bench("--dataset", saved(TRACE[:1]), "--replay", speeds, "--find-max", "--slo", "ttft=10m")
    assert [level["speed"] for level in done.levels] == tried
    assert (json.loads((results / "run/search.json").read_text())["speed"], done.status) == (best, int(not best))


def test_levels_take_new_prompts_until_the_dataset_runs_out(bench, server, saved):
    done = bench("--dataset", saved(PROMPTS), "--concurrency", "1,2,3", "--requests", 3)
    assert sorted(server.prompts[:6]) == PROMPTS.splitlines()[:6]
    assert sorted(server.prompts[6:]) == ["prompt 0", "prompt 6", "prompt 7"]
    assert [level["reused_rows"] for level in done.levels] == [0, 0, 1]
    assert done.err.count("ran out") == 1


def test_rows_that_were_prepared_and_not_sent_go_to_the_next_level(bench, server, saved):
    done = bench(
        "--dataset", saved("".join(f"{n} a\n" for n in range(1500))), "--concurrency", "1,2", "--duration", "20ms"
    )
    assert sorted(int(prompt.split()[0]) for prompt in server.prompts) == list(range(len(server.prompts)))
    assert "ran out" not in done.err


@pytest.mark.parametrize("load", [("--concurrency", 7), ("--rate", 3000)])
def test_a_small_stock_is_topped_up(bench, server, monkeypatch, load):
    monkeypatch.setattr(preparing, "MAX_PREPARED_REQUESTS", 5)
    assert bench(*load, "--requests", 40, "--isl", 9000).levels[0]["succeeded"] == len(set(server.prompts)) == 40


def test_a_bad_row_far_into_a_file_stops_the_run(bench, saved, monkeypatch):
    monkeypatch.setattr(survey, "SURVEYED_ROWS", 1)
    monkeypatch.setattr(scripts, "ROWS_AHEAD", 1)
    done = bench("--dataset", saved([{"prompt": "a"}] * 101 + [{}]), "--concurrency", 1, "--duration", "1m")
    assert (done.status, "line 102" in done.err) == (2, True)


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_a_datasets_text_is_not_cached_from_an_earlier_run(bench, server, saved, owner):
    server.caches, server.listing = True, {"owned_by": owner}
    shared = " ".join(f"rule{number}" for number in range(400))
    file = saved(f"{shared} one\n{shared} two\n")
    for _ in range(2):
        [level] = bench("--dataset", file, "--concurrency", 1, "--requests", 2).levels
        assert level["cached_share"] == pytest.approx(0.465, abs=0.005)
        assert level["cacheable_share"] == pytest.approx(0.48, abs=0.03)
        assert not [warning for warning in level["warnings"] if "cache" in warning]
    assert [len(prompt.split()) for prompt in server.prompts] == [401 if owner == "vllm" else 405] * 4


def test_a_cache_that_cannot_be_avoided_is_reported(bench, server, saved):
    server.caches, server.refuses = True, {"cache_salt": "unknown field"}
    runs = [bench("--dataset", saved("word " * 300), "--concurrency", 1, "--requests", 1) for _ in range(2)]
    assert ["in the server's cache" in run.err for run in runs] == [False, True]


def test_an_answer_is_as_long_as_the_recorded_one(command, server, saved, results):
    chat = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "a b c d e f g"}]
    file = saved([{"conversations": chat}, {"conversations": chat[:1]}, {"prompt": "hi", "max_tokens": 3}])
    where = "--benchmark-name", "run", "--endpoint-url", server.url, "--output-dir", results, "--no-plots"
    for flags in ((), ("--osl", 5)):
        command(*where, "--dataset", file, "--concurrency", 1, "--requests", 3, *flags)
    assert [request["max_tokens"] for request in server.requests] == [7, 256, 3, 5, 5, 3]


def test_rows_that_are_too_long_fail_unless_they_are_left_out(bench, server, saved):
    server.context, server.listing = 2000, {"max_model_len": 2000}
    done = bench("--dataset", saved(TRACE), "--replay", 100)
    assert done.levels[0]["errors"] == {"http_400": 1}
    assert "1 of 4 rows are longer than the server's context of 2000" in done.err
    [level] = bench("--dataset", saved(TRACE), "--replay", 100, "--max-length", 2000).levels
    assert (level["succeeded"], level["failed"]) == (3, 0)
    assert level["settings"]["workload"] != done.levels[0]["settings"]["workload"]


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_shared_prefixes(bench, server, api):
    server.caches = True
    done = bench(
        "--prefix-tokens", 200, "--prefixes", 3, "--concurrency", "1,2", "--requests", 6, "--endpoint-type", api
    )
    assert [len(prompt.split()) for prompt in server.prompts] == [220] * 12
    assert list(Counter(tuple(prompt.split()[:200]) for prompt in server.prompts).values()) == [2] * 6
    share = 3 * 200 / (6 * (220 + TEMPLATE_TOKENS * (api == "chat")))
    assert [level["cacheable_share"] for level in done.levels] == pytest.approx([share] * 2, abs=1e-6)
    assert done.levels[0]["cached_share"] == pytest.approx(share, abs=0.01)
    assert "server's cache" not in done.err


def test_a_warm_up_has_its_levels_prefix(bench, server):
    [level] = bench("--prefix-tokens", 50, "--concurrency", 1, "--requests", 2, "--warmup", 1).levels
    assert len({json.dumps(request["messages"][0]) for request in server.requests}) == 1
    assert (server.requests[0]["messages"][0]["role"], level["cacheable_share"]) == ("system", 0.5)


@pytest.mark.parametrize("load", [("--concurrency", 2), ("--rate", 500)])
def test_each_turn_carries_the_real_answers(bench, server, load):
    server.caches = True
    [level] = bench("--turns", 3, *load, "--requests", 7).levels
    conversations = [request["messages"] for request in server.requests]
    assert sorted(map(len, conversations)) == [1, 1, 1, 3, 3, 5, 5]
    for messages in filter(lambda messages: len(messages) > 1, conversations):
        assert messages[:-2] in conversations
        assert messages[-2] == {"role": "assistant", "content": " word" * 6}
    first, later = level["first_turns"], level["later_turns"]
    assert (first["succeeded"], first["cacheable_share"], first["input_tokens"]["mean"]) == (3, 0, 50)
    assert (later["succeeded"], later["input_tokens"]["mean"]) == (4, 89)
    assert (later["cacheable_share"], later["cached_share"]) == pytest.approx((69 / 89, 39 / 89), abs=1e-6)


def test_reasoning_is_not_carried_and_a_failed_turn_ends_its_conversation(bench, server):
    server.thinks, server.fault = True, {2: 500}.get
    done = bench("--turns", 3, "--concurrency", 1, "--requests", 6)
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 1, 3, 5]
    assert server.requests[1]["messages"][1]["content"] == " word" * 6
    assert (done.levels[0]["cached_share"], "1 of the turns were not sent" in done.err) == (None, True)


def test_the_table_has_rows_for_the_turns(command, server, results):
    where = "--benchmark-name", "run", "--endpoint-url", server.url, "--output-dir", results, "--no-plots"
    lines = command(*where, "--turns", 2, "--concurrency", 1, "--requests", 2, "--isl", 9, "--osl", 2).out.splitlines()
    assert [line.split()[:2] for line in lines] == [["LEVEL", "OK"], ["c1", "2"], ["first", "1"], ["later", "1"]]
    assert len(set(map(len, lines))) == 1
