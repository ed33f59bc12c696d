"""What the vendors' packages have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from benchfleet_agent.gpus.lane import Lane
from benchfleet_agent.gpus.pcie import Slot
from benchfleet_agent.gpus.sample import Sample
from benchfleet_proto.topology import Gpu


class Fault(NamedTuple):
    """Why a card is unfit. `kind` ends the name of a diagnosis's rule."""

    kind: str
    text: str


@dataclass(frozen=True)
class Reading:
    """A look at a card's health."""

    fault: Fault | None = None
    ecc_errors: int | None = None
    """How many uncorrected ECC errors there have been since the driver was loaded."""
    cleared_at: float = 0.0
    """When the driver last said that the card needs no recovery, by the monotonic clock."""
    processes: dict[int | None, set[int]] | None = None
    """The pids that compute on each `Device.part`, if they were asked for."""
    memory: int | None = None
    """What a card that shares the host's memory could use now."""
    unready: str | None = None
    """Why a sound card cannot take work. Unlike a fault, it is never evidence about an attempt."""
    nvlink_domain: str | None = None


class Card(ABC):
    """A whole GPU with any slices or partitions, which fail as one. It has its own thread, as a call may hang."""

    def __init__(self) -> None:
        self.lane = Lane()
        self.reading = Reading()
        self.slot: Slot | None = None
        self.xids: dict[tuple[int, int | None], float] = {}
        """When each (code, part) was last reported, by the monotonic clock."""

    @abstractmethod
    def probe(self, with_processes: bool) -> Reading:
        """Look at the card's health. It blocks, so it runs on the card's lane."""

    def sample(self, part: int | None) -> Sample | None:
        """The sensors of one `Device.part`, or None if the card does not answer. Blocks too."""
        sample = self.read_sensors(part)
        return self.slot.add_lanes(sample) if sample and self.slot else sample

    def read_sensors(self, part: int | None) -> Sample | None:
        """The vendor's part of `sample`."""
        return None


@dataclass
class Device:
    """A GPU as jobs are given it: a whole card, or a slice or a partition of one."""

    gpu: Gpu
    card: Card
    runtime_id: str
    """What CUDA or HIP calls it."""
    part: int | None = None
    """The driver's number for it within the card: a MIG instance, or a KFD id."""
    minor: bool = False
    """Graphics built into a CPU, too small to be what anyone means by a GPU beside a real one."""
    render_minor: int | None = None
    """The N of an AMD GPU's /dev/dri/renderDN."""


@dataclass
class Survey:
    """One vendor's findings. Devices are numbered from 0, and pairs of those numbers have the lower first."""

    devices: list[Device] = field(default_factory=list)
    links: dict[tuple[int, int], str] = field(default_factory=dict)
    no_peer_access: set[tuple[int, int]] = field(default_factory=set)
    problem: str | None = None
    maybe_display_only: bool = False
    """The GPUs that `problem` is about may be there just to drive a screen."""
    complete: bool = True
    """False if another look could find more."""
    denied: list[int] = field(default_factory=list)
    """The numbers of cards that this user may not open. The runtime does not count them."""


class Vendor(Protocol):
    async def survey(self, seconds: float) -> Survey:
        """Find the vendor's GPUs. Called again while any survey is incomplete. Each driver call may take `seconds`."""

    def close(self) -> None:
        """Let go of the driver, without waiting for any call that hangs."""
