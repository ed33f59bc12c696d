"""Repeating a cell only until its metrics are known precisely enough."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import TYPE_CHECKING

import msgspec

from benchfleet_proto.record import Metric
from benchfleet_proto.spec import Params, Precision

if TYPE_CHECKING:
    from benchfleet.scheduler.jobs import Job

MAX_METRICS_FOLLOWED = 50

Samples = dict[str, list[float]]
"""For each metric of a cell, a value from each repeat."""


@dataclass(slots=True)
class Cell:
    unfinished: int = 0
    samples: Samples = field(default_factory=dict)
    spare: deque["Job"] = field(default_factory=deque)
    """Repeats that have an id, and become jobs only if they are needed."""


def cell_key(params: Params) -> str:
    return msgspec.json.encode(params, order="sorted").decode()


def with_sample(samples: Samples, metrics: Iterable[Metric]) -> Samples:
    """Time and memory count only for a job that has no other metric."""
    measured = [metric for metric in metrics if metric.value is not None and not metric.partial]
    chosen = [metric for metric in measured if metric.is_own]
    chosen = chosen or [metric for metric in measured if metric.name == "wall_time"]
    printed: Samples = {}
    for metric in chosen:
        key = cell_key({"": [metric.step or "", metric.name], **metric.labels})
        if key in printed or len(printed) < MAX_METRICS_FOLLOWED:
            printed.setdefault(key, []).append(metric.value or 0.0)
    # A metric that is printed several times in one launch is still one sample.
    return samples | {key: [*samples.get(key, []), median(values)] for key, values in printed.items()}


def is_precise(samples: Samples, wanted: Precision) -> bool:
    from benchfleet.analysis import relative_half_width

    if max(map(len, samples.values()), default=0) < wanted.least:
        return False
    widths = map(relative_half_width, samples.values())
    return all(width is not None and width <= wanted.half_width for width in widths)
