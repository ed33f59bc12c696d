"""llama.cpp's llama-bench, as a Markdown table, JSON, JSON lines or CSV.

The table has a column only for a setting that varies or is not the default. The other formats hold every setting, and
are cut down by the same rule, so that a run has the same labels in all four.
"""

import csv
import re
from collections import Counter
from typing import NamedTuple

from benchfleet.metrics.json_stream import JsonObject, JsonParser
from benchfleet.metrics.reading import MAX_LABELS, clip
from benchfleet.metrics.values import number

MAX_ROWS = 2000
MAX_COLUMNS = 128

_FIRST_COLUMNS = {"model_type": "model", "backends": "backend", "n_gpu_layers": "ngl", "n_threads": "threads"}
_SETTINGS = {
    # JSON's field: the table's column, then the defaults of old and new versions.
    "n_cpu_moe": ("n_cpu_moe", "0"),
    "cpu_mask": ("cpu_mask", "0x0"),
    "cpu_strict": ("cpu_strict", "0"),
    "poll": ("poll", "50"),
    "n_batch": ("n_batch", "2048"),
    "n_ubatch": ("n_ubatch", "512"),
    "type_k": ("type_k", "f16"),
    "type_v": ("type_v", "f16"),
    "main_gpu": ("main_gpu", "0"),
    "split_mode": ("sm", "layer"),
    "no_kv_offload": ("nkvo", "0"),
    "flash_attn": ("fa", "0", "-1"),
    "devices": ("dev", "auto"),
    "tensor_split": ("ts", "0.00"),
    "tensor_buft_overrides": ("ot", "none"),
    "use_mmap": ("mmap", "1"),
    "use_direct_io": ("dio", "0"),
    "load_mode": ("lm", "mmap", "auto"),
    "lazy_mode": ("lazy_mode", "auto"),
    "embeddings": ("embd", "0"),
    "no_op_offload": ("nopo", "0"),
    "no_host": ("noh", "0"),
    "fit_target": ("fitt", "0"),
    "fit_min_ctx": ("fitc", "0"),
}
_CPU_BACKEND = re.compile(r"CPU|BLAS|ZenDNN")
_TEST = re.compile(r"(?:pp ?\d++(?:\+tg ?\d++)?|tg ?\d++)(?: @ d\d++)?")
# The plus-minus sign arrives in many encodings.
_SPEED = re.compile(r"(-?(?:[\d.,]++|nan|inf))(?: ++\S{1,4} ++(\S++))?")
_BUILD = re.compile(r"build: (\w++ \(\d++\))")
_LOAD_FAILED = re.compile(r"(?:main|llama_bench): error: failed to (?:load model|create context with model) '")
_JSON_START = re.compile(r'"build_commit": ?"')


class _Row(NamedTuple):
    name: str
    speed: float
    stdev: float | None
    labels: dict[str, str]
    if_varying: set[str]
    """These labels are kept only where the log has more than one value of them."""
    file: str = ""


class LlamaBench(JsonParser):
    tool = "llama-bench"
    triggers = (
        r"\| *test *\| *t/s *\|",
        r"\| *(pp|tg) ?\d[ \d+tg@d]*\|",
        r"build: \w+ \(\d+\)",
        r'"build_commit": ?"',
        r"error: failed to (load model|create context with model) '",
        r'build_commit"?,"?build_number',
        r':\d\dZ"?,"?\d+"?,"?\d+"?,"?\d+\.\d+"?,"?\d+\.\d+',
    )

    def start(self) -> None:
        super().start()
        self._columns: list[str] = []
        self._csv_columns: list[str] = []
        self._header = ""
        self._load_failure = ""
        self._tables = 0
        self._empty_tables = 0
        self._awaits_row = False
        self._table_rows: list[_Row] = []
        self._full_rows: list[_Row] = []

    def read(self, line: str) -> None:
        if _JSON_START.search(line):
            # JSON that went through `jq -c` has all its objects on one line.
            for text in _JSON_START.split(line)[1:]:
                self.enter()
                self.read_json(f'"build_commit": "{text}')
        elif line.endswith("|"):
            self._read_table(line)
        elif line.startswith(("build_commit,", '"build_commit",')) and "avg_ts" in line:
            self._csv_columns = next(csv.reader([line]))[:MAX_COLUMNS]
            self._begin_table(line)
        elif _LOAD_FAILED.match(line):
            self._load_failure = clip(line)
        elif build := _BUILD.match(line):
            if self._columns:
                self.describe("build", build[1])
        elif self._csv_columns and line.count(",") >= len(self._csv_columns) - 1:
            self.closed("", dict(zip(self._csv_columns, next(csv.reader([line])), strict=False)))
        else:
            self.read_json(line)

    def _begin_table(self, header: str) -> None:
        self._header = clip(header)
        self._tables += 1
        self._empty_tables += 1
        self._awaits_row = True

    def _read_table(self, line: str) -> None:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if cells[-2:] == ["test", "t/s"] and "model" in cells:
            self._columns = [clip(cell) for cell in cells[cells.index("model") : -2][:MAX_LABELS]]
            self._begin_table(line)
            return
        if len(cells) < 3 or not _TEST.fullmatch(cells[-2]) or not (speed := _SPEED.fullmatch(cells[-1])):
            return
        if (value := number(speed[1])) is None:
            return
        settings = cells[:-2]
        if "ot" in self._columns and (extra := len(settings) - len(self._columns)) > 0:
            # The column holds a regular expression, whose bars are not escaped.
            at = self._columns.index("ot")
            settings[at : at + extra + 1] = ["|".join(settings[at : at + extra + 1])]
        if len(settings) >= len(self._columns) > 0:
            labels = dict(zip(self._columns, map(clip, settings[-len(self._columns) :]), strict=True))
        else:
            labels = {"model": clip(settings[0])}
        labels.pop("params", None)
        size = labels.pop("size", "")
        name = clip(re.sub(r"(?<=pp|tg) ", "", cells[-2]))
        self._keep(self._table_rows, _Row(name, value, number(speed[2] or ""), labels, {"backend"}, size))

    def closed(self, name: str, fields: JsonObject) -> None:
        row = {key: clip(str(int(value) if isinstance(value, bool) else value)) for key, value in fields.items()}
        speed = number(row.get("avg_ts", ""))
        if speed is None or "n_prompt" not in row or "n_gen" not in row:
            return
        counts = [f"{kind}{row[key]}" for kind, key in (("pp", "n_prompt"), ("tg", "n_gen")) if row[key] != "0"]
        test = "+".join(counts) + (f" @ d{row['n_depth']}" if row.get("n_depth", "0") != "0" else "")
        labels = {column: row.get(key, "") for key, column in _FIRST_COLUMNS.items()}
        if_varying = {"backend", "ngl" if _CPU_BACKEND.search(labels["backend"]) else "threads"}
        for key, (column, *defaults) in _SETTINGS.items():
            if key in row:
                # By the time that llama-bench had `load_mode`, flash attention had become automatic by default.
                turned_off = key == "flash_attn" and row[key] == "0" and "load_mode" in row
                labels[column] = row[key]
                if row[key] in defaults and not turned_off:
                    if_varying.add(column)
        self.describe("build", f"{row.get('build_commit')} ({row.get('build_number')})")
        self.describe("cpu", row.get("cpu_info"))
        self.describe("gpu", row.get("gpu_info"))
        stdev = number(row.get("stddev_ts", ""))
        self._keep(self._full_rows, _Row(test, speed, stdev, labels, if_varying, row.get("model_filename", "")))

    def _keep(self, rows: list[_Row], row: _Row) -> None:
        self._empty_tables -= self._awaits_row
        self._awaits_row = False
        self.describe("backend", row.labels.get("backend"))
        if len(rows) < MAX_ROWS:
            rows.append(row)
        else:
            self.warn(f"only the first {MAX_ROWS} rows were read")

    def finish(self) -> None:
        # `-o md -oe json` prints each result twice.
        precise = Counter((row.name, f"{row.speed:.2f}") for row in self._full_rows)
        table_rows = []
        for row in self._table_rows:
            precise[row.name, f"{row.speed:.2f}"] -= 1
            if precise[row.name, f"{row.speed:.2f}"] < 0:
                table_rows.append(row)
        self._report(table_rows, file_label="size")
        self._report(self._full_rows, file_label="file")
        # After a failed load, JSON is a lone `[` and JSON lines is nothing, so only the error shows that the tool ran.
        if (self._tables or self._load_failure) and not self._table_rows and not self._full_rows:
            self.fault("no_result", "no_rows", self._load_failure or f"a table with no rows: {self._header}")
        elif self._empty_tables:
            self.warn(f"{self._empty_tables} of {self._tables} tables had no rows")

    def _report(self, rows: list[_Row], file_label: str) -> None:
        values = Counter(key for key, _ in {item for row in rows for item in row.labels.items()})
        files = Counter(model for model, _ in {(row.labels["model"], row.file) for row in rows})
        for row in rows:
            labels = {key: text for key, text in row.labels.items() if values[key] > 1 or key not in row.if_varying}
            if files[labels["model"]] > 1:
                # Two models have the same description.
                labels[file_label] = row.file
            self.add(row.name, row.speed, "t/s", stdev=row.stdev, labels=labels)


PARSER = LlamaBench
