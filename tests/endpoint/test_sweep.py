import json
import signal
import subprocess
import sys
import threading

import pytest

from benchfleet.endpoint.output.store import Store
from tests.support.waiting import until

ONE = ("--concurrency", 1, "--requests", 3)


@pytest.mark.parametrize(("api", "route"), [("chat", "/v1/chat/completions"), ("completions", "/v1/completions")])
def test_a_sweep(bench, server, results, stored_requests, api, route):
    server.tokens_in_a_chunk = 2
    done = bench("--concurrency", "4,1", "--endpoint-type", api, "--warmup", 2)
    assert done.status == 0
    assert [(level["concurrency"], level["succeeded"]) for level in done.levels] == [(1, 10), (4, 12)]
    assert len(server.requests) == 10 + 12 + 2 * 2
    assert server.paths[-1] == route
    assert server.requests[0].items() >= {"model": "tiny", "max_tokens": 6, "min_tokens": 6, "ignore_eos": True}.items()
    assert json.loads((results / "run/c4/summary.json").read_text()) == done.levels[1]
    assert [(request["chunks"], request["output_tokens"]) for request in stored_requests("c4")] == [(3, 6)] * 12
    assert "using the model tiny" in done.err
    assert "::metric" not in done.err


def test_the_role_chunk_is_not_the_first_token(bench, server):
    server.ttft = 0.03
    assert bench(*ONE).levels[0]["ttft_ms"]["min"] >= 30


def test_all_of_a_high_concurrency_is_in_flight_at_once(bench, server):
    everyone = threading.Barrier(256, timeout=60)
    server.fault = lambda number: None if everyone.wait() >= 0 else 500
    assert bench("--concurrency", 256, "--requests", 256).levels[0]["succeeded"] == 256


def test_arrivals_keep_their_timetable_while_the_server_stalls(bench, server, stored_requests):
    flags = "--rate", 500, "--requests", 50, "--seed", 3
    bench(*flags)
    timetable = [request["start_s"] for request in stored_requests("r500")]
    everyone = threading.Barrier(50, timeout=60)
    server.fault = lambda number: None if everyone.wait() >= 0 else 500
    [level] = bench(*flags).levels
    stalled = stored_requests("r500")
    assert (level["concurrency"], level["rate"], level["succeeded"]) == (None, 500, 50)
    assert [request["start_s"] for request in stalled] == pytest.approx(timetable, abs=1e-6)
    assert 0.06 < timetable[-1] < 0.15
    assert all(request["start_s"] + request["ttft_ms"] / 1000 >= timetable[-1] for request in stalled)


def test_a_duration_ends_a_level(bench, stored_requests, monkeypatch):
    monkeypatch.setenv("REQUEST_COUNT", "1")
    assert bench("--rate", 200, "--duration", "200ms", "--seed", 1).status == 0
    starts = [request["start_s"] for request in stored_requests("r200")]
    assert 25 < len(starts) < 60
    assert max(starts) < 0.2
    assert bench("--concurrency", 2, "--duration", "50ms").levels[0]["succeeded"] >= 1


def test_failures_are_counted_and_kept_out_of_the_latencies(bench, server, stored_requests):
    server.keeps_streams = False
    server.fault = {2: 500, 3: "cut", 4: "unfinished", 5: "error", 6: 429, 7: "drop"}.get
    done = bench("--concurrency", 1, "--requests", 8)
    [level] = done.levels
    assert (done.status, level["succeeded"], level["complete"]) == (1, 2, True)
    assert level["errors"] == {"http_500": 1, "cut_off": 3, "stream_error": 1, "http_429": 1}
    assert [request["ttft_ms"] is None for request in stored_requests("c1")] == [False, *[True] * 6, False]
    assert level["output_tokens_per_s"] * level["duration_s"] == pytest.approx(12, rel=1e-3)
    assert "the engine died" in done.err
    assert "\x1b" not in done.err


@pytest.mark.parametrize(("failures", "status"), [(4, 0), (5, 1)])
def test_a_run_in_which_most_requests_fail_exits_1(bench, server, results, failures, status):
    server.fault = dict.fromkeys([1, 2, 3, 5, 6][:failures], 503).get
    done = bench("--concurrency", "1,2", "--requests", 4)
    assert (done.status, "most requests failed: 5 of 8" in done.err) == (status, bool(status))
    assert len(done.levels) == len(list(results.glob("run/*/summary.json"))) == 2


def test_a_hung_answer_times_out_but_one_that_only_lingers_counts(bench, server):
    server.fault = {1: "hang", 2: "linger"}.get
    [level] = bench("--concurrency", 2, "--requests", 2, "--timeout", "2s").levels
    assert (level["errors"], level["succeeded"]) == ({"timeout": 1}, 1)


def test_a_kept_connection_that_closes_costs_no_request(bench, server):
    server.fault = {2: "drop"}.get
    done = bench(*ONE)
    assert done.levels[0]["succeeded"] == 3
    assert "1 of the requests had to be sent again" in done.err


@pytest.mark.parametrize("habit", ["chunked", "keeps_streams"])
def test_servers_that_close_after_each_answer(bench, server, habit):
    setattr(server, habit, False)
    done = bench(*ONE)
    assert (done.levels[0]["succeeded"], "sent again" in done.err) == (3, False)


def test_a_server_that_dies_leaves_the_finished_levels(bench, server, results):
    server.keeps_streams = False
    server.fault = lambda number: (server.die() or "cut") if number == 53 else None
    done = bench("--concurrency", "1,2,4", "--requests", 50)
    assert done.status == 1
    assert "stopped answering at c2" in done.err
    assert [level["complete"] for level in done.levels] == [True, False]
    assert json.loads((results / "run/c1/summary.json").read_text())["succeeded"] == 50
    assert not (results / "run/c4").exists()


def test_a_frozen_server_costs_one_timeout(bench, server, monkeypatch):
    def freeze(number):
        monkeypatch.setattr("benchfleet.endpoint.protocol.server.QUESTION_SECONDS", 0.05)
        server.shutdown()
        return "hang"

    server.fault = freeze
    done = bench("--concurrency", 1, "--timeout", "1s", "--tokenizer", "usage")
    assert (done.status, done.levels[0]["errors"], "stopped answering" in done.err) == (1, {"timeout": 1}, True)


def test_a_level_with_no_success_has_no_latency_and_ends_the_sweep(bench, server):
    server.fault = lambda number: 503
    done = bench("--concurrency", "1,2")
    assert (done.status, [level["ttft_ms"]["p50"] for level in done.levels]) == (1, [None])


def test_no_server(bench, server, results):
    server.die()
    done = bench()
    assert (done.status, "connection refused" in done.err, (results / "run").exists()) == (1, True, False)


def test_models(bench, server):
    wrong = bench("--model", "huge")
    assert (wrong.status, "one of: tiny" in wrong.err) == (2, True)
    server.models = ["a", "b"]
    assert "one of: a, b" in bench().err
    server.models = []
    assert bench(*ONE, "--model", "unlisted").levels[0]["settings"]["model"] == "unlisted"


@pytest.mark.parametrize(
    ("given", "used"),
    [("qwen3", "qwen3:latest"), ("Qwen3:8B", "qwen3:8b"), ("me/own", "me/own:latest"), ("phi", None), ("qwen", None)],
)
def test_ollamas_model_names(bench, server, given, used):
    server.models = ["qwen3:8b", "qwen3:latest", "me/own:latest", "phi:mini"]
    done = bench(*ONE, "--model", given)
    assert (done.status, {request["model"] for request in server.requests}) == ((0, {used}) if used else (2, set()))


@pytest.mark.parametrize(
    ("refuses", "dropped"),
    [
        ({"ignore_eos": "unknown field ignore_eos"}, ["ignore_eos"]),
        ({"min_tokens": "no", "ignore_eos": "no"}, ["min_tokens", "ignore_eos"]),
        ({"continuous_usage_stats": "no"}, []),
        ({"max_tokens": "use max_completion_tokens"}, ["max_tokens"]),
    ],
)
def test_a_strict_server(bench, server, refuses, dropped):
    server.refuses = refuses
    [level] = bench(*ONE).levels
    assert (level["settings"]["dropped_fields"], level["output_tokens"]["mean"]) == (dropped, 6)


def test_a_server_that_refuses_everything_is_quoted(bench, server):
    server.refuses = {"messages": "this model has no chat template"}
    done = bench()
    assert (done.status, "no chat template" in done.err, "--endpoint-type" in done.err) == (2, True, True)


@pytest.mark.parametrize(("tokenizer", "running"), [("usage", True), ("server", False), ("usage", False)])
def test_hidden_tokens_are_placed_or_else_miss_the_objective(bench, server, stored_requests, tokenizer, running):
    server.hidden_tokens, server.running_usage, server.gap = 40, running, 0.02
    flags = "--concurrency", 1, "--requests", 1, "--osl", 50, "--slo", "itl=1m"
    server.fault = lambda number: setattr(server, "ttft", 1.2)  # so that the probes do not wait
    done = bench(*flags, "--tokenizer", tokenizer)
    known = running or tokenizer == "server"
    assert [request["timed_tokens"] in range(1, 10) for request in stored_requests("c1")] == [known]
    assert (done.levels[0]["meets_slo"], "cannot be checked" not in done.err) == (known, known)


def test_short_answers_are_reported(bench, server):
    server.stops_at = 4
    assert "3 of 3 answers stopped short of --osl 6 (the mean is 4.0" in bench(*ONE).err


@pytest.mark.parametrize(
    ("field", "tokens", "warning"), [("prompt", 6, "tokenized again"), ("none", 3, "chunks stand")]
)
def test_a_server_with_no_usage(bench, server, field, tokens, warning):
    server.usage, server.tokenize_field, server.tokens_in_a_chunk = False, field, 2
    done = bench(*ONE)
    assert (done.levels[0]["output_tokens"]["mean"], warning in done.err) == (tokens, True)
    assert "stopped short" not in done.err


def test_the_key_is_sent_and_never_stored_or_shown(bench, server, results, monkeypatch):
    server.key, server.fault = "sk-right", {1: 500}.get
    assert "OPENAI_API_KEY" in bench().err
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong")
    refused = bench()
    monkeypatch.setenv("OTHER_KEY", " sk-right\r\n")
    done = bench(*ONE, "--api-key-env", "OTHER_KEY")
    assert (refused.status, done.status, done.levels[0]["succeeded"]) == (2, 0, 2)
    stored = "".join(path.read_text() for path in results.rglob("*.json*"))
    assert "Bearer ***" in stored
    assert "sk-" not in refused.err + done.err + done.out + stored


def test_finding_the_highest_load(bench, server, results):
    # Each level has 4 requests, and a failure misses the objectives: so 1, 2, 4 and 5 pass, and 8 and 6 do not.
    server.fault = {13: 503, 17: 503}.get
    done = bench("--concurrency", "1,64", "--requests", 4, "--slo", "ttft=10m", "--find-max")
    assert [level["concurrency"] for level in done.levels] == [1, 2, 4, 8, 6, 5]
    assert json.loads((results / "run/search.json").read_text())["concurrency"] == 5
    assert (done.status, "meets the objectives is 5" in done.err) == (0, True)
    server.ttft = 0.002
    assert bench("--concurrency", "1,64", "--slo", "ttft=1ms", "--find-max").status == 1


def test_no_load_is_found_on_a_figure_that_is_withheld(bench, server):
    server.tokens_in_a_chunk = 6
    done = bench("--concurrency", "1,64", "--requests", 2, "--slo", "itl=1m", "--find-max")
    assert (done.status, "no answer gave itl" in done.err) == (1, True)


def test_running_a_name_again_keeps_the_earlier_runs(bench, server, results):
    runs = [bench("--concurrency", levels, "--requests", 2).levels for levels in ("1,2", "1", "1")]
    kept = [json.loads(path.read_text()) for path in results.glob("run/earlier.runs/*/c*/summary.json")]
    assert sorted(kept, key=lambda level: level["started_at"]) == runs[0] + runs[1]
    assert bench("--model", "wrong").status == 2
    assert [json.loads(path.read_text()) for path in results.glob("run/c*/summary.json")] == runs[2]


def test_two_runs_cannot_share_a_name(bench, results):
    with Store(results / "run", print):
        assert "another run is writing" in bench().err


def test_in_a_job_the_figures_are_metrics(bench, monkeypatch):
    monkeypatch.setenv("BENCHFLEET_JOB_ID", "7")
    monkeypatch.setenv("BENCHFLEET_GPU_COUNT", "4")
    done = bench("--concurrency", "1,2")
    parse = [sys.executable, "-m", "benchfleet", "parse", "--json"]
    parsed = subprocess.run(parse, input=done.out + done.err, capture_output=True, text=True, check=True)
    metrics = {(m["name"], str(m["labels"]["concurrency"])): m for m in map(json.loads, parsed.stdout.splitlines())}
    assert metrics["median_ttft", "2"]["value"] == pytest.approx(done.levels[1]["ttft_ms"]["p50"])
    assert metrics["median_ttft", "2"]["better"] == "lower"
    per_gpu = metrics["output_token_throughput_per_gpu", "1"]
    assert per_gpu["value"] == pytest.approx(done.levels[0]["output_tokens_per_s"] / 4)


def test_ctrl_c_keeps_the_finished_levels(server, results):
    server.fault = {3: "hang"}.get
    flags = ["--benchmark-name", "run", "--endpoint-url", server.url, "--output-dir", results, "--no-plots"]
    with subprocess.Popen(
        [sys.executable, "-m", "benchfleet", "endpoint", *flags, "--concurrency", "1,2", "--requests", "2"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        until(lambda: len(server.requests) >= 3)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, [path.name for path in (results / "run").iterdir()]) == (130, ["c1"])
