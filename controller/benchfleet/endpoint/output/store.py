"""Writing the results folder: `<output-dir>/<name>/c<N>/` for each level."""

import contextlib
import fcntl
import itertools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from benchfleet.endpoint.records import Level, Moment, Request
from benchfleet_proto.errors import BenchfleetError, InputError

SUMMARY = "summary.json"
REQUESTS = "requests.jsonl"
TIMELINE = "timeline.jsonl"
SEARCH = "search.json"
EARLIER = "earlier.runs"  # no benchmark can have this name
LEVEL_FOLDER = re.compile(r"c[0-9]+|[rx][0-9][0-9.]*")


class Store:
    """Saves one run's levels. It locks the run's folder, so that two runs of one name cannot mix their levels."""

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self.folder = folder
        self.saved = 0
        self._note = note

    def __enter__(self) -> "Store":
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot make {self.folder}: {error.strerror}; change --output-dir") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise InputError(f"another run is writing to {self.folder}; wait, or change --benchmark-name") from None
        except OSError:
            pass  # some network file systems have no locks
        if not os.access(self.folder, os.W_OK):
            os.close(self._lock)
            raise InputError(f"cannot write to {self.folder}; change --output-dir")
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()  # only if nothing came of the run
        os.close(self._lock)

    def save(self, level: Level, requests: Sequence[Request], timeline: Sequence[Moment]) -> None:
        with writing(self.folder):
            if not self.saved:
                self._set_earlier_run_aside()
            folder = self.folder / level.label
            folder.mkdir()
            with (folder / REQUESTS).open("wb") as file:
                file.writelines(msgspec.json.encode(request) + b"\n" for request in requests)
            if timeline:
                (folder / TIMELINE).write_bytes(msgspec.json.Encoder().encode_lines(timeline))
            _write_json(folder / SUMMARY, level)
        self.saved += 1

    def save_search(self, answer: object) -> None:
        with writing(self.folder):
            _write_json(self.folder / SEARCH, answer)

    def _set_earlier_run_aside(self) -> None:
        earlier = [path for path in self.folder.iterdir() if LEVEL_FOLDER.fullmatch(path.name) or path.name == SEARCH]
        if not earlier:
            return
        stamp = f"{datetime.fromtimestamp(max(path.lstat().st_mtime for path in earlier), UTC):%Y%m%dT%H%M%SZ}"
        names = itertools.chain([stamp], (f"{stamp}-{number}" for number in itertools.count(2)))
        place = next(path for name in names if not (path := self.folder / EARLIER / name).exists())
        place.mkdir(parents=True)
        for path in earlier:
            path.rename(place / path.name)
        self._note(f"the earlier run of this name is now in {place}")


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchfleetError(
            f"cannot write to {folder}: {error.strerror}; mend that, or change --output-dir"
        ) from None


def _write_json(path: Path, value: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    partial.replace(path)
