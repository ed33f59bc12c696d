"""Following results through a durable consumer: in order, and each once across restarts."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import NamedTuple

import msgspec
from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.consumers import ConsumerInfo, Purpose, find_consumer
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.reader import LATE_SECONDS, PULL_SECONDS, delivery_numbers
from benchfleet.bus.restore_mark import RestoreMark
from benchfleet.client.channel import NO_ANSWER_SECONDS, RETRY_SECONDS, Channel
from benchfleet.client.deletion_news import DeletionNews
from benchfleet.client.handled_results import HandledResults, handled_results
from benchfleet.client.storing import patiently
from benchfleet.local.cluster import default_home
from benchfleet_proto import subjects
from benchfleet_proto.connection import BUS_ERRORS
from benchfleet_proto.deletions import Deletion
from benchfleet_proto.errors import AccessError, BenchfleetError, InputError, UnreachableError
from benchfleet_proto.mailbox import Mailbox, Message
from benchfleet_proto.masked_records import masked_record, may_hold_secrets
from benchfleet_proto.messages import MALFORMED
from benchfleet_proto.record import JobRecord
from benchfleet_proto.spec import NAME_PATTERN
from benchfleet_proto.subjects import RESULTS_STREAM

CONSUMER_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}"
BATCH_RESULTS = 100
"""How many results one pull asks for. At 512 KiB each, that is under the 64 MiB at which a client is cut off."""
MAX_TAKEN_BACK = 1000
"""The most unacknowledged results that a consumer has, by default. Any more come when their wait is over."""
_EVERY_RESULT = f"{subjects.RESULTS}.>"

_decode_record = msgspec.json.Decoder(JobRecord).decode


class Consumer(msgspec.Struct, frozen=True, kw_only=True):
    """The line of `subscribe --create-only --json`."""

    consumer: str
    stream: str = RESULTS_STREAM
    name: str | None
    subject: str
    """Its filter."""
    is_new: bool
    waiting: int
    """How many results it has yet to have acknowledged."""


class _Opened(NamedTuple):
    info: ConsumerInfo
    is_new: bool
    stream_created: str


class Subscription:
    def __init__(self, channel: Channel, consumer: str, name: str | None, notice: Callable[[str], None]) -> None:
        if not re.fullmatch(CONSUMER_PATTERN, consumer):
            raise InputError(f"{consumer!r} cannot name a consumer; use up to 64 letters, digits, '_' and '-'")
        if name is not None and not re.fullmatch(NAME_PATTERN, name):
            raise InputError(f"--name: {name!r} cannot name jobs; give one whole name, with no wildcard")
        self._channel, self._consumer, self._name, self._notice = channel, consumer, name, notice
        self._filter = subjects.result(name, "*") if name else _EVERY_RESULT

    async def create(self) -> Consumer:
        info, is_new, _ = await self._open()
        waiting = info.num_pending + info.num_ack_pending
        return Consumer(consumer=self._consumer, name=self._name, subject=self._filter, is_new=is_new, waiting=waiting)

    async def results(self, on_deletion: Callable[[Deletion], None]) -> AsyncGenerator[JobRecord, None]:
        """Yield results for ever. One counts as handled when the caller asks for the next."""
        self._opened = await self._open()
        while True:
            async with contextlib.aclosing(self._until_replaced(on_deletion)) as records:
                async for record in records:
                    yield record
            self._notice("the cluster has a new store, or has been restored from a backup")

    async def _until_replaced(self, on_deletion: Callable[[Deletion], None]) -> AsyncGenerator[JobRecord, None]:
        """Yield results until their stream is replaced by another, and the consumer has been opened on that."""
        info, is_new, stream_created = self._opened
        note = (
            default_home() / "subscriptions" / hashlib.sha256(f"{self._consumer} {info.created}".encode()).hexdigest()
        )
        async with handled_results(note, self._consumer, self._notice) as handled:
            self._notice(
                f"following {_described(self._name)} as {'the new ' if is_new else ''}consumer {self._consumer}"
            )
            news, is_away = DeletionNews(note.with_suffix(".deletions"), on_deletion), False
            while True:
                try:
                    nats = await self._channel.nats()
                    found = await find_consumer(nats, self._consumer)
                    if await _stream_created(nats) != stream_created:
                        self._opened = await self._open()
                        return
                    batch = await self._take_back(nats, found)
                    await news.catch_up(nats)
                    if is_away:
                        self._notice("the cluster is back")
                    is_away = False
                    async with contextlib.aclosing(self._pulled(nats, batch)) as deliveries:
                        async for messages in deliveries:
                            async for record in self._unhandled(nats, messages, handled):
                                if record.id not in news:
                                    yield record
                            await news.catch_up(nats)
                except AccessError:
                    raise
                except (*BUS_ERRORS, JetStreamError, UnreachableError):
                    if not is_away and not self._channel.is_connected:
                        is_away = True
                        self._notice("the connection is lost; waiting for it")
                self._channel.check_access()
                await asyncio.sleep(RETRY_SECONDS)

    async def _open(self) -> _Opened:
        """Find the consumer, or make it."""
        try:
            async with asyncio.timeout(NO_ANSWER_SECONDS):
                stream_created = await patiently(self._channel, _stream_created)
                found = await patiently(self._channel, lambda nats: find_consumer(nats, self._consumer))
                info = found or await patiently(self._channel, self._make)
        except TimeoutError:
            raise UnreachableError("the cluster's results do not answer; check that its controller runs") from None
        except JetStreamError as error:
            raise InputError(f"cannot make the consumer {self._consumer!r}: {error}") from error
        self._check(info)
        return _Opened(info, found is None, stream_created)

    async def _make(self, nats: Client) -> ConsumerInfo:
        config = {
            "name": self._consumer,
            "durable_name": self._consumer,
            "description": msgspec.json.encode(Purpose(self._name, self._channel.login.user)).decode(),
            "deliver_policy": "all",
            "ack_policy": "explicit",
            "filter_subject": self._filter,
        }
        method = f"CONSUMER.CREATE.{RESULTS_STREAM}.{self._consumer}"
        made = await jetstream.call(nats, method, {"stream_name": RESULTS_STREAM, "config": config})
        return msgspec.convert(made, ConsumerInfo)

    def _check(self, info: ConsumerInfo) -> None:
        """Refuse a consumer that was made for something else. Reading it would take those results from their reader."""
        config, purpose, login = info.config, info.purpose, self._channel.login
        exists = f"the consumer {self._consumer!r} exists already"
        may_use = (login.user,) if login.caller.role == "viewer" else (login.user, None)
        if login.user and purpose.user not in may_use:
            raise InputError(f"{exists}, and was made by {purpose.user or 'another login'}; name another")
        if config.deliver_subject or config.ack_policy == "none":
            raise InputError(f"{exists}, and is not a pull consumer with acknowledgements; name another")
        filters = config.filter_subjects or [config.filter_subject or _EVERY_RESULT]
        if filters != [self._filter] or purpose.name not in (None, self._name):
            has, fix = f"the subject {', '.join(filters)}", ""
            if purpose.name or filters == [_EVERY_RESULT]:
                has = _described(purpose.name)
                fix = f"say --name {purpose.name}, or " if purpose.name else "leave --name out, or "
            raise InputError(f"{exists}, with another filter: it follows {has}; {fix}name another consumer")

    async def _take_back(self, nats: Client, info: ConsumerInfo | None) -> int:
        """Have what was delivered and not acknowledged sent again first. Returns how many a pull may ask for.

        Left alone, the broker would send those results after half a minute, and behind newer ones.
        """
        if info is None:
            raise BenchfleetError(
                f"the consumer {self._consumer!r} has been deleted; a new one starts from the first result"
            )
        after, last = info.ack_floor.stream_seq, info.delivered
        for _ in range(MAX_TAKEN_BACK if info.num_ack_pending else 0):
            found = await jetstream.get_message(nats, RESULTS_STREAM, seq=after + 1, next_by_subj=self._filter)
            if found is None or (after := found.seq) > last.stream_seq:
                break
            delivery = f"$JS.ACK.{RESULTS_STREAM}.{self._consumer}.1.{after}.{last.consumer_seq}.0.0"
            await nats.request(delivery, b"-NAK", jetstream.CALL_SECONDS)
        return min(BATCH_RESULTS, info.config.max_batch or BATCH_RESULTS)

    async def _pulled(self, nats: Client, batch: int) -> AsyncGenerator[list[Message], None]:
        """Yield deliveries as they come, and none when a pull expires, until one may have been lost."""
        mailbox, asked = Mailbox(), 0
        inbox = await nats.subscribe(nats.new_inbox(), cb=mailbox.receive)
        pull = f"$JS.API.CONSUMER.MSG.NEXT.{RESULTS_STREAM}.{self._consumer}"
        request = msgspec.json.encode({"batch": batch, "expires": int(PULL_SECONDS * 1e9)})
        try:
            while True:
                if asked <= 0:
                    await nats.publish(pull, request, inbox.subject)
                    asked = batch
                async with asyncio.timeout(PULL_SECONDS + LATE_SECONDS):
                    arrived = await mailbox.take()
                asked -= len(deliveries := [message for message in arrived if message.reply])
                yield deliveries
                for status in ((message.headers or {}).get("Status") for message in arrived if not message.reply):
                    if status != "408":
                        return
                    asked = 0
        finally:
            with contextlib.suppress(*BUS_ERRORS):
                await inbox.unsubscribe()

    async def _unhandled(
        self, nats: Client, messages: list[Message], handled: HandledResults
    ) -> AsyncIterator[JobRecord]:
        for message in messages:
            seq, _, stored_at, _ = delivery_numbers(message.reply)
            if (seq, stored_at) not in handled and (record := self._record_in(message, seq)):
                yield record
                handled.add((seq, stored_at))
            if message is messages[-1]:
                await nats.request(message.reply, b"+ACK", jetstream.CALL_SECONDS)
            else:
                await nats.publish(message.reply, b"+ACK")

    def _record_in(self, message: Message, seq: int) -> JobRecord | None:
        try:
            record = _decode_record(message.data)
        except MALFORMED as error:
            self._notice(f"message {seq} of the results is no job's record, and is left out ({error})")
            return None
        if self._name not in (None, record.name):
            return None
        # Release 0.2 stored its results unmasked.
        return masked_record(record) if may_hold_secrets(message.data.decode()) else record


async def _stream_created(nats: Client) -> str:
    """When the results stream was made. Raises while a restore fills it, as the consumers are not back in place yet."""
    stream = await jetstream.stream_info(nats, RESULTS_STREAM)
    if _EVERY_RESULT not in stream.config["subjects"]:
        raise UnreachableError(RestoreMark.UNFINISHED)
    return stream.created


def _described(name: str | None) -> str:
    return f"the results named {name}" if name else "all results"
