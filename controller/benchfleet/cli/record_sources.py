"""Where `results`, `compare` and `report` get their records: from a cluster, or from files."""

import argparse
import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from benchfleet.analysis.saved import read_records, without_repeats
from benchfleet.cli.cluster import SELECTOR_HELP, with_client
from benchfleet.endpoint.output.as_jobs import holds_levels, read_as_jobs
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import JobRecord
from benchfleet_proto.text import encoding_of

if TYPE_CHECKING:
    from benchfleet import AsyncClient

SOURCE_HELP = f"{SELECTOR_HELP}; or a file saved from --json, a FOLDER/ of `endpoint`, or - for stdin"
_SAVED_SUFFIXES = (".json", ".jsonl", ".ndjson", ".gz")


def load(args: argparse.Namespace, *sides: Sequence[str]) -> list[list[JobRecord]]:
    """The records of each list of selectors and files. The cluster is asked only if there is a selector."""
    if sum(list(side).count("-") for side in sides) > 1:
        raise InputError("stdin can be read only once; save one side to a file")
    selectors = [[word for word in side if not is_file(word)] for side in sides]
    found = [
        [record for word in dict.fromkeys(side) if word not in named for record in _read(word)]
        for side, named in zip(sides, selectors, strict=True)
    ]

    async def fetch(client: "AsyncClient", _: argparse.Namespace) -> int:
        for records, named in zip(found, selectors, strict=True):
            records += await client.jobs(*named) if named else []
        return 0

    if any(selectors):
        with_client(args, fetch)
    return [without_repeats(records) if len(side) > 1 else records for side, records in zip(sides, found, strict=True)]


def _read(word: str) -> list[JobRecord]:
    return read_as_jobs(Path(word)) if word != "-" and holds_levels(Path(word)) else read_records(word)


def is_file(word: str) -> bool:
    """True if the word names a file of records. Jobs are often named after a script, so it must start like JSON."""
    if word == "-" or "/" in word or word.lower().endswith(_SAVED_SUFFIXES):
        return True
    if os.path.isfile(word) and not re.fullmatch(r"[@0-9,-]+", word):
        with contextlib.suppress(OSError), open(word, "rb") as file:
            head = file.read(256)
            return re.match(r'[\s\[]*\{\s*"', head.decode(encoding_of(head), "replace")) is not None
    return False
