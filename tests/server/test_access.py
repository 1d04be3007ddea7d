"""Tokens, Host names, TLS and Unix sockets. Non-loopback rules are tested without opening any such address."""

import functools
import socket
import ssl
import stat
import tempfile
from pathlib import Path

import pytest
import trio
import trustme

from cachewatch import ConfigError
from cachewatch.server._routing import (
    Application,
    Guard,
    HTTPError,
    Parameters,
    Permission,
    Request,
    Response,
    Route,
    json_response,
)
from cachewatch.server._settings import Credentials, Settings, TokenFile, parse_address
from tests.support.daemon import fetch_async
from tests.support.served import put, served

ITEMS = "/v1/entities/item"


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text("# readers\nfirst\n\nsecond\n")
    return path


@pytest.fixture
def socket_path():
    with tempfile.TemporaryDirectory() as directory:  # tmp_path can be too long for a socket
        yield Path(directory) / "socket"


async def accept(request):
    return json_response(await request.read_json())


WRITING = [Route("POST", "/write", accept)]


async def write(server, token=None, body=b"[1]"):
    return await server.get("/write", method="POST", body=body, token=token)


def request_with(**headers):
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    return Request("GET", "/", Parameters(""), raw, None)


async def test_reading_needs_one_of_the_tokens(tokens):
    async with served([put("a")], token_file=tokens) as server:
        for path in (ITEMS, "/v1/sources", "/metrics"):
            statuses = [(await server.get(path, token=token)).status for token in (None, "firs", "first", "second")]
            assert statuses == [401, 401, 200, 200]
        refused = await server.get("/v1/entities/itme", headers={"Authorization": "Basic first"})
    assert (refused.status, refused.headers["WWW-Authenticate"]) == (401, 'Bearer realm="cachewatch"')
    assert "item" not in refused.text


async def test_probes_need_no_token_and_then_give_no_names(tokens):
    async with served(token_file=tokens) as server:
        assert (await server.get("/livez")).text == "ok\n"
        assert (await server.get("/readyz?verbose")).text == "not ready\n"
        assert (await server.get("/readyz?verbose", token="wrong")).text == "not ready\n"
        assert "shelf/main" in (await server.get("/readyz?verbose", token="first")).text


async def test_tokens_rotate_without_a_restart_and_are_never_logged(tokens, tmp_path, caplog):
    caplog.set_level(1, "cachewatch")
    link = tmp_path / "link"
    link.symlink_to(tokens)
    async with served([], token_file=link) as server:
        (tmp_path / "new").write_text("third\r\n", encoding="utf-16")
        (tmp_path / "new-link").symlink_to(tmp_path / "new")
        (tmp_path / "new-link").replace(link)
        assert [(await server.get(ITEMS, token=token)).status for token in ("first", "third")] == [401, 200]
        link.write_text("")
        assert [(await server.get(ITEMS, token=token)).status for token in ("third", None)] == [401, 401]
        link.write_text("fourth")
        assert (await server.get(ITEMS, token="fourth")).status == 200
    assert "holds no token" in caplog.text
    assert not any(token in caplog.text for token in ("first", "third", "fourth"))


async def test_a_stream_ends_when_its_token_is_revoked(tokens, autojump_clock):
    async def ticks(send):
        for _ in range(5):
            await send(b"tick")
            await trio.sleep(1)

    async def handler(request):
        return Response(stream=ticks)

    async def send(data):
        sent.append(data)
        if len(sent) == 2:
            tokens.write_text("other")

    sent = []
    guard = Guard(parse_address("127.0.0.1:0", "listen"), TokenFile(tokens, "token_file"), None, ())
    application = Application([Route("GET", "/", handler)], guard, trio.Semaphore(1))
    response = await application(request_with(authorization="Bearer first"))
    with pytest.raises(HTTPError, match="not valid"):
        await response.stream(send)
    assert len(sent) == 2


async def test_writing_always_needs_a_token(tokens, tmp_path):
    async with served([], routes=WRITING) as server:
        assert (await write(server, "any")).status == 403
    async with served([], routes=WRITING, token_file=tokens) as server:
        assert (await write(server)).status == 401
        assert (await write(server, "first")).json() == [1]
        for body in (b"{", b'"\xff"', b"[" * 100_000):
            assert (await write(server, "first", body)).json()["error"]["code"] == "bad_body"
    (tmp_path / "writers").write_text("writer")
    async with served([], routes=WRITING, write_token_file=tmp_path / "writers") as server:
        assert (await server.get(ITEMS)).status == 200
        assert [(await write(server, token)).status for token in (None, "writer")] == [401, 200]
    async with served([], routes=WRITING, token_file=tokens, write_token_file=tmp_path / "writers") as server:
        assert [(await write(server, token)).status for token in ("first", "writer")] == [403, 200]
        assert (await server.get(ITEMS, token="writer")).status == 200


async def test_without_a_token_a_foreign_host_is_refused(tokens):
    async with served([], allowed_hosts=["Cache.example"]) as server:
        for host in ("localhost", "localhost:80", "127.0.0.1:9", "[::1]:9470", "[::1]", "cache.example.:443"):
            assert (await server.get(ITEMS, headers={"Host": host})).status == 200
        for host in ("other.example", "localhost.example", "127.0.0.1.example:9470", "192.0.2.1"):
            assert (await server.get(ITEMS, headers={"Host": host})).json()["error"]["code"] == "foreign_host"
    async with served([], token_file=tokens) as server:
        assert (await server.get(ITEMS, headers={"Host": "other.example"}, token="first")).status == 200


def test_an_open_address_answers_to_ip_addresses_but_not_to_names():
    guard = Guard(parse_address("0.0.0.0:9470", "listen"), None, None, ())
    guard.admit(request_with(host="192.0.2.1:9470"), Permission.READ)
    with pytest.raises(HTTPError, match="allowed_hosts"):
        guard.admit(request_with(host="other.example"), Permission.READ)


@pytest.mark.parametrize("setting", ["listen", "probe_listen"])
@pytest.mark.parametrize("address", ["0.0.0.0:9470", "[::]:9470", "192.0.2.1:1", "cache.example:1", "0:1"])
def test_a_non_loopback_address_needs_a_token_or_consent(setting, address):
    with pytest.raises(ConfigError, match=f"{setting} .* not a loopback address.*token_file"):
        Settings(**{setting: address}, write_token_file="writers")
    Settings(**{setting: address}, token_file="tokens")
    Settings(**{setting: address}, allow_anonymous=True)


@pytest.mark.parametrize(("host", "trusted"), [("127.0.0.1", True), ("192.0.2.1", False)])
def test_a_public_probe_address_gives_no_names_though_there_are_no_tokens(host, trusted):
    request = request_with(host=host)
    Guard(parse_address(f"{host}:9471", "probe_listen"), None, None, ()).admit(request, Permission.OPEN)
    assert request.trusted is trusted


def test_anonymous_metrics_open_only_the_probe_address():
    Settings(probe_listen="0.0.0.0:9471", anonymous_metrics=True)
    with pytest.raises(ConfigError, match="allow_anonymous"):
        Settings(listen="0.0.0.0:9470", anonymous_metrics=True)


@pytest.mark.parametrize("text", ["9470", ":9470", "localhost", "localhost:65536", "::1:1", "http://a:1", "unix:", ""])
def test_a_malformed_address_is_shown_the_forms(text):
    with pytest.raises(ConfigError, match="HOST:PORT"):
        Settings(listen=text)


@pytest.mark.parametrize(("anonymous", "status"), [(False, 401), (True, 200)])
async def test_the_probe_address_serves_only_probes_and_metrics(tokens, anonymous, status):
    async with served([], probe_listen="127.0.0.1:0", token_file=tokens, anonymous_metrics=anonymous) as server:
        assert (await fetch_async(server.probe_url, "/readyz")).status == 200
        assert (await fetch_async(server.probe_url, "/metrics")).status == status
        assert (await fetch_async(server.probe_url, ITEMS, token="first")).status == 404


def issue(path):
    """Write a certificate with its key, and return a client context that trusts only it."""
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context


async def test_tls_survives_bad_clients_and_takes_up_a_renewed_certificate(tmp_path):
    pem = tmp_path / "server.pem"
    first = issue(pem)
    async with served([put(f"n{number}") for number in range(500)], tls_cert_file=pem) as server:
        with pytest.raises(ConnectionError):
            await fetch_async(server.url.replace("https", "http"), "/livez")
        assert (await server.get(ITEMS, tls=first, headers={"Connection": "close"})).json()["total"] == 500
        pem.write_text("half written")
        assert (await server.get("/livez", tls=first)).status == 200
        second = issue(pem)
        with pytest.raises(ssl.SSLCertVerificationError):
            await server.get("/livez", tls=first)
        assert (await server.get("/livez", tls=second)).status == 200


async def test_tls_carries_large_bodies_and_refusals_and_sees_a_reader_leave(tmp_path, tokens):
    ended = trio.Event()

    async def quiet(send):
        try:
            await trio.sleep_forever()
        finally:
            ended.set()

    async def endless(request):
        return Response(stream=quiet)

    tls = issue(tmp_path / "pem")
    items = [put(f"n{number}", "x" * 20_000) for number in range(1000)]
    routes = [*WRITING, Route("GET", "/endless", endless, access=Permission.OPEN)]
    async with served(items, routes=routes, tls_cert_file=tmp_path / "pem", token_file=tokens) as server:
        page = (await server.get(ITEMS, tls=tls, token="first")).json()
        assert [item["value"]["colour"] for item in page["items"]] == ["x" * 20_000] * 1000
        post = functools.partial(server.get, "/write", method="POST", tls=tls, body=b'"%b"' % (b"y" * 900_000))
        assert (await post(token="first")).json() == "y" * 900_000
        assert (await post()).status == 401

        port = int(server.url.rpartition(":")[2])
        async with await trio.open_ssl_over_tcp_stream("127.0.0.1", port, ssl_context=tls) as reader:
            await reader.send_all(b"GET /endless HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b"200 OK" in await reader.receive_some()
        await ended.wait()


def test_unusable_credentials_are_explained(tmp_path):
    issue(tmp_path / "a")
    issue(tmp_path / "b")
    (tmp_path / "words").write_text("Bearer s3cret")
    for options, words in [
        ({"tls_cert_file": "a", "tls_key_file": "b"}, "do not belong together"),
        ({"tls_cert_file": "words"}, "PEM"),
        ({"tls_cert_file": "absent"}, "No such file"),
        ({"tls_key_file": "a"}, "needs tls_cert_file"),
        ({"token_file": "words"}, "line 1: expected one token"),
        ({"token_file": "absent"}, "No such file"),
    ]:
        with pytest.raises(ConfigError, match=words) as caught:
            Credentials(Settings(**{key: tmp_path / name for key, name in options.items()}))
        assert "s3cret" not in str(caught.value)


async def test_a_unix_socket_replaces_a_dead_one_but_not_a_live_one(socket_path):
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(socket_path))
    async with served([put("a")], listen=f"unix:{socket_path}") as server:
        assert stat.S_IMODE(socket_path.stat().st_mode) == 0o660
        with pytest.raises(ConfigError, match="another program"):
            async with served([], listen=server.url):
                pass
        assert (await server.get(ITEMS, headers={"Host": "anything"})).json()["total"] == 1
    assert not socket_path.exists()


async def test_a_unix_socket_never_replaces_a_file(socket_path):
    socket_path.write_text("precious")
    with pytest.raises(ConfigError, match="not a socket"):
        async with served([], listen=f"unix:{socket_path}"):
            pass
    assert socket_path.read_text() == "precious"
