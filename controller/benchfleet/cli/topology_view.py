"""What `topo` prints: a node's matrix of links, who holds each GPU, and its groups of well-linked GPUs."""

from collections.abc import Iterator

from benchfleet.server.placement import Group, chooser_for
from benchfleet.server.placement.layout import Layout, Pair, layout_of
from benchfleet.text.terminal import format_table, printable
from benchfleet.text.wording import counted
from benchfleet_proto.api import GpuView, NodeView
from benchfleet_proto.text import spans
from benchfleet_proto.topology import UNKNOWN_LINK, Topology, link_rank
from benchfleet_proto.units import format_size

MAX_LABELLED_GPUS = 16
"""With more GPUs than this, each cell of the table is one character, and a key says which link it means."""

_PCIE = {
    # label: the character for it, its colour, and what it means
    "PIX": ("#", "36", "one PCIe switch"),
    "PXB": ("+", "36", "several PCIe switches"),
    "PHB": ("=", "33", "a PCIe host bridge"),
    "NODE": ("-", "33", "host bridges of one NUMA node"),
    "SYS": (".", "31", "between sockets"),
    UNKNOWN_LINK: ("?", "2", "unknown"),
}
_FAST_LINK_CHARACTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_STATE_COLOURS = {"free": "32", "busy": "34", "foreign": "35", "drained": "33"}
_OUT_OF_USE_COLOUR = "31"
_BOLD, _DIM, _GREEN = "1", "2", "32"


def render(node: NodeView, colour: bool) -> str:
    topology = Topology(gpus=tuple(node.gpus), links=node.links, no_peer_access=node.no_peer_access)
    by_index = {gpu.index: gpu for gpu in node.gpus}
    gpus = [by_index[index] for index in sorted(by_index)]
    places = {"network": node.network, "NVLink domain": node.nvlink_domain}
    sections = [[_title(node, colour), *(f"{kind}: {printable(name)}" for kind, name in places.items() if name)]]
    if len(gpus) > 1:
        sections.append(_matrix(layout_of(topology), gpus, colour))
    if gpus:
        sections.append(_holders(gpus, colour))
    free = {gpu.index for gpu in gpus if gpu.state == "free"}
    if rows := list(_group_rows(chooser_for(topology).groups(), free, depth=0)):
        sections.append(format_table(["GROUP", "WORST LINK", "MEMORY", "NUMA", "FREE"], rows).split("\n"))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _paint(text: str, code: str, colour: bool) -> str:
    return f"\x1b[{code}m{text}\x1b[0m" if colour else text


def _title(node: NodeView, colour: bool) -> str:
    count, free = len(node.gpus), sum(gpu.state == "free" for gpu in node.gpus)
    simulated = "simulated " if node.simulated or (count and all(gpu.simulated for gpu in node.gpus)) else ""
    gpus = f"{counted(count, simulated + 'GPU')}, {free} free" if count else "no GPUs"
    state = f"{node.state} ({printable(node.reason)})" if node.reason else node.state
    return f"{_paint(printable(node.name), _BOLD, colour)}  {state}  {gpus}"


def _matrix(layout: Layout, gpus: list[GpuView], colour: bool) -> list[str]:
    pairs = set(layout.pairs_within(list(range(len(gpus)))))
    labels = sorted({pair.label for pair in pairs}, key=lambda label: (-link_rank(label), label))
    compact, digits = len(gpus) > MAX_LABELLED_GPUS, len(str(gpus[-1].index))
    characters = {label: _PCIE[label][0] if label in _PCIE else "Z" for label in labels}
    characters |= zip((label for label in labels if label not in _PCIE), _FAST_LINK_CHARACTERS, strict=False)
    lacks_peer_access = not all(pair.peer_access for pair in pairs)

    def text(pair: Pair) -> str:
        return characters[pair.label] if compact else pair.label + "!" * (not pair.peer_access)

    def paint_link(cell: str, label: str) -> str:
        return _paint(cell, _PCIE[label][1] if label in _PCIE else _GREEN, colour)

    width = 1 if compact else max(digits, *(len(text(pair)) for pair in pairs)) + 1
    cells = {pair: paint_link(text(pair).rjust(width), pair.label) for pair in pairs}
    diagonal = _paint(("\\" if compact else "X").rjust(width), _DIM, colour)

    def line(title: str, row: list[str]) -> str:
        step = 8 if compact else len(row)
        return title + " " + " ".join("".join(row[start : start + step]) for start in range(0, len(row), step))

    numbers, margin = [str(gpu.index).rjust(digits) for gpu in gpus], " " * (digits + 4)
    if compact:  # Numbers read downwards.
        lines = [line(margin, [number[place] for number in numbers]).rstrip() for place in range(digits)]
    else:
        lines = [line(margin, [number.rjust(width) for number in numbers])]
    for position, (gpu, row) in enumerate(zip(gpus, layout.pairs, strict=True)):
        title = _paint(f"GPU {numbers[position]}", _STATE_COLOURS.get(gpu.state, _OUT_OF_USE_COLOUR), colour)
        lines.append(line(title, [diagonal if other == position else cells[pair] for other, pair in enumerate(row)]))

    lines.append("")
    label_width = max(map(len, labels))
    for label in labels:
        name = f"{characters[label]}  " * compact + label.ljust(label_width)
        meaning = _PCIE[label][2] if label in _PCIE else "NVLink" if label.startswith("NV") else "Infinity Fabric"
        lines.append(f"{paint_link(name, label)}  {meaning}")
    if lacks_peer_access and compact:
        lines += _without_peer_access(layout)
    elif lacks_peer_access:
        lines.append(f"{'!'.ljust(label_width)}  no peer access")
    return lines


def _without_peer_access(layout: Layout) -> Iterator[str]:
    blocked: dict[tuple[int, ...], list[int]] = {}
    for device, row in zip(layout.devices, layout.pairs, strict=True):
        others = tuple(other.number for other, pair in zip(layout.devices, row, strict=True) if not pair.peer_access)
        if others:
            blocked.setdefault(others, []).append(device.number)
    for others, numbers in blocked.items():
        yield f"no peer access from {spans(numbers)} to {spans(others)}"


def _holders(gpus: list[GpuView], colour: bool) -> list[str]:
    """GPUs that differ only in their index share a row."""
    rows: dict[tuple[object, ...], list[GpuView]] = {}
    for gpu in gpus:
        marks = [mark for mark, is_so in [("MIG slice", gpu.mig), ("simulated", gpu.simulated)] if is_so]
        model = (gpu.model or gpu.vendor or "unknown") + (f" ({', '.join(marks)})" if marks else "")
        memory = (format_size(gpu.memory) if gpu.memory else "unknown") + " shared" * gpu.unified
        narrow = gpu.pcie_width and gpu.pcie_max_width and gpu.pcie_width < gpu.pcie_max_width
        slot = f"x{gpu.pcie_width} of x{gpu.pcie_max_width}" if narrow else None
        rows.setdefault((gpu.state, gpu.job, model, memory, gpu.numa, slot, gpu.reason), []).append(gpu)
    header, *lines = format_table(
        ["GPU", "STATE", "JOB", "MODEL", "MEMORY", "NUMA", "PCIE", "REASON"],
        [(spans(gpu.index for gpu in alike), *row) for row, alike in rows.items()],
    ).split("\n")
    states = [alike[0].state for alike in rows.values()]
    return [header] + [
        line.replace(state, _paint(state, _STATE_COLOURS.get(state, _OUT_OF_USE_COLOUR), colour), 1)
        for line, state in zip(lines, states, strict=True)
    ]


def _group_rows(groups: tuple[Group, ...], free: set[int], depth: int) -> Iterator[tuple[object, ...]]:
    for group in groups:
        yield (
            "  " * depth + spans(group.gpus),
            group.worst_link,
            format_size(group.memory) if group.memory else "unknown",
            group.numa,
            f"{len(free.intersection(group.gpus))} of {len(group.gpus)}",
        )
        yield from _group_rows(group.groups, free, depth + 1)
