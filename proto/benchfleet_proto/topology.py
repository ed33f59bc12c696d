"""A host's GPUs and the links between them."""

from collections.abc import Iterable

from msgspec import Struct

PCIE_LINKS = ("SYS", "NODE", "PHB", "PXB", "PIX")
"""PCIe classes as nvidia-smi names them, worst first."""

UNKNOWN_LINK = "?"
MAX_NETWORK_LEVELS = 16
MAX_NETWORK_LENGTH = 512


class Gpu(Struct, frozen=True, kw_only=True):
    """One schedulable device: a card, a MIG slice or a partition. All but `index` may be unknown."""

    index: int
    """What users see and select. Unique on a host, across vendors, and not always contiguous."""
    vendor: str | None = None
    """`nvidia` or `amd`."""
    model: str | None = None
    uuid: str | None = None
    memory: int | None = None
    """Usable bytes."""
    unified: bool = False
    """The memory is a pool shared with the host."""
    pci: str | None = None
    """As sysfs spells it: `0000:3b:00.0`."""
    numa: int | None = None
    cpus: str | None = None
    """The nearest CPUs, as the kernel lists them: `0-15,32-47`."""
    pcie_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    architecture: str | None = None
    driver: str | None = None
    mig: bool = False
    """A MIG slice. CUDA gives a process only one, so a job never gets a slice together with another GPU."""
    simulated: bool = False


class Topology(Struct, frozen=True, kw_only=True):
    gpus: tuple[Gpu, ...] = ()
    links: tuple[tuple[str, ...], ...] = ()
    """By position in `gpus`: `X` on the diagonal, else `NV<n>`, `XGMI<n>`, a PCIe class, or `?`."""
    no_peer_access: tuple[tuple[int, int], ...] = ()
    """Pairs of indices, lower first, known to be unable to reach each other's memory."""


def link_rank(link: str) -> int:
    """Higher is better. A wider NVLink or XGMI connection outranks a narrower one, and any outranks PCIe."""
    if link.startswith(("NV", "XGMI")):
        return 10 + int(link.lstrip("NVXGMI") or 1)
    return PCIE_LINKS.index(link) + 1 if link in PCIE_LINKS else 0


def xgmi_labels(qualities: Iterable[tuple[int, int]]) -> dict[tuple[int, int], str]:
    """Number a host's kinds of XGMI link, given as (weight, bandwidth), from `XGMI1` for its weakest."""
    kinds = sorted(set(qualities), key=lambda kind: (-kind[0], kind[1]))
    return {kind: f"XGMI{rank}" for rank, kind in enumerate(kinds, start=1)}
