"""`--header` and `--extra-body`."""

import pytest

from benchfleet.jobfile import load_job
from benchfleet_proto.job_secrets import secrets_of_job

ONE = ("--concurrency", 1, "--requests", 3)


@pytest.mark.parametrize("value", ["hush", "hush-hush-é", "Team  hush"])
def test_a_header_is_sent_and_never_stored_or_shown(bench, server, results, monkeypatch, value):
    monkeypatch.setenv("OPENAI_API_KEY", "replaced")
    server.key, server.fault = "hush-key-1", {1: 500}.get
    done = bench(*ONE, "--header", f"X-Team:{value}", "--header", "authorization: Bearer hush-key-1")
    assert (done.status, done.levels[0]["settings"]["headers"]) == (0, ["X-Team", "authorization"])
    assert {headers["X-Team"].encode("latin-1").decode() for headers in server.headers} == {value}
    assert {len(headers.get_all("Authorization")) for headers in server.headers} == {1}
    refused = bench("--header", "Authorization: Basic hush-wrong")
    assert (refused.status, "check the API key and --header" in refused.err) == (2, True)
    stored = "".join(path.read_text() for path in results.rglob("*.json*"))
    assert "hush" not in refused.err + done.err + done.out + stored


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--header", "hush"], "one name and value"),
        (["--header", "X-Team:", "hush"], "one name and value"),
        (["--header", "Bearer hush: x"], "one name and value"),
        (["--header", "X-Team: hush\r\nX-More: 1"], "line break"),
        (["--header", "X-Team: "], "has no value"),
        (["--header", "Content-Length: hush"], "framed"),
        (["--headers", "X-Team: hush"], "unrecognized arguments: --headers X-Team: ***"),
        (["--extra-body", "{'a': 1}"], "takes a JSON object"),
        (["--extra-body", "[]"], "takes a JSON object"),
        (["--extra-body", '{"stream": false}'], "one stream"),
        (["--extra-body", '{"n": 2}'], "one stream"),
        (["--extra-body", '{"messages": []}'], "cannot set messages"),
        (["--extra-body", '{"max_tokens": 0}'], "takes a whole number"),
        (["--replay"], "give --dataset"),
        (["--replay", "0"], "--replay takes a number"),
        (["--replay", "--rate", "1"], "not allowed with"),
        (["--replay", "--dataset", "a", "--turns", "2"], "cannot keep a timetable"),
        (["--dataset", "missing.jsonl"], "no such file"),
        (["--prefixes", "2"], "give --prefix-tokens"),
        (["--turns", "0"], "--turns takes a whole number"),
        (["--server-metrics", "ftp://127.0.0.1"], "--server-metrics: the scheme"),
    ],
)
def test_bad_input_exits_2_and_sends_nothing(bench, server, results, flags, message):
    done = bench(*flags)
    assert (done.status, server.paths, (results / "run").exists()) == (2, [], False)
    assert message in done.err
    assert "hush" not in done.err


def test_extra_fields(bench, server):
    extras = '{"temperature": 0, "ignore_eos": false, "stream_options": {"x": 1}, "api_key": "hush-hush-1"}'
    server.stops_at = 2
    done = bench(*ONE, "--extra-body", extras, "--extra-body", '{"max_completion_tokens": 4}')
    sent = server.requests[0]
    assert (sent["temperature"], sent["ignore_eos"], sent["max_completion_tokens"]) == (0, False, 4)
    assert sent["stream_options"].items() >= {"x": 1, "include_usage": True}.items()
    assert not sent.keys() & {"min_tokens", "max_tokens"}
    assert (done.levels[0]["settings"]["osl"], "stopped short" in done.err, "hush" in done.out) == (4, False, False)


def test_a_field_that_the_user_gave_is_never_dropped(bench, server):
    server.refuses = {"ignore_eos": "unknown field ignore_eos"}
    done = bench(*ONE, "--extra-body", '{"ignore_eos": true}')
    assert (done.status, "check --extra-body" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("command", "secrets"),
    [
        (["benchfleet", "endpoint", "--header", "X-Team: ${team}"], {"search-team"}),
        (
            ["benchfleet", "endpoint", "--header=X-Team:ab", "--header", "X-Id: 123456789"],
            {"X-Team:ab", "X-Id: 123456789"},
        ),
        ('benchfleet endpoint \\\n --header "X-Team: $team"', {"search-team"}),
        ("benchfleet endpoint --header X-Team: search-team", {"search-team"}),
        (["sh", "-c", "benchfleet endpoint --header 'X-Sign: Mac abcdefgh'"], {"Mac abcdefgh", "abcdefgh"}),
        ('benchfleet endpoint --header "X-Team: $DECLARED"; curl --header "Accept: application/json"', set()),
    ],
)
def test_in_a_job_a_headers_value_is_a_secret(command, secrets):
    spec = load_job({"command": command, "matrix": {"team": ["search-team"]}})
    assert secrets_of_job(spec, {"team": "search-team"}) == secrets
