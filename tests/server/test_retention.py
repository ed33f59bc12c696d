"""How the broker's room is shared out, and what goes when it runs out. Outputs are put in the streams directly."""

import asyncio
import contextlib
import os
import shutil

import msgspec
import nats
import pytest

from benchfleet.bus import jetstream
from benchfleet.diagnosis import RuleBook
from benchfleet.plumbing.tasks import stop_tasks
from benchfleet.server.logs.intake import LogWatches
from benchfleet.server.retention import room
from benchfleet.server.retention.purging import Retention
from benchfleet.server.retention.room import Room, share_out
from benchfleet.server.scheduler.state import State
from benchfleet.server.settings import Settings
from benchfleet.server.store.file_store import ensure_file_streams
from benchfleet.server.store.streams import ensure_streams
from benchfleet_proto import subjects
from benchfleet_proto.chunks import encode_chunk
from benchfleet_proto.record import Artifact, AttemptRecord, Diagnosis, JobRecord, NodeShare, StepRecord
from benchfleet_proto.subjects import ARTIFACTS_STREAM, FILES_STREAM, LOGS_STREAM, PROBE_STREAM, RESULTS_STREAM
from benchfleet_proto.units import GIB, KIB, MIB
from tests.support.broker import Broker, nats_server_path, old_nats_server_path
from tests.support.waiting import DEADLINE_SECONDS

CHUNK = 200 * KIB
both_streams = pytest.mark.parametrize("stream", [LOGS_STREAM, ARTIFACTS_STREAM])


class Store:
    def __init__(self, bus, index, settings):
        self.bus, self.index, self.settings, self.jobs = bus, index, settings, 0

    @contextlib.asynccontextmanager
    async def term(self):
        await ensure_streams(self.bus, self.settings)
        await ensure_file_streams(self.bus, 1)
        watches = LogWatches(RuleBook.load(()))
        watches.followed_through = 2**62
        retention = Retention(self.bus, self.settings, State(0, 0), self.index, watches)
        await retention.size_streams()
        self._task = asyncio.ensure_future(retention.run(lambda: os.urandom(4)))
        try:
            yield
        finally:
            await stop_tasks(self._task)

    async def until(self, is_so):
        async with asyncio.timeout(DEADLINE_SECONDS):
            while not await is_so():
                assert not self._task.done(), self._task.exception()
                await asyncio.sleep(0.02)

    async def add(self, stream, size, failed=False):
        """A finished job with that much output. Like an agent, it waits for room."""
        self.jobs += 1
        token, digest = f"t{self.jobs}", "0" * 64
        attempt = AttemptRecord(
            number=1,
            token=token,
            nodes=[NodeShare(node="n.1")],
            started_at="",
            diagnosis=Diagnosis(category="unknown", action="fail") if failed else None,
            steps=[StepRecord(name="main", state="succeeded", log_bytes=size)],
            artifacts=[Artifact(path="a", size=size, sha256=digest)],
        )
        record = JobRecord(id=self.jobs, submission=1, name="x", owner="", state="succeeded", attempts=[attempt])
        self.index.add(RESULTS_STREAM, [msgspec.json.encode(record)], 0)
        for number, offset in enumerate(range(0, size, CHUNK)):
            data = encode_chunk(0, offset, bytes(min(CHUNK, size - offset)), may_pack=False)
            log, artifact = subjects.log("n.1", token), subjects.artifact("n.1", token, digest, number)
            await self.until(lambda: self._put(log if stream == LOGS_STREAM else artifact, data))  # noqa: B023
        return token

    async def _put(self, subject, data):
        with contextlib.suppress(jetstream.JetStreamError):
            return await jetstream.append(self.bus, subject, data, {})

    async def tokens(self, stream):
        return {subject.split(".")[3] async for page in jetstream.subject_counts(self.bus, stream) for subject in page}

    async def config(self, stream):
        return (await jetstream.stream_info(self.bus, stream)).config

    async def limit(self, stream):
        return (await self.config(stream))["max_bytes"]

    async def set_limit(self, stream, size):
        await jetstream.call(self.bus, f"STREAM.UPDATE.{stream}", await self.config(stream) | {"max_bytes": size})


@pytest.fixture
async def store_of(tmp_path, index, monkeypatch):
    monkeypatch.setattr("benchfleet.server.retention.purging.CHECK_SECONDS", 0.01)
    async with contextlib.AsyncExitStack() as cleanup:

        async def start(size, binary=nats_server_path, **settings):
            broker = Broker(tmp_path / "broker", f"jetstream {{ max_file_store: {size} }}", binary()).start()
            cleanup.callback(broker.kill)
            bus = await cleanup.enter_async_context(await nats.connect(broker.url))
            return Store(bus, index, Settings(state_dir=tmp_path, **settings))

        yield start


@both_streams
async def test_one_stream_can_take_most_of_the_room_and_gives_half_back(store_of, stream):
    (other,) = {LOGS_STREAM, ARTIFACTS_STREAM} - {stream}
    store = await store_of(64 * MIB)
    async with store.term():
        first = {await store.add(stream, MIB) for _ in range(34)}
        assert await store.tokens(stream) == first
        second = {await store.add(other, MIB) for _ in range(15)}
        assert await store.tokens(other) == second

        async def has_given_back():
            return len(await store.tokens(stream)) < 30

        await store.until(has_given_back)
        assert len(await store.tokens(stream)) > 15


@pytest.mark.parametrize("binary", [nats_server_path, old_nats_server_path])
@both_streams
async def test_large_successes_go_first_and_small_failures_last(store_of, stream, binary):
    store = await store_of(GIB, binary)
    async with store.term():
        await store.set_limit(stream, 8 * MIB)
        tiny_failure, large_failure = await store.add(stream, 66, True), await store.add(stream, MIB, True)
        tiny, medium, large = [await store.add(stream, size) for size in (66, 300 * KIB, 2 * MIB)]
    async with store.term():
        went, kept = [], {tiny_failure, large_failure, tiny, medium, large}
        while large_failure in kept:
            await store.add(stream, 100 * KIB, failed=True)
            # Those that went together are listed in the order that is expected of them.
            stored = await store.tokens(stream)
            went.append([token for token in (large, medium, tiny, large_failure) if token in kept - stored])
            kept &= stored
        assert next(filter(None, went)) == [large]
        assert [token for tokens in went for token in tokens] == [large, medium, tiny, large_failure]
        assert kept == {tiny_failure}


async def test_the_last_releases_streams_are_taken_over_but_a_chosen_size_is_kept(store_of):
    store = await store_of(2048 * GIB)
    for name, size, discard in [(LOGS_STREAM, 10 * GIB, "new"), (ARTIFACTS_STREAM, 5 * GIB, "old")]:
        config = {"name": name, "subjects": [f"{name.lower().replace('_', '.')}.>"], "discard": discard}
        await jetstream.call(store.bus, f"STREAM.CREATE.{name}", config | {"max_bytes": size})

    async def have_grown():
        return await store.limit(LOGS_STREAM) > 10 * GIB and await store.limit(ARTIFACTS_STREAM) > 10 * GIB

    async with store.term():
        await store.until(have_grown)
    assert (await store.config(ARTIFACTS_STREAM))["discard"] == "new"
    await store.set_limit(ARTIFACTS_STREAM, 5 * GIB)
    await store.set_limit(LOGS_STREAM, -1)
    limits = [(await Room(store.bus, store.settings).usage(name)).capacity for name in room.SHARED_STREAMS]
    assert limits == [0, 5 * GIB]


async def test_log_storage_fixes_the_size_until_it_is_left_out(store_of, tmp_path):
    store = await store_of(GIB, log_storage=2 * MIB)
    async with store.term():
        old = [await store.add(LOGS_STREAM, CHUNK) for _ in range(20)]
    assert await store.limit(LOGS_STREAM) == 2 * MIB and old[0] not in await store.tokens(LOGS_STREAM)
    assert (await Room(store.bus, Settings(state_dir=tmp_path)).usage(LOGS_STREAM)).capacity > 200 * MIB


async def test_a_probe_that_a_crash_left_behind_takes_no_room(store_of):
    store = await store_of(GIB)
    await jetstream.call(store.bus, f"STREAM.CREATE.{PROBE_STREAM}", {"name": PROBE_STREAM, "max_bytes": 900 * MIB})
    async with store.term():
        limits = [await store.limit(name) for name in (LOGS_STREAM, ARTIFACTS_STREAM, FILES_STREAM)]
    assert limits == pytest.approx([211 * MIB, 211 * MIB, 85 * MIB], rel=0.05)
    assert PROBE_STREAM not in (await jetstream.call(store.bus, "STREAM.NAMES"))["streams"]


async def test_a_disk_that_other_files_fill_shrinks_the_room(store_of, tmp_path, monkeypatch):
    store = await store_of(2048 * GIB, broker_disk=tmp_path)
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=34 * GIB))
    async with store.term():
        assert await store.limit(LOGS_STREAM) == 8 * GIB


def test_a_limit_keeps_ahead_until_the_pool_is_used():
    assert share_out(1000 * GIB, {"a": 0, "b": 100 * GIB}) == {"a": 16 * GIB, "b": 150 * GIB}
    assert share_out(1000 * GIB, {"a": 0, "b": 900 * GIB}) == {"a": 16 * GIB, "b": 950 * GIB}
    shrunk = share_out(100 * GIB, {"a": 8 * GIB, "b": 200 * GIB})
    assert shrunk["a"] > 9 * GIB and shrunk["b"] < 150 * GIB
