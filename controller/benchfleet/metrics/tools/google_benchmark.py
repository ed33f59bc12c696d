"""Google Benchmark, as its console table or as JSON."""

import re
from collections.abc import Callable

from benchfleet.metrics.cases import CaseParser, Figure
from benchfleet.metrics.json_stream import JsonObject, number_at
from benchfleet.metrics.reading import clip
from benchfleet.metrics.values import number

MAX_COUNTERS = 32

_HEADER = re.compile(r"Benchmark ++Time ++CPU ++Iterations(.*)")
_TIMES = re.compile(r"(?<= )([\d.e+-]++) ([num]?s) ++([\d.e+-]++) ([num]?s) ++\d++(?= |$)")
_COUNTER = re.compile(r"(-?[\d.]++(?:e[-+]\d++)?|-?nan|-?inf)([kKMGTPEmunpf]?)(i?)B?(/s|s)?")
_POWERS = {"": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4, "P": 5, "E": 6, "m": -1, "u": -2, "n": -3, "p": -4, "f": -5}
_RATES = {"bytes_per_second": "B/s", "items_per_second": "items/s"}
_NOT_COUNTERS = {
    *("family_index", "per_family_instance_index", "repetitions", "repetition_index", "threads", "iterations"),
    *("real_time", "cpu_time", "error_occurred", "skipped"),
}


class GoogleBenchmark(CaseParser):
    tool = "google-benchmark"
    triggers = (
        r"Time +CPU +Iterations",
        r"\d [num]?s +[\d.e+-]+ [num]?s +\d",
        r"ERROR OCCURRED: '",
        r"Library was built as DEBUG|CPU scaling is enabled, the benchmark",
        r'"mhz_per_cpu": ?\d',
    )

    def start(self) -> None:
        super().start()
        self._began = ""
        self._error = ""
        self._counter_columns: list[str] = []
        self._mean: tuple[Callable[[str, Figure], None], list[Figure]] | None = None

    def read(self, line: str) -> None:
        if (start := line.find('"mhz_per_cpu":')) >= 0:
            self.enter("context")
            self.read_json(line[start:])
        elif header := _HEADER.fullmatch(line):
            self._began = clip(line)
            self._counter_columns = [name for name in header[1].split()[:MAX_COUNTERS] if name != "UserCounters..."]
        elif line.startswith("***WARNING***"):
            self.warn(line.removeprefix("***WARNING*** "))
        elif line.startswith('"') or not self._began:
            self.read_json(line)
        elif "ERROR OCCURRED: '" in line:
            name, _, message = line.partition("ERROR OCCURRED: ")
            self._failed(name.strip(), message.strip("'"))
        elif times := _TIMES.search(line):
            self._read_row(line[: times.start()].strip(), times, line[times.end() :].split()[:MAX_COUNTERS])
        else:
            self.read_json(line)

    def _read_row(self, name: str, times: re.Match[str], words: list[str]) -> None:
        figures = [
            Figure(name, number(times[1]), times[2]),
            Figure(f"{name}.cpu_time", number(times[3]), times[4], detail=True),
        ]
        counters = [word.partition("=")[::2] for word in words if "=" in word]
        for key, text in counters or zip(self._counter_columns, words, strict=False):
            if (counter := _COUNTER.fullmatch(text)) and (value := number(counter[1])) is not None:
                # Old versions print G for Gi in bytes_per_second.
                base = 1024 if counter[3] or key == "bytes_per_second" else 1000
                unit = _counter_unit(key) or {"/s": "1/s", "s": "s"}.get(counter[4], "count")
                figures.append(Figure(f"{name}.{key}", value * base ** _POWERS[counter[2]], unit, detail=True))
        self._case(self.from_text, figures)

    def closed(self, name: str, fields: JsonObject) -> None:
        if name == "context":
            self._began = "Google Benchmark's JSON"
            self.describe("build", fields.get("library_version"))
            self.describe("build_type", fields.get("library_build_type"))
        case = fields.get("name")
        if name != "benchmarks" or not isinstance(case, str) or fields.get("skipped"):
            return
        if fields.get("error_occurred"):
            self._failed(case, str(fields.get("error_message")))
        elif "real_time" in fields and fields.get("aggregate_unit") != "percentage":
            unit = str(fields.get("time_unit", "ns"))
            figures = [
                Figure(case, number_at(fields, "real_time"), unit),
                Figure(f"{case}.cpu_time", number_at(fields, "cpu_time"), unit, detail=True),
            ]
            figures += [
                Figure(f"{case}.{key}", value, _counter_unit(key) or "count", detail=True)
                for key in fields
                if key not in _NOT_COUNTERS and (value := number_at(fields, key)) is not None
            ][:MAX_COUNTERS]
            self._case(self.from_json, figures)

    def _case(self, report: Callable[[str, Figure], None], figures: list[Figure]) -> None:
        """A `_stddev` row is no result of its own, but the deviation of the `_mean` row, which waits for it."""
        case = figures[0].name
        if case.endswith("_stddev") and self._mean:
            mean = case.removesuffix("_stddev") + "_mean"
            deviations = {mean + each.name.removeprefix(case): each.value for each in figures}
            if self._mean[1][0].name == mean:
                self._report_mean(deviations)
                return
        if not case.endswith("_median"):
            self._report_mean({})
        if case.endswith("_mean"):
            self._mean = (report, figures)
        else:
            for each in figures:
                report(case, each)

    def _report_mean(self, deviations: dict[str, float | None]) -> None:
        if self._mean:
            report, figures = self._mean
            for each in figures:
                report(figures[0].name, each._replace(stdev=deviations.get(each.name)))
        self._mean = None

    def _failed(self, case: str, message: str) -> None:
        self._error = clip(f"{case} failed: {message}")
        self.warn(self._error)

    def finish(self) -> None:
        self._report_mean({})
        super().finish()
        if self._began and not self.found_any:
            self.fault("no_result", "no_rows", self._error or f"no rows after {self._began}")


def _counter_unit(key: str) -> str | None:
    """JSON does not say which counters are rates, so their names must."""
    if key in _RATES:
        return _RATES[key]
    return "1/s" if key.lower().endswith(("flops", "_per_second", "_per_sec", "/s")) else None


PARSER = GoogleBenchmark
