"""Follow a real host's GPUs."""

import asyncio
import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import msgspec

from benchfleet_agent.gpus import findings, visibility
from benchfleet_agent.gpus.card import Card, Device, Fault
from benchfleet_agent.gpus.discovery import Discovery, Inventory
from benchfleet_agent.gpus.foreign import ForeignProcesses
from benchfleet_agent.gpus.host import Host, parse_cpus
from benchfleet_agent.gpus.monitor import Monitor
from benchfleet_agent.gpus.selection import restrict, select_visible
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import HostEvidence
from benchfleet_proto.topology import Topology

POLL_SECONDS = 5.0
PROBE_SECONDS = 10.0
"""A card that takes longer to answer is hung. A healthy driver can be busy for seconds freeing a large job's memory."""
POLLS_BETWEEN_LOOKS = 3
"""How often to look again for GPUs that did not answer."""

_Mark = tuple[float, dict[int, int | None]]
"""The host's monotonic clock, which a restart of the agent does not disturb, and each GPU's count of ECC errors."""


def _read_mark(mark: str) -> _Mark:
    try:
        return msgspec.json.decode(mark, type=_Mark)
    except msgspec.DecodeError:
        return time.monotonic(), {}


class HardwareMonitor(Monitor):
    def __init__(
        self, host: Host, only: str | None, owns: Callable[[int], bool], variables: Mapping[str, str] | None = None
    ) -> None:
        """`only` and the visibility `variables` each limit the GPUs that are offered."""
        super().__init__(Topology())
        self._only = only
        self._loop = asyncio.get_running_loop()
        self._discovery = Discovery(host, variables or {}, self._on_xid)
        self._inventory = Inventory()
        self._devices: dict[int, Device] = {}
        self._nearest_cpus: dict[int, set[int]] = {}
        self._foreign = ForeignProcesses(host, owns)
        self._xid_pending = False
        self._on_change: Callable[[], object] | None = None
        self._announced: object = None

    async def start(self) -> None:
        await self._look(strict=True)
        await self._probe(self._devices.values(), with_processes=True)
        self._announced = self._state()

    async def watch(self, on_change: Callable[[], object]) -> None:
        self._on_change = on_change
        self._publish()
        while self._devices or not self._inventory.complete:
            for _ in range(POLLS_BETWEEN_LOOKS):
                await asyncio.sleep(POLL_SECONDS)
                await self._probe(self._devices.values(), with_processes=True)
            if not self._inventory.complete:
                await self._look(strict=False)
                await self._probe(self._devices.values(), with_processes=True)
        await super().watch(on_change)

    def environment(self, indices: Sequence[int]) -> dict[str, str | None]:
        everything, vulkan = self._inventory.devices, self._inventory.vulkan
        devices = [everything[index] for index in indices if index in everything]
        ids = [device.runtime_id for device in devices]
        vendor = devices[0].gpu.vendor if devices else None
        # CUDA's numbers close up over a card that it cannot use.
        readings = (d.card.reading for d in everything.values() if d.gpu.vendor == vendor)
        if vendor == "nvidia" and any(reading.fault or reading.unready for reading in readings):
            ids = [device.gpu.uuid or device.runtime_id for device in devices]
        numbers = list(dict.fromkeys(vulkan[index] for index in indices if index in vulkan)) if vulkan else []
        vendors = {device.gpu.vendor for device in everything.values()}
        return visibility.variables(vendor, ids, None if devices and vulkan is None else numbers, vendors)

    def cpus(self, indices: Sequence[int]) -> set[int] | None:
        near = [self._nearest_cpus.get(index, set()) for index in indices]
        return set().union(*near) if near and all(near) else None

    def device(self, index: int) -> Device | None:
        return self._devices.get(index)

    def foreign_process(self, index: int) -> str | None:
        return self._foreign.describe(index)

    def mark(self, indices: Sequence[int]) -> str:
        errors = {index: self._devices[index].card.reading.ecc_errors for index in indices if index in self._devices}
        now = time.monotonic()
        for index in indices:
            self._foreign.hold(index, now)
        return msgspec.json.encode((now, errors)).decode()

    def resume(self, indices: Sequence[int], mark: str) -> None:
        for index in indices:
            self._foreign.hold(index, _read_mark(mark)[0])
        self._publish()

    def marked_at(self, mark: str) -> float | None:
        return _read_mark(mark)[0]

    async def evidence(self, indices: Sequence[int], mark: str) -> list[HostEvidence]:
        devices = [self._devices[index] for index in indices if index in self._devices]
        if not devices:
            return []
        since, errors = _read_mark(mark)
        had_containers = [index for index in indices if self._foreign.release(index, since)]
        # In a container the driver's pids are not ours, so the attempt itself may have looked foreign.
        await self._probe(devices, with_processes=bool(had_containers) or not self._foreign.gpus.isdisjoint(indices))
        found = [item for d in devices for item in findings.evidence_of(d, since, errors.get(d.gpu.index))]
        return findings.gravest_first(found)

    async def close(self) -> None:
        self._on_change = None
        self._discovery.close()

    async def _look(self, strict: bool) -> None:
        inventory = await self._discovery.look()
        try:
            chosen = self._choose(inventory)
        except InputError as error:
            if strict:
                raise
            chosen, inventory.problem = set(), inventory.problem or str(error)
        self._inventory = inventory
        self._devices = {index: inventory.devices[index] for index in sorted(chosen)}
        ours = os.sched_getaffinity(0)
        self._nearest_cpus = {index: parse_cpus(d.gpu.cpus or "") & ours for index, d in self._devices.items()}
        self.topology = restrict(inventory.topology, chosen)

    def _choose(self, inventory: Inventory) -> set[int]:
        if self._only is not None:
            return select_visible(inventory.topology.gpus, self._only, inventory.visible, not inventory.complete)
        return {index for index in inventory.visible if not inventory.devices[index].minor} or inventory.visible

    async def _probe(self, devices: Iterable[Device], with_processes: bool) -> None:
        cards = {device.card for device in devices}
        if len(cards) == 1:
            await self._probe_card(cards.pop(), with_processes)
        else:
            await asyncio.gather(*(self._probe_card(card, with_processes) for card in cards))
        self._publish()

    async def _probe_card(self, card: Card, with_processes: bool) -> None:
        try:
            reading = await card.lane.call(partial(card.probe, with_processes), PROBE_SECONDS)
        except TimeoutError:
            hang = Fault("hang", f"the driver has not answered about the GPU for over {PROBE_SECONDS:g} s")
            reading = dataclasses.replace(card.reading, fault=hang, processes=None)
        changed = reading.fault != card.reading.fault
        card.reading = reading
        if with_processes:
            for index, device in self._devices.items():
                if device.card is card:
                    if reading.processes is not None:
                        changed |= self._foreign.note(index, reading.processes.get(device.part, ()))
                    self._note_memory(device)
        if changed:
            self._publish()  # Without waiting for a card that hangs.

    def _note_memory(self, device: Device) -> None:
        """Raise a card's shared memory to the most that has been free, as a job may have held it at the first look."""
        memory = device.card.reading.memory
        if memory and memory > (device.gpu.memory or 0):
            device.gpu = msgspec.structs.replace(device.gpu, memory=memory)
            self.topology = msgspec.structs.replace(self.topology, gpus=tuple(d.gpu for d in self._devices.values()))

    def _on_xid(self) -> None:
        if not self._xid_pending:  # Xids can come in thousands.
            self._xid_pending = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._publish)

    def _publish(self) -> None:
        self._xid_pending = False
        self.foreign = tuple(sorted(self._foreign.gpus & self._devices.keys()))
        self.faults = {index: fault for index, d in self._devices.items() if (fault := findings.fault_of(d.card))}
        self.driver_problem = self._inventory.problem
        if self._devices and all(d.card.reading.unready for d in self._devices.values()):
            # That is the host's trouble, and jobs should wait for it as they do for a driver.
            unready = {index: d.card.reading.unready for index, d in self._devices.items()}
            self.driver_problem = self.driver_problem or unready[min(unready)]
            self.faults = {index: fault for index, fault in self.faults.items() if fault != unready[index]}
        readings = (device.card.reading for device in self._devices.values())
        domains = {reading.nvlink_domain for reading in readings if not (reading.fault or reading.unready)}
        self.nvlink_domain = domains.pop() if len(domains) == 1 else None
        if self._on_change and self._state() != self._announced:
            self._announced = self._state()
            self._on_change()

    def _state(self) -> object:
        return self.topology, self.driver_problem, self.foreign, self.faults, self.nvlink_domain
