import gzip
import json
import os
import subprocess
import sys

from tests.metrics.samples import LLAMA_HEADER, LLAMA_TABLE

PLUGIN = """
from benchfleet.metrics import Parser

class Stream(Parser):
    tool = "stream"
    triggers = (r"Triad: +\\d",)

    def read(self, line):
        self.add("triad", float(line.split()[1]), "MB/s")

class BadTrigger(Parser):
    tool = "bad"
    triggers = ("(",)
"""


def parse(*arguments, stdin="", **env):
    command = [sys.executable, "-m", "benchfleet", "parse", *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, encoding="utf-8", env=os.environ | env)


def test_json_from_files_as_people_save_them(tmp_path):
    files = {"a.log.gz": gzip.compress(LLAMA_TABLE.encode()), "b.txt": LLAMA_TABLE.encode("utf-16")}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    done = parse("--json", *(tmp_path / name for name in files))
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, done.stderr) == (0, "")
    assert [(line["file"], line["tool"], line["name"], line["value"]) for line in lines[::3]] == [
        (str(tmp_path / name), "llama-bench", "pp512", 1012.4) for name in files
    ]


def test_a_table_from_stdin_holds_no_control_codes():
    done = parse(stdin=LLAMA_TABLE + "::metric bell\a 1 s")
    assert "1012.4 ± 3.1" in done.stdout
    assert "bell\\x07" in done.stdout


def test_problems_go_to_stderr_and_other_files_are_still_read(tmp_path):
    for name, text in {"empty": "", "header": LLAMA_HEADER, "good": LLAMA_TABLE}.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    done = parse("--json", *(tmp_path / name for name in ("absent", "empty", "header", "good")))
    assert (done.returncode, len(done.stdout.splitlines())) == (2, 3)
    absent, empty, header = done.stderr.splitlines()
    assert "No such file" in absent
    assert "no metrics found" in empty
    assert "no_result" in header


def test_a_package_adds_a_parser_and_its_bugs_cost_only_its_own_lines(tmp_path):
    (tmp_path / "extra.py").write_text(PLUGIN)
    info = tmp_path / "extra-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[benchfleet.parsers]\nstream = extra:Stream\nbad = extra:BadTrigger\ngone = absent:Parser\n"
    )
    done = parse("--json", stdin="Triad: 1x\nTriad: 9000.5\n::metric own 1 s\n", PYTHONPATH=str(tmp_path))
    assert [json.loads(line)["value"] for line in done.stdout.splitlines()] == [9000.5, 1]
    bad, gone, stream = done.stderr.splitlines()
    assert "parser bad (extra:BadTrigger) cannot be used" in bad
    assert "ModuleNotFoundError" in gone
    assert "stream: its parser failed" in stream


def test_a_terminal_that_has_only_ascii():
    done = parse(stdin=LLAMA_TABLE, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stderr) == (0, "")
    assert "1012.4" in done.stdout
