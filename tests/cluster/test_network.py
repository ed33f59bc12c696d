"""Places in the network, from an agent's flag or Slurm's variables to what the commands print."""

import contextlib

from tests.support.cluster import Cluster, json_lines


def test_a_gang_keeps_to_one_switch_and_the_commands_say_so(tmp_path, monkeypatch):
    with contextlib.closing(Cluster(tmp_path)) as fleet:
        fleet.add_controller()
        fleet.add_agent("a", "single", "--network=dc/leaf2")
        fleet.add_agent("b", "single", "--network=dc/leaf1")
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR", "dc.leaf2.c")
        monkeypatch.setenv("SLURM_TOPOLOGY_ADDR_PATTERN", "switch.switch.node")
        fleet.add_agent("c", "single")
        fleet.await_nodes("a", "b", "c")
        assert [node["network"] for node in json_lines(fleet.cli("nodes", "--json"))] == [
            "dc/leaf2",
            "dc/leaf1",
            "dc/leaf2",
        ]
        job = {"command": "echo $BENCHFLEET_NODES"}
        (near,), (wide,) = fleet.client.run(job, nodes=2, near=True), fleet.client.run(job, nodes=3)
        assert (fleet.client.logs(near, rank=1), fleet.client.logs(wide)) == (b"a,c\n", b"b,a,c\n")
        assert b"its 2 nodes are under one switch, dc/leaf2" in fleet.cli("why", near.id).stdout
        assert fleet.cli("topo", "--network").stdout.decode().splitlines() == [
            "SWITCH   IDLE NODES  FREE GPUS  NODES",
            "dc       3 of 3      3 of 3",
            "  leaf1  1 of 1      1 of 1     b",
            "  leaf2  2 of 2      2 of 2     a, c",
        ]
