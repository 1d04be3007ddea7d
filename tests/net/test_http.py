import contextlib
import functools
import gzip
import os
import socket
import ssl

import pytest
import trio
import trustme

from cachewatch.net import HTTPClient, NetworkError, client_context, proxy_from_environment
from cachewatch.net._socket import TooLarge


@contextlib.asynccontextmanager
async def answering(answer, listener=None):
    """Serve these bytes to every request, and give the URL and the requests seen."""
    requests = []

    async def handle(stream):
        with contextlib.suppress(trio.BrokenResourceError):
            requests.append(await stream.receive_some())
            await stream.send_all(answer) if answer else await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        if listener is None:
            [listener] = await nursery.start(functools.partial(trio.serve_tcp, handle, 0, host="127.0.0.1"))
            yield f"http://127.0.0.1:{listener.socket.getsockname()[1]}", requests
        else:
            await nursery.start(trio.serve_listeners, handle, [listener])
            yield f"unix:{listener.socket.getsockname()}", requests
        nursery.cancel_scope.cancel()


def whole(body, *headers, status="200 OK"):
    return "\r\n".join([f"HTTP/1.1 {status}", f"Content-Length: {len(body)}", *headers, "\r\n"]).encode() + body


def chunked(*chunks):
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    return b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + body


async def test_bodies_are_decompressed_and_limited_by_their_real_size():
    async with answering(whole(gzip.compress(b"x" * 10**6), "Content-Encoding: gzip")) as (url, requests):
        async with HTTPClient(url) as client:
            answer = await client.request("GET", "/a", params={"where": ["a=1", "b=2"], "unset": None})
        async with HTTPClient(url) as client:
            with pytest.raises(TooLarge):
                await client.request("GET", "/", max_size=10**5)
    assert answer.body == b"x" * 10**6
    assert requests[0].startswith(b"GET /a?where=a%3D1&where=b%3D2 ")


async def test_lines_are_whole_however_they_are_cut():
    async with answering(chunked(b"a\nb", b"b", b"b\n\nc", b"")) as (url, _), HTTPClient() as client:  # noqa: SIM117
        async with client.stream("GET", url) as response:
            lines = []
            while batch := await response.receive_lines():
                lines += batch
    assert lines == [b"a", b"bbb", b"c"]


async def test_a_cut_body_is_an_error_not_an_end():
    async with answering(chunked(b"a\n")) as (url, _), HTTPClient(url) as client:
        with pytest.raises(NetworkError, match="before its answer was whole"):
            await client.request("GET", "/")


async def test_a_redirect_is_an_answer_and_is_not_followed():
    async with answering(whole(b"", "Location: /b", status="302 Found")) as (url, requests), HTTPClient(url) as client:
        assert (await client.request("GET", "/a")).status == 302
    assert len(requests) == 1


async def test_errors_name_the_peer_and_cause_but_no_secret():
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        peer = f"127.0.0.1:{unserved.getsockname()[1]}"
        async with HTTPClient() as client:
            with pytest.raises(NetworkError, match=f"^{peer}: connection refused$"):
                await client.request("POST", f"http://me:secret@{peer}/secret")
            with pytest.raises(ValueError, match="the header authorization has") as raised:
                await client.request("GET", f"http://{peer}", headers={"Authorization": "secret\n"})
    assert "secret" not in str(raised.value)


async def test_silence_ends_at_the_timeout():
    async with answering(None) as (url, _), HTTPClient(url) as client:
        with pytest.raises(NetworkError, match="did not answer within"):
            await client.request("GET", "/", timeout=0.05)


async def test_a_unix_socket_is_an_address(tmp_path):
    listening = trio.socket.socket(socket.AF_UNIX)
    await listening.bind(str(tmp_path / "s"))
    listening.listen()
    async with answering(whole(b"ok"), trio.SocketListener(listening)) as (url, _), HTTPClient(url) as client:
        assert (await client.request("GET", "/")).body == b"ok"


async def test_a_proxy_is_used_only_when_asked_for(monkeypatch):
    async with answering(whole(b"proxy")) as (proxy, _), answering(whole(b"server")) as (url, _):
        monkeypatch.setenv("HTTP_PROXY", proxy)
        async with HTTPClient(url) as direct, HTTPClient(url, proxy=proxy) as proxied:
            assert [(await each.request("GET", "/")).body for each in (direct, proxied)] == [b"server", b"proxy"]


@pytest.mark.parametrize(
    ("host", "proxied"),
    [("corp.test", True), ("a.corp.test", False), ("notcorp.test", True), ("192.0.2.7", False), ("[::1]", False)],
)
def test_no_proxy_takes_suffixes_and_networks(monkeypatch, host, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", ".corp.test, 192.0.2.0/24")
    assert proxy_from_environment(f"https://{host}:6443") == ("http://proxy.example:3128" if proxied else None)


async def test_large_bodies_pass_both_ways_over_tls_and_a_closed_connection_is_replaced():
    authority, server_tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server_tls)
    payload, closed = os.urandom(8 * 2**20), trio.Semaphore(0)

    async def echo_once(stream):
        received = bytearray()
        while not received.endswith(payload):
            received += await stream.receive_some()
        await stream.send_all(whole(bytes(received.partition(b"\r\n\r\n")[2])))
        await stream.aclose()
        closed.release()

    async with trio.open_nursery() as nursery:
        serve = functools.partial(trio.serve_ssl_over_tcp, host="127.0.0.1", https_compatible=True)
        [listener] = await nursery.start(serve, echo_once, 0, server_tls)
        url = f"https://127.0.0.1:{listener.transport_listener.socket.getsockname()[1]}"
        async with HTTPClient(url, tls=client_context(authority.cert_pem.bytes().decode())) as client:
            for _ in range(2):
                assert (await client.request("POST", "/", content=payload)).body == payload
                await closed.acquire()
        nursery.cancel_scope.cancel()


async def test_a_read_takes_every_chunk_that_has_arrived_and_a_fault_comes_after_them():
    events = [b"%d\n" % number for number in range(500)]
    async with answering(chunked(*events) + b"oops\r\n") as (url, _), HTTPClient(url) as client:  # noqa: SIM117
        async with client.stream("GET", "/") as response:
            assert await response.receive() == b"".join(events)
            with pytest.raises(NetworkError, match="chunks are malformed"):
                await response.receive()


async def test_an_answer_to_head_has_no_body_and_bare_line_feeds_end_a_head():
    async with answering(b"HTTP/1.1 200 OK\nContent-Length: 5\nVary: a\nVary: b\n\n") as (url, _):  # noqa: SIM117
        async with HTTPClient(url) as client:
            answer = await client.request("HEAD", "/")
    assert (answer.body, answer.headers["Vary"]) == (b"", "a, b")


async def test_a_request_cannot_be_framed_by_its_method_or_headers():
    async with answering(whole(b"")) as (url, requests), HTTPClient(url) as client:
        with pytest.raises(ValueError, match="cannot be a method"):
            await client.request("GET / HTTP/1.1\r\n", "/")
        await client.request("PUT", "/", headers={"Content-Length": "1", "Transfer-Encoding": "chunked"}, content=b"ab")
    assert b"Content-Length: 2\r\n" in requests[0] and b"chunked" not in requests[0]
