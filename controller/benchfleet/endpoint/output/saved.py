"""Finding saved levels, and reading them back for the plots."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from benchfleet.endpoint.output.store import EARLIER, LEVEL_FOLDER, SUMMARY, TIMELINE
from benchfleet.endpoint.records import Level, Moment
from benchfleet_proto.errors import InputError
from benchfleet_proto.text import read_text
from benchfleet_proto.units import MIB

MAX_FOLDERS_SEARCHED = 200_000
MAX_SUMMARY_BYTES = MIB


class Run(NamedTuple):
    folder: Path
    levels: list[Level]


Runs = dict[str, Run]


def summaries_in(output_dir: Path) -> list[Path]:
    return [path for path in output_dir.glob(f"*/*/{SUMMARY}") if LEVEL_FOLDER.fullmatch(path.parent.name)]


def summaries_under(root: Path) -> Iterator[Path]:
    """Find the saved levels at any depth below `root`, such as among jobs' artifacts."""
    if not root.is_dir():
        raise InputError(f"--plot-only: {root} is not a folder")
    for number, (folder, children, files) in enumerate(os.walk(root.resolve())):
        if number == MAX_FOLDERS_SEARCHED:
            raise InputError(f"{root} has over {MAX_FOLDERS_SEARCHED} folders; name one nearer the results")
        children[:] = [child for child in children if child != EARLIER]
        if SUMMARY in files and LEVEL_FOLDER.fullmatch(os.path.basename(folder)):
            yield Path(folder, SUMMARY)


def read_runs(summaries: Iterable[Path], note: Callable[[str], None]) -> Runs:
    """Read each run's complete levels, by its name. Runs that share a name get the differing part of their paths."""
    runs: dict[Path, list[Level]] = {}
    for path in sorted(set(summaries), key=_naturally):
        try:
            level = msgspec.json.decode(read_text(path, MAX_SUMMARY_BYTES), type=Level)
        except (InputError, ValueError, RecursionError) as error:
            note(f"warning: {path} is left out of the plots: {error}")
            continue
        if level.complete and level.succeeded and level.load > 0:
            runs.setdefault(path.parent.parent, []).append(level)
    names = {run: levels[0].name if run.parent.name == EARLIER else run.name for run, levels in runs.items()}
    uses = Counter(names.values())
    named = {}
    for run, name in names.items():
        if uses[name] > 1:
            shared = set.intersection(*(set(enumerate(other.parts)) for other in runs if names[other] == name))
            place = "/".join(part for depth, part in enumerate(run.parts) if (depth, part) not in shared)
            name = f"{name} ({place})" if place else name
        named[name] = Run(run, sorted(runs[run], key=lambda level: level.load))
    return named


def read_timeline(run: Run, level: Level, note: Callable[[str], None]) -> list[Moment]:
    path = run.folder / level.label / TIMELINE
    try:
        return msgspec.json.Decoder(Moment).decode_lines(read_text(path, MAX_SUMMARY_BYTES))
    except (InputError, ValueError, RecursionError) as error:
        note(f"warning: {path} is left out of the plots: {error}")
        return []


def _naturally(path: Path) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(path))]
