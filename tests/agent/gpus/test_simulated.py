"""Simulated hosts, and limiting an agent to some GPUs."""

import pytest

from benchfleet_agent.gpus import open_monitor
from benchfleet_agent.gpus.selection import select
from benchfleet_proto.errors import InputError
from benchfleet_proto.topology import Gpu

GPUS = [Gpu(index=i, uuid=f"GPU-a{i}f", pci=f"0000:{0x3A + i:x}:00.0") for i in range(4)]


async def test_a_limited_host_keeps_its_numbers_and_links():
    monitor = await open_monitor("bridged-8", "0,2-3", bool)
    assert [(gpu.index, gpu.simulated) for gpu in monitor.topology.gpus] == [(0, True), (2, True), (3, True)]
    assert monitor.topology.links[1] == ("NODE", "X", "NV12")
    assert monitor.cpus([2]) is None
    assert await monitor.evidence([2], monitor.mark([2])) == []


@pytest.mark.parametrize(
    ("shape", "gpus", "expected"),
    [
        ("4", [1, 3], ["1,3", None, None, "1,3"]),
        ("xgmi-8", [5], ["5", "5", None, "5"]),
        ("cpu", [], ["", "", None, ""]),
    ],
)
async def test_simulated_gpus_get_their_vendors_variables(shape, gpus, expected):
    environment = (await open_monitor(shape, None, bool)).environment(gpus)
    assert [environment[f"{name}_VISIBLE_DEVICES"] for name in ("CUDA", "HIP", "ROCR", "GGML_VK")] == expected


async def test_none_makes_any_host_a_cpu_node():
    monitor = await open_monitor(None, "None", bool)
    assert (monitor.topology.gpus, monitor.driver_problem) == ((), None)


@pytest.mark.parametrize(
    ("only", "chosen"),
    [(" 0, 2 - 3,", {0, 2, 3}), ("gpu-A1 3", {1, 3}), ("00000000:3B:00.0,3c:00.0", {1, 2}), ("1,1", {1})],
)
def test_gpus_are_named_by_number_uuid_or_address(only, chosen):
    assert select(GPUS, only) == chosen


@pytest.mark.parametrize("only", ["", "4", "2-4", "3-1", "-1", "GPU-a", "GPU-b", "ff:00.0", "all of them", "²"])
def test_a_name_that_fits_no_gpu_or_several_is_refused(only):
    with pytest.raises(InputError):
        select(GPUS, only)
