"""NVIDIA GPUs, through NVML. The other modules are loaded only on a host that has the library, to save memory."""

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING

from benchfleet_agent.gpus.card import Survey
from benchfleet_agent.gpus.host import Host

if TYPE_CHECKING:
    from benchfleet_agent.gpus.nvidia.driver import Driver


class Nvidia:
    def __init__(self, host: Host, on_xid: Callable[[], None]) -> None:
        self._host = host
        self._on_xid = on_xid
        self._driver: Driver | None = None

    async def survey(self, seconds: float) -> Survey:
        if self._driver is None and _has_nvml():
            from benchfleet_agent.gpus.nvidia.driver import Driver

            self._driver = Driver(self._host, self._on_xid)
        missing = Survey(problem="libnvidia-ml.so.1 is not installed", complete=False)
        survey = await self._driver.survey(seconds) if self._driver else missing
        if survey.devices:
            return survey
        # Any other driver holds a card for a virtual machine.
        on_bus = self._host.gpus_on_bus("nvidia")
        drivers = {address: driver for address, driver in on_bus.items() if driver in ("nvidia", "nouveau", "")}
        if not drivers:
            # WSL's and Jetson's GPUs are not on the bus, and their driver may be slow to start.
            return Survey(complete=not any(self._host.may_open(device) for device in ("dxg", "nvmap")))
        survey.maybe_display_only = set(drivers.values()) == {"nouveau"}
        cause = "nouveau holds it" if survey.maybe_display_only else survey.problem or "NVML lists none"
        survey.problem = f"there is an NVIDIA GPU at {min(drivers)}, but it cannot be used: {cause}; try `nvidia-smi`"
        return survey

    def close(self) -> None:
        if self._driver:
            self._driver.close()


def _has_nvml() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True
