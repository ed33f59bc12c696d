"""From samples to a summary, a series, energy and disturbances, with no clock and no card."""

import random
from statistics import fmean

import msgspec
import pytest

from benchfleet_agent.gpus.sample import Sample
from benchfleet_agent.telemetry.swapping import Swapped, SwapTrace
from benchfleet_agent.telemetry.trace import Trace
from benchfleet_proto.telemetry import DISTURBANCES, MAX_SERIES_POINTS, GpuTelemetry
from benchfleet_proto.topology import Gpu
from benchfleet_proto.units import MIB


def traced(samples):
    trace = Trace(0.0)
    for sample in samples:
        trace.add(sample)
    return trace


@pytest.mark.parametrize("count", [1, 120, 121, 240, 241, 30_001])
def test_the_summary_is_exact_and_the_series_bounded(count):
    draw = random.Random(count).randint
    samples = [
        Sample(second + 1, draw(0, 100), draw(1, 2**36), draw(50, 700), None, draw(30, 90), draw(200, 2000))
        for second in range(count)
    ]
    summary = traced(samples).summary(3, count, seen_whole=True)
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(summary), type=GpuTelemetry) == summary
    assert (summary.gpu, summary.samples) == (3, count)
    assert (summary.utilisation, summary.mean_power, summary.mean_clock) == pytest.approx(
        [fmean(getattr(sample, name) for sample in samples) for name in ("utilisation", "power", "clock")], abs=0.0051
    )
    assert [summary.peak_memory, summary.peak_power, summary.peak_temperature] == [
        max(getattr(sample, name) for sample in samples) for name in ("memory_used", "power", "temperature")
    ]
    assert summary.min_clock == min(sample.clock for sample in samples)
    seconds = summary.series.seconds
    assert min(count, MAX_SERIES_POINTS // 2) <= len(seconds) == len(summary.series.power) <= MAX_SERIES_POINTS
    assert seconds == sorted(set(seconds)) and seconds[0] <= 1 + count / 60 and seconds[-1] >= count * 59 / 60


def test_a_failed_reading_is_a_hole_and_not_a_zero():
    summary = traced([Sample(1, 80, 3 * MIB), Sample(2), Sample(3, 40, MIB)]).summary(0, 3, seen_whole=True)
    assert (summary.utilisation, summary.mean_power, summary.energy) == (60, None, None)
    series = summary.series
    assert (series.utilisation, series.memory_mib, series.power) == ([80, None, 40], [3, None, 1], [])


@pytest.mark.parametrize(
    ("readings", "end", "joules"),
    [
        pytest.param([(0.1, 100, 5000), (1.1, 100, 5300), (2, 100, 5600)], 2, 610, id="counter"),
        pytest.param([(1, 100, None), (2, 200, None), (3, 200, None)], 3.5, 550, id="power"),
        pytest.param([(0, 100, 5000), (1, 100, 5300), (2, 100, 7), (3, 100, 307)], 3, 700, id="counter starts again"),
        pytest.param([(0, 100, 42), (1, 100, 42), (2, 100, 42)], 2, 200, id="counter is stuck"),
        pytest.param([(0, 100, 0), (60, 100, 9000)], 60, 9000, id="counter bridges a silence"),
        pytest.param([(0, 100, None), (60, 100, None)], 60, None, id="power does not"),
        pytest.param([(0, 100, 0), (1, 100, 100)], 60, None, id="card stops answering"),
        pytest.param([(30, 100, 0), (31, 100, 100)], 31, None, id="card answers late"),
        pytest.param([(0, 100, 0), (2.5, 100, 250)], 2, 200, id="last sample is after the end"),
        pytest.param([(0.1, None, 10), (10, None, 1000)], 10, 1000, id="no power"),
        pytest.param([(0, 0, None), (2, 0, None)], 2, None, id="sensor says zero"),
        pytest.param([(0.1, 100, 0), (0.5, 100, 40)], 0.5, None, id="too short"),
    ],
)
def test_energy(readings, end, joules):
    trace = traced(Sample(at, power=power, energy=counter) for at, power, counter in readings)
    assert trace.summary(0, end, seen_whole=True).energy == joules
    assert trace.summary(0, end, seen_whole=False).energy is None


def stretch(count, *throttles, utilisation=99, **fields):
    return [{"utilisation": utilisation, "throttles": frozenset(throttles), **fields}] * count


@pytest.mark.parametrize(
    ("samples", "codes"),
    [
        (stretch(9, "power_cap", "clock_setting") + stretch(9, "idle", utilisation=0), []),
        (stretch(9) + stretch(1, "thermal"), ["thermal_throttling"]),
        (stretch(999) + stretch(1, "thermal"), []),
        (stretch(9, "thermal", utilisation=0) + stretch(9), []),
        (stretch(9, "thermal", utilisation=None), ["thermal_throttling"]),
        (stretch(9, "thermal", "idle", utilisation=None), []),
        (stretch(1, "power_brake"), ["power_brake"]),
        (stretch(9) + stretch(1, "hardware_slowdown"), []),
        (stretch(9) + stretch(2, "hardware_slowdown"), ["power_brake"]),
        (stretch(3, pcie_width=4), ["narrow_pcie"]),
        (stretch(3, pcie_width=4, utilisation=0), []),
        (stretch(1, pcie_width=4) + stretch(3, pcie_width=16), []),
        (stretch(3, throttle_counts={"thermal": 70}), []),
        ([*stretch(1, throttle_counts={"thermal": 1}), *stretch(1, throttle_counts={"thermal": 9})], DISTURBANCES[:1]),
    ],
)
def test_disturbances(samples, codes):
    trace = traced(Sample(second, **fields) for second, fields in enumerate(samples))
    assert [reason.code for reason in trace.disturbances.found(Gpu(index=0, pcie_max_width=16))] == list(codes)
    assert set(codes) <= set(DISTURBANCES)


def test_routine_reasons_are_timed_too():
    samples = stretch(2, "idle") + stretch(5, "power_cap") + stretch(1, "power_cap", "thermal")
    trace = traced(Sample(second + 1, **fields) for second, fields in enumerate(samples))
    assert trace.summary(0, 8, seen_whole=True).throttle_reasons == {"idle": 2, "power_cap": 6, "thermal": 1}


@pytest.mark.parametrize(
    ("mebibytes_each_second", "text"),
    [
        ([0, 50, 50, 50, 0], "the host swapped for 3 s, moving 150 MiB"),
        ([0.1] * 3600, None),
        ([0, 900, 0, 0, 0], None),
        ([50] * 4 + [0] * 3600, None),
    ],
)
def test_only_sustained_swapping_counts(mebibytes_each_second, text):
    trace, size = SwapTrace(), 10**12
    for second, mebibytes in enumerate([0, *mebibytes_each_second]):
        trace.add(Swapped(second, size := size + int(mebibytes * MIB)))
    assert [reason.text for reason in trace.disturbances(len(mebibytes_each_second))] == [text] * bool(text)
