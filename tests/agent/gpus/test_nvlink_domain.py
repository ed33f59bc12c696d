"""The NVLink domain that a host shares with others, from NVML's cluster UUID and clique id."""

import pytest

from tests.support.waiting import eventually

CLUSTER = "6a000f54-faaa-4b8f-847f-be44ab70f917"
ZEROS = "00000000-0000-0000-0000-000000000000"


@pytest.mark.parametrize(
    ("answers", "domain"),
    [
        ({"fabric": 3, "cluster": CLUSTER, "clique": 32766}, f"{CLUSTER}.32766"),
        ({"old_fabric": 3, "cluster": CLUSTER, "clique": 0}, f"{CLUSTER}.0"),
        ({"fabric": 3, "cluster": ZEROS, "clique": 32766}, None),
        ({"fabric": 3, "fabric_status": 23, "cluster": CLUSTER}, None),
        ({"fabric": 0, "cluster": CLUSTER}, None),
        ({}, None),
    ],
)
async def test_only_a_registered_card_with_a_cluster_uuid_is_in_a_domain(machine, answers, domain):
    machine.nvidia(2, **answers)
    assert (await machine.open()).nvlink_domain == domain


async def test_the_domain_follows_the_fabric_and_needs_every_working_card(machine):
    machine.nvidia(2, fabric=2, cluster=CLUSTER, clique=1)
    monitor = await machine.watched()
    assert monitor.nvlink_domain is None
    for card in (0, 1):
        machine.nvml(card, fabric=3)
    await eventually(lambda: monitor.nvlink_domain == f"{CLUSTER}.1" and not monitor.faults)
    changes = machine.changes
    machine.nvml(1, clique=2)
    await eventually(lambda: monitor.nvlink_domain is None)
    assert machine.changes > changes
    machine.nvml(0, all="!15")
    await eventually(lambda: monitor.nvlink_domain == f"{CLUSTER}.2")
