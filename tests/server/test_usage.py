"""What `usage` counts."""

import contextlib

import msgspec
import pytest

from benchfleet.server.api import usage
from benchfleet.server.store.index import Index
from benchfleet_proto import api, subjects
from tests.support.bench import Bench

HOUR = 3600


def jump(bench, hours):
    bench.now += hours * HOUR
    bench.core.advance(bench.now, bench.now)
    bench.flush()


@pytest.fixture
def ask(tmp_path):
    """Ann's gang fails after 1 h and passes from 2 h to 3 h. Bob's job starts at 3 h, and still runs at 4 h."""
    bench = Bench(a="pcie-4", b="pcie-4")
    gang = bench.submit(nodes=2, gpus=2, name="gang")
    for category in ("network", None):
        jump(bench, 1)
        bench.end(gang, category)
        bench.end(gang, category, rank=1)
        jump(bench, 1 if category else 0)
    bench.submit(owner="bob", on=["b"], name="single")
    jump(bench, 1)
    with contextlib.closing(Index(tmp_path)) as index:

        async def ask(indexed=True, dropped=True, **query):
            results = bench.state.results
            index.add(subjects.RESULTS_STREAM, [msgspec.json.encode(one) for one in results.items] * indexed, 1)
            results.drop_through(results.decided * dropped)
            lines = await usage.usage(bench.state, index, api.GetUsage(**query))
            return [tuple(filter(lambda value: value is not None, msgspec.structs.astuple(one))) for one in lines]

        yield ask


@pytest.mark.parametrize(("indexed", "dropped"), [(False, False), (True, False), (True, True)])
async def test_every_attempt_rank_and_running_job_counts_once(ask, indexed, dropped):
    assert await ask(indexed, dropped) == [("ann", 8, 4, 1, 2, 1), ("bob", 1, 0, 1, 1, 0)]


async def test_a_node_is_charged_with_its_own_ranks(ask):
    assert await ask(by="node") == [("b", 5, 2, 2, 3, 1), ("a", 4, 2, 1, 2, 1)]


async def test_time_before_since_is_left_out(ask):
    assert await ask(by="name", since=HOUR / 2) == [("gang", 6, 2, 1, 2, 1), ("single", 1, 0, 1, 1, 0)]
    assert await ask(since=3.5 * HOUR) == [("bob", 0.5, 0, 1, 1, 0)]


async def test_lines_past_the_limit_are_added_up(ask, monkeypatch):
    monkeypatch.setattr(usage, "MAX_LINES", 1)
    assert [line[:2] for line in await ask()] == [("ann", 8), ("(others)", 1)]
