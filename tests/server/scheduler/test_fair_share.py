"""The next free GPU goes to the owner who holds the fewest, within the cap, and nobody starves."""

from collections import Counter
from random import Random

import pytest

from benchfleet.server.scheduler.fair_share import PATIENCE_SECONDS
from benchfleet_proto.errors import InputError
from benchfleet_proto.units import GIB
from tests.support.bench import Bench


def owner_of(attempt):
    return attempt.job.submission.submitted.origin.owner


def held(bench):
    gpus = Counter()
    for attempt in bench.state.attempts.values():
        gpus[owner_of(attempt)] += sum(len(share.gpus) for share in attempt.record.nodes)
    return gpus


def end(bench, attempt):
    for rank in range(len(attempt.record.nodes)):
        bench.end(attempt.job.id, rank=rank)


def end_oldest(bench, owner=None, but=None):
    attempts = bench.state.attempts.values()
    end(bench, next(one for one in attempts if owner in (None, owner_of(one)) and one.job.id != but))


def ends_until_it_starts(bench, job, but=None):
    for ended in range(50):
        if bench.where(job):
            return ended
        end_oldest(bench, but=but)
    raise AssertionError(f"job {job} starves: {bench.record(job).reason.text}")


@pytest.mark.parametrize("size", [1, 2])
def test_short_jobs_keep_the_gpus_that_long_ones_gave_up(size):
    bench = Bench(a="6")
    bench.submit(owner="ann", repeat=200, gpus=size)
    bench.submit(owner="bob", repeat=12)
    end_oldest(bench, "ann")
    for _ in range(12):
        end_oldest(bench, "bob")
    assert len(bench.state.results.items) == 13 and held(bench) == {"ann": 6}


@pytest.mark.parametrize("options", [{}, {"gpus": 2}, {"nodes": 2}, {"gpus": 4}, {"exclusive": True}])
def test_shares_are_counted_in_gpus(options):
    bench = Bench(a="pcie-4", b="pcie-4", c="pcie-4", d="pcie-4")
    bench.submit(owner="ann", repeat=300, **options)
    bench.submit(owner="bob", repeat=300)
    seen = []
    for _ in range(80):
        end_oldest(bench)
        seen.append(held(bench)["bob"])
    assert 6 <= sum(seen[20:]) / 60 <= 10


def test_priority_outweighs_the_share_and_counts_towards_it():
    bench = Bench(a="pcie-4")
    filler = bench.submit(owner="cy", gpus=4)
    bench.submit(owner="ann", repeat=9)
    bench.submit(owner="bob", repeat=9)
    bench.submit(owner="ann", repeat=2, priority=1)
    bench.end(filler)
    assert bench.running == [11, 12, 20, 21]


@pytest.mark.parametrize(("shape", "options"), [("cpu", {}), ("pcie-4", {"gpus": 0})])
def test_jobs_without_gpus_share_the_slots(shape, options):
    bench = Bench()
    bench.add_node("a", shape, slots=4)
    bench.submit(owner="ann", repeat=50, **options)
    bench.submit(owner="bob", repeat=50)
    for owner in ["ann", "ann", "bob", "bob", "ann", "bob"]:
        end_oldest(bench, owner)
    assert Counter(map(owner_of, bench.state.attempts.values())) == {"ann": 2, "bob": 2}


@pytest.mark.parametrize("from_snapshot", [False, True])
def test_shares_outlive_a_restart(from_snapshot):
    bench = Bench(a="pcie-4")
    bench.submit(owner="ann", repeat=9)
    bob = bench.submit(owner="bob", repeat=9)
    bench.restart(from_snapshot)
    bench.state.fleet.nodes["a"].session = "a"
    bench.state.fleet.reassess(bench.state.fleet.nodes["a"])
    bench.end(1)
    bench.end(bob)
    assert held(bench) == {"ann": 3, "bob": 1}


@pytest.mark.parametrize("cap", [None, 2])
def test_a_trial_keeps_its_gpu_and_yields_it_afterwards(cap):
    bench = Bench(cap, a="2")
    bench.submit(owner="ann")
    trial, _ = bench.submit_trial(99), bench.submit_trial(99)
    bob = bench.submit(owner="bob")
    bench.end(trial)
    assert bench.running == [1, trial + 1]
    bench.end(trial + 1)
    assert bench.running == [1, bob]


def test_an_owners_later_jobs_do_not_starve_their_large_one():
    bench = Bench(a="pcie-4", b="2", c="2", d="2")
    bench.submit(owner="bob", repeat=500)
    large = bench.submit(owner="ann", gpus=4)
    bench.submit(owner="ann", repeat=500)
    assert ends_until_it_starts(bench, large) <= 12


def test_gpus_do_not_stand_idle_for_ever_for_a_reservation_that_is_always_broken():
    bench = Bench(a="pcie-8")
    endless = bench.submit(owner="ann", gpus=2)
    bench.submit(owner="bob", repeat=500, timeout="1h")
    large = bench.submit(owner="ann", gpus=6)
    for _ in range(20):
        end_oldest(bench, "bob")
    assert held(bench) == {"ann": 2, "bob": 2}
    bench.wait(PATIENCE_SECONDS + 1)
    assert ends_until_it_starts(bench, large, but=endless) == 2


def test_reserved_gpus_are_offered_once_an_owner_holds_fewer():
    bench = Bench(a="pcie-4", b="2")
    elsewhere = bench.submit(owner="bob", gpus=2, on=["b"])
    bench.submit(owner="ann", on=["a"])
    bench.submit(owner="ann", gpus=4)
    small = bench.submit(owner="bob", on=["a"])
    assert bench.record(small).reason.code == "reserved"
    bench.end(elsewhere)
    assert bench.where(small)


def test_why_names_who_is_ahead_and_who_holds_the_gpus():
    bench = Bench(a="pcie-4")
    bench.submit(owner="ann", repeat=9)
    bob = bench.submit(owner="bob")
    bench.submit(owner="dan", gpus=99)
    assert bench.record(bob).reason.text.endswith("no other owner is ahead of it, and ann holds 4 GPUs")
    assert bench.record(5).reason.text.endswith("ahead of it: bob (job 10, holds 0 GPUs), while ann holds 4 GPUs")
    bench.submit(owner="cy", priority=3)
    assert bench.record(bob).reason.text.endswith("ahead of it: cy (job 12, priority 3)")


def test_the_cap_holds_at_any_priority_and_spares_jobs_without_gpus():
    bench = Bench(3, a="pcie-8")
    bench.submit(repeat=5)
    urgent, no_gpu = bench.submit(priority=9), bench.submit(gpus=0)
    bench.submit(owner="bob", repeat=5)
    assert held(bench) == {"ann": 3, "bob": 3} and bench.where(no_gpu)
    assert bench.record(urgent).reason.code == "owner_cap"
    bench.end(1)
    assert bench.where(urgent)


@pytest.mark.parametrize(
    "options",
    [{"gpus": 4}, {"gpus": 2, "nodes": 2}, {"total_vram": "100GiB"}, {"gpus": "${n}", "matrix": {"n": [1, 4]}}],
)
def test_a_job_that_the_cap_would_never_admit_is_refused(options):
    bench = Bench(3)
    for name in "ab":
        bench.add_node(name, "8", memory=30 * GIB)
    with pytest.raises(InputError, match="wants 4 GPUs, and the cap for each owner is 3"):
        bench.submit(**options)


def test_a_job_that_a_new_cap_shuts_out_says_so_and_holds_nothing_up():
    bench = Bench(a="pcie-4")
    first, large = bench.submit(owner="bob"), bench.submit(gpus=4)
    bench.cap = 2
    bench.restart()
    bench.beat("a")
    small = bench.submit()
    assert bench.running == [first, small]
    assert bench.record(large).reason.code == "unsatisfiable" and "cap" in bench.record(large).reason.text


def test_a_job_that_prefers_more_takes_only_what_the_cap_leaves():
    bench = Bench(3, a="pcie-8")
    bench.submit()
    assert len(bench.where(bench.submit(gpus={"min": 1, "prefer": 8}))[1]) == 2


def test_small_jobs_do_not_keep_the_cap_full_against_an_older_large_one():
    bench = Bench(4, a="pcie-8")
    bench.submit(repeat=2)
    large, small = bench.submit(gpus=4), bench.submit(repeat=99)
    assert "saved for a larger job" in bench.record(small).reason.text
    assert ends_until_it_starts(bench, large) == 2


def test_the_cap_saves_nothing_for_a_job_that_is_gone():
    bench = Bench(4, a="pcie-8")
    bench.submit()
    large, _ = bench.submit(gpus=4), bench.submit(repeat=9)
    bench.change(large, large, paused=True)
    assert held(bench) == {"ann": 4}


@pytest.mark.parametrize("cap", [None, 8])
@pytest.mark.parametrize("seed", range(4))
def test_every_job_starts_in_time_among_endless_streams(seed, cap):
    chance, bench = Random(seed), Bench(cap, a="pcie-4", b="pcie-4", c="pcie-8")
    kinds = [{}, {"gpus": 0}, {"gpus": 2}, {"gpus": 8}, {"gpus": 4, "nodes": 2}, {"exclusive": True}]
    waiting_since = {}
    for step in range(250):
        for owner in ("ann", "bob", "cy"):
            while sum(job.submission.submitted.origin.owner == owner for job in bench.state.jobs.values()) < 8:
                waiting_since[bench.submit(owner=owner, **chance.choices(kinds, [8, 1, 3, 1, 1, 1])[0])] = step
        end_oldest(bench)
        assert all(step - waiting_since[job] < 120 for job in bench.state.queue.line_of)
