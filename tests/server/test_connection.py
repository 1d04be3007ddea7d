"""The HTTP layer over in-memory streams, in virtual time, read back with h11."""

import contextlib

import h11
import pytest
import trio
import trio.testing
from hypothesis import given, settings, strategies as st

from cachewatch.server._connection import IDLE_TIME, REQUEST_TIME, SEND_TIME, Connection, encode_head, read_plain_head
from cachewatch.server._routing import HTTPError, Response

GET = b"GET /a HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def echo(request):
    try:
        return Response(request.path.encode() + (await request.read_body(2**20) if request.method == "POST" else b""))
    except HTTPError as error:
        return error.response()


def streaming(stream, **options):
    async def handler(request):
        return Response(stream=stream, **options)

    return handler


@contextlib.asynccontextmanager
async def connected(handler=echo, pair=trio.testing.memory_stream_pair):
    client, server = pair()

    async def serve():
        async with server:
            await Connection(server, handler).serve()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(serve)
        yield client
        nursery.cancel_scope.cancel()


async def read_all(client):
    return b"".join([bytes(data) async for data in client])


async def exchange(request, handler=echo):
    async with connected(handler) as client:
        await client.send_all(request)
        return await read_all(client)


def parse(data, method="GET"):
    """The (status, headers, body) of each response."""
    responses = []
    while data:
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("Host", "x")]))
        parser.receive_data(data)
        parser.receive_data(b"")
        head, body = parser.next_event(), b""
        while isinstance(event := parser.next_event(), h11.Data):
            body += event.data
        responses.append((head.status_code, dict(head.headers), body))
        data = parser.trailing_data[0]
    return responses


async def test_one_connection_answers_pipelined_requests_in_order(autojump_clock):
    post = b"POST /b HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi"
    chunked = b"POST /c HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nho\r\n0\r\n\r\n"
    answers = parse(await exchange(GET + post + chunked + GET))
    assert [body for _, _, body in answers] == [b"/a", b"/bhi", b"/cho", b"/a"]
    assert trio.current_time() == IDLE_TIME


async def test_head_gives_the_length_and_no_body(autojump_clock):
    [(status, headers, body)] = parse(await exchange(GET.replace(b"GET", b"HEAD")), "HEAD")
    assert (status, headers[b"content-length"], body) == (200, b"2", b"")


@pytest.mark.parametrize("request_", [b"GET /a HTTP/1.0\r\n\r\n", GET[:-2] + b"Connection: close\r\n\r\n"])
async def test_a_client_that_wants_one_answer_gets_one(autojump_clock, request_):
    [(_, headers, body)] = parse(await exchange(request_ + GET))
    assert (headers[b"connection"], body, trio.current_time()) == (b"close", b"/a", 0)


async def test_an_unread_body_is_never_taken_for_a_request(autojump_clock):
    head = b"PUT /b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(GET)
    assert [body for _, _, body in parse(await exchange(head + GET))] == [b"/b"]
    async with connected() as client:
        await client.send_all(head)
        await trio.sleep(0.1)
        await client.send_all(GET)
        assert [body for _, _, body in parse(await read_all(client))] == [b"/b"]


async def test_a_client_that_asks_first_is_told_to_continue(autojump_clock):
    async with connected() as client:
        await client.send_all(b"POST /b HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n")
        assert await client.receive_some() == b"HTTP/1.1 100 Continue\r\n\r\n"
        await client.send_all(b"hi")
        assert parse(await read_all(client))[0][2] == b"/bhi"


@pytest.mark.parametrize(
    ("request_", "status", "words"),
    [
        (b"hello\r\n\r\n", 400, b"not valid HTTP"),
        (b"\x16\x03\x01\x02\x00", 400, b"not valid HTTP"),
        (GET[:-2] + b"Authorization Bearer s3cret\r\n\r\n", 400, b"illegal header line"),
        (b"GET /?name=%ff HTTP/1.1\r\nHost: x\r\n\r\n", 400, b"name: expected UTF-8"),
        (GET[:-2] + b"X: " + b"x" * 40_000 + b"\r\n\r\n", 431, b"32768 bytes"),
        (GET[:-2] + b"X: " + b"x" * 400_000, 431, b"32768 bytes"),
        (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\n" + b"x" * 2_000_000, 413, b"1048576 bytes"),
    ],
    ids=["junk", "tls", "header", "encoding", "large head", "endless head", "large body"],
)
async def test_a_bad_request_is_told_why_and_closed(autojump_clock, request_, status, words):
    [(got, headers, body)] = parse(await exchange(request_))
    assert (got, headers[b"connection"]) == (status, b"close")
    assert words in body
    assert b"s3cret" not in body


@pytest.mark.parametrize("start", [b"GET /", b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n"])
async def test_a_trickle_does_not_extend_the_deadline(autojump_clock, start):
    async with connected() as client:
        await client.send_all(start)
        with trio.move_on_after(100):
            while True:
                with trio.move_on_after(3):
                    assert await client.receive_some() == b""
                    break
                await client.send_all(b"x")
    assert trio.current_time() == REQUEST_TIME


async def test_a_client_that_says_nothing_is_dropped(autojump_clock):
    assert await exchange(b"") == b""
    assert trio.current_time() == REQUEST_TIME


async def test_a_stream_may_pause_for_long_and_the_connection_is_reused(autojump_clock):
    async def stream(send):
        await send(b"one")
        await send(b"")
        await trio.sleep(3600)
        await send(b"two")

    assert [body for _, _, body in parse(await exchange(GET * 2, streaming(stream)))] == [b"onetwo"] * 2
    assert (await exchange(b"GET / HTTP/1.0\r\n\r\n", streaming(stream))).endswith(b"\r\n\r\nonetwo")


async def test_a_failed_stream_does_not_look_complete(autojump_clock, caplog):
    async def stream(send):
        await send(b"half")
        raise RuntimeError("broken")

    with pytest.raises(h11.RemoteProtocolError, match="without sending complete message body"):
        parse(await exchange(GET, streaming(stream)))
    assert "broken" in caplog.text


@pytest.mark.parametrize(("leaves", "ends_at"), [(True, 0), (False, SEND_TIME)])
async def test_a_stream_ends_when_its_client_leaves_or_stops_reading(autojump_clock, leaves, ends_at, caplog):
    ended = trio.Event()

    async def stream(send):
        try:
            await (trio.Event().wait() if leaves else send(b"unread"))
        finally:
            ended.set()

    async with connected(streaming(stream), trio.testing.lockstep_stream_pair) as client:
        await client.send_all(GET)
        await client.receive_some()
        if leaves:
            await client.aclose()
        await ended.wait()
    assert (trio.current_time(), caplog.text) == (ends_at, "")


def test_a_header_cannot_start_another():
    with pytest.raises(ValueError, match="Location"):
        encode_head(Response(headers=[("Location", "x\r\nSet-Cookie: y")]), keep_alive=True)


FRAGMENTS = [GET, GET[:-2], b"POST / HTTP/1.1\r\nHost: x\r\n", b"\r\n", b"Content-Length: 3\r\n", b"GET /?%", b"3\r\n"]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([*FRAGMENTS, b"Transfer-Encoding: chunked\r\n"]) | st.binary(max_size=6), max_size=8))
def test_any_input_gets_well_formed_answers_or_none(pieces):
    data = trio.run(exchange, b"".join(pieces), clock=trio.testing.MockClock(autojump_threshold=0))
    assert {status for status, _, _ in parse(data)} <= {200, 400, 501}


HEADER_LINES = [
    *(b"Accept: */*", b"X-Empty:", b"x-a:  b : c  ", b"Connection: Keep-Alive", b"Host: twice", b"Connection: close"),
    *(b"Content-Length: 1", b"transfer-encoding: chunked", b"Upgrade: h2c", b" folded", b"A : b", b"A: b\nC: d", b""),
]


@settings(max_examples=500, deadline=None, derandomize=True)
@given(
    st.sampled_from([b"GET /a?b=%20 HTTP/1.1", b"HEAD / HTTP/1.1", b"GET / HTTP/1.0", b"GET /a b HTTP/1.1"]),
    st.sampled_from([[b"Host: x"], [b"hOST:x "], []]),
    st.lists(st.sampled_from(HEADER_LINES) | st.binary(max_size=3).map(b"X:".__add__), max_size=3),
)
def test_the_short_cut_reads_a_request_as_h11_does_or_leaves_it_to_h11(first_line, host, lines):
    data = b"\r\n".join([first_line, *host, *lines, b"", b""])
    if head := read_plain_head(data):
        parser = h11.Connection(h11.SERVER)
        parser.receive_data(data)
        request = parser.next_event()
        assert head == (request.method, request.target, list(request.headers))
        assert (parser.next_event(), parser.their_state, parser.trailing_data[0]) == (h11.EndOfMessage(), h11.DONE, b"")


def test_the_usual_request_takes_the_short_cut():
    assert read_plain_head(GET[:-2] + b"Connection: keep-alive\r\n\r\n").target == b"/a"
