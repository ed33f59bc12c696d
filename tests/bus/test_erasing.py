"""A long run is not erased message by message. What is only removed must leave the disk all the same."""

import nats
import pytest

from benchfleet.bus import erasing, jetstream
from benchfleet.bus.appender import Appender
from benchfleet.bus.erasing import Eraser
from benchfleet.bus.reader import StreamReader
from tests.support.broker import Broker, new_nats_server_path
from tests.support.waiting import eventually


@pytest.fixture
def broker(tmp_path):
    """It compacts its blocks every 100 ms, and not every two minutes."""
    server = Broker(tmp_path, "jetstream { sync_interval: 100ms }", new_nats_server_path((2, 11, 7))).start()
    yield server
    server.kill()


def is_on_disk(broker):
    try:
        return any(b"doomed" in block.read_bytes() for block in broker.store.rglob("*.blk"))
    except FileNotFoundError:
        return True


@pytest.mark.parametrize(("before", "has_unfiltered_consumer"), [(3, False), (40, False), (3, True)])
async def test_a_long_run_leaves_no_bytes_and_takes_no_other_message(
    broker, monkeypatch, before, has_unfiltered_consumer
):
    monkeypatch.setattr(erasing, "MAX_ALL_ERASED", 10)
    size, count = (100, 20) if has_unfiltered_consumer else (4000, 600)
    bodies = [b"others" * size] * before + [b"doomed" * size] * count + [b"others" * size] * 3
    async with await nats.connect(broker.url) as client:
        await jetstream.call(client, "STREAM.CREATE.S", {"name": "S", "subjects": ["benchfleet.s.>"]})
        if has_unfiltered_consumer:
            await client.jetstream().add_consumer("S", durable_name="everything")
        await Appender(client).append_all([("benchfleet.s.x", body, "Key: value") for body in bodies])
        with Eraser(client, "S") as eraser:
            async for message in StreamReader(client, "S", "benchfleet.s.>").backlog():
                if b"doomed" in message.data:
                    eraser.add(message)
            await eraser.erase()
        left = [message.data async for message in StreamReader(client, "S", "benchfleet.s.>").backlog()]
        state = (await client.jetstream().stream_info("S")).state
    assert left == [body for body in bodies if b"others" in body] and state.messages == len(left)
    assert (state.last_seq > len(bodies)) != has_unfiltered_consumer
    await eventually(lambda: not is_on_disk(broker))
