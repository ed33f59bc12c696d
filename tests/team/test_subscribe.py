"""`subscribe` under each login, and what a viewer can reach through the controller's relay."""

import asyncio
import json
import signal
from itertools import islice

import pytest

from benchfleet import AsyncClient, BenchfleetError, InputError
from benchfleet.bus import jetstream
from benchfleet.bus.consumers import find_consumer
from benchfleet_proto import subjects
from benchfleet_proto.logins import Caller
from benchfleet_proto.subjects import JOURNAL_STREAM, LOGS_STREAM, RESULTS_STREAM

VERA = Caller("viewer", "vera")


def read_ids(process, count):
    return [json.loads(process.stdout.readline())["id"] for _ in range(count)]


@pytest.mark.parametrize("who", ["ann", "vera", "subscriber"])
def test_each_result_is_printed_once_across_restarts(team, who):
    command = ["subscribe", f"once-{who}", "--name", who, "--json"]
    for number in (signal.SIGTERM, signal.SIGINT):
        before = [job.id for job in team.bob.run(["true"], name=who)]
        with team.started(who, *command) as subscriber:
            assert read_ids(subscriber, 1) == before
            team.bob.run(["true"], name="another")
            meanwhile = [job.id for job in team.bob.run(["false"], name=who, max_attempts=1)]
            assert read_ids(subscriber, 1) == meanwhile
            subscriber.send_signal(number)
            assert (subscriber.stdout.read(), subscriber.wait(30)) == ("", 128 + number)


@pytest.mark.parametrize("who", ["ann", "vera"])
def test_a_kill_in_the_middle_of_a_batch_loses_nothing_and_keeps_the_order(team, who):
    name = f"backlog-{who}"
    # More than a pipe holds, so that the subscriber is killed while results wait to be printed.
    team.bob.run(["true", "x" * 20_000], name=name, gpus=0, repeat=8)
    command = ["subscribe", name, "--name", name, "--json"]
    in_order = [job.id for job in islice(team.ada.subscribe(f"{name}-order", name), 8)]
    with team.started(who, *command) as subscriber:
        before = read_ids(subscriber, 2)
        subscriber.kill()
        before += [json.loads(line)["id"] for line in subscriber.stdout if line.endswith("\n")]
    (newest,) = team.bob.run(["true"], name=name)
    with team.started(who, *command) as subscriber:
        after = read_ids(subscriber, 1)
        while after[-1] != newest.id:
            after += read_ids(subscriber, 1)
    # Only the result that was being printed at the kill can come again.
    assert [*before, *after[after[0] == before[-1] :]] == [*in_order, newest.id]


async def test_a_result_whose_acknowledgement_was_lost_is_not_printed_again(team):
    first, second, third = (team.bob.run(["true"], name="lost-ack")[0].id for _ in range(3))
    async with AsyncClient(creds=team.fleet.creds("ann")) as ann:
        nats = await ann._channel.nats()
        nats.route = lambda subject: Caller(name="ann").relay + ".nowhere" if subject.startswith("$JS.ACK") else subject
        results = ann.subscribe("lost-ack", "lost-ack")
        assert [(await anext(results)).id for _ in range(2)] == [first, second]
        await results.aclose()
        assert (await find_consumer(nats, "lost-ack")).ack_floor.consumer_seq == 0
    assert [job.id for job in islice(team.ann.subscribe("lost-ack", "lost-ack"), 2)] == [second, third]


def test_names_that_share_a_subject_stay_apart(team):
    dotted, scored, last = (team.ann.run(["true"], name=name)[0].id for name in ("v1.2", "v1_2", "v1.2"))
    assert [job.id for job in islice(team.ann.subscribe("dotted", "v1.2"), 2)] == [dotted, last]
    assert next(team.ann.subscribe("scored", "v1_2")).id == scored
    with pytest.raises(InputError, match=r"another filter: it follows the results named v1\.2; say --name v1\.2"):
        team.ann.create_consumer("dotted", "v1_2")


def test_create_only_is_repeatable_and_refuses_what_was_made_for_something_else(team):
    team.ann.run(["true"], name="made")
    made, again = (team.cli("ann", "subscribe", "made", "--name=made", "--create-only", "--json") for _ in range(2))
    line = {"consumer": "made", "stream": RESULTS_STREAM, "name": "made", "subject": "benchfleet.results.made.*"}
    assert json.loads(made.stdout) == line | {"is_new": True, "waiting": 1}
    assert json.loads(again.stdout) == line | {"is_new": False, "waiting": 1}
    for client, arguments, problem in [
        (team.ann, ["made"], "another filter"),
        (team.bob, ["made", "made"], "was made by ann"),
        (team.vera, ["made", "made"], "was made by ann"),
        (team.ann, ["a.b"], "cannot name a consumer"),
        (team.ann, ["fine", "night*"], "no wildcard"),
    ]:
        with pytest.raises(InputError, match=problem):
            client.create_consumer(*arguments)
    assert next(team.client("subscriber").subscribe("made", "made")).name == "made"


async def test_a_second_reader_is_refused_and_a_deleted_consumer_is_not_made_again(team, monkeypatch):
    monkeypatch.setattr("benchfleet.client.handled_results.LOCK_SECONDS", 0)
    team.ann.run(["true"], name="single")
    async with AsyncClient(creds=team.fleet.creds("ann")) as ann:
        results = ann.subscribe("single", "single")
        await anext(results)
        with pytest.raises(InputError, match="another process reads"):
            await anext(ann.subscribe("single", "single"))
        waiting = asyncio.ensure_future(anext(results))
        await jetstream.call(await ann._channel.nats(), f"CONSUMER.DELETE.{RESULTS_STREAM}.single")
        with pytest.raises(BenchfleetError, match="has been deleted"):
            await waiting


async def test_the_relay_lets_a_viewer_change_nothing_of_others(team):
    team.ann.run(["true"], name="anns")
    team.ann.create_consumer("anns", "anns")
    pull = {"name": "mine", "durable_name": "mine", "ack_policy": "explicit", "deliver_policy": "all"}
    creating = {
        "anns": pull | {"name": "anns", "durable_name": "anns", "description": '{"user": "vera"}'},
        "mine": pull | {"deliver_subject": subjects.result("a", "failed")},
        "other": pull | {"name": "anns", "durable_name": "anns"},
    }
    calls = {
        f"$JS.API.CONSUMER.CREATE.{RESULTS_STREAM}.{name}": {"stream_name": RESULTS_STREAM, "config": config}
        for name, config in creating.items()
    }
    for call in [
        *(f"$JS.API.CONSUMER.{verb}.{RESULTS_STREAM}.anns" for verb in ("DELETE", "MSG.NEXT")),
        *(f"$JS.ACK.{RESULTS_STREAM}.anns.1.1.1.1.0", f"$JS.ACK._.hash.{RESULTS_STREAM}.anns.1.1.1.1.0"),
        *(f"$JS.API.STREAM.PURGE.{RESULTS_STREAM}", f"$JS.API.STREAM.MSG.GET.{JOURNAL_STREAM}"),
        *(f"$JS.API.CONSUMER.CREATE.{LOGS_STREAM}.durable", subjects.JOURNAL + ".facts", subjects.orders("gpu1")),
    ]:
        calls[call] = {}
    async with team.fleet.connect("vera") as vera, team.fleet.connect("ada") as ada:
        before = (await jetstream.stream_info(ada.nats, RESULTS_STREAM)).state
        reading = f"{VERA.relay}.$JS.API.STREAM.INFO.{RESULTS_STREAM}"
        await vera.nats.publish(reading, reply=subjects.result("a", "failed"))
        await vera.nats.publish(VERA.requests, b"{}", reply=subjects.result("a", "failed"))
        for call, body in calls.items():
            answer = await vera.nats.request(f"{VERA.relay}.{call}", json.dumps(body).encode(), 30)
            assert json.loads(answer.data)["error"]["code"] == 403, call
        assert json.loads((await vera.nats.request(reading, timeout=30)).data)["state"]["last_seq"] == before.last_seq
        untouched = await find_consumer(ada.nats, "anns")
        assert (untouched.purpose.user, untouched.num_pending) == ("ann", 1)


def test_a_subscriber_waits_out_a_restart_of_a_broker_without_logins(cluster):
    cluster.add_controller()
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    results = cluster.client.subscribe("steady")
    first = cluster.client.run(["true"], repeat=2)
    assert {next(results).id for _ in first} == {job.id for job in first}
    cluster.broker.kill()
    cluster.broker.start()
    cluster.await_nodes("n1")
    (later,) = cluster.client.run(["true"])
    assert next(results) == later
