"""What the agent asks of its host's GPUs."""

import asyncio
from collections.abc import Callable, Sequence

from benchfleet_agent.gpus import visibility
from benchfleet_agent.gpus.card import Device
from benchfleet_proto.messages import Assign, HostEvidence
from benchfleet_proto.topology import Topology


class Monitor:
    """A host whose GPUs never change, and have no sensors. `HardwareMonitor` follows real ones."""

    def __init__(self, topology: Topology) -> None:
        self.topology = topology
        self.driver_problem: str | None = None
        """Why GPUs that are on the PCI bus cannot be used, or why none is ready for work."""
        self.foreign: tuple[int, ...] = ()
        """The GPUs that processes outside benchfleet are computing on."""
        self.faults: dict[int, str] = {}
        """The GPUs that are unfit for work, each with the reason."""
        self.nvlink_domain: str | None = None
        """The NVLink domain that joins all the working GPUs to those of other hosts."""

    async def watch(self, on_change: Callable[[], object]) -> None:
        """Run for ever, and call `on_change` whenever one of these attributes has changed."""
        await asyncio.Event().wait()

    def environment(self, indices: Sequence[int]) -> dict[str, str | None]:
        """The variables that show a job these GPUs and no other. None means unset."""
        vendors = {gpu.index: gpu.vendor for gpu in self.topology.gpus}
        vendor = vendors.get(indices[0]) if indices else None
        return visibility.variables(vendor, [str(index) for index in indices], indices, set(vendors.values()))

    def cpus(self, indices: Sequence[int]) -> set[int] | None:
        """The CPUs to pin a job on these GPUs to, or None to leave it alone."""
        return None

    def device(self, index: int) -> Device | None:
        """The card behind a GPU, whose sensors can be read."""
        return None

    def foreign_process(self, index: int) -> str | None:
        """A process that computes on the GPU and is surely not of any attempt."""
        return None

    def stage(self, assignment: Assign) -> None:
        """Let simulated GPUs act out an attempt, until `evidence` notes its end."""

    def mark(self, indices: Sequence[int]) -> str:
        """Note the start of an attempt. The text stays valid across a restart of the agent."""
        return ""

    def resume(self, indices: Sequence[int], mark: str) -> None:
        """Note an attempt that an earlier agent marked."""

    def marked_at(self, mark: str) -> float | None:
        """When the mark was made, by the monotonic clock."""
        return None

    async def evidence(self, indices: Sequence[int], mark: str) -> list[HostEvidence]:
        """Note the end of an attempt, and say what went wrong with its GPUs since the mark, the gravest first."""
        return []

    async def close(self) -> None:
        """Let go of the drivers, without waiting for any call that hangs."""
