"""What a check returns, and what `check --json` prints."""

from typing import Literal

from msgspec import Struct

Kind = Literal["node", "gpu", "link", "switch"]
Verdict = Literal["failed", "slow", "unchecked", "ok", "unrated", "skipped"]
"""The gravest comes first. `unrated`: it works, and has nothing to be compared with. `skipped`: it is drained."""
BAD: tuple[Verdict, ...] = ("failed", "slow")


class Figure(Struct, frozen=True, kw_only=True):
    metric: str
    value: float
    unit: str
    peers: int = 0
    peer_median: float | None = None
    last: float | None = None
    """Its level at the last check, or at an earlier one that was better."""


class Part(Struct, kw_only=True):
    """A GPU, a link, a node or a switch, with its verdict."""

    type: Kind
    name: str
    """`gpu-7`, `gpu-7:3`, `gpu-7:2,3` for a link between GPUs, `gpu-7,gpu-8` for one between nodes, or `dc1/leaf7`."""
    nodes: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    hardware: str = ""
    on_cpu: bool = False
    """True if a CPU was measured, as the node's GPUs are simulated or it has none."""
    verdict: Verdict = "unchecked"
    reason: str = ""
    figures: list[Figure] = []
    jobs: list[int] = []
    drained: bool = False
    """True if this check drained it."""


class Report(Struct, frozen=True, kw_only=True):
    verdict: Literal["ok", "failed", "incomplete"]
    parts: list[Part]
    notes: list[str] = []
