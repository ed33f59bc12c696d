"""Putting a log together from chunks that may repeat, overlap or come early."""

import msgspec

from benchfleet_proto.messages import LogChunk

decode_chunk = msgspec.msgpack.Decoder(LogChunk).decode


def continuation(chunk: LogChunk, length: int) -> bytes:
    """What the chunk adds to a log of this length. One that is early adds nothing: the agent sends it again."""
    return chunk.data[length - chunk.offset :] if chunk.offset <= length else b""
