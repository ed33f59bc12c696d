"""`compare` on what `benchfleet endpoint` saved, with no cluster."""

import json

import pytest

from benchfleet.cli.main import main


@pytest.fixture
def compared(capsys):
    def run(*sides):
        status = main(["compare", *map(str, sides), "--json"])
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return run


def test_folders_match_whatever_their_names_and_another_workload_is_noticed(bench, results, compared):
    for name, isl in (("old", 20), ("same", 20), ("longer", 21)):
        bench("--benchmark-name", name, "--isl", isl, "--concurrency", "1,2", "--requests", 2)
    _, same, _ = compared(results / "old", results / "same")
    status, other, _ = compared(results / "old", results / "longer")
    assert {(line["base_n"], line["new_n"]) for line in same if line.get("metric")} == {(1, 1)}
    assert "workload" not in json.dumps(same)
    assert (status, "the workloads differ" in other[-1]["doubts"]) == (4, True)


def test_runs_in_one_file_are_repeats(bench, saved, compared):
    runs = [bench("--concurrency", "1,2", "--requests", 2, "--seed", 1).out for _ in range(3)]
    _, lines, _ = compared(saved("".join(runs[:2]), "old"), saved(runs[2].encode("utf-16"), "new"))
    assert {(line["base_n"], line["new_n"]) for line in lines if line.get("metric")} == {(2, 1)}
    for last, problem in (('{"name": 1}', "line 3: not a level"), ('{"name', "line 3: it is not valid JSON")):
        status, _, err = compared(*[saved(runs[0] + last)] * 2)
        assert (status, problem in err) == (2, True)


def test_a_folder_without_levels_is_refused(tmp_path, compared):
    status, _, err = compared(tmp_path, tmp_path)
    assert (status, "holds no finished level" in err) == (2, True)
