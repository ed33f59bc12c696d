"""Credentials files and connecting, against real servers with each kind of login."""

import asyncio
import base64
import json
import os
import signal
import socket

import nkeys
import pytest

from benchfleet_proto import connection as connection_module
from benchfleet_proto.connection import Connection, server_urls
from benchfleet_proto.credentials import Credentials, read_credentials
from benchfleet_proto.errors import AccessError, InputError, UnreachableError
from tests.support.broker import Broker, free_port
from tests.support.fleet import SecuredFleet
from tests.support.waiting import eventually

PASSWORD_LOGIN = 'authorization { user: "ann", password: "s3cret" }'


@pytest.fixture
def serve(tmp_path):
    brokers = []

    def start(config=""):
        brokers.append(Broker(tmp_path / f"broker{len(brokers)}", config))
        return brokers[-1].start()

    yield start
    for broker in brokers:
        broker.kill()


@pytest.fixture
async def connect(tmp_path):
    connections = []

    async def open_with(url, credentials=None):
        if isinstance(credentials, str | bytes):
            path = tmp_path / "creds"
            path.write_bytes(credentials.encode() if isinstance(credentials, str) else credentials)
            credentials = read_credentials(path)
        connections.append(Connection(url, credentials, name="test", inbox_prefix="_INBOX"))
        await connections[-1].open()
        return connections[-1]

    yield open_with
    for connection in connections:
        await connection.close()


def new_key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": {"version": 2, **claims}}
    text = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (text + b"." + encoded(issuer.sign(text))).decode()


def test_urls_as_people_write_them():
    assert server_urls(" a, tls://b:1 ,[::1],") == ["nats://a:4222", "tls://b:1", "nats://[::1]:4222"]


@pytest.mark.parametrize("text", [" , ", "http://ann:s3cret@a", "nats://ann:s3cret/x@a", "a:99999", "nats://", "[::1"])
def test_a_bad_url_is_refused_without_showing_its_password(text):
    with pytest.raises(InputError, match="nats://host:4222") as error:
        server_urls(text)
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "are empty"),
        (b'user = "ann"', "both `user` and `password`"),
        (b'user = "ann"\npasword = "s3cret"', "unknown key 'pasword'"),
        (b'user = "ann"\npassword = s3cret', "line 2"),
        (b'user = "ann"\npassword = 5', "password"),
        (b'nkey_seed = "s3cret"', "no user's seed"),
        (b"\xff\x00\x80", "not UTF-8"),
        pytest.param(b"#" * 2**21, "larger than 1 MiB", id="large"),
        (b"-----BEGIN NATS USER JWT-----\ns3cret\n", "not a whole NATS creds file"),
        (b'ca = "s3cret"', "cannot be loaded"),
        (b'ca_file = "absent.pem"', "absent.pem"),
    ],
)
def test_a_bad_credentials_file_is_explained_without_showing_its_secret(tmp_path, content, message):
    (tmp_path / "creds").write_bytes(content)
    with pytest.raises(InputError, match=message) as error:
        read_credentials(tmp_path / "creds").connect_options()
    assert "s3cret" not in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_user_and_password_however_the_file_was_saved(serve, connect, encoding):
    text = ' User = "ann" \r\npassword = "s3cret"\r\n'
    assert (await connect(serve(PASSWORD_LOGIN).url, text.encode(encoding))).nats.is_connected


async def test_a_password_in_the_url_works_and_is_never_shown(serve, connect):
    broker = serve(PASSWORD_LOGIN)
    assert (await connect(broker.url.replace("//", "//ann:s3cret@"))).address == broker.url
    with pytest.raises(AccessError, match=f"^{broker.url} refused the credentials"):
        await connect(broker.url.replace("//", "//ann:wrong@"))


async def test_a_token(serve, connect):
    assert (await connect(serve('authorization { token: "s3cret" }').url, 'token = "s3cret"')).nats.is_connected


async def test_an_nkey(serve, connect):
    key = new_key(nkeys.PREFIX_BYTE_USER)
    broker = serve(f"authorization {{ users: [{{ nkey: {key.public_key.decode()} }}] }}")
    assert (await connect(broker.url, key.seed + b" \r\n" + key.public_key)).nats.is_connected
    assert (await connect(broker.url, b'nkey_seed = "%s"' % key.seed)).nats.is_connected
    with pytest.raises(AccessError, match="refused the credentials"):
        await connect(broker.url, new_key(nkeys.PREFIX_BYTE_USER).seed)


@pytest.mark.parametrize("newline", ["\n", " \r\n"])
async def test_a_nats_creds_file(serve, connect, newline):
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_USER)
    system, account = new_key(nkeys.PREFIX_BYTE_ACCOUNT), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = {"subs": -1, "data": -1, "payload": -1}
    accounts = [
        f'{key.public_key.decode()}: "{jwt(operator, key, type="account", limits={**unlimited, "conn": -1})}"'
        for key in (system, account)
    ]
    broker = serve(
        f'operator: "{jwt(operator, operator, type="operator")}"\nsystem_account: {system.public_key.decode()}\n'
        f"resolver: MEMORY\nresolver_preload {{ {', '.join(accounts)} }}"
    )
    lines = ["-----BEGIN NATS USER JWT-----", jwt(account, user, type="user", **unlimited)]
    lines += ["------END NATS USER JWT------", "", "-----BEGIN USER NKEY SEED-----", user.seed.decode()]
    lines += ["------END USER NKEY SEED------", ""]
    assert (await connect(broker.url, newline.join(lines))).nats.is_connected


async def test_a_client_certificate_named_relative_to_the_credentials(serve, connect, tmp_path):
    tls = SecuredFleet(tmp_path / "f").folder / "nats"
    files = 'cert_file = "{0}/server.pem"\nkey_file = "{0}/server.key"\nca_file = "{0}/ca.pem"\n'
    broker = serve(f"tls {{\n{files.format(tls)}verify: true\n}}")
    assert (await connect(broker.url, files.format("f/nats"))).nats.is_connected


async def test_a_refused_login_is_told_from_a_missing_one_and_outranks_a_dead_server(serve, connect):
    urls = f"{serve(PASSWORD_LOGIN).url},127.0.0.1:{free_port()}"
    with pytest.raises(AccessError, match="needs credentials"):
        await connect(urls)
    for _ in range(5):  # The servers are tried in a random order.
        with pytest.raises(AccessError, match="refused the credentials"):
            await connect(urls, Credentials(user="ann", password="wrong"))


async def test_credentials_are_not_sent_in_clear_where_tls_was_asked_for(serve, connect):
    with pytest.raises(AccessError, match="offers no TLS"):
        await connect(serve(PASSWORD_LOGIN).url.replace("nats:", "tls:"), Credentials(user="ann", password="s3cret"))


async def test_a_dead_or_silent_server_is_unreachable_and_leaves_no_task(connect):
    before = asyncio.all_tasks()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port, cause in [(free_port(), "connection refused"), (silent.getsockname()[1], "no answer")]:
            with pytest.raises(UnreachableError, match=cause) as error:
                await connect(f"127.0.0.1:{port}")
            assert not isinstance(error.value, AccessError)
    await eventually(lambda: asyncio.all_tasks() <= before | {asyncio.current_task()})


async def test_one_live_server_is_enough(broker, connect):
    for _ in range(5):
        assert (await connect(f"127.0.0.1:{free_port()},{broker.url}")).nats.is_connected


async def test_it_reconnects_with_its_subscriptions_and_holds_nothing_back(broker, connect):
    connection = await connect(broker.url)
    reconnected = asyncio.Event()
    connection.on_reconnect = reconnected.set
    connection.on_error = lambda error: 1 / 0
    subscription = await connection.nats.subscribe("a")
    broker.kill()
    await eventually(lambda: not connection.nats.is_connected)
    assert not await connection.send("a", b"stale")
    broker.start()
    await eventually(reconnected.is_set)
    assert await connection.send("a", b"fresh")
    assert (await subscription.next_msg(10)).data == b"fresh"
    assert not connection.closed.is_set()


@pytest.mark.parametrize("secured", [False, True])
async def test_it_leaves_a_frozen_server_for_another_with_data_unsent(serve, connect, tmp_path, monkeypatch, secured):
    monkeypatch.setattr(connection_module, "PING_SECONDS", 0.3)
    tls = SecuredFleet(tmp_path / "f").folder / "nats"
    config = f'tls {{ cert_file: "{tls}/server.pem", key_file: "{tls}/server.key" }}' if secured else ""
    brokers = {broker.port: broker for broker in (serve(config), serve(config))}
    credentials = Credentials(ca_file=str(tls / "ca.pem")) if secured else None
    connection = await connect(",".join(broker.url for broker in brokers.values()), credentials)
    frozen = connection.nats.connected_url.port
    brokers[frozen].process.send_signal(signal.SIGSTOP)
    sending = asyncio.gather(*(connection.send("a", bytes(2**19)) for _ in range(32)))
    await eventually(lambda: connection.nats.is_connected and connection.nats.connected_url.port != frozen, timeout=20)
    await asyncio.wait_for(sending, 10)
