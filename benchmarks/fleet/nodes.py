"""python -m benchmarks.fleet.nodes URL COUNT LEDGER: nodes that speak the agent's protocol, each on a connection of
its own. Only the job's process is faked: it takes a few seconds and prints a metric."""

import asyncio
import itertools
import random
import resource
import sys
from collections.abc import Coroutine
from typing import Any, TextIO

import msgspec
import uvloop
from nats.aio.msg import Msg

from benchfleet_proto import messages, subjects
from benchfleet_proto.connection import BUS_ERRORS, Connection
from benchfleet_proto.record import StepRecord
from benchfleet_proto.shapes import load_shape

SHAPES = ("nvswitch-8", "mesh-8", "pcie-8")
JOB_SECONDS = (1.0, 5.0)
LOG = b"loading the model\nwarming up\n::metric speed 1234.5 t/s\n"
CHUNK = msgspec.msgpack.encode(messages.LogChunk(step=0, offset=0, data=LOG))
STEPS = [StepRecord(name="main", state="succeeded", exit_code=0, seconds=3.0, peak_memory=2**30, log_bytes=len(LOG))]

decode_orders = msgspec.msgpack.Decoder(messages.Orders).decode
running: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    running.add(task)
    task.add_done_callback(running.discard)


class Node:
    def __init__(self, url: str, number: int, ledger: TextIO) -> None:
        self._name, self._ledger = f"node-{number:04}", ledger
        self._inventory = messages.Inventory(topology=load_shape(SHAPES[number % len(SHAPES)]), slots=8)
        self._link = Connection(url, None, name=self._name, inbox_prefix=subjects.node_inbox(self._name))
        self._link.on_reconnect = lambda: spawn(self._beat(inventory=True))
        self._held: dict[str, messages.Held] = {}
        self._forgotten: set[str] = set()
        self._sequence = itertools.count()
        self._cluster, self._epoch = "", 0
        self._period: float | None = None

    async def start(self) -> None:
        await self._link.open()
        await self._link.nats.subscribe(subjects.orders(self._name), cb=self._hear)
        spawn(self._keep_beating())

    async def _keep_beating(self) -> None:
        while True:
            await self._beat(inventory=self._period is None)
            await asyncio.sleep((self._period or 1) * random.uniform(0.95, 1.05))

    async def _beat(self, inventory: bool) -> None:
        beat = messages.Heartbeat(
            incarnation=self._name,
            session=self._name,
            sequence=next(self._sequence),
            cluster=self._cluster,
            epoch=self._epoch,
            inventory_digest="digest",
            inventory=self._inventory if inventory else None,
            disk_free=2**40,
            attempts=list(self._held.values()),
            load=[
                messages.GpuLoad(gpu=gpu, utilisation=97, temperature=70, power=600, memory_used=2**35)
                for gpu in range(8)
            ],
        )
        await self._link.send(subjects.beats(self._name), msgspec.msgpack.encode(beat))
        await self._report([token for token, held in self._held.items() if held.ended])

    async def _report(self, tokens: list[str]) -> None:
        if tokens:
            exits: list[Any] = [messages.Exit(token=token, steps=STEPS, seconds=3.0) for token in tokens]
            report = messages.Report(session=self._name, sequence=next(self._sequence), items=exits)
            await self._link.send(subjects.reports(self._name), msgspec.msgpack.encode(report))

    async def _hear(self, message: Msg) -> None:
        orders = decode_orders(message.data)
        self._cluster, self._epoch = orders.cluster, orders.epoch
        for order in orders.orders:
            if (
                isinstance(order, messages.Assign)
                and order.token not in self._held
                and order.token not in self._forgotten
            ):
                self._ledger.write(f"{order.job}\n")
                self._held[order.token] = messages.Held(
                    token=order.token, job=order.job, attempt=order.attempt, gpus=order.gpus, cluster=orders.cluster
                )
                spawn(self._run(order.token))
            elif isinstance(order, messages.Forget):
                self._held.pop(order.token, None)
                self._forgotten.add(order.token)
            elif isinstance(order, messages.Resend):
                spawn(self._ship(order.token))
            elif isinstance(order, messages.Welcome):
                self._period = order.heartbeat_seconds
            elif isinstance(order, messages.Probe):
                await self._beat(inventory=True)

    async def _run(self, token: str) -> None:
        await asyncio.sleep(random.uniform(*JOB_SECONDS))
        await self._ship(token)
        self._held[token] = msgspec.structs.replace(self._held[token], ended=True)
        await self._report([token])

    async def _ship(self, token: str) -> None:
        while True:
            try:
                if self._link.nats.is_connected:
                    ack = await self._link.nats.request(subjects.log(self._name, token), CHUNK, timeout=5)
                    if b'"error"' not in ack.data:
                        return
            except BUS_ERRORS:
                pass
            await asyncio.sleep(0.5)


async def main(url: str, count: int, ledger: str) -> None:
    with open(ledger, "a", buffering=1) as file:
        for number in range(count):
            await Node(url, number, file).start()
        await asyncio.Event().wait()


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), sys.argv[3]))
