"""What stands in for the HTTP client between a program and the fake, and the faults that a test injects there."""

import math
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlencode

import msgspec
import trio

from cachewatch.net import HTTPClient, NetworkError, StreamedResponse
from cachewatch.server.kubernetes import Call, StatusError, parse_call
from cachewatch.tasks import call_soon

from .._state import Fault
from ._server import Server, Watch
from ._types import Json
from ._writes import APPLY, conflict

_WRITES = ("create", "update", "patch", "apply", "delete")
_VERBS = {"*": (), "write": _WRITES, **{each: (each,) for each in ("get", "list", "watch", *_WRITES)}}
#: It is never looked up or dialled.
ADDRESS = "http://kubernetes.invalid"


def call_in(token: trio.lowlevel.TrioToken, function: Callable[[], object]) -> None:
    """At once if that Trio is this thread's, so that no task seems blocked which is about to wake."""
    if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
        function()
    else:
        call_soon(token, function)


class _Bell:
    """Wakes a program in any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: dict[trio.Event, trio.lowlevel.TrioToken] = {}

    def ring(self) -> None:
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        for event, token in waiting.items():
            call_in(token, event.set)

    async def until(self, condition: Callable[[], object]) -> None:
        while True:
            with self._lock:
                self._waiting[event := trio.Event()] = trio.lowlevel.current_trio_token()
            try:
                if condition():
                    return
                await event.wait()
            finally:
                with self._lock:
                    self._waiting.pop(event, None)


class _Trap(Fault):
    """The server's side of a fault."""

    def __init__(
        self, bell: _Bell, effect: str | StatusError, verbs: tuple[str, ...], resource: str, times: int | None
    ) -> None:
        super().__init__()
        self.effect, self.is_cleared = effect, False
        self._bell, self._verbs, self._resource, self._times = bell, verbs, resource, times

    def clear(self) -> None:
        self.is_cleared = True
        self._bell.ring()

    async def wait_for_hits(self, count: int = 1) -> None:
        await self._bell.until(lambda: self.hits >= count)

    def strikes(self, verb: str, call: Call) -> bool:
        """Whether it applies. If so, that counts as a hit."""
        names = ("*", call.kind_name, f"{call.kind_name}/{call.subresource}")
        if self.is_cleared or (self._verbs and verb not in self._verbs) or self._resource not in names:
            return False
        self.hits += 1
        self.is_cleared = self.hits == self._times
        self._bell.ring()
        return True


class Injected:
    """What the faults and the connections share."""

    def __init__(self) -> None:
        self.bell = _Bell()
        self.traps: list[_Trap] = []
        #: The open watches, each with what has befallen it: "cut", "silent" or nothing.
        self.watches: dict[Watch, str] = {}


class KubernetesFaults:
    """`FakeKubernetes.faults`. They touch the program's requests, and never the test's own calls.

    A `verb` is `get`, `list`, `watch`, `create`, `update`, `patch`, `apply` or `delete`; or `write` for the last five,
    or `*`. A `resource` is any name that kubectl takes, perhaps with a subresource (`deploy/status`), or `*`. With
    `times`, a fault ends by itself after so many hits.
    """

    def __init__(self, server: Server, injected: Injected, full_name: Callable[[str], str]) -> None:
        self._server, self._injected, self._full_name = server, injected, full_name

    def fail(
        self, verb: str = "*", resource: str = "*", code: int = 500, *, times: int | None = None, retry_after: int = 0
    ) -> Fault:
        """Refuse requests with this HTTP status, and perhaps with the seconds to wait before the next."""
        if code < 400:
            raise ValueError(f"{code} is not the status of an error")
        error = StatusError(code, f"injected fault: {HTTPStatus(code).phrase}", retryAfterSeconds=retry_after)
        if code == 409:
            error = StatusError(code, str(error), reason="AlreadyExists" if verb == "create" else "Conflict")
        return self._set(error, verb, resource, times)

    def conflict(self, resource: str = "*", *, times: int | None = 1) -> Fault:
        """Refuse updates and patches, as if someone else had written first."""
        return self._set(conflict(resource, "", "injected fault"), ("update", "patch"), resource, times)

    def lose_answers(self, verb: str = "write", resource: str = "*", *, times: int | None = 1) -> Fault:
        """Carry requests out, but cut the connection before the answer."""
        return self._set("lose", verb, resource, times)

    def stall(self, verb: str = "*", resource: str = "*") -> Fault:
        """Hold requests back until the fault ends. Those that still wait are then carried out."""
        return self._set("stall", verb, resource, None)

    def outage(self) -> Fault:
        """Cut the open watches, and refuse every connection."""
        fault = self._set("outage", "*", "*", None)
        self.drop_watches()
        return fault

    def drop_watches(self, resource: str = "*") -> None:
        """Cut the open watches; new ones work."""
        self._befall("cut", resource)

    def silence_watches(self, resource: str = "*") -> None:
        """The open watches send nothing more, for ever, but stay open; new ones work."""
        self._befall("silent", resource)

    def expire(self) -> None:
        """Forget all history. Open and resumed watches, and later pages of lists, get 410, so clients list again."""
        with self._server.lock:
            self._server.storage.compact()
        self._injected.bell.ring()

    def clear(self) -> None:
        """End every lasting fault."""
        for trap in self._injected.traps:
            trap.clear()

    def _name(self, resource: str) -> str:
        name, slash, subresource = resource.partition("/")
        if resource == "*":
            return resource
        full = self._full_name(name)
        if slash and not any(
            each.name == full and subresource in each.subresources for each in self._server.storage.types
        ):
            raise LookupError(f'{full} has no subresource "{subresource}"')
        return f"{full}{slash}{subresource}"

    def _set(self, effect: str | StatusError, verb: str | tuple[str, ...], resource: str, times: int | None) -> Fault:
        if isinstance(verb, str) and verb not in _VERBS:
            raise ValueError(f"{verb!r} is not one of {', '.join(_VERBS)}")
        if times is not None and times < 1:
            raise ValueError("times must be 1 or more")
        trap = _Trap(
            self._injected.bell, effect, _VERBS[verb] if isinstance(verb, str) else verb, self._name(resource), times
        )
        self._injected.traps = [*(each for each in self._injected.traps if not each.is_cleared), trap]
        return trap

    def _befall(self, fate: str, resource: str) -> None:
        name = self._name(resource)
        with self._server.lock:
            for watch in self._injected.watches:
                if name in ("*", watch.view.type.name):
                    self._injected.watches[watch] = fate
        self._injected.bell.ring()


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
            if isinstance(answer, Watch):
                with self._server.lock:
                    self._injected.watches.pop(answer, None)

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
