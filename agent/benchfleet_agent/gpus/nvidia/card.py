"""One NVIDIA card, through NVML. Everything here blocks, and any call may be unsupported."""

import ctypes
import dataclasses
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pynvml
from msgspec.structs import replace

from benchfleet_agent.gpus.card import Card, Fault, Reading
from benchfleet_agent.gpus.host import Host
from benchfleet_agent.gpus.nvidia.fabric import Fabric, fabric_of
from benchfleet_agent.gpus.nvidia.nvml import FATAL, ask, running
from benchfleet_agent.gpus.nvidia.sensors import memory_used, read_sensors
from benchfleet_agent.gpus.pcie import Slot
from benchfleet_agent.gpus.sample import Sample
from benchfleet_agent.gpus.unseen import hides_processes, unseen_pids
from benchfleet_agent.keeper.kernel_files import read
from benchfleet_proto.topology import Gpu
from benchfleet_proto.units import GIB

XID_EVENT = 0x8
NO_INSTANCE = 0xFFFFFFFF
MAX_DESKTOP_MEMORY = GIB
"""A process that both draws and computes is part of a desktop up to this size, and a Vulkan workload beyond it."""

_BYSTANDERS = ("gnome-remote-de", "gnome-shell", "kwin_", "Xorg", "Xwayland", "sunshine", "nvidia-cuda-mps")
_UNIFIED_MODELS = ("GB10", "Orin", "Thor", "Tegra", "Xavier")
_SWITCH = 2
_SWITCH_LINKS_FIELD, _RECOVERY_FIELD = 147, 230
_RECOVERIES = {1: "a reset", 2: "a reboot", 4: "a reset", 6: "a reset", 7: "a reboot"}
_AFFINITY_WORDS = 16
_NO_SLICES = "MIG is on and no slice exists; make some, or turn it off, and restart the agent"
_NO_FABRIC = "the NVSwitch fabric is not ready, so CUDA would fail with error 802; check nvidia-fabricmanager"


def address_of(handle: Any) -> int | None:
    """The address in an NVML handle, by which two can be compared. The handles themselves compare by identity."""
    return ctypes.cast(handle, ctypes.c_void_p).value


def _sysfs_address(info: Any) -> str | None:
    domain, _, rest = (info.busId if info else "").lower().partition(":")
    return f"{domain.lstrip('0'):0>4}:{rest}" if rest and not rest.startswith("ff:ff") else None


def _is_numa_node(handle: Any) -> bool:
    node = ask("NumaNodeId", handle) if hasattr(pynvml, "nvmlDeviceGetNumaNodeId") else None
    return node is not None and node >= 0


def _fault(error: Any) -> Fault:
    if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
        return Fault("reset", "the driver says that the GPU needs a reset")
    return Fault("lost", f"the GPU is lost (NVML: {error})")


@dataclass(frozen=True)
class Identity:
    gpu: Gpu
    slices: list[tuple[int | None, Gpu]] | None = None
    """With MIG on, each slice and its instance."""
    nvlinks: Counter[str | None] = field(default_factory=Counter)
    """How many active links lead to each PCI address. None stands for a switch."""
    fabric: Fabric = Fabric.READY


class NvidiaCard(Card):
    def __init__(self, host: Host, position: int) -> None:
        super().__init__()
        self._host = host
        self._position = position
        self.handle: Any = None
        self.identity: Identity | None = None
        self.denied = False
        self._slice_handles: dict[int | None, Any] = {}
        self._fault = Fault("lost", "the driver has not described the GPU")
        self._memory_shows_unseen = False

    @property
    def settled(self) -> bool:
        """Whether the identity is final. Links read before the fabric is up may be missing or refuse peers."""
        return self.identity is not None and self.identity.fabric is not Fabric.WAITING

    def identify(self, driver: str | None, events: Any) -> None:
        """Read what the card is and store that, so that an answer that comes after its deadline is not wasted."""
        if self.settled:
            return
        try:
            identity = self.identity or self._introduce(driver, events)
            identity = dataclasses.replace(identity, fabric=fabric_of(self.handle).state, nvlinks=self._nvlinks())
        except pynvml.NVMLError as error:
            self.denied = error.value == pynvml.NVML_ERROR_NO_PERMISSION
            self._fault = _fault(error)
        else:
            self.identity, self.denied = identity, False

    def _introduce(self, driver: str | None, events: Any) -> Identity:
        self.handle = pynvml.nvmlDeviceGetHandleByIndex(self._position)
        gpu = self._describe(driver)
        self.slot = Slot(self._host, gpu.pci, gpu.pcie_width)
        # Where the GPU's memory is the host's, or a NUMA node of it, the kernel's caches count as used too.
        own_memory = not gpu.unified and not _is_numa_node(self.handle)
        self._memory_shows_unseen = own_memory and hides_processes(self._host)
        mig_mode = ask("MigMode", self.handle)
        slices = self._slices(gpu) if mig_mode and mig_mode[0] else None
        self._subscribe(events)
        return Identity(gpu, slices)

    def _describe(self, driver: str | None) -> Gpu:
        uuid = ask("UUID", self.handle, vital=True)
        model = ask("Name", self.handle)
        pci = _sysfs_address(ask("PciInfo", self.handle))
        memory = self._memory(self.handle)
        # Some drivers answer for shared memory with figures that mean nothing.
        unified = any(name in (model or "") for name in _UNIFIED_MODELS) or memory == 0
        numa = self._host.numa(pci)
        if numa is None:
            numa = self._nearest_memory()
        capability = ask("CudaComputeCapability", self.handle)
        return Gpu(
            index=self._position,
            vendor="nvidia",
            model=model,
            uuid=uuid,
            memory=self._host.available_memory() if unified else memory,
            unified=unified,
            pci=pci,
            numa=numa,
            cpus=self._host.cpus(numa),
            # An idle card drops to a lower generation, but a narrow slot shows only in the current width.
            pcie_generation=ask("MaxPcieLinkGeneration", self.handle) or None,
            pcie_width=ask("CurrPcieLinkWidth", self.handle) or None,
            pcie_max_width=ask("MaxPcieLinkWidth", self.handle) or None,
            architecture=f"sm_{capability[0]}{capability[1]}" if capability else None,
            driver=driver,
        )

    @staticmethod
    def _memory(handle: Any) -> int | None:
        """A GPU's total memory, including what the driver reserves. It is 0 for a GPU with no memory of its own."""
        try:
            return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total)
        except pynvml.NVMLError as error:
            return 0 if error.value == pynvml.NVML_ERROR_NOT_SUPPORTED else None

    def _nearest_memory(self) -> int | None:
        words = ask("MemoryAffinity", self.handle, _AFFINITY_WORDS, pynvml.NVML_AFFINITY_SCOPE_NODE) or []
        mask = sum(int(word) << 64 * position for position, word in enumerate(words))
        nodes = [node for node in range(mask.bit_length()) if mask >> node & 1]
        if len(nodes) > 1:
            nodes = [node for node in nodes if self._host.cpus(node)]  # On Grace hosts, the others are GPU memory.
        return nodes[0] if len(nodes) == 1 else None

    def _slices(self, card: Gpu) -> list[tuple[int | None, Gpu]]:
        slices = []
        for slot in range(ask("MaxMigDeviceCount", self.handle) or 0):
            handle = ask("MigDeviceHandleByIndex", self.handle, slot)
            if handle and (uuid := ask("UUID", handle)):
                model, memory = ask("Name", handle) or card.model, self._memory(handle) or None
                gpu = replace(card, uuid=uuid, model=model, memory=memory, unified=False, mig=True)
                instance = ask("GpuInstanceId", handle)
                slices.append((instance, gpu))
                self._slice_handles[instance] = handle
        return slices

    def _nvlinks(self) -> Counter[str | None]:
        ends: Counter[str | None] = Counter()
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
            if ask("NvLinkState", self.handle, link):
                is_switch = ask("NvLinkRemoteDeviceType", self.handle, link) == _SWITCH
                # A virtual machine hides the switch, and leaves the far end's address blank.
                ends[None if is_switch else _sysfs_address(ask("NvLinkRemotePciInfo", self.handle, link))] += 1
        ends[None] = max(ends[None], self._field(_SWITCH_LINKS_FIELD) or 0)
        return ends

    def _field(self, number: int) -> int | None:
        values = ask("FieldValues", self.handle, [number])
        return int(values[0].value.uiVal) if values and values[0].nvmlReturn == pynvml.NVML_SUCCESS else None

    def _subscribe(self, events: Any) -> None:
        if events and (ask("SupportedEventTypes", self.handle) or 0) & XID_EVENT:
            try:
                pynvml.nvmlDeviceRegisterEvents(self.handle, XID_EVENT, events)
            except pynvml.NVMLError as error:
                if error.value in FATAL:
                    raise

    def probe(self, with_processes: bool) -> Reading:
        if self.identity is None:
            return Reading(self._fault)
        started = time.monotonic()
        try:
            ask("PerformanceState", self.handle, vital=True)
            recovery = self._field(_RECOVERY_FIELD)
            rows = ask("RemappedRows", self.handle)
            errors = ask(
                "TotalEccErrors", self.handle, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
            )
            processes = self._processes(sliced=self.identity.slices is not None) if with_processes else None
            fabric = fabric_of(self.handle)
        except pynvml.NVMLError as error:
            return Reading(_fault(error))
        fault = None
        if recovery in _RECOVERIES:
            fault = Fault("reset", f"the driver says that the GPU needs {_RECOVERIES[recovery]}")
        elif rows and rows[3]:
            fault = Fault("remap", "a bad row of the GPU's memory could not be replaced")
        memory = self._host.available_memory() if self.identity.gpu.unified else None
        unready = self._unready(self.identity, fabric.state)
        return Reading(fault, errors, started if recovery == 0 else 0.0, processes, memory, unready, fabric.domain)

    @staticmethod
    def _unready(identity: Identity, fabric: Fabric) -> str | None:
        if identity.slices == []:
            return _NO_SLICES
        # A card that has just joined waits for the next look, which reads its links again.
        return _NO_FABRIC if Fabric.WAITING in (identity.fabric, fabric) else None

    def read_sensors(self, part: int | None) -> Sample | None:
        if self.identity is None:
            return None
        try:
            whole = read_sensors(self.handle, self.identity.gpu.unified)
            return whole.of_part(memory_used(self._slice_handles[part])) if part in self._slice_handles else whole
        except pynvml.NVMLError:
            return None  # The next probe names the fault.

    def _processes(self, sliced: bool) -> dict[int | None, set[int]]:
        if sliced:
            # Asking the whole card needs privilege, and asking a slice does not.
            slots = range(ask("MaxMigDeviceCount", self.handle) or 0)
            handles = filter(None, (ask("MigDeviceHandleByIndex", self.handle, slot) for slot in slots))
            found: dict[int | None, set[int]] = {}
            for handle in handles:
                found.setdefault(ask("GpuInstanceId", handle), set()).update(self._computing(handle))
            return found
        return {None: self._computing(self.handle)}

    def _computing(self, handle: Any) -> set[int]:
        computing = running("Compute", handle)
        if not (computing or self._memory_shows_unseen):
            return set()
        graphics = running("Graphics", handle)
        drawing = {process.pid for process in graphics}
        pids = {
            process.pid
            for process in computing + running("MPSCompute", handle)
            if not (process.pid in drawing and (process.usedGpuMemory or 0) < MAX_DESKTOP_MEMORY)
            and not read(self._host.root / f"proc/{process.pid}/comm").startswith(_BYSTANDERS)
        }
        return self._unseen(handle, computing + graphics) if self._memory_shows_unseen and not pids else pids

    def _unseen(self, handle: Any, listed: list[Any]) -> set[int]:
        """Detect processes of other PID namespaces, which the driver does not list, from the memory that they hold."""
        # The first version of this call counts what the driver reserves, so it will not do.
        if not (info := ask("MemoryInfo", handle, pynvml.nvmlMemory_v2)):
            return set()
        explained = sum({process.pid: process.usedGpuMemory or 0 for process in listed}.values())
        rates, has_display = ask("UtilizationRates", handle), bool(ask("DisplayActive", self.handle))
        return unseen_pids(info.used - explained, busy=bool(rates and rates.gpu), has_display=has_display)
