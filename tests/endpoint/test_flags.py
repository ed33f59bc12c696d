import argparse

import pytest

from benchfleet.cli.commands.endpoint import add_arguments
from benchfleet.endpoint.address import parse_address
from benchfleet.endpoint.flags import make_plan


def plan_of(*flags):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return make_plan(parser.parse_args(["--benchmark-name", " a-1_b ", "--endpoint-url", "127.0.0.1", *flags]))


def loads(plan):
    return [(load.label, load.requests) for load in map(plan.load, plan.levels)]


@pytest.mark.parametrize(
    ("text", "url", "api"),
    [
        ("http://localhost:8000", "http://localhost:8000/v1", None),
        (" HTTPS://Example.test/v1/ ", "https://example.test/v1", None),
        ("frontend.ns.svc:8000/team a", "http://frontend.ns.svc:8000/team%20a/v1", None),
        ("http:8000", "http://http:8000/v1", None),
        ("httpd", "http://httpd/v1", None),
        ("[::1]:8000/v1/models", "http://[::1]:8000/v1", None),
        ("host/v2/openai/chat/completions?key=1", "http://host/v2/openai", "chat"),
        ("host/v1/completions", "http://host/v1", "completions"),
    ],
)
def test_urls(text, url, api):
    address = parse_address(text)
    assert (str(address), address.api) == (url, api)


def test_the_defaults_are_dynamos():
    plan = plan_of()
    assert (plan.name, plan.isl, plan.std, plan.osl, plan.warmup, plan.api) == ("a-1_b", 2000, 10, 256, 0, "chat")
    assert str(plan.output_dir) == "benchmarks/results"
    assert loads(plan) == [("c1", 10), ("c2", 10), ("c5", 15), ("c10", 30), ("c50", 150), ("c100", 300), ("c250", 750)]


def test_flags_override_the_environment(monkeypatch):
    monkeypatch.setenv("CONCURRENCIES", "8, 2,2\r")
    monkeypatch.setenv("REQUEST_COUNT", " 7")
    assert loads(plan_of()) == [("c2", 7), ("c8", 7)]
    assert loads(plan_of("--concurrency", "3", "--requests", "4")) == [("c3", 4)]
    monkeypatch.setenv("REQUEST_COUNT", "0")
    assert loads(plan_of("--rate", "0.5,2")) == [("r0.5", 15), ("r2", 60)]


@pytest.mark.parametrize(("count", "nodes", "gpus"), [("", "", 1), ("0", "", 1), ("4", "", 4), ("4", "2", 8)])
def test_gpus_are_the_jobs(monkeypatch, count, nodes, gpus):
    monkeypatch.setenv("BENCHFLEET_GPU_COUNT", count)
    monkeypatch.setenv("NNODES", nodes)
    assert (plan_of().gpus, plan_of("--gpus", "3").gpus) == (gpus, 3)


def test_objectives():
    assert plan_of("--slo", "TTFT=0.5s, tpot:20", "--slo", "latency=1m").slo_ms == {
        "ttft": 500,
        "itl": 20,
        "latency": 6e4,
    }


def test_exactly_the_share_that_was_asked_for_is_enough():
    assert plan_of("--slo-percent", "99.9%").slo_share == 999 / 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--benchmark-name PLOTS", "reserved"),
        ("--benchmark-name ../up", "letters, digits"),
        ("--benchmark-name=", "letters, digits"),
        ("--endpoint-url ftp://127.0.0.1", "scheme must be http or https"),
        ("--endpoint-url http:/127.0.0.1", "scheme is mistyped"),
        ("--endpoint-url http//127.0.0.1", "scheme is mistyped"),
        ("--endpoint-url 127.0.0.1:99999", "port must be"),
        ("--endpoint-url http://127.0.0.1:0", "port must be"),
        ("--endpoint-url 127.0.0.1:abc", "port must be"),
        ("--endpoint-url 127.0.0.1:/v1", "port must be"),
        ("--endpoint-url http://", "no valid host"),
        ("--endpoint-url http://[::1", "no valid host"),
        ("--endpoint-url http://me:secret@127.0.0.1", "must not hold"),
        ("--isl 0", "--isl takes a whole number"),
        ("--std nan", "--std takes a number"),
        ("--concurrency 1,x", "--concurrency takes a whole number"),
        ("--concurrency 1000000", "from 1 to 20000"),
        ("--rate 0", "--rate takes a number"),
        ("--rate 1 --concurrency 1", "not allowed with"),
        ("--duration soon", "--duration: 'soon' is not a duration"),
        ("--slo speed=1", "not an objective"),
        ("--slo itl=1,tpot=2", "given twice"),
        ("--find-max", "needs objectives"),
        ("--find-max --slo itl=1 --rate 4", "a lowest and a highest"),
        ("--api-key-env NOT_SET_ANYWHERE", "empty or not set"),
        ("--output-dir /dev/null/results", "cannot make"),
    ],
)
def test_bad_input_exits_2_and_sends_nothing(bench, server, results, flags, message):
    done = bench(*flags.split())
    assert (done.status, done.out, server.paths, results.exists()) == (2, "", [], False)
    assert message in done.err
    assert "secret" not in done.err


def test_a_bad_environment_variable_is_named(bench, monkeypatch):
    monkeypatch.setenv("CONCURRENCIES", "1,-2")
    assert "CONCURRENCIES takes" in bench().err


def test_the_name_and_the_url_are_required(command):
    assert "--benchmark-name is required" in command().err
    assert "--endpoint-url is required" in command("--benchmark-name", "a").err
