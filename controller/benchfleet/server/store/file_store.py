"""The streams of shipped files and of artifacts, and handing shipped files to agents, which cannot read a stream."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Sequence

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg

from benchfleet.bus import jetstream
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.stream_settings import NO_LIMIT, sized
from benchfleet.server.scheduler.state import State
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.errors import InputError
from benchfleet_proto.messages import MALFORMED, FileChunk, FileRequest
from benchfleet_proto.record import timestamp
from benchfleet_proto.spec import JobSpec
from benchfleet_proto.transfer import MAX_SHIPPED_BYTES, MAX_SHIPPED_FILES, chunk_count, is_digest
from benchfleet_proto.units import format_size
from benchfleet_proto.workspaces import Manifest

MAX_STORED_CHUNKS = 50_000
"""The most chunks of shipped files that are kept. The broker lists at most 100,000 subjects at a time."""
CHUNK_OVERHEAD_BYTES = 256
RESERVED_SECONDS = 900.0
"""How long an upload is safe from eviction, since no job vouches for it until it is submitted."""

_decode_request = msgspec.msgpack.Decoder(FileRequest).decode


async def ensure_file_streams(nats: Client, replicas: int) -> None:
    """Create the streams so that they refuse more when full. The broker would drop the oldest, whoever needs it."""
    wanted = {"num_replicas": replicas, "discard": "new"}
    for name, subject in ((subjects.ARTIFACTS_STREAM, subjects.ARTIFACTS), (subjects.FILES_STREAM, subjects.FILES)):
        try:
            config = (await jetstream.stream_info(nats, name)).config
        except JetStreamError as error:
            if error.code != jetstream.NO_STREAM:
                raise
            config = {"name": name, "subjects": [f"{subject}.>"], "storage": "file", "max_msgs_per_subject": 1}
            await jetstream.call(nats, f"STREAM.CREATE.{name}", config | wanted | sized(NO_LIMIT))
        else:
            if config | wanted != config:
                await jetstream.call(nats, f"STREAM.UPDATE.{name}", config | wanted)


class FileStore:
    def __init__(self, nats: Client, state: State) -> None:
        self._nats = nats
        self._state = state
        self._reserved: dict[str, float] = {}
        self.turn = asyncio.Lock()
        """Held while files are reserved or removed."""

    async def reserve(self, sizes: dict[str, int]) -> list[str]:
        """Make room for these contents, and say which are not there yet."""
        if len(sizes) > MAX_SHIPPED_FILES or sum(sizes.values()) > MAX_SHIPPED_BYTES or not all(map(is_digest, sizes)):
            raise InputError("the files to ship are over the limits, or are not named by their SHA-256")
        async with self.turn:
            now = time.monotonic()
            self._reserved = {digest: until for digest, until in self._reserved.items() if until > now}
            query = {"subjects_filter": f"{subjects.FILES}.>"}
            info = await jetstream.call(self._nats, f"STREAM.INFO.{subjects.FILES_STREAM}", query)
            stored = Counter(subject.split(".")[2] for subject in info["state"].get("subjects") or ())
            missing = [digest for digest, size in sizes.items() if stored[digest] < chunk_count(size)]
            if missing:
                await self._make_room([sizes[digest] for digest in missing], keep={*sizes, *self._reserved})
            self._reserved |= dict.fromkeys(sizes, now + RESERVED_SECONDS)
            return missing

    async def serve(self, message: Msg) -> None:
        """Send an agent the chunk that it asks for. If it gets no answer, it asks again."""
        if not message.reply.startswith(f"{subjects.node_inbox(subjects.sender(message.subject))}."):
            return
        with contextlib.suppress(*MALFORMED, JetStreamError, *BUS_ERRORS):
            request = _decode_request(message.data)
            chunk = FileChunk(data=await self._chunk(request.sha256, request.index))
            await self._nats.publish(message.reply, msgspec.msgpack.encode(chunk))

    async def _make_room(self, sizes: list[int], keep: set[str]) -> None:
        """Purge the oldest files until these fit, but none that an unfinished job needs."""
        chunks, cursor, knows_needed = sum(map(chunk_count, sizes)), 1, False
        needed = sum(sizes) + chunks * CHUNK_OVERHEAD_BYTES
        while True:
            info = await jetstream.call(self._nats, f"STREAM.INFO.{subjects.FILES_STREAM}")
            capacity, state = info["config"]["max_bytes"], info["state"]
            has_bytes = capacity <= 0 or state["bytes"] + needed <= capacity
            if has_bytes and state["messages"] + chunks <= MAX_STORED_CHUNKS:
                return
            if not knows_needed:
                keep, knows_needed = keep | await self.needed(), True
            victim = None
            while victim is None:
                oldest = await jetstream.get_message(
                    self._nats, subjects.FILES_STREAM, seq=cursor, next_by_subj=f"{subjects.FILES}.>"
                )
                if oldest is None or 0 < capacity < needed:
                    raise InputError(
                        f"the cluster has no room for {format_size(sum(sizes))} more of shipped files: it holds "
                        f"{format_size(capacity)}; ship less, or wait for the jobs that use the others"
                    )
                cursor, digest = oldest.seq + 1, oldest.subject.split(".")[2]
                if digest not in keep:
                    victim = f"{subjects.FILES}.{digest}.*"
            await jetstream.call(self._nats, f"STREAM.PURGE.{subjects.FILES_STREAM}", {"filter": victim})

    def was_reserved_after(self, digest: str, at: str) -> bool:
        """Whether a client has lately asked for the file, after that timestamp."""
        ago = time.monotonic() + RESERVED_SECONDS - self._reserved.get(digest, -math.inf)
        return ago < RESERVED_SECONDS and timestamp(time.time() - ago) > at

    async def needed(self) -> set[str]:
        """The digests that unfinished jobs use."""
        return await self.digests_of([live.spec for live in self._state.submissions.values()])

    async def digests_of(self, specs: Sequence[JobSpec]) -> set[str]:
        """The digests of the files that these jobs ship, and of their commits' manifests and packs."""
        manifests = {commit.manifest for spec in specs for commit in spec.commits.values()}
        needed = {file.sha256 for files in (manifests, *(spec.shipped for spec in specs)) for file in files}
        for file in manifests:
            chunks = [await self._chunk(file.sha256, index) for index in range(chunk_count(file.size))]
            with contextlib.suppress(*MALFORMED):
                manifest = msgspec.json.decode(b"".join(filter(None, chunks)), type=Manifest)
                needed.update(pack.sha256 for repository in manifest for pack in repository.packs)
        return needed

    async def _chunk(self, digest: str, index: int) -> bytes | None:
        subject = subjects.file(digest, index)
        found = await jetstream.get_message(self._nats, subjects.FILES_STREAM, last_by_subj=subject)
        return found.data if found else None
