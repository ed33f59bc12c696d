"""What each role may and may not do, on a real server with the generated configuration."""

import json

import pytest
from nats.js.api import AckPolicy, ConsumerConfig

from benchfleet_proto import subjects
from benchfleet_proto.logins import SUBSCRIBER, Caller
from benchfleet_proto.subjects import JOURNAL_STREAM, LOGS_STREAM, RESULTS_STREAM
from tests.support.broker import nats_server_path, new_nats_server_path
from tests.support.fleet import SecuredFleet
from tests.support.waiting import eventually

OTHER = "gpu2.example.org"
TOKEN = "ab" * 8
ANN, VERA = Caller("operator", "ann"), Caller("viewer", "vera")
OVERHEARING = [">", f"{subjects.USER_INBOX}.*.>", f"{subjects.OPERATOR_INBOX}.>", f"{subjects.API}.>"]


@pytest.fixture(scope="module", params=[nats_server_path, new_nats_server_path], ids=["usual", "new"])
def fleet(request, tmp_path_factory):
    with SecuredFleet(tmp_path_factory.mktemp("roles") / "fleet", binary=request.param()) as fleet:
        for name, role in (("ann", "operator"), ("ann.lee", "operator"), ("vera", "viewer"), ("ada", "admin")):
            fleet.init("--user", name, "--role", role)
        fleet.reload()
        yield fleet


async def refused(connection, verb, subject):
    connection.denied = None
    if verb == "publish":
        await connection.nats.publish(subject, b"{}")
    else:
        await connection.nats.subscribe(subject)
    # nats-py writes a ping past its own buffer, so only the second round trip is sure to come after.
    await connection.nats.flush()
    await connection.nats.flush()
    return connection.denied is not None


FORBIDDEN = {
    "gpu1": {
        "publish": [
            *(subjects.beats(OTHER), subjects.reports(OTHER), subjects.log(OTHER, TOKEN), subjects.ECHO),
            *(subjects.orders("gpu1"), subjects.orders(OTHER), f"{subjects.API}.Submit", subjects.JOURNAL),
            *(subjects.result("a", "succeeded"), "$JS.API.INFO", f"$JS.API.CONSUMER.CREATE.{LOGS_STREAM}"),
        ],
        "subscribe": [
            *(subjects.orders(OTHER), f"{subjects.ORDERS}.*", f"{subjects.node_inbox(OTHER)}.>", ">", "_INBOX.>"),
            *(f"{subjects.API}.>", f"{subjects.LOGS}.>", f"{subjects.OPERATOR_INBOX}.>", f"{subjects.RESULTS}.>"),
        ],
    },
    "subscriber": {
        "publish": [
            *(f"{subjects.API}.Submit", subjects.orders("gpu1"), subjects.result("a", "succeeded")),
            *(f"$JS.API.CONSUMER.CREATE.{RESULTS_STREAM}", f"$JS.API.CONSUMER.CREATE.{RESULTS_STREAM}.mine"),
            f"$JS.API.CONSUMER.DURABLE.CREATE.{RESULTS_STREAM}.mine",
            *(SUBSCRIBER.requests, f"{SUBSCRIBER.relay}.$JS.API.CONSUMER.CREATE.{LOGS_STREAM}.reader-{TOKEN}"),
            *(f"$JS.API.CONSUMER.DELETE.{RESULTS_STREAM}.other", f"$JS.API.CONSUMER.MSG.NEXT.{LOGS_STREAM}.other"),
        ],
        "subscribe": [f"{subjects.API}.>", f"{subjects.LOGS}.>", f"{subjects.OPERATOR_INBOX}.>", "benchfleet.>"],
    },
    "operator": {
        "publish": [
            *(subjects.orders("gpu1"), subjects.beats("gpu1"), subjects.JOURNAL, subjects.result("a", "failed")),
            *(f"$KV.{subjects.LEASE_BUCKET}.leader", ANN.requests),
        ],
        "subscribe": [f"{subjects.API}.>", f"{subjects.ORDERS}.>", f"{subjects.CONTROLLER_INBOX}.>", f"{ANN.inbox}.>"],
    },
    "ada": {
        "publish": [subjects.REQUESTS, Caller("admin", "ann").requests, subjects.orders("gpu1"), subjects.JOURNAL],
        "subscribe": [f"{ANN.inbox}.>", *OVERHEARING],
    },
    "ann": {
        "publish": [
            *(subjects.REQUESTS, Caller("admin", "ann").requests, Caller("operator", "ann.lee").requests),
            *(f"{ANN.requests}.lee", f"{VERA.relay}.$JS.API.INFO", f"{subjects.RESTORE}.a", subjects.JOURNAL),
            *(subjects.result("a", "failed"), subjects.log("gpu1", TOKEN), subjects.accepted("a")),
            *(f"$JS.API.STREAM.{verb}.{RESULTS_STREAM}" for verb in ("DELETE", "PURGE", "UPDATE", "MSG.DELETE")),
            *(f"$JS.API.CONSUMER.CREATE.{JOURNAL_STREAM}", f"$JS.API.STREAM.MSG.GET.{subjects.SPECS_STREAM}"),
        ],
        "subscribe": [f"{Caller(name='ann.lee').inbox}.>", *OVERHEARING],
    },
    "vera": {
        "publish": [
            *(subjects.REQUESTS, Caller("operator", "vera").requests, f"{ANN.relay}.$JS.API.INFO"),
            *(subjects.file("0" * 64, 0), subjects.log(subjects.IMPORTED_NODE, TOKEN), "$JS.API.INFO"),
            *(f"$JS.API.CONSUMER.{verb}.{RESULTS_STREAM}.other" for verb in ("CREATE", "DELETE", "MSG.NEXT")),
            *(f"$JS.ACK.{RESULTS_STREAM}.other.1.1.1.1.0", f"$JS.API.CONSUMER.CREATE.{LOGS_STREAM}.mine"),
        ],
        "subscribe": [f"{ANN.inbox}.>", "_INBOX.>", *OVERHEARING],
    },
    "controller": {"publish": ["elsewhere"], "subscribe": ["_INBOX.>"]},
}


@pytest.mark.parametrize("who", FORBIDDEN)
async def test_a_role_is_refused_what_is_not_its_own(fleet, who):
    async with fleet.connect(who) as connection:
        attempts = [(verb, subject) for verb, listed in FORBIDDEN[who].items() for subject in listed]
        assert [attempt for attempt in attempts if not await refused(connection, *attempt)] == []


@pytest.mark.parametrize("node", ["gpu1", OTHER])
async def test_an_agent_speaks_and_listens_as_itself(fleet, node):
    async with fleet.connect(node) as agent:
        assert not await refused(agent, "publish", subjects.beats(node))
        assert not await refused(agent, "publish", subjects.reports(node))
        assert not await refused(agent, "subscribe", subjects.orders(node))


async def test_an_operator_reads_the_log_that_an_agent_stored(fleet):
    async with fleet.connect("controller") as controller, fleet.connect("gpu1") as agent:
        await controller.nats.jetstream().add_stream(name=LOGS_STREAM, subjects=[f"{subjects.LOGS}.>"])
        await agent.nats.jetstream().publish(subjects.log("gpu1", TOKEN), b"line")
    async with fleet.connect("operator") as operator:
        js = operator.nats.jetstream()
        assert (await js.stream_info(LOGS_STREAM)).state.messages == 1
        config = ConsumerConfig(name="reader", filter_subject=subjects.log("*", TOKEN), ack_policy=AckPolicy.NONE)
        await js.add_consumer(LOGS_STREAM, config)
        reader = await js.pull_subscribe_bind("reader", LOGS_STREAM)
        assert [message.data for message in await reader.fetch(1)] == [b"line"]
        assert await js.delete_consumer(LOGS_STREAM, "reader")


async def test_a_subscriber_gets_results_live_and_from_a_consumer_made_for_it(fleet):
    async with (
        fleet.connect("controller") as controller,
        fleet.connect("operator") as operator,
        fleet.connect("subscriber") as subscriber,
    ):
        await controller.nats.jetstream().add_stream(name=RESULTS_STREAM, subjects=[f"{subjects.RESULTS}.>"])
        live = await subscriber.nats.subscribe(f"{subjects.RESULTS}.>")
        assert not await refused(subscriber, "subscribe", f"{subjects.EVENTS}.>")
        await controller.nats.jetstream().publish(subjects.result("a", "succeeded"), b'{"id": 1}')
        await eventually(lambda: live.pending_msgs)

        await operator.nats.jetstream().add_consumer(RESULTS_STREAM, durable_name="dashboard")
        replay = await subscriber.nats.jetstream().pull_subscribe_bind("dashboard", RESULTS_STREAM)
        (message,) = await replay.fetch(1)
        await message.ack_sync(timeout=10)
        assert json.loads(message.data) == {"id": 1}
        assert (await replay.consumer_info()).num_ack_pending == 0


async def test_the_controller_can_hold_its_lease(fleet):
    async with fleet.connect("controller") as controller:
        bucket = await controller.nats.jetstream().create_key_value(bucket=subjects.LEASE_BUCKET)
        await bucket.update("leader", b"b", await bucket.create("leader", b"a"))
        assert (await bucket.get("leader")).value == b"b"
