import json

from matplotlib.figure import Figure

from benchfleet.endpoint.output import plots
from benchfleet.endpoint.output.saved import read_runs, summaries_in

FILES = {
    "p50_inter_token_latency_vs_concurrency.png",
    "avg_inter_token_latency_vs_concurrency.png",
    "request_throughput_vs_concurrency.png",
    "avg_time_to_first_token_vs_concurrency.png",
    "efficiency_tok_s_gpu_vs_user.png",
    "SUMMARY.txt",
}


def series_in(results):
    return {name: run.levels for name, run in read_runs(summaries_in(results), print).items()}


def titles(folder):
    return [line.partition(":")[0] for line in (folder / "SUMMARY.txt").read_text().splitlines() if "tokens in" in line]


def test_plots_cover_every_name_even_when_the_server_fails(bench, server, results):
    bench("--benchmark-name", "_open", "--rate", 300, "--requests", 5)
    server.fault = lambda number: 500 if number > 15 else None
    assert bench("--concurrency", "1,2", plots=True).status == 1
    assert {path.name for path in (results / "plots").iterdir()} == FILES
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in results.glob("plots/*.png"))
    assert titles(results / "plots") == ["_open", "run"]


def test_plots_replace_only_their_own(bench, command, results):
    bench("--concurrency", 1, plots=True)
    assert plots._is_ours(results / "plots")
    theirs = results / "plots" / "efficiency_tok_s_gpu_vs_user.png"
    Figure().savefig(theirs)
    (results / "plots-2").mkdir()
    (results / "plots-2/SUMMARY.txt").write_text("my notes")
    before = theirs.read_bytes()
    assert command("--plot-only", results).err.endswith(f"plots are in {results / 'plots-3'}\n")
    assert (theirs.read_bytes(), (results / "plots-2/SUMMARY.txt").read_text()) == (before, "my notes")
    assert {path.name for path in (results / "plots-3").iterdir()} == FILES


def test_plot_only_tells_runs_of_one_name_apart(bench, command, tmp_path):
    for job in ("10", "10", "9"):
        bench("--concurrency", 1, "--output-dir", tmp_path / "jobs" / job / "$\\x$" / "results")
    (tmp_path / "other/run/c1").mkdir(parents=True)
    (tmp_path / "other/run/c1/summary.json").write_text('{"version": 1')
    done = command("--plot-only", tmp_path / "jobs", tmp_path / "jobs/9", tmp_path / "other", "--output-dir", tmp_path)
    assert (done.status, "is left out of the plots" in done.err) == (0, True)
    assert titles(tmp_path / "plots") == ["run (9)", "run (10)"]


def test_plot_only_with_nothing_to_plot(command, tmp_path):
    assert "no finished level" in command("--plot-only", tmp_path).err
    assert command("--plot-only", tmp_path / "absent").status == 2


def test_the_efficiency_plot_shows_the_measured_tokens(bench, results):
    levels = bench("--concurrency", "1,2", "--gpus", 4).levels
    for level, speed in zip(levels, (90, 70), strict=True):
        # The mock has no delay, so its own speed per user may be unknown.
        level |= {"output_tokens_per_s_per_user": {"mean": speed}, "field_of_a_later_version": 1}
        (results / f"run/c{level['concurrency']}/summary.json").write_text(json.dumps(level))
    chart = plots._chart(plots._PLOTS[-1], series_in(results))
    expected = [[level["output_tokens_per_s_per_user"]["mean"], level["output_tokens_per_s"] / 4] for level in levels]
    assert [[point.x, point.y] for point in chart.lines[0].points] == expected


def test_a_withheld_figure_breaks_the_line_and_is_named(bench, server, results):
    server.gap = 0.03
    server.fault = lambda number: setattr(server, "tokens_in_a_chunk", 6 if number == 2 else 1)
    bench("--concurrency", "1,2,3", "--requests", 1)
    chart = plots._chart(plots._PLOTS[1], series_in(results))
    assert [point is None for point in chart.lines[0].points] == [False, True, False]
    assert [line.name for line in chart.lines] == ["run\n(no figure at c2)"]


def test_the_frontier():
    assert plots.frontier([(10, 90), (50, 20), (30, 60), (20, 50), (50, 10), (5, 90)]) == [(10, 90), (30, 60), (50, 20)]
