"""Recording attempts on AMD cards."""

import struct

import pytest

from benchfleet_agent.gpus.amd import card as amd_card
from benchfleet_proto.units import GIB

CARD = "sys/bus/pci/devices/0000:63:00.0"
HWMON = f"{CARD}/hwmon/hwmon3"
HOTSPOT = 1 << 36


def add_card(machine, values=None, **files):
    usual = {"gpu_busy_percent": 98, "mem_info_vram_used": GIB, "mem_info_gtt_used": 5 * GIB}
    machine.amd(1, 0x63, files=usual | {"current_link_width": 16, "max_link_width": 16} | files, **values or {})
    sensors = {"power1_average": 287 * 10**6, "power1_cap": 300 * 10**6, "freq1_input": 1700 * 10**6}
    machine.write(HWMON, temp1_input=64000, temp2_input=80000, temp2_crit=110000, **sensors)


def metrics(version, size, offset, value, code="Q"):
    table = bytearray(size)
    struct.pack_into("<HBB", table, 0, size, *version)
    struct.pack_into(f"<{code}", table, offset, value)
    return bytes(table)


async def test_a_discrete_card(machine, rig):
    add_card(machine)
    observed = await rig.record()
    (gpu,) = observed.telemetry
    assert (gpu.utilisation, gpu.peak_memory, gpu.mean_power) == (98, GIB, 287)
    assert (gpu.peak_temperature, gpu.mean_clock, observed.environment["power_limit"]) == (64, 1700, "300 W")
    assert gpu.energy > 0 and observed.disturbances == []


async def test_an_mi300_has_other_files(machine, rig):
    add_card(machine)
    machine.write(HWMON, power1_average=None, power1_input=740 * 10**6, temp1_input=None)
    (gpu,) = (await rig.record()).telemetry
    assert (gpu.mean_power, gpu.peak_temperature) == (740, 80)


@pytest.mark.parametrize(("architecture", "gibibytes", "codes"), [(110501, 6, []), (90010, 1, ["narrow_pcie"])])
async def test_an_apu_uses_both_pools_and_no_slot(machine, rig, architecture, gibibytes, codes):
    add_card(machine, {"gfx_target_version": architecture}, current_link_width=4)
    observed = await rig.record()
    assert observed.telemetry[0].peak_memory == gibibytes * GIB
    assert [reason.code for reason in observed.disturbances] == codes


async def test_a_partition_cannot_claim_its_cards_power(machine, rig, monkeypatch):
    monkeypatch.setattr(amd_card, "SHARED_SAMPLE_SECONDS", 0.02)
    add_card(machine)
    machine.amd(2, 0x63, function=1)
    telemetry = (await rig.record([0, 1])).telemetry
    assert [(gpu.peak_temperature, gpu.utilisation, gpu.energy) for gpu in telemetry] == [(64, None, None)] * 2


async def test_a_sleeping_card_is_left_asleep(machine, rig):
    add_card(machine)
    machine.write(f"{CARD}/power", runtime_status="suspended")
    (gpu,) = (await rig.record()).telemetry
    assert (gpu.utilisation, gpu.peak_temperature) == (0, None)


@pytest.mark.parametrize(
    ("table", "hotspot", "reasons"),
    [
        (metrics((1, 3), 120, 112, 1 | HOTSPOT), 80, ["power_cap"]),
        (metrics((1, 3), 120, 112, HOTSPOT), 108, ["thermal"]),
        (metrics((1, 3), 120, 112, 1 << 34), 80, ["thermal"]),
        (metrics((2, 2), 128, 120, 1 << 47), 80, ["hardware_slowdown"]),
        (metrics((2, 2), 128, 120, 1 << 33), 80, []),
        (metrics((1, 3), 120, 112, 2**64 - 1), 108, []),
        (metrics((9, 9), 120, 112, 1 << 34), 80, []),
        (metrics((1, 3), 120, 112, 1 << 34)[:117], 80, []),
        (b"x", 80, []),
    ],
    ids=range(9),
)
async def test_throttling_flags(machine, rig, table, hotspot, reasons):
    add_card(machine, gpu_metrics=table)
    machine.write(HWMON, temp2_input=hotspot * 1000)
    assert list((await rig.record()).telemetry[0].throttle_reasons) == reasons


@pytest.mark.parametrize(
    ("version", "size", "offset", "reason"),
    [
        ((1, 6), 1664, 40, "power_cap"),
        ((1, 6), 1664, 52, "thermal"),
        ((1, 7), 2208, 44, "hardware_slowdown"),
        ((1, 8), 3360, 52, "thermal"),
        ((3, 0), 264, 232, "power_cap"),
        ((3, 0), 264, 248, "thermal"),
    ],
)
async def test_throttling_counters_count_when_they_rise(machine, rig, version, size, offset, reason):
    add_card(machine, gpu_metrics=metrics(version, size, offset, 500, "I"))
    assert (await rig.record()).telemetry[0].throttle_reasons == {}
    rig.recorder.start("a", [0])
    await rig.samples()
    machine.write(CARD, gpu_metrics=metrics(version, size, offset, 900, "I"))
    await rig.samples()
    assert list((await rig.recorder.finish("a")).telemetry[0].throttle_reasons) == [reason]
