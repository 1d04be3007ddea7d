"""What stands in for the HTTP client between a program and the fake. Injected faults strike here."""

import math
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
import trio

from cachewatch.net import HTTPClient, NetworkError, Response, StreamedResponse
from cachewatch.server.kubernetes import Call, StatusError, parse_call

from ._errors import Json
from ._faults import Injected
from ._server import Server, Watch
from ._writes import APPLY

#: It is never looked up or dialled.
ADDRESS = "http://kubernetes.invalid"


class Request(NamedTuple):
    verb: str
    resource: str
    namespace: str
    name: str
    subresource: str
    #: 0 if there was no answer.
    code: int


class _Streamed(StreamedResponse):
    def __init__(self, status: int, chunks: AsyncGenerator[bytes]) -> None:
        self.status, self.headers = status, {}
        self._peer, self._chunks, self._partial_line = ADDRESS, chunks, bytearray()

    async def aclose(self) -> None:
        await self._chunks.aclose()


class Connection(HTTPClient):
    """`broke` is told of any error that is no answer of the server's, since the program would swallow it."""

    def __init__(self, server: Server, injected: Injected, broke: Callable[[Exception, str], None]) -> None:
        super().__init__()
        self._server, self._injected, self._broke = server, injected, broke
        self.requests: deque[Request] = deque(maxlen=100_000)

    async def exchange(
        self,
        method: str,
        path: str,
        params: Mapping[str, str | int | None],
        headers: Mapping[str, str],
        content: bytes | None = None,
        max_size: int = 0,
    ) -> Response:
        async with self.stream(method, path, params=params, headers=headers, content=content) as response:
            return Response(response.status, response.headers, await response.read())

    @asynccontextmanager
    async def stream(self, method: str, url: str, **options: Any) -> AsyncIterator[StreamedResponse]:
        query = urlencode({name: value for name, value in options.get("params", {}).items() if value is not None})
        call, headers, code = parse_call("", method, url, query), options.get("headers", {}), 0
        verb = "apply" if headers.get("Content-Type") == APPLY else call.verb
        await trio.lowlevel.checkpoint()
        try:
            code, answer = await self._ask(verb, call, options.get("content") or b"", headers)
        finally:
            if call.resource:
                self.requests.append(Request(verb, call.kind_name, call.namespace, call.name, call.subresource, code))
        response = _Streamed(code, self._follow(answer, call) if isinstance(answer, Watch) else _whole(answer))
        try:
            await trio.lowlevel.checkpoint()
            yield response
        finally:
            await response.aclose()
            with self._server.lock:
                self._injected.watches.pop(answer, None) if isinstance(answer, Watch) else None

    async def _ask(self, verb: str, call: Call, body: bytes, headers: Mapping[str, str]) -> tuple[int, Json | Watch]:
        injected = self._injected
        for trap in injected.traps:
            if trap.effect == "stall" and trap.strikes(verb, call):
                await injected.bell.until(lambda: trap.is_cleared)  # noqa: B023 - it is awaited at once
        with self._server.lock:
            traps = sorted(injected.traps, key=lambda each: each.effect != "outage")
            effect = next((it.effect for it in traps if it.effect != "stall" and it.strikes(verb, call)), None)
            if effect == "outage":
                raise NetworkError("the fake cluster refused the connection")
            if isinstance(effect, StatusError):
                return effect.code, effect.status()
            try:
                code, answer = self._server.answer(
                    call, body, headers.get("Content-Type", ""), headers.get("Accept", "")
                )
            except Exception as error:
                self._broke(error, f"{verb} {call.path}")
                return 501, StatusError(501, f"FakeKubernetes does not model {error}").status()
            if effect == "lose":
                raise NetworkError("the fake cluster cut the connection")
            if isinstance(answer, Watch):
                injected.watches[answer] = ""
            return code, answer

    async def _follow(self, watch: Watch, call: Call) -> AsyncGenerator[bytes]:
        server, watches = self._server, self._injected.watches
        deadline = trio.current_time() + (call.integer("timeoutSeconds") or math.inf)
        while not watch.is_over:
            with server.lock:
                seen, fate = server.storage.version, watches[watch]
                events = [] if fate else list(watch.events(last=trio.current_time() >= deadline))
            if fate == "cut":
                raise NetworkError("the fake cluster cut the connection")
            yield b"".join(msgspec.json.encode(each) + b"\n" for each in events)
            with trio.move_on_at(math.inf if fate else deadline):
                await self._injected.bell.until(
                    lambda: watch.is_over or watches[watch] != fate or server.storage.version != seen  # noqa: B023
                )


async def _whole(answer: Json) -> AsyncGenerator[bytes]:
    yield msgspec.json.encode(answer)
