"""Hearing the agents' beats and reports, and the controller's own echo among them."""

import asyncio
import time

import msgspec

from benchfleet.bus import jetstream
from benchfleet.diagnosis import RuleBook
from benchfleet.plumbing.tasks import run_until_one_ends
from benchfleet.server import validation
from benchfleet.server.api.questions import Questions
from benchfleet.server.gate import Gate
from benchfleet.server.logs.intake import LogIntake
from benchfleet.server.store.history import History
from benchfleet.server.store.journal import Journal
from benchfleet_proto import subjects
from benchfleet_proto.connection import Connection
from benchfleet_proto.mailbox import Mailbox, Message
from benchfleet_proto.messages import Answer, Assign, Exit, Heartbeat, Report

_decode_beat = msgspec.msgpack.Decoder(Heartbeat).decode
_decode_report = msgspec.msgpack.Decoder(Report).decode


class NodeIntake:
    def __init__(
        self, gate: Gate, journal: Journal, history: History, book: RuleBook, logs: LogIntake, questions: Questions
    ) -> None:
        self._gate, self._core, self._journal, self._history = gate, gate.core, journal, history
        self._book, self._logs, self._questions = book, logs, questions
        self._echo_id = f"{journal.cluster}:{journal.epoch}:".encode()
        self._beats, self._reports = Mailbox(), Mailbox()

    async def listen(self, inflow: Connection) -> None:
        await inflow.nats.subscribe(f"{subjects.BEATS}.*", cb=self._beats.receive)
        await inflow.nats.subscribe(f"{subjects.REPORTS}.*", cb=self._reports.receive)
        # Before any probe goes out on the other connection.
        await inflow.nats.flush(int(jetstream.CALL_SECONDS))

    async def run(self, connection: Connection, inflow: Connection) -> None:
        await run_until_one_ends(
            self._gate.serve(self._beats, self._hear_beat),
            self._gate.serve(self._reports, self._hear_report),
            self._keep_echoing(connection, inflow),
        )

    async def _keep_echoing(self, connection: Connection, inflow: Connection) -> None:
        while not (connection.closed.is_set() or inflow.closed.is_set()):
            # A beat queues behind its agent's log chunks, so silence counts only while the log stream answers.
            if any(node.overdue and not node.lost for node in self._core.state.fleet.nodes.values()):
                await jetstream.stream_info(connection.nats, subjects.LOGS_STREAM)
            await inflow.send(subjects.ECHO, self._echo_id + repr(time.monotonic()).encode())
            await asyncio.sleep(self._core.liveness.echo_seconds)
        raise ConnectionError("the broker closed the connection")

    def _hear_beat(self, message: Message) -> None:
        if message.subject == subjects.ECHO:
            if message.data.startswith(self._echo_id):
                self._core.liveness.hear_echo(float(message.data.removeprefix(self._echo_id)))
            return
        beat = _decode_beat(message.data)
        validation.check_beat(beat)
        # The broker lost an epoch that this agent saw, or we are deposed. The fence tells which.
        if beat.cluster == self._journal.cluster and beat.epoch > self._journal.epoch:
            self._journal.epoch = beat.epoch + 1
        self._core.hear_beat(subjects.check_node_name(subjects.sender(message.subject)), beat)

    def _hear_report(self, message: Message) -> None:
        node, report = subjects.sender(message.subject), _decode_report(message.data)
        if not self._core.hear_report(node, report.session, report.sequence):
            return
        for item in report.items:
            if isinstance(item, Exit):
                self._logs.hear_exit(node, item)
            elif isinstance(item, Answer):
                self._questions.hear(item)
            else:
                self._adopt(node, item.assignment)

    def _adopt(self, node: str, offer: Assign) -> None:
        validation.check_spec(offer.spec, self._book, offer.params)
        result = self._history.result(offer.job)
        has_result = result is not None and any(attempt.token == offer.token for attempt in result.attempts)
        has_result = has_result or self._history.is_deleted(offer.job)
        self._core.adopt(node, offer, id_is_free=result is None, has_result=has_result)
        self._logs.reread(node, offer.token)
