"""Passing a caller's request on to its cluster, with the caller's token and nothing of the daemon's."""

import contextlib
import re
from http import HTTPStatus
from urllib.parse import quote, unquote

import trio

from cachewatch.net import HTTPClient, NetworkError, StreamedResponse

from .._routing import JSON, HTTPError, Request, Response, Send
from ._call import MAX_BODY_SIZE, Call, StatusError

#: For the head of an answer. The API server gives up on a request after 60 s.
ANSWER_TIME = 70
_MAX_WHOLE_ANSWER = 16 * 2**20

# Only named headers pass, so none that is meant for one hop, and no cookie or front proxy's claim of who is calling.
_ASKED = re.compile(r"accept|content-(type|encoding)|user-agent|if-none-match|audit-id|(impersonate|kubectl)-.+")
_ANSWERED = ("Content-Encoding", "Warning", "Retry-After", "ETag", "Vary", "Audit-Id")
_SEPARATORS = re.compile(r"[/\\;]")
_STATUSES = frozenset(HTTPStatus) - {*range(300, 304), *range(305, 400)}


def target_of(call: Call) -> str:
    """What to ask the server for. Its address may end in a path of its own, which this must not lead out of."""
    path, query = call.path, call.parameters.text
    if "//" in path or not {".", ".."}.isdisjoint(_SEPARATORS.split(unquote(path))):
        raise StatusError(400, 'the path has a segment that is empty, "." or ".."')
    return quote(f"{path}?{query}" if query else path, safe="%/?:@!$&'()*+,;=")


async def forward(http: HTTPClient, request: Request, target: str, token: str, *, whole: bool = False) -> Response:
    """The cluster's answer: as it arrives and as it was compressed, unless it is wanted `whole`."""
    headers = [(name.decode(), value.decode("latin-1")) for name, value in request.raw_headers]
    headers = [pair for pair in headers if _ASKED.fullmatch(pair[0])]
    compressed = request.accepts_gzip and not whole
    headers += [("Authorization", f"Bearer {token}"), ("Accept-Encoding", "gzip" if compressed else "identity")]
    try:
        body = None if request.method in ("GET", "HEAD") else await request.read_body(MAX_BODY_SIZE)
    except HTTPError as error:
        raise StatusError(error.status, str(error)) from None
    async with contextlib.AsyncExitStack() as stack:
        try:
            with trio.fail_after(ANSWER_TIME):
                asking = http.stream(
                    request.method, target, timeout=ANSWER_TIME + 1, headers=headers, content=body, decompress=False
                )
                answer = await stack.enter_async_context(asking)
                response = _head_of(answer)
                if whole or answer.status in (204, 304):
                    response.body = await answer.read(_MAX_WHOLE_ANSWER)
                    return response
        except ValueError as error:
            raise StatusError(400, f"this cannot be forwarded: {error}") from None
        except (NetworkError, trio.TooSlowError) as error:
            raise _unanswered(request, str(error) or f"nothing came within {ANSWER_TIME} s") from None

        async def relay(send: Send) -> None:
            try:
                while piece := await answer.receive():
                    await send(piece)
            except NetworkError as error:
                raise HTTPError(502, "cut", str(error)) from None

        response.stream, response.close = relay, stack.pop_all().aclose
        return response


def _head_of(answer: StreamedResponse) -> Response:
    def printable(value: str) -> str:
        return re.sub(r"[^ -~]", "?", value)

    if answer.status not in _STATUSES:
        raise StatusError(502, f"the cluster answered {answer.status}; no redirect to elsewhere is followed")
    headers = [(name, printable(answer.headers[name])) for name in _ANSWERED if name in answer.headers]
    return Response(b"", answer.status, printable(answer.headers.get("content-type", JSON)), headers)


def _unanswered(request: Request, cause: str) -> StatusError:
    message = f"the cache cannot answer this, and the cluster did not: {cause}"
    if request.method in ("GET", "HEAD"):
        return StatusError(503, message)
    # A 503 comes with Retry-After, on which client-go would send the write again.
    return StatusError(502, f"{message}; the write may or may not have happened")
