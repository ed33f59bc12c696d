"""Hearing clients' requests, and passing each to what answers it."""

from typing import cast

import msgspec
from nats.aio.client import Client

from benchfleet.plumbing.tasks import run_until_one_ends
from benchfleet.server.api.access import Access
from benchfleet.server.api.masked_experiments import masked_experiment
from benchfleet.server.api.relay import Relay
from benchfleet.server.api.requests import Requests
from benchfleet.server.api.slow_requests import AlwaysSlow, SlowRequests
from benchfleet.server.gate import Gate
from benchfleet.server.store.lease import Lease
from benchfleet_proto import api, subjects
from benchfleet_proto.errors import AccessError, InputError
from benchfleet_proto.logins import Caller
from benchfleet_proto.mailbox import Mailbox, Message
from benchfleet_proto.protocol import check_request

_decode_request = msgspec.json.Decoder(api.AnyRequest).decode


class RequestIntake:
    def __init__(self, gate: Gate, lease: Lease, access: Access, quick: Requests, slow: SlowRequests) -> None:
        self._gate, self._lease, self._access, self._quick, self._slow = gate, lease, access, quick, slow
        self._mailbox = Mailbox()

    async def listen(self, nats: Client) -> None:
        await nats.subscribe(f"{subjects.FETCHES}.*", cb=self._slow.files.serve)
        await nats.subscribe(f"{subjects.RELAY}.*.>", cb=Relay(nats).serve)
        await nats.subscribe(f"{subjects.API}.>", cb=self._mailbox.receive)

    async def run(self) -> None:
        await run_until_one_ends(self._gate.serve(self._mailbox, self._hear), self._slow.run())

    def _hear(self, message: Message) -> None:
        caller = Caller.of_request(message.subject)
        if not message.reply.startswith(f"{caller.inbox}."):
            raise InputError("the reply subject is not under the caller's inbox")
        # A controller that was frozen would answer from an old state. The client asks again.
        if not self._lease.is_fresh:
            return
        try:
            check_request(message.data)
            request = self._access.admit(_decode_request(message.data), caller)
            if isinstance(request, AlwaysSlow) or (isinstance(request, api.Submit) and request.resume):
                self._slow.take(message.data, request, caller, message.reply)
                return
            answer = self._quick.answer(request)
            if isinstance(request, api.FindExperiment) and caller.role == "viewer":
                answer = list(map(masked_experiment, cast(list[api.ExperimentView], answer)))
            self._gate.reply(message.reply, api.Reply(value=answer))
        except AccessError as error:
            self._gate.reply(message.reply, api.Reply(error=str(error), denied=True))
        except Exception as error:
            self._gate.reply(message.reply, self._gate.refusal(error))
