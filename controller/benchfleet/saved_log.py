"""What a saved log shows of its run. It has no exit code, so its results decide how much an error in it weighs."""

from pathlib import Path

from msgspec import Struct

from benchfleet.diagnosis import RuleBook
from benchfleet.logfiles import read_log
from benchfleet.metrics import MetricReader, Reading
from benchfleet_proto.record import Diagnosis


class SavedLog(Struct, frozen=True):
    size: int
    reading: Reading
    failure: Diagnosis | None = None
    """None also where it only lacks a result."""
    doubt: Diagnosis | None = None
    """An error that need not be fatal, beside a whole result."""


def judge_saved_log(path: Path, book: RuleBook) -> SavedLog:
    scanner, reader, size = book.scanner(), MetricReader(), 0
    for chunk in read_log(path):
        scanner.feed(chunk)
        reader.feed(chunk)
        size += len(chunk)
    reading, error = reader.finish(), book.diagnose([scanner], None)[0]
    fault, has_error = reading.fault, error.category != "none"
    has_result = reading.metrics and not (fault and fault.category == "no_result")
    if has_error and not (has_result and book.diagnose([scanner], 0)[0].category == "none"):
        return SavedLog(size, reading, failure=error)
    wrong = None
    if fault and fault.category == "wrong_result":
        wrong = book.named(fault.category, fault.rule, fault.evidence)
    return SavedLog(size, reading, failure=wrong, doubt=error if has_error else None)
