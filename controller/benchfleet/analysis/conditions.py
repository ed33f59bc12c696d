"""What else differs between two cells, apart from their results."""

import shlex
from collections import Counter
from collections.abc import Iterator

from benchfleet.analysis.cells import Cell, shares_of
from benchfleet.wording import first_few
from benchfleet_proto.record import JobRecord

MAX_VALUES_NAMED = 4
GPU_MODEL = "GPU model"


def conditions_of(records: list[JobRecord]) -> dict[str, set[str]]:
    """Every value that each part of the environment took."""
    seen: dict[str, set[str]] = {}
    for record in records:
        links = ", ".join(sorted({share.worst_link for share in shares_of(record) if share.worst_link}))
        command = shlex.join(record.command) if isinstance(record.command, list) else record.command
        for key, value in {"links": links, **record.environment, "command": command}.items():
            if key != "gpu_model" and value not in (None, ""):
                seen.setdefault(key, set()).add(f"{value:g}" if isinstance(value, float) else str(value))
    return seen


def disturbances_of(records: list[JobRecord]) -> Counter[str]:
    """How many of the jobs each disturbance touched."""
    lasts = [record.attempts[-1] for record in records if record.attempts]
    return Counter(code for last in lasts for code in dict.fromkeys(reason.code for reason in last.disturbances))


def differences_between(base: Cell, new: Cell) -> Iterator[tuple[str, str, str]]:
    """What, as it was, and as it is. What only one side recorded is unknown, and not a difference."""
    if base.hardware.kind and new.hardware.kind and base.hardware.kind != new.hardware.kind:
        yield GPU_MODEL, base.hardware.kind, new.hardware.kind
    if base.hardware.gpus and new.hardware.gpus and base.hardware.gpus != new.hardware.gpus:
        yield "GPU count", str(base.hardware.gpus), str(new.hardware.gpus)
    old_launches, new_launches = base.in_state("succeeded"), new.in_state("succeeded")
    before, after = conditions_of(old_launches), conditions_of(new_launches)
    for key, values in sorted(before.items()):
        if key in after and after[key] != values:
            yield key, listed(values), listed(after[key])
    old_nodes, new_nodes = _nodes(old_launches), _nodes(new_launches)
    if old_nodes and new_nodes and old_nodes.isdisjoint(new_nodes):
        yield "node", listed(old_nodes), listed(new_nodes)
    was, now = disturbances_of(old_launches), disturbances_of(new_launches)
    for code in was | now:
        yield code, f"{was[code]} of {len(old_launches)} runs", f"{now[code]} of {len(new_launches)} runs"


def listed(values: set[str]) -> str:
    return first_few(sorted(values), MAX_VALUES_NAMED)


def _nodes(records: list[JobRecord]) -> set[str]:
    return {share.node for record in records for share in shares_of(record)}
