"""The HTTP client's short way, against a server that answers with given bytes."""

import contextlib
import functools

import pytest
import trio

from cachewatch.net import HTTPClient, NetworkError
from cachewatch.net._socket import TooLarge

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nRetry-After: 1\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@contextlib.asynccontextmanager
async def answering(*answers, then_close=False, piece=3):
    """Give a client, and the requests that each connection brought. An answer of None never comes."""
    connections, script = [], list(answers)

    async def serve(stream):
        connections.append(requests := [])
        with contextlib.suppress(trio.BrokenResourceError):
            async for request in stream:
                requests.append(request)
                answer = script.pop(0) or b""
                for start in range(0, len(answer), piece):
                    await stream.send_all(answer[start : start + piece])
                if then_close:
                    return

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(functools.partial(trio.serve_tcp, serve, 0, host="127.0.0.1"))
        async with HTTPClient(f"http://127.0.0.1:{listener.socket.getsockname()[1]}/base") as client:
            yield client, connections
        nursery.cancel_scope.cancel()


async def test_each_framing_is_read_over_one_connection():
    chunked = CHUNKED + b"1;x=y\r\no\r\n1\r\nk\r\n0\r\nTrailer: 1\r\n\r\n"
    answers = [OK, chunked, b"HTTP/1.1 100 Continue\r\n\r\n" + OK, b"HTTP/1.1 204 No Content\r\n\r\n"]
    async with answering(*answers) as (client, connections):
        got = [await client.exchange("PUT", "/a", {"q": "x y", "no": None}, {"A": "b"}, b"{}") for _ in answers]
    assert [(each.status, each.body) for each in got] == [(200, b"ok")] * 3 + [(204, b"")]
    assert got[0].headers["retry-after"] == "1"
    [[request, *_]] = connections
    assert request.startswith(b"PUT /base/a?q=x+y HTTP/1.1\r\nContent-Length: 2\r\nHost: 127.0.0.1:")
    assert b"\r\nA: b\r\n" in request and request.endswith(b"\r\n\r\n{}")


async def test_a_body_may_end_with_its_connection():
    async with answering(*[b"HTTP/1.0 200 OK\r\n\r\nok"] * 2, then_close=True) as (client, _):
        assert [(await client.exchange("GET", "/", {}, {})).body for _ in range(2)] == [b"ok", b"ok"]


async def test_a_cancelled_request_s_connection_is_never_used_again():
    async with answering(None, OK) as (client, connections):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.exchange, "GET", "/", {}, {})
            while not any(connections):
                await trio.sleep(0.001)
            nursery.cancel_scope.cancel()
        assert (await client.exchange("GET", "/", {}, {})).body == b"ok"
    assert len(connections) == 2


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (OK[:-1], NetworkError),
        (b"SSH-2.0\r\n\r\n", NetworkError),
        (CHUNKED + b"2\r\nok\r\n", NetworkError),
        (CHUNKED + b"-2\r\n", NetworkError),
        (CHUNKED + b"1\r\nok\r\n0\r\n\r\n", NetworkError),
        (CHUNKED + b"2\r\nok\r\n0\r\n", NetworkError),
        (CHUNKED.replace(b"chunked", b"gzip") + b"0\r\n\r\n", NetworkError),
        (OK.replace(b"Retry-After", b"Content-Length"), NetworkError),
        (OK.replace(b": 2", b": -2"), NetworkError),
        (OK.replace(b": 2", b": 11") + b"123456789", TooLarge),
        (CHUNKED + b"6\r\n123456\r\n" * 2, TooLarge),
    ],
)
async def test_a_cut_malformed_or_huge_answer_is_an_error(answer, error):
    async with answering(answer, then_close=True) as (client, _):
        with pytest.raises(NetworkError) as raised:
            await client.exchange("GET", "/", {}, {}, max_size=10)
        assert type(raised.value) is error


async def test_text_cannot_break_out_of_a_header_or_a_path():
    async with answering(OK) as (client, connections):
        for headers in ({"A": "b\r\nC: d"}, {"A\r\nC": "d"}):
            with pytest.raises(ValueError, match="header"):
                await client.exchange("GET", "/", {}, headers)
        await client.exchange("GET", "/a b", {}, {})
    assert connections[0][0].startswith(b"GET /base/a%20b HTTP/1.1")
