"""A long run is not erased message by message. What is only removed must have left the disk all the same."""

import nats
import pytest

from benchfleet.bus import jetstream
from benchfleet.bus.appender import Appender
from benchfleet.bus.erasing import Eraser
from benchfleet.bus.reader import StreamReader
from tests.support.broker import Broker, new_nats_server_path


@pytest.fixture
def broker(tmp_path):
    server = Broker(tmp_path, binary=new_nats_server_path((2, 11, 7))).start()
    yield server
    server.kill()


@pytest.mark.parametrize(
    ("before", "count", "after", "has_unfiltered_consumer"),
    [(3, 300, 3, False), (55, 200, 5, False), (0, 110, 1, False), (1, 110, 0, False), (0, 190, 3, True)],
)
async def test_a_long_run_leaves_no_bytes_and_takes_no_other_message(
    broker, before, count, after, has_unfiltered_consumer
):
    other, doomed = b"others" * 8000, b"doomed" * 8000
    bodies = [other] * before + [doomed] * count + [other] * after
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
    assert not any(b"doomed" in block.read_bytes() for block in broker.store.rglob("*.blk"))
