"""Turns a matrix into its cells."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import product

from benchfleet_proto.api import Pin
from benchfleet_proto.spec import Condition, JobSpec, Matrix, Params, param_text

Position = tuple[int, Params, Pin | None]
"""The repeat (from 1), the cell and the pin."""


def cell_bound(matrix: Matrix | None) -> int:
    """The number of cells before `exclude`, found without making any."""
    return math.prod(map(len, matrix.axes.values())) if matrix else 1


def cells(matrix: Matrix | None) -> list[Params]:
    """Every cell, as nested loops over the axes would give them: the first axis is the outermost loop.

    The journal stores a spec and an id range, so this order says which job is which and must never change.
    `exclude` and `where` see only what the axes set. Overrides apply in order, so the last one wins.
    """
    if matrix is None:
        return [{}]
    conditions = [*matrix.exclude, *(override.where for override in matrix.overrides)]
    start, axes = condition_masks(matrix, conditions)
    changes = lru_cache(maxsize=1024)(partial(override_changes, matrix))
    excluded = (1 << len(matrix.exclude)) - 1
    kept = []
    for choices in product(*map(zip, matrix.axes.values(), axes)):
        cell: Params = {}
        held = start
        for value, mask in choices:
            cell |= value
            held &= mask
        if not held & excluded:
            cell |= changes(held >> len(matrix.exclude))
            kept.append(cell)
    return kept


def condition_masks(matrix: Matrix, conditions: list[Condition]) -> tuple[int, list[list[int]]]:
    """A bit for each condition: those that can hold at all, and those that each value of each axis leaves possible.

    A cell then meets the conditions whose bits survive an AND, so a long `exclude` adds next to nothing per cell.
    """
    naming: dict[str, int] = {}
    allowing: dict[tuple[str, str | None], int] = {}
    for position, condition in enumerate(conditions):
        for key, allowed in condition.items():
            naming[key] = naming.get(key, 0) | 1 << position
            for text in map(param_text, allowed):
                allowing[key, text] = allowing.get((key, text), 0) | 1 << position

    everything = possible = (1 << len(conditions)) - 1
    unset = set(naming)
    axes = []
    for values in matrix.axes.values():
        masks = [everything] * len(values)
        for key in naming.keys() & {key for value in values for key in value}:
            unset.discard(key)
            for index, value in enumerate(values):
                actual = param_text(value[key]) if key in value else None
                masks[index] &= ~naming[key] | allowing.get((key, actual), 0)
        axes.append(masks)
    for key in unset:
        possible &= ~naming[key]
    return possible, axes


def override_changes(matrix: Matrix, held: int) -> Params:
    """The parameters that a cell gets from the overrides whose bits are set in `held`."""
    changes: Params = {}
    while held:
        lowest = held & -held
        changes.update(matrix.overrides[lowest.bit_length() - 1].values)
        held ^= lowest
    return changes


def positions(spec: JobSpec, pins: list[Pin], params: Params | None = None) -> Iterator[Position]:
    """The jobs of a spec in order: every cell once, then every cell again, so that slow drift favours no cell."""
    targets: list[Pin | None] = [*pins] or [None]
    return product(range(1, spec.repeat + 1), cells(spec.matrix) if spec.matrix else [params or {}], targets)


def pinned_params(params: Params, pin: Pin | None) -> Params:
    """Add a pin's node and GPUs to the parameters, since results are grouped and matched by them too."""
    if pin is None:
        return params
    return {"node": ",".join(pin.nodes)} | ({"gpu": ",".join(map(str, pin.gpus))} if pin.gpus else {}) | params
