"""hyperfine, as it prints to a terminal or exports to JSON. Times are in seconds in both."""

import re

from benchfleet.metrics.cases import CaseParser, Figure
from benchfleet.metrics.json_stream import JsonObject, number_at, object_at
from benchfleet.metrics.reading import clip
from benchfleet.metrics.values import in_seconds, number

_COMMAND = re.compile(r"Benchmark #?\d++: (.*)")
_TIME = re.compile(r"(?<![\d.])([\d.]++) ([m\u00b5\u03bcu]?s)\b")
_JSON_START = re.compile(r'"results": ?\[(?:$| ?\{ ?"command":)')


class Hyperfine(CaseParser):
    tool = "hyperfine"
    triggers = (
        r"Benchmark #?\d+: ",
        r"Time \((mean|abs) |Range \(min |Warning: Ignoring non-zero exit code",
        r'"results": ?\[( *$| ?\{ ?"command":)',
    )

    def start(self) -> None:
        super().start()
        self._command: str | None = None
        self._unconfirmed = False

    def read(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            self._command = clip(command[1])
        elif start := _JSON_START.search(line):
            self.enter()
            self.read_json(line[start.start() :])
            self._unconfirmed = '"command":' not in line
        elif self._command and line.startswith(("Time (mean ", "Time (abs ", "Range (min ")):
            self._read_times(self._command, line)
        elif self._command and line.startswith("Warning: Ignoring non-zero exit code"):
            self._failed(self._command)
        elif self._unconfirmed and line.startswith('"') and not line.startswith('"command":'):
            # Many programs print a list named `results`.
            self._unconfirmed = False
            self.leave()
        else:
            self._unconfirmed = self._unconfirmed and not line.startswith('"command":')
            self.read_json(line)

    def _read_times(self, command: str, line: str) -> None:
        times = [in_seconds(number(text) or 0, unit) for text, unit in _TIME.findall(line)]
        if line.startswith("Range"):
            keys = ["min", "max"]
        else:
            keys = ["mean", "stddev", "user", "system"] if "(mean" in line else ["mean", "user", "system"]
        for each in _figures(dict(zip(keys, times, strict=False)), {"command": command}):
            self.from_text(command, each)

    def closed(self, name: str, fields: JsonObject) -> None:
        command = fields.get("command")
        if name != "results" or not isinstance(command, str) or not {"mean", "stddev"} <= fields.keys():
            return
        labels = {"command": command} | {key: str(value) for key, value in object_at(fields, "parameters").items()}
        for each in _figures(fields, labels):
            self.from_json(command, each)
        if (memory := number_at(fields, "memory_usage_byte")) is not None:
            self.add("memory", memory, "B", better="lower", labels=labels, detail=True)
        if fields.get("exit_codes"):
            self._failed(command)

    def _failed(self, command: str) -> None:
        self.warn(f"{command!r} failed in at least one run, which was timed all the same")


def _figures(fields: JsonObject, labels: dict[str, str]) -> list[Figure]:
    return [
        Figure(key, value, "s", number_at(fields, "stddev") if key == "mean" else None, labels, detail=key != "mean")
        for key in ("mean", "median", "user", "system", "min", "max")
        if (value := number_at(fields, key)) is not None
    ]


PARSER = Hyperfine
