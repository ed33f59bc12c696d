"""Another controller, or another NATS server, takes over."""

import time

import pytest

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS
from tests.support.broker import BrokerCluster
from tests.support.gated import GatedJob, on_bus
from tests.support.waiting import until

TAKEOVER_SECONDS = 10


def test_a_standby_takes_over_and_a_frozen_controller_does_no_harm(cluster):
    first = cluster.add_controller("--node-timeout=3s")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    second = cluster.add_controller("--node-timeout=3s")
    second.await_event("standing_by")
    before, ends = GatedJob(cluster).started(), GatedJob(cluster).started()

    first.freeze()
    second.await_event("active", timeout=TAKEOVER_SECONDS)
    ends.succeeds()
    # The sleeper wakes to requests that were answered, a node that looks long silent, and an attempt it never made.
    after = GatedJob(cluster).started()
    epoch = cluster.client.status().epoch
    first.thaw()
    first.await_event("deposed")
    assert (cluster.client.status().epoch, before.is_alive(), after.is_alive()) == (epoch, True, True)

    second.kill()
    first.await_event("active", times=2, timeout=TAKEOVER_SECONDS)
    before.succeeds()
    after.succeeds()
    assert sorted(result["id"] for result in cluster.stored_results()) == [1, 2, 3]
    assert "node.lost" not in first.log + second.log


def test_no_node_is_lost_to_a_frozen_controller_or_broker(cluster):
    controller = cluster.add_controller("--node-timeout=3s")
    cluster.add_agent("n1")
    cluster.await_nodes("n1")
    job = GatedJob(cluster).started()
    for sleeper in (controller, cluster.broker):
        sleeper.freeze()
        time.sleep(4)  # The length of the fault: past the node timeout and the lease.
        sleeper.thaw()
        GatedJob(cluster).succeeds()
    job.succeeds()
    assert "node.lost" not in controller.log


def placement(url):
    """For each stream, its leader and the replicas that are up to date."""

    async def ask(connection):
        found = {}
        for stream in (await jetstream.call(connection, "STREAM.NAMES", {}, timeout=1))["streams"]:
            group = (await jetstream.call(connection, f"STREAM.INFO.{stream}", timeout=1))["cluster"]
            found[stream] = group.get("leader"), [peer["name"] for peer in group.get("replicas", []) if peer["current"]]
        return found

    try:
        return on_bus(url, ask)
    except (*BUS_ERRORS, JetStreamError):
        return None


@pytest.mark.timeout(300)
def test_three_servers_lose_any_one_and_go_on(cluster_on, tmp_path):
    brokers = BrokerCluster(tmp_path / "brokers")
    cluster = cluster_on(brokers)
    cluster.add_controller()
    cluster.add_agent("n1")
    cluster.await_nodes("n1", timeout=90)
    throughout = GatedJob(cluster).started()

    def whole():
        found = placement(cluster.url)
        return found and all(leader and len(current) == 2 for leader, current in found.values()) and found

    leader, others = until(whole)[subjects.JOURNAL_STREAM]
    for name in (leader, *others):
        until(whole, timeout=60)
        meanwhile = GatedJob(cluster).started()
        brokers.servers[name].kill()
        meanwhile.end()
        until(lambda name=name: (now := placement(cluster.url)) and not {None, name} & {at for at, _ in now.values()})
        meanwhile.succeeds()
        GatedJob(cluster).succeeds()
        brokers.servers[name].start()
    throughout.succeeds()
    assert sorted(result["id"] for result in cluster.stored_results()) == list(range(1, 8))
