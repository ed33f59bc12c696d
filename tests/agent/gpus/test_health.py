"""Faults, evidence and foreign processes on NVIDIA cards."""

import subprocess
import sys

import pytest

from benchfleet_proto.units import GIB, MIB
from tests.support.waiting import eventually


def summary(evidence):
    return [(item.rule, item.category, item.gpu, item.quarantine) for item in evidence]


async def deliver(machine, monitor, *xids):
    """Events arrive in order, so the last has come when a harmless one after it has."""
    card = next(iter(monitor._devices.values())).card
    card.xids.pop((106, None), None)
    for xid in xids:
        machine.xid(*xid)
    machine.xid(0, 106)
    await eventually(lambda: (106, None) in card.xids)


async def test_an_xid_counts_only_for_its_own_gpu_and_attempt(machine):
    machine.nvidia(2)
    monitor = await machine.open()
    await deliver(machine, monitor, (0, 13))
    marks = [monitor.mark([gpu]) for gpu in (0, 1)]
    await deliver(machine, monitor, (1, 109), (1, 31), (1, 31), (1, 45), (1, 63), (1, 9999))
    assert await monitor.evidence([0], marks[0]) == []
    assert summary(await monitor.evidence([1], marks[1])) == [
        ("host.xid.31", "kernel_fault", 1, False),
        ("host.xid.109", "gpu_hang", 1, False),
    ]
    assert monitor.faults == {}


async def test_a_grave_xid_comes_first_and_holds_the_gpu_until_the_driver_clears_it(machine):
    machine.nvidia(2)
    monitor = await machine.watched()
    mark = monitor.mark([0, 1])
    await deliver(machine, monitor, (0, 13), (1, 119), *[(1, 43)] * 2000)
    evidence = await monitor.evidence([0, 1], mark)
    assert summary(evidence)[0] == ("host.xid.119", "gpu_hardware", 1, True)
    assert evidence[0].text.startswith("GPU 1: Xid 119: ")
    assert (list(monitor.faults), machine.changes) == ([1], 1)
    machine.nvml(1, field230=0)
    await eventually(lambda: not monitor.faults)


async def test_a_slices_xid_spares_its_neighbour(machine):
    machine.nvidia(mig=1, slots=2)
    machine.nvml("0.0", uuid="MIG-aa", instance=1)
    machine.nvml("0.1", uuid="MIG-bb", instance=2)
    monitor = await machine.open()
    mark = monitor.mark([1, 2])
    machine.nvml(0, ecc=1)
    await deliver(machine, monitor, (0, 94, 2))
    assert summary(await monitor.evidence([1, 2], mark)) == [("host.xid.94", "gpu_hardware", 2, False)]


async def test_only_growth_in_uncorrected_errors_counts_even_across_a_restart(machine):
    machine.nvidia(3, ecc=4, lifetime_ecc=90, corrected_ecc=0)
    mark = (await machine.open()).mark([0, 1, 2])
    machine.nvml(0, corrected_ecc=500)
    machine.nvml(1, ecc=6)
    machine.nvml(2, ecc=0)
    evidence = await (await machine.open()).evidence([0, 1, 2], mark)
    assert summary(evidence) == [("host.ecc", "gpu_hardware", 1, True)]
    assert "rose by 2" in evidence[0].text


@pytest.mark.parametrize("mark", ["", "{", "[1]"])
async def test_a_mark_that_cannot_be_read_blames_nothing(machine, mark):
    machine.nvidia(ecc=4)
    assert await (await machine.open()).evidence([0, 9], mark) == []


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"all": "!15"}, "host.gpu.lost"),
        ({"all": "!999"}, "host.gpu.lost"),
        ({"all": "!16"}, "host.gpu.reset"),
        ({"field230": 2}, "host.gpu.reset"),
        ({"remap_pending": 0, "remap_failed": 1}, "host.gpu.remap"),
        ({"remap_pending": 1, "remap_failed": 0}, None),
        ({"ecc": "!999"}, None),
        ({"ecc": None}, None),
    ],
)
async def test_a_cards_state_is_read_when_an_attempt_ends(machine, change, rule):
    machine.nvidia(2)
    monitor = await machine.open()
    mark = monitor.mark([0])
    machine.nvml(0, **change)
    assert summary(await monitor.evidence([0], mark)) == ([(rule, "gpu_hardware", 0, True)] if rule else [])
    assert list(monitor.faults) == ([0] if rule else [])
    assert monitor.environment([1])["CUDA_VISIBLE_DEVICES"] == ("GPU-1abc" if rule else "1")


async def test_a_hang_is_a_fault_of_that_card_alone_while_it_lasts(machine, impatient):
    machine.nvidia(2)
    monitor = await machine.watched()
    mark = monitor.mark([0])
    machine.nvml(0, all="hang")
    assert summary(await monitor.evidence([0], mark)) == [("host.gpu.hang", "gpu_hang", 0, False)]
    machine.nvml(1, computing="77:1")
    await eventually(lambda: monitor.foreign == (1,) and list(monitor.faults) == [0])
    machine.nvml(0, all=None)
    await eventually(lambda: not monitor.faults)


@pytest.mark.parametrize(("call", "faults"), [("link0", [0]), ("ancestor1", [])])
async def test_a_hang_during_discovery_leaves_the_rest_usable(machine, impatient, call, faults):
    machine.nvidia(2, ancestor1=10)
    machine.nvml(0, **{call: "hang"})
    monitor = await machine.watched()
    await eventually(lambda: list(monitor.faults) == faults and monitor.topology.gpus[1:])
    machine.nvml(0, **{call: 10 if call == "ancestor1" else 0})
    await eventually(lambda: monitor.topology.links[0] == ("X", "PIX") and not monitor.faults)


async def test_a_process_exits_although_nvml_never_returns(machine):
    machine.nvidia()
    machine.nvml("driver", count="hang")
    script = """
import asyncio, pathlib, sys
from benchfleet_agent.gpus import discovery, hardware, host

async def main():
    discovery.STEP_SECONDS = 0.3
    monitor = hardware.HardwareMonitor(host.Host(pathlib.Path(sys.argv[1])), None, bool)
    await monitor.start()
    print(monitor.driver_problem)
    await monitor.close()

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", script, machine.root], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "NVML did not start" in done.stdout


@pytest.mark.parametrize(
    ("name", "lists", "foreign"),
    [
        ("python3", {"computing": f"77:{MIB}"}, True),
        ("python3", {"computing": f"77:{2**64 - 1}"}, True),
        ("python3", {"computing": "!13", "computing_v2": f"77:{MIB}"}, True),
        ("Xorg", {"drawing": f"77:{2 * GIB}"}, False),
        ("chrome", {"computing": f"77:{200 * MIB}", "drawing": f"77:{200 * MIB}"}, False),
        ("gnome-remote-de", {"computing": f"77:{260 * MIB}"}, False),
        ("llama-server", {"computing": f"77:{9 * GIB}", "drawing": f"77:{9 * GIB}"}, True),
        ("nvidia-cuda-mps", {"computing": f"77:{MIB}"}, False),
        ("nvidia-cuda-mps", {"computing": f"77:{MIB}", "mps": f"78:{GIB}"}, True),
    ],
)
async def test_computing_is_foreign_and_a_desktop_is_not(machine, name, lists, foreign):
    machine.nvidia(**lists)
    machine.process(77, name)
    assert (await machine.open()).foreign == ((0,) if foreign else ())


async def test_a_gpu_is_foreign_while_another_process_is_on_it_and_never_for_our_own_jobs(machine):
    machine.nvidia(2)
    machine.ours.add(50)
    monitor = await machine.watched()
    machine.nvml(0, computing="50:1")
    machine.nvml(1, computing="50:1 77:1")
    await eventually(lambda: monitor.foreign)
    assert (monitor.foreign, machine.changes) == ((1,), 1)
    machine.nvml(1, computing="")
    await eventually(lambda: not monitor.foreign)


async def test_a_pid_that_has_just_ended_is_not_foreign(machine):
    machine.nvidia()
    monitor = await machine.open()
    machine.nvml(0, computing="77:1")
    await monitor._probe(monitor._devices.values(), with_processes=True)
    assert monitor.foreign == ()


async def test_in_a_container_our_own_attempt_is_foreign_no_longer_than_it_runs(machine):
    machine.nvidia(computing="77:1")
    monitor = await machine.open()
    assert monitor.foreign == (0,)
    machine.nvml(0, computing="")
    await monitor.evidence([0], monitor.mark([0]))
    assert monitor.foreign == ()
