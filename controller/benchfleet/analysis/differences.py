"""What else differs between two cells, apart from their results."""

from collections.abc import Iterator

from benchfleet.analysis.cells import Cell, shares_of
from benchfleet.analysis.compared import GPU_COUNT, GPU_MODEL, NODE, Compared
from benchfleet.analysis.conditions import (
    FILE_KINDS,
    NETWORK,
    conditions_of,
    disturbances_of,
    kind_of,
    listed,
    says_what_ran,
)
from benchfleet.analysis.retries import retry_causes
from benchfleet.text.job_text import command_text
from benchfleet.text.network_text import span_text
from benchfleet_proto.record import JobRecord

COMMIT_DIGITS = 12
WORKLOAD = "workload"
"""The kind of key under which `benchfleet endpoint` records each benchmark's digest."""
_ABSENT = {"env": "unset", "file": "none", "program": "none", "command": "none"}
"""The kinds of key that a record lists in full, each with the word to show when one side lacks such a key."""

Row = tuple[str, str, str]
"""A difference: what differs, its old value, and its new one."""


def differences_between(base: Cell, new: Cell, compared: Compared) -> Iterator[Row]:
    yield from (row for row in _in_hardware(base, new) if row[0] not in compared.hardware)
    for key, was, now in sorted(_in_environment(base.launches, new.launches), key=lambda row: row[0]):
        if was != now and not compared.is_restated_by(key, was, now):
            absent = {_ABSENT.get(kind_of(key), "")}
            yield key, listed(was or absent), listed(now or absent)
    old_nodes, new_nodes = _nodes(base.launches), _nodes(new.launches)
    if old_nodes and new_nodes and old_nodes.isdisjoint(new_nodes) and NODE not in compared.hardware:
        yield NODE, listed(old_nodes), listed(new_nodes)
    for count_in, title in ((disturbances_of, "{}"), (retry_causes, "retried ({})")):
        before, after = count_in(base.launches), count_in(new.launches)
        for code in before | after:
            counts = f"{before[code]} of {len(base.launches)} runs", f"{after[code]} of {len(new.launches)} runs"
            yield title.format(code), *counts


def _in_hardware(base: Cell, new: Cell) -> Iterator[Row]:
    if base.hardware.kind and new.hardware.kind and base.hardware.kind != new.hardware.kind:
        yield GPU_MODEL, base.hardware.kind, new.hardware.kind
    if base.hardware.gpus and new.hardware.gpus and base.hardware.gpus != new.hardware.gpus:
        yield GPU_COUNT, str(base.hardware.gpus), str(new.hardware.gpus)


def _in_environment(base: list[JobRecord], new: list[JobRecord]) -> Iterator[tuple[str, set[str], set[str]]]:
    """Each key with its values on both sides. A key that only one side recorded is left out as unknown."""
    before, after = conditions_of(base), conditions_of(new)
    for key in before.keys() & after.keys():
        if key == "git_commit":
            yield key, *_commits(before[key], after[key])
        elif key == NETWORK and before[key] != after[key]:
            yield key, _span(base) or before[key], _span(new) or after[key]
        elif kind_of(key) not in (*_ABSENT, WORKLOAD):
            yield key, before[key], after[key]
    if (was := _workloads(before, after)) and (now := _workloads(after, before)):
        yield WORKLOAD, was, now
    if all(any(map(says_what_ran, side)) for side in (base, new)):
        for key in before.keys() | after.keys():
            was, now = before.get(key, set()), after.get(key, set())
            if kind_of(key) in _ABSENT and was != now and not _is_alike_on_shared_nodes(key, base, new):
                yield key, was, now
    else:
        was, now = ({command_text(launch.command) for launch in side} - {""} for side in (base, new))
        if was and now:
            yield "command", was, now


def _workloads(side: dict[str, set[str]], other: dict[str, set[str]]) -> set[str]:
    """The digests of a side's benchmarks, less those that the other side has under the same name."""
    return {digest for key in side if kind_of(key) == WORKLOAD and side[key] != other.get(key) for digest in side[key]}


def _is_alike_on_shared_nodes(key: str, base: list[JobRecord], new: list[JobRecord]) -> bool:
    """Whether a file is unchanged on the nodes that both sides ran on. Other nodes' copies have other times."""
    if kind_of(key) not in FILE_KINDS:
        return False
    before, after = (
        {(node, str(job.environment.get(key))) for job in side for node in _nodes([job])} for side in (base, new)
    )
    shared = {node for node, _ in before} & {node for node, _ in after}
    return bool(shared) and not any(node in shared for node, _ in before ^ after)


def _commits(was: set[str], now: set[str]) -> tuple[set[str], set[str]]:
    """Shorten both sides' commits, so that an older record's short id equals the full id that it begins."""
    known = was | now

    def shown(commit: str) -> str:
        starts = (commit[:length] for length in range(4, len(commit)))
        return next((start for start in starts if start in known), commit)[:COMMIT_DIGITS]

    return set(map(shown, was)), set(map(shown, now))


def _span(records: list[JobRecord]) -> set[str]:
    """Where a gang ran, with the switches' names. Empty unless that was the same for every launch."""
    spans = set(filter(None, (span_text(shares_of(record)) for record in records)))
    return spans if len(spans) == 1 else set()


def _nodes(records: list[JobRecord]) -> set[str]:
    return {share.node for record in records for share in shares_of(record)}
