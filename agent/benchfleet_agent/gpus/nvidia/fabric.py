"""Whether a card has joined its NVSwitch fabric, and which. Hopper and later cards say; older ones do not."""

import ctypes
from enum import Enum, auto
from typing import Any, NamedTuple
from uuid import UUID

import pynvml

from benchfleet_agent.gpus.nvidia.nvml import ask

_NOT_STARTED, _IN_PROGRESS, _COMPLETED = 1, 2, 3


class Fabric(Enum):
    READY = auto()
    """The card has joined, or has no fabric to join."""
    WAITING = auto()
    """CUDA fails with error 802 until Fabric Manager has registered the card."""
    REFUSED = auto()
    """The registration failed. The card computes, but has no peer access over NVLink."""


class Membership(NamedTuple):
    state: Fabric
    domain: str | None = None
    """The NVLink domain that reaches beyond this host. Cards are peers if both cluster UUID and clique id agree."""


def fabric_of(handle: Any) -> Membership:
    # The later call is missing from old drivers and old releases of pynvml, and the earlier one is being withdrawn.
    for name in ("GpuFabricInfoV", "GpuFabricInfo"):
        if not hasattr(pynvml, f"nvmlDeviceGet{name}"):
            continue
        info = getattr(pynvml, f"c_nvml{name}_t")()
        if ask(name, handle, ctypes.byref(info)) is None:
            continue
        if info.state in (_NOT_STARTED, _IN_PROGRESS):
            return Membership(Fabric.WAITING)
        if info.state != _COMPLETED or info.status == pynvml.NVML_ERROR_NOT_SUPPORTED:
            break
        if info.status != pynvml.NVML_SUCCESS:
            return Membership(Fabric.REFUSED)
        # The raw bytes, since old releases of pynvml declare the field as text, which ends at the first zero.
        cluster = UUID(bytes=ctypes.string_at(ctypes.addressof(info) + type(info).clusterUuid.offset, 16))
        # A host whose NVSwitches are its own, such as an HGX H100, reports a UUID of zeros.
        return Membership(Fabric.READY, f"{cluster}.{getattr(info, 'cliqueId', 0)}" if cluster.int else None)
    return Membership(Fabric.READY)
