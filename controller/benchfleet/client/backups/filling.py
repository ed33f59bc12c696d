"""Filling one stream from a backup, and putting its durable consumers back where they were."""

import contextlib
import time
from typing import Any

from nats.aio.client import Client

from benchfleet.bus import jetstream
from benchfleet.bus.appender import Appender
from benchfleet.bus.jetstream import JetStreamError
from benchfleet.bus.stream_settings import NO_LIMIT, create_stream, sized
from benchfleet.client.backups.file import Consumer, Message, Stream
from benchfleet_proto import subjects
from benchfleet_proto.errors import InputError

_KEPT_SETTINGS = ("subjects", "discard", "max_msgs_per_subject", "allow_rollup_hdrs")
"""The other settings, such as sizes and replicas, suited the broker that was saved."""
_RENUMBERED = (subjects.JOURNAL_STREAM, subjects.RESULTS_STREAM)
"""These start at a sequence that no earlier stream has had. A controller that was frozen then cannot append to the
journal, and a subscriber that remembers a sequence does not skip new results."""
PULL_MESSAGES = 500
_PULL_LIMITS = ("max_batch", "max_ack_pending")


class Filling:
    """Until `finish`, the stream listens on a subject of its own. So nobody else can write to it, and live subscribers
    do not get the old results again."""

    def __init__(self, nats: Client, saved: Stream, replicas: int | None) -> None:
        self._nats, self._name, self._replicas = nats, saved.name, replicas
        self._settings = {key: saved.config[key] for key in _KEPT_SETTINGS if key in saved.config}
        if saved.config.get("description") or saved.config["max_bytes"] > 0:
            self._settings |= sized(NO_LIMIT)
        if saved.name in _RENUMBERED:
            self._settings["first_seq"] = time.time_ns() // 1000
        self._consumers = sorted(saved.consumers, key=lambda consumer: consumer.acknowledged)
        self._inlet = f"{subjects.RESTORE}.{saved.name}"
        self._appender = Appender(nats)

    async def begin(self) -> None:
        inlet = {"subjects": [f"{self._inlet}.>"], "subject_transform": {"src": f"{self._inlet}.>", "dest": ">"}}
        try:
            made = await create_stream(self._nats, self._name, self._settings | inlet, self._replicas)
        except JetStreamError as error:
            if error.code != jetstream.NAME_IN_USE:
                raise
            # A controller made it again, just before it stood down.
            await jetstream.call(self._nats, f"STREAM.DELETE.{self._name}")
            made = await create_stream(self._nats, self._name, self._settings | inlet, self._replicas)
        if "subject_transform" not in made:
            raise InputError("a restore needs nats-server 2.10 or later; `benchfleet install-nats` installs one")

    async def add(self, messages: list[Message]) -> None:
        while self._consumers and messages and messages[-1].seq > self._consumers[0].acknowledged:
            consumer = self._consumers.pop(0)
            dealt_with = sum(message.seq <= consumer.acknowledged for message in messages)
            await self._append(messages[:dealt_with])
            await self._put_back(consumer)
            messages = messages[dealt_with:]
        await self._append(messages)

    async def finish(self) -> None:
        for consumer in self._consumers:
            await self._put_back(consumer)
        config = (await jetstream.stream_info(self._nats, self._name)).config
        del config["subject_transform"]
        await jetstream.call(self._nats, f"STREAM.UPDATE.{self._name}", config | self._settings)

    async def _append(self, messages: list[Message]) -> None:
        def headers(message: Message) -> str:
            named = message.headers or {"Nats-Expected-Stream": self._name}
            return "\r\n".join(f"{key}: {value}" for key, value in named.items())

        await self._appender.append_all([(f"{self._inlet}.{one.subject}", one.data, headers(one)) for one in messages])

    async def _put_back(self, consumer: Consumer) -> None:
        """Make the consumer, and take it past all that the stream holds so far.

        It is given those messages, and not a later start, as its program may declare it again with its own settings.
        """
        config, name = dict(consumer.config), consumer.config["durable_name"]
        if config.get("deliver_subject") or config.get("opt_start_seq"):
            last = (await jetstream.stream_info(self._nats, self._name)).state.last_seq
            config |= {"deliver_policy": "by_start_sequence", "opt_start_seq": last + 1, "opt_start_time": None}
        request = {"stream_name": self._name, "config": _portable(config)}
        info = await jetstream.call(self._nats, f"CONSUMER.DURABLE.CREATE.{self._name}.{name}", request)
        pulled = await self._nats.jetstream().pull_subscribe_bind(name, self._name)
        most = min(limit for limit in (PULL_MESSAGES, *map(config.get, _PULL_LIMITS)) if limit and limit > 0)
        while info["num_pending"]:
            with contextlib.suppress(TimeoutError):
                *earlier, latest = await pulled.fetch(min(info["num_pending"], most))
                for message in earlier:
                    await message.ack()
                await latest.ack_sync(jetstream.CALL_SECONDS)
            info = await jetstream.call(self._nats, f"CONSUMER.INFO.{self._name}.{name}")
        await pulled.unsubscribe()


def _portable(config: dict[str, Any]) -> dict[str, Any]:
    """A consumer's settings without those that the saved broker added, which another may refuse."""
    metadata = {key: value for key, value in config.get("metadata", {}).items() if not key.startswith("_nats")}
    return config | {"metadata": metadata, "num_replicas": 0}
