"""An AMD card's sensors: amdgpu's hwmon files, and the binary `gpu_metrics` for throttling. Everything here blocks."""

import time
from pathlib import Path

from benchfleet_agent.gpus.host import entries, first_bytes, read, read_number
from benchfleet_agent.gpus.sample import HARDWARE_SLOWDOWN, IDLE, POWER_CAP, THERMAL, Sample, scaled

HOTSPOT_MARGIN = 5.0
"""RDNA 3 and 4 set the hotspot's flag even when cold, so it counts only within this many degrees of the limit."""

# `gpu_metrics` has a layout for each version, from the kernel's kgd_pp_interface.h. These are offsets in bytes.
_FLAGS_AT = {(1, 3): 112, (2, 2): 120, (2, 3): 120, (2, 4): 120}
_COUNTERS_AT: dict[tuple[int, ...], dict[str, tuple[int, ...]]] = {
    (1, 6): {HARDWARE_SLOWDOWN: (36,), POWER_CAP: (40,), THERMAL: (44, 48, 52)},
    (1, 7): {HARDWARE_SLOWDOWN: (44,), POWER_CAP: (48,), THERMAL: (52, 56, 60)},
    (1, 8): {HARDWARE_SLOWDOWN: (44,), POWER_CAP: (48,), THERMAL: (52, 56, 60)},
    (3, 0): {HARDWARE_SLOWDOWN: (228,), POWER_CAP: (232, 236, 240), THERMAL: (248, 252)},
}
_METRICS_BYTES = 256
_UNSET_FLAGS = 2**64 - 1
_HOTSPOT, _CPU_CORE = 1 << 36, 1 << 33
_FLAGS = {POWER_CAP: 0xFFFFFFFF, THERMAL: 0x3FFF << 32 & ~_CPU_CORE, HARDWARE_SLOWDOWN: 1 << 47}


class AmdSensors:
    def __init__(self, folder: Path) -> None:
        self._folder = str(folder)
        self._hwmon = ""
        self.slot: Path | None = None
        """The PCI device whose link leads to the host. An APU has none."""

    def read(self, unified: bool) -> Sample:
        folder = self._folder
        # The other files would wake a sleeping card.
        if read(f"{folder}/power/runtime_status") == "suspended":
            return Sample(time.monotonic(), utilisation=0, throttles=frozenset([IDLE]))
        if not self._hwmon:
            self._hwmon = next(iter(entries(f"{folder}/hwmon")), "")
        used = [read_number(f"{folder}/mem_info_{pool}_used") for pool in (("vram", "gtt") if unified else ("vram",))]
        metrics = first_bytes(f"{folder}/gpu_metrics", _METRICS_BYTES)
        return Sample(
            time.monotonic(),
            utilisation=read_number(f"{folder}/gpu_busy_percent"),
            memory_used=None if None in used else sum(filter(None, used)),
            power=self._sensor(10**6, "power1_average", "power1_input"),
            # The edge of the chip, or its hotspot on the MI300, which has no other.
            temperature=self._sensor(1000, "temp1_input", "temp2_input"),
            clock=self._sensor(10**6, "freq1_input"),
            power_limit=self._sensor(10**6, "power1_cap") or None,
            pcie_width=read_number(f"{self.slot}/current_link_width") or None if self.slot else None,
            throttles=self._throttles(metrics),
            throttle_counts=_throttle_counts(metrics),
        )

    def _sensor(self, divisor: int, *names: str) -> float | None:
        for name in names:
            if (value := read_number(f"{self._folder}/hwmon/{self._hwmon}/{name}")) is not None:
                return scaled(value, divisor)
        return None

    def _throttles(self, metrics: bytes) -> frozenset[str]:
        offset = _FLAGS_AT.get((metrics[2], metrics[3])) if len(metrics) >= 4 else None
        if offset is None or len(metrics) < offset + 8:
            return frozenset()
        flags = int.from_bytes(metrics[offset : offset + 8], "little")
        if flags == _UNSET_FLAGS:
            return frozenset()
        if flags & _HOTSPOT:
            now, limit = self._sensor(1000, "temp2_input"), self._sensor(1000, "temp2_crit")
            if not (now and limit and now >= limit - HOTSPOT_MARGIN):
                flags &= ~_HOTSPOT
        return frozenset(reason for reason, mask in _FLAGS.items() if flags & mask)


def _throttle_counts(metrics: bytes) -> dict[str, int] | None:
    layout = _COUNTERS_AT.get(tuple(metrics[2:4]))
    if layout is None or len(metrics) < max(layout[THERMAL]) + 4:
        return None
    return {
        reason: sum(int.from_bytes(metrics[offset : offset + 4], "little") for offset in offsets)
        for reason, offsets in layout.items()
    }
