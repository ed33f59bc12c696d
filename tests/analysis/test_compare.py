import csv
import io
from functools import partial

import pytest

from benchfleet.analysis import compare, compare_by
from benchfleet_proto.record import Reason
from benchfleet_proto.subjects import IMPORTED_NODE
from benchfleet_proto.units import MIB
from tests.support.records import STEADY, attempt, job, rate, repeats, wall_time

latency = partial(rate, name="ttft", unit="ms", better="lower")
checksum = partial(rate, name="sum", unit="", better=None)
OOM = attempt(cause="gpu_oom")


def verdicts(comparison):
    return sorted(found.verdict for found in comparison.findings if found.gates)


@pytest.mark.parametrize(
    ("make", "scale", "verdict", "status"),
    [
        (rate, 1, "not_significant", 0),
        (rate, 0.95, "regression", 1),
        (rate, 1.05, "improvement", 0),
        (rate, 0.985, "within_threshold", 0),
        (rate, 0.98, "within_threshold", 0),
        (latency, 1.05, "regression", 1),
        (latency, 0.95, "improvement", 0),
        (wall_time, 1.05, "regression", 1),
        (checksum, 1.05, "changed", 4),
        (checksum, 1, "not_significant", 0),
    ],
)
def test_the_verdict_respects_the_direction_and_the_threshold(cli, make, scale, verdict, status):
    done = cli("compare", repeats(1, make, name="old"), repeats(scale, make, name="new"), "--json")
    finding, summary = done.lines
    assert (done.status, summary["exit_status"], finding["verdict"]) == (status, status, verdict)
    assert finding["low"] < finding["change"] == pytest.approx(scale - 1)


def test_threshold(cli):
    assert cli("compare", repeats(), repeats(0.95), "--threshold", "6%").status == 0
    assert cli("compare", repeats(), repeats(0.985), "--threshold", "1").status == 1
    assert "could mean 5% or 0.05%" in cli("compare", repeats(), repeats(), "--threshold", "0.05").err
    assert cli("compare", repeats(), repeats(), "--threshold", "nan").status == 2


def test_one_launch_is_one_sample_whatever_it_claims(cli):
    base, new = ([job(*[rate(value, stdev=0.1)] * 10)] for value in (48.4, 43.1))
    done = cli("compare", base, new)
    assert done.status == 4
    assert "tg (t/s) 48.4 43.1 1, 1 -11.0% untested" in done.words
    assert cli("compare", base, new, "--allow-inconclusive").status == 0


def test_more_cells_need_more_evidence():
    def side(values, cells):
        quiet = [record for cell in range(1, cells) for record in repeats(params={"cell": cell})]
        return [job(value, params={"cell": 0}) for value in values] + quiet

    assert compare(side([99, 100, 101], 1), side([96, 97, 98], 1)).outcome == "failed"
    assert compare(side([99, 100, 101], 50), side([96, 97, 98], 50)).outcome == "passed"


def test_wall_time_gates_only_alone_or_by_name(cli):
    base, new = ([job(value, wall_time(value * scale)) for value in STEADY] for scale in (1, 2))
    done = cli("compare", base, new)
    assert (done.status, "worse (does not gate)" in done.out) == (0, True)
    assert cli("compare", base, new, "--metric", "WALL*").status == 1
    assert "did you mean 'wall_time'" in cli("compare", base, new, "--metric", "walltime").err


@pytest.mark.parametrize(
    ("before", "after", "verdict", "status"),
    [
        (repeats, list, "missing", 4),
        (list, repeats, "unmatched", 4),
        (repeats, lambda **cell: [job(state="cancelled", **cell)], "missing", 4),
        (repeats, lambda **cell: repeats(make=lambda _: rate(None), **cell), "missing", 4),
        (repeats, lambda **cell: repeats(make=wall_time, **cell), "missing", 4),
        (repeats, lambda **cell: [job(rate(100, partial=True), on=OOM, **cell)], "newly_failing", 1),
        (repeats, lambda **cell: [*repeats(**cell), job(on=OOM, **cell)], "newly_failing", 1),
        (lambda **cell: [job(on=OOM, **cell)], lambda **cell: [job(on=OOM, **cell)], "still_failing", 0),
        (lambda **cell: [job(on=OOM, **cell)], repeats, "unmatched", 4),
    ],
)
def test_cells_without_a_partner(cli, before, after, verdict, status):
    base, new = (repeats(params={"n": 1}) + ([] if make is list else make(params={"n": 2})) for make in (before, after))
    done = cli("compare", base, new, "--json")
    assert done.status == status
    assert [line["params"] for line in done.lines if line.get("verdict") == verdict] == [{"n": 2}]
    assert cli("compare", base, new, "--allow-inconclusive").status == (status == 1)


def test_it_does_not_pass_on_nothing_or_on_unfinished_jobs():
    assert compare([job(on=OOM)], [job(on=OOM)]).doubts == ["nothing could be compared"]
    assert compare([], []).outcome == "inconclusive"
    assert compare(repeats(), [*repeats(), job(state="queued", attempts=[])]).outcome == "inconclusive"


def test_a_retry_stands_for_the_job_that_failed():
    failed = job(on=OOM)
    assert compare(repeats(), [*repeats(), failed, job(100, retry_of=failed.id)]).outcome == "passed"


def test_gpu_models_are_never_pooled():
    fast, slow = attempt(model="H100"), attempt(model="A100")
    found = compare(repeats(2, on=fast) + repeats(on=slow), repeats(2, on=fast) + repeats(0.9, on=slow)).findings
    assert [(one.hardware, one.base_n, one.verdict) for one in found] == [
        ("H100", 5, "not_significant"),
        ("A100", 5, "regression"),
    ]
    assert verdicts(compare(repeats(on=fast), repeats(on=fast) + repeats(on=slow))) == ["not_significant", "unmatched"]
    assert compare(repeats(on=slow), repeats(2, on=fast)).doubts == ["the GPU models differ"]


def test_it_says_what_else_differs(cli):
    hot = attempt(model="A100", worst_link="SYS", simulated=True, disturbances=[Reason("thermal_throttling", "hot")])
    base = repeats(on=attempt(worst_link="NV12"), environment={"driver": "550", "kernel": "6.8"})
    words = cli("compare", base, repeats(0.9, on=hot, environment={"driver": "570", "kernel": "6.8", "cpu": "x"})).words
    start = words.index("what else differs:") + 1
    assert words[start : words.index("", start)] == [
        "GPU model: H100 → A100 (simulated)",
        "driver: 550 → 570",
        "links: NV12 → SYS",
        "thermal_throttling: 0 of 5 runs → 5 of 5 runs",
    ]


def test_imported_records_match_live_ones():
    imported = repeats(make=partial(rate, step=None), params={"fa": "1", "mmap": "true"}, attempts=[])
    found = compare(imported, repeats(params={"mmap": True, "fa": 1}))
    assert (found.outcome, found.differences) == ("passed", [])


def test_times_in_other_units_are_converted():
    (found,) = compare(repeats(1, latency), repeats(1100, partial(latency, unit="us"))).findings
    assert (found.unit, found.change) == ("ms", pytest.approx(0.1))


def test_ignore(cli):
    base, new = repeats(params={"image": "v1"}), repeats(0.9, params={"image": "v2"})
    assert "--ignore KEY" in cli("compare", base, new).out
    assert cli("compare", base, new, "--ignore", "image").status == 1


def test_a_parameter_that_only_looks_like_a_field_is_named_as_a_difference():
    records = [record for n in (1, 2) for record in repeats(10 * n, rate, params={"n": n, "n_threads": 4 * n})]
    assert "n_threads" in repr(compare_by(records, "n", "1"))


def test_by_a_parameter_that_fields_and_labels_follow():
    records = [
        record
        for backend, scale, labels in [("rocm", 1, {}), ("vulkan", 0.9, {"ub": "512"}), ("hip", 1.1, {"ub": "1"})]
        for size in (1, 2)
        for record in repeats(
            scale * size,
            partial(rate, labels=labels),
            params={"backend": backend, "backend_box": backend * 2, "size": size, "flags": labels.get("ub", "")},
        )
    ]
    found = compare_by(records, "backend", "ROCm")
    assert [(one.params, one.verdict) for one in found.findings] == [
        ({"backend": "vulkan", "size": 1}, "regression"),
        ({"backend": "vulkan", "size": 2}, "regression"),
        ({"backend": "hip", "size": 1}, "improvement"),
        ({"backend": "hip", "size": 2}, "improvement"),
    ]
    assert {difference.what for difference in found.differences} == {"parameter flags"}


def test_by_a_label_or_a_step():
    labelled = [job(rate(value, labels={"fa": "0"}), rate(value * 1.1, labels={"fa": "1"})) for value in STEADY]
    assert verdicts(compare_by(labelled, "fa", "0")) == ["improvement"]
    stepped = [job(wall_time(1), rate(value, step="old"), rate(value * 0.9, step="new")) for value in STEADY]
    assert verdicts(compare_by(stepped, "step", "old")) == ["regression"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "give two sides"),
        (["--by", "fa"], "give two sides"),
        (["--by", "faa", "--base", "0"], "did you mean 'fa'"),
        (["--by", "fa", "--base", "7"], "they have 0"),
        (["--by", "fa", "--base", "0"], "nothing to compare it with"),
    ],
)
def test_bad_usage(cli, flags, message):
    done = cli("compare", repeats(params={"fa": 0}), *flags)
    assert (done.status, message in done.err) == (2, True)


def test_markdown_and_csv(cli):
    base, new = (repeats(scale, params={"x": "=1"}) + repeats(params={"x": "a|<b>@team"}) for scale in (1, 0.9))
    text = cli("compare", base, new, "--markdown").out
    assert "**failed: 1 regression, 1 not significant**" in text
    assert "| a\\|\\<b\\>@\u200bteam | tg (t/s) |" in text
    row = next(csv.DictReader(io.StringIO(cli("compare", base, new, "--csv").out)))
    assert (row["x"], row["verdict"], float(row["change"])) == ("'=1", "regression", pytest.approx(-0.1))


def test_an_imported_baseline_has_unknown_hardware_and_can_pass():
    found = compare(repeats(on=attempt(node=IMPORTED_NODE, gpus=(), model=None)), repeats())
    assert (found.outcome, found.differences) == ("passed", [])


@pytest.mark.parametrize(("base", "new", "outcome"), [(12, 13, "passed"), (12, 100, "failed"), (100, 105, "failed")])
def test_memory_at_the_size_of_the_keeper_does_not_gate(base, new, outcome):
    def side(mebibytes):
        memory = rate(mebibytes * MIB, "peak_memory", unit="B", better="lower", tool="benchfleet")
        return [job(wall_time(value), memory) for value in STEADY]

    assert compare(side(base), side(new)).outcome == outcome


@pytest.mark.parametrize("columns", [30, 50, 70])
def test_a_narrow_terminal_gets_every_word_of_a_table(cli, monkeypatch, columns):
    sides = repeats(), repeats(0.9)
    wide = cli("compare", *sides).out.split("\n\n")[0].split("\n")[2:]
    monkeypatch.setattr("benchfleet.terminal.terminal_width", lambda: columns)
    narrow = cli("compare", *sides).out.split("\n\n")[0].split("\n")[2:]
    assert max(map(len, narrow)) <= columns
    assert " ".join(narrow).split() == " ".join(wide).split()
