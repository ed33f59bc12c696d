"""A node's place in the network: from `--network`, and from Slurm."""

import pytest

from benchfleet_agent.network import network_place
from benchfleet_proto.errors import InputError

IN_SLURM = {"SLURM_TOPOLOGY_ADDR": "core.leaf3.gpu17", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node"}


@pytest.mark.parametrize("given", ["dc1/spine2/leaf7", "/dc1/spine2/leaf7/", " dc1 / spine2 / leaf7\r\n"])
def test_the_flag_is_tidied_and_outranks_slurm(given):
    assert network_place(given, IN_SLURM) == "dc1/spine2/leaf7"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("dc1//leaf7", "an empty level"),
        ("/", "an empty level"),
        ("dc1,spine2,leaf7", "only / separates"),
        ("dc1\\leaf7", "only / separates"),
        ("dc1/\x1b[2J", "a control character"),
        ("a/" * 17, "at most 16 levels"),
        ("a" * 513, "512 characters"),
    ],
)
def test_a_bad_place_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        network_place(given, {})


@pytest.mark.parametrize(
    ("address", "pattern", "node", "place"),
    [
        ("core.leaf3.gpu17", "switch.switch.node", "gpu17", "core/leaf3"),
        ("core.leaf3.gpu17", "switch.switch.node", None, "core/leaf3"),
        ("core.leaf3.gpu17", None, None, "core/leaf3"),
        ("core.leaf3.gpu17.example.org", "switch.switch.node", None, "core/leaf3"),
        ("core.ib.3.gpu17", "switch.switch.node", "gpu17", "core/ib/3"),
        ("core..leaf3.gpu17", "switch.switch.switch.node", "gpu17", "core/leaf3"),
        ("spine[0-1,4].leaf3.gpu17", "switch.switch.node", "gpu17", "spine[0-1,4]/leaf3"),
        ("rack2.gpu17", "block.node", "gpu17", "rack2"),
        ("gpu17", "node", "gpu17", None),
        ("gpu17.example.org", "node", "gpu17.example.org", None),
        (None, None, None, None),
    ],
)
def test_slurms_address_without_the_node_is_the_place(address, pattern, node, place):
    variables = {"SLURM_TOPOLOGY_ADDR": address, "SLURM_TOPOLOGY_ADDR_PATTERN": pattern, "SLURMD_NODENAME": node}
    assert network_place("", {name: value for name, value in variables.items() if value}) == place
