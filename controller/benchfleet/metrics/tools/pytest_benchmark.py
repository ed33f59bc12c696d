"""pytest-benchmark, as its terminal table or as JSON. Times are in seconds in both."""

import re

from benchfleet.metrics.cases import CaseParser, Figure
from benchfleet.metrics.json_stream import JsonObject, number_at, object_at
from benchfleet.metrics.values import in_seconds, number

MAX_FOREIGN_LINES = 200

_HEADER = re.compile(r"Name \(time in ([num]?s)\)(.*)")
_RATIO = re.compile(r"\((?:>?[\d.]++|inf|nan)\)")
_JSON_START = re.compile(r'"machine_info": ?\{')


class PytestBenchmark(CaseParser):
    tool = "pytest-benchmark"
    triggers = (r"Name \(time in [num]?s\)", r'"machine_info": ?\{')

    def start(self) -> None:
        super().start()
        self._columns: list[str] = []
        self._unit = "s"
        self._rules = 0
        self._whole_json = False

    def read(self, line: str) -> None:
        if header := _HEADER.fullmatch(line):
            self._columns = [word for word in header[2].lower().split() if not word.startswith("(")]
            self._unit = header[1]
            self._rules = 0
            self.following = MAX_FOREIGN_LINES
        elif start := _JSON_START.search(line):
            self._columns = []
            self.enter()
            self.read_json(line[start.start() :])
        elif not self._columns:
            self.read_json(line)
        elif not line.strip("-"):
            self._rules += 1
            if self._rules == 2:
                self._columns, self.following = [], 0
        else:
            self._read_row(line)

    def _read_row(self, line: str) -> None:
        words = [word for word in line.split() if not _RATIO.fullmatch(word)]
        name = " ".join(words[: -len(self._columns)])
        cells = dict(zip(reversed(self._columns), reversed(words), strict=False))
        values = {key: number(cell.replace(",", "").replace(";", "")) for key, cell in cells.items()}
        if name and None not in values.values():
            self.following = MAX_FOREIGN_LINES
            stats = {key: in_seconds(value or 0, self._unit) for key, value in values.items()}
            for each in _figures(name, stats):
                self.from_text(name, each)

    def closed(self, name: str, fields: JsonObject) -> None:
        if name == "benchmarks" and isinstance(case := fields.get("name"), str):
            for each in _figures(case, object_at(fields, "stats")):
                self.from_json(case, each)
        elif name == "" and {"commit_info", "benchmarks"} <= fields.keys():
            self._whole_json = True
            self.describe("build", fields.get("version"))
            self.describe("python", object_at(fields, "machine_info").get("python_version"))

    def finish(self) -> None:
        super().finish()
        if self._whole_json and not self.found_any:
            self.fault("no_result", "no_rows", "pytest-benchmark's JSON lists no benchmarks")


def _figures(case: str, stats: JsonObject) -> list[Figure]:
    stdev = number_at(stats, "stddev")
    return [
        Figure(f"{case}.{key}", value, "s", stdev if key == "mean" else None, detail=key != "median")
        for key in ("median", "mean", "min", "max")
        if (value := number_at(stats, key)) is not None
    ]


PARSER = PytestBenchmark
