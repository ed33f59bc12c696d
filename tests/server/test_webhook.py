"""`--notify` against a mock on loopback."""

import asyncio
import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from structlog.testing import capture_logs

from benchfleet.plumbing.tasks import stop_tasks
from benchfleet.server.monitoring import webhook
from benchfleet_proto.api import Event
from benchfleet_proto.errors import InputError
from benchfleet_proto.record import Reason
from tests.support.waiting import eventually

SECRET_PATH = "/services/T000/B000/hunter2hunter2"


def finished(submission=1, owner="ann"):
    counts = {"count": 3, "succeeded": 2, "failed": 1, "cancelled": 0}
    return Event(
        version=1, event="submission.finished", time="", submission=submission, name="n", owner=owner, **counts
    )


def about(node, event="node.lost", text="silent", gpus=None):
    return Event(version=1, event=event, time="", node=node, gpus=gpus, reason=Reason("code", text))


@contextlib.asynccontextmanager
async def hooked(*statuses):
    """A running webhook, and the messages that its mock has got. The mock answers with the statuses, and then 200."""
    got, answers = [], iter(statuses)

    async def receive(request):
        got.append(await request.json())
        if (status := next(answers, 200)) is None:
            await asyncio.Future()
        return web.Response(status=status, headers={"Location": SECRET_PATH})

    app = web.Application()
    app.router.add_post(SECRET_PATH, receive)
    async with TestServer(app) as server:
        hook = webhook.Webhook(str(server.make_url(SECRET_PATH)))
        task = asyncio.create_task(hook.run())
        try:
            yield hook, got
        finally:
            await stop_tasks(task)


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    for name in ("FIRST_BACKOFF_SECONDS", "DIGEST_SECONDS"):
        monkeypatch.setattr(webhook, name, 0.01)


async def test_finishes_quarantines_and_losses_are_posted_each_with_a_sentence():
    async with hooked() as (hook, got):
        hook.note([finished(), about("a"), about("b", "gpu.quarantined", "Xid 79", (3,))])
        await eventually(lambda: len(got) == 3)
    assert [message["text"] for message in got] == [
        "n @1 of ann has finished: 2 succeeded, 1 failed",
        "node a is lost: silent",
        "GPU b:3 is quarantined: Xid 79",
    ]
    assert (got[0]["event"], got[0]["submission"], got[0]["cancelled"]) == ("submission.finished", 1, 0)


async def test_users_text_calls_nobody_and_shows_no_secret():
    token = "hf_" + "aB3dE5fG7h" * 4
    async with hooked() as (hook, got):
        hook.note([finished(owner="<!channel> & @here\n"), about("a", "node.quarantined", f"HF_TOKEN={token}")])
        await eventually(lambda: len(got) == 2)
    assert "&lt;!channel&gt; &amp; @\N{ZERO WIDTH SPACE}here\\n" in got[0]["text"]
    assert token not in str(got)


async def test_passing_failures_are_tried_again_and_refusals_are_not(monkeypatch):
    monkeypatch.setattr(webhook, "POST_SECONDS", 1.0)
    with capture_logs() as logs:
        async with hooked(503, None, 429, 200, 404, 302) as (hook, got):
            hook.note(map(finished, (1, 2, 3, 4)))
            await eventually(lambda: got and got[-1]["submission"] == 4)
    assert [message["submission"] for message in got] == [1, 1, 1, 1, 2, 3, 4]
    assert [line["event"] for line in logs].count("notify_failed") == 2 and "hunter2" not in str(logs)


async def test_a_dead_webhook_is_given_up_with_a_bounded_queue_and_its_url_is_not_logged(monkeypatch):
    monkeypatch.setattr(webhook, "GIVE_UP_SECONDS", 0.1)
    monkeypatch.setattr(webhook, "MAX_QUEUED", 5)
    async with hooked() as (hook, _):
        pass
    with capture_logs() as logs:
        hook.note(map(finished, range(100)))
        task = asyncio.create_task(hook.run())
        await eventually(lambda: [line["event"] for line in logs].count("notify_failed") == 6)
        await stop_tasks(task)
    assert "Connection refused" in str(logs)
    assert "95 were dropped" in str(logs) and "hunter2" not in str(logs) and "127.0.0.1" not in str(logs)


async def test_a_new_term_posts_nothing_again_and_a_deposed_controller_nothing_more():
    async with hooked() as (hook, got):
        hook.note([finished(1)])
        await hook.until_more_are_done()
        hook.take_over([finished(1), finished(2)])
        await hook.until_more_are_done()
        assert hook.done == {finished(1), finished(2)}
        hook.note([finished(3)])
        hook.take_over(())
        hook.note([finished(4)])
        await eventually(lambda: hook.done == {finished(4)})
    assert [message["submission"] for message in got] == [1, 2, 4]


async def test_a_thousand_lost_nodes_make_four_messages():
    async with hooked() as (hook, got):
        hook.note(about(f"n{number}") for number in range(1000))
        await eventually(lambda: len(got) == 4)
    assert got[-1]["text"].startswith("997 more nodes are lost: node n3, ") and len(got[-1]["nodes"]) == 997


@pytest.mark.parametrize("url", ["hooks.example/hunter2", "ftp://x/hunter2", "http:///hunter2", "http://x:y/hunter2"])
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(InputError, match="https://") as caught:
        webhook.Webhook(url)
    assert "hunter2" not in str(caught.value)
