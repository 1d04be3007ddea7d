"""One client's connection: its requests and replies, its watchers, its login, and the facade that each call reaches."""

import contextlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

import attrs
import msgspec
import trio
from websockets.exceptions import ConnectionClosed

from cachewatch.base import encode_json
from cachewatch.juju.api import KINDS
from cachewatch.tasks import Signal

from ._release import OTHER_FACADES, Json, Release

V = TypeVar("V")

_CONTROLLER_FACADES = {"Controller", "AllModelWatcher", "ModelConfig", "ModelManager", "Pinger"}
_MODEL_FACADES = {"Application", "Client", "AllWatcher", "ModelConfig", "Pinger"}

#: The paths of the API. The group is the model's UUID, or its name if it comes from a file of status, which has none.
API_PATH = re.compile(r"(?:/model/([\w.-]{1,253}))?/api")

#: Clients look for these words, and then watch again.
STOPPED = "watcher was stopped"

#: By kind on the wire, the key that tells its entities apart. A model is known by its UUID, not its name.
ID_FIELDS = {tag: key for tag, (_, _, key) in KINDS.items()} | {"model": "model-uuid"}
_OPENINGS = {
    (kind, verb): b'["%b","%b",' % (kind.encode(), verb) for kind in ID_FIELDS for verb in (b"change", b"remove")
}

# The kind, the verb and the entity.
Delta = tuple[str, bytes, V]
# An object, or pieces of one that is already encoded.
Response = Json | Iterable[bytes]

Method = Callable[["Request"], Response | Awaitable[Response]]
Receive = Callable[[], Awaitable[str | bytes]]
#: Sends one message, given in pieces.
Send = Callable[[Iterable[bytes]], Awaitable[None]]


class Request(msgspec.Struct, rename="kebab"):
    request_id: int = 0
    type: str = ""
    version: int = 0
    id: str = ""
    request: str = ""
    params: Json = {}

    def tagged(self, kind: str) -> list[str]:
        """The names in the tags of its `entities`."""
        try:
            return [each.get("tag", "").removeprefix(f"{kind}-") for each in self.params.get("entities") or ()]
        except (AttributeError, TypeError):
            raise Refusal("entities: expected a list of tags", "bad request") from None


class Refusal(Exception):
    """A refusal, as the client will see it."""

    def __init__(self, message: str, code: str = "", info: Json | None = None) -> None:
        super().__init__(message)
        self.message, self.code, self.info = message, code, info


def denied() -> Refusal:
    return Refusal("permission denied", "unauthorized access")


def unknown_model(uuid: str | None) -> Refusal:
    return Refusal(f'unknown model: "{uuid}"', "model not found")


def wrong_password() -> Refusal:
    return Refusal("invalid entity name or password", "unauthorized access")


def redirected(whereabouts: Json | None) -> Refusal:
    return Refusal("redirection to alternative server required", "redirection required", whereabouts)


def unimplemented(message: str) -> Refusal:
    return Refusal(message, "not implemented")


def _decode_request(message: str) -> Request | None:
    """None for anything that is not a current envelope."""
    try:
        # Go matches keys in any case, and python-libjuju counts on it.
        fields = msgspec.json.decode(message, type=Json)
        request = msgspec.convert({key.lower(): value for key, value in fields.items() if value is not None}, Request)
    except (msgspec.DecodeError, RecursionError):
        return None
    return request if request.request_id > 0 else None


def _encode_reply(request: Request, response: Response | Refusal) -> Iterable[bytes]:
    if isinstance(response, Refusal):
        fields = {"error": response.message, "error-code": response.code, "error-info": response.info}
        present = {key: value for key, value in fields.items() if value}
        return [encode_json({"request-id": request.request_id, **present, "response": {}})]
    pieces = [encode_json(response)] if isinstance(response, dict) else response
    return chain([b'{"request-id":%d,"response":' % request.request_id], pieces, [b"}"])


class AllWatcher(Generic[V]):
    """An AllWatcher (one model) or AllModelWatcher (`model` is None). An entity is encoded only as it is sent."""

    def __init__(self, model: str | None) -> None:
        self.model = model
        self.started = False
        self.error: Refusal | None = None
        self.waiting = 0  # calls of `Next`
        self._first: Iterable[Delta[V]] | None = None
        # Per entity: whether the client has seen it, the verb and the latest state.
        self._pending: dict[tuple[str, str, str], tuple[bool, bytes, V]] = {}
        self._wake = Signal()

    def encode(self, kind: str, entity: V) -> bytes:
        raise NotImplementedError

    def begin(self, first: Iterable[Delta[V]]) -> None:
        self.started, self._first, self._pending = True, first, {}
        self._wake.set()

    def note(self, model: str, kind: str, name: str, verb: bytes, entity: V, existed: bool) -> None:
        earlier = self._pending.pop((model, kind, name), None)
        seen = earlier[0] if earlier else existed
        if seen or verb == b"change":
            self._pending[model, kind, name] = (seen, verb, entity)
            self._wake.set()

    def stop(self, error: Refusal | None = None) -> None:
        self.error = self.error or error or Refusal(STOPPED)
        self._wake.set()

    def has_news(self) -> bool:
        return bool(self._first is not None or self.error or self._pending)

    async def wait(self) -> None:
        self.waiting += 1
        try:
            while not self.has_news():
                await self._wake.wait()
        finally:
            self.waiting -= 1

    def take(self, extra: Iterable[bytes] = ()) -> Iterator[bytes]:
        """The response to a `Next` call, in pieces. `extra` are whole deltas to end it with."""
        if self.error:
            raise self.error
        changes = ((key[1], verb, entity) for key, (_, verb, entity) in self._pending.items())
        deltas = chain(self._first or (), changes)
        self._first, self._pending = None, {}
        encoded = (b"%b%b]" % (_OPENINGS[kind, verb], self.encode(kind, entity)) for kind, verb, entity in deltas)
        return _listed(chain(encoded, extra))


def _listed(deltas: Iterable[bytes]) -> Iterator[bytes]:
    yield b'{"deltas":['
    for position, delta in enumerate(deltas):
        if position:
            yield b","
        yield delta
    yield b"]}"


@attrs.frozen
class Account:
    """Who has logged in, and where. Under a `restriction` the connection can only ping and read status."""

    user: str
    superuser: bool
    model_access: str
    controller_uuid: str
    servers: list[list[Json]]
    restriction: Refusal | None = None


class Backend(Protocol):
    """What stands behind one connection. Any of its methods may raise a `Refusal`."""

    @property
    def methods(self) -> Mapping[tuple[str, str], Method]:
        """By facade and name: all but those of logging in and watching."""

    def log_in(self, user: str, password: str, macaroons: object) -> Account | None:
        """None asks the client for new macaroons."""

    def watch(self) -> AllWatcher[Any]: ...

    def received(self, request: Request) -> None:
        """Hears of every call, even one that reaches no method."""

    async def admit(self, request: Request) -> None:
        """Comes before a method runs."""

    async def await_news(self, watcher: AllWatcher[Any]) -> None: ...


class Session:
    """`model` is the UUID in the connection's URL.

    With `otherwise`, the rest of Juju's facades are offered too, so that a client makes its call and gets that answer.
    """

    def __init__(self, backend: Backend, release: Release, model: str | None, otherwise: Refusal | None = None) -> None:
        self._backend, self._release, self._model, self._otherwise = backend, release, model, otherwise
        self._facades_here = _MODEL_FACADES if model else _CONTROLLER_FACADES
        self._versions = {"Admin": [3]}
        self._logged_in = False
        self._restriction: Refusal | None = None
        self._watchers: dict[str, AllWatcher[Any]] = {}
        self._watchers_made = 0
        self._methods: dict[tuple[str, str], Method] = {
            ("Admin", "Login"): self._login,
            ("Controller", "WatchAllModels"): self._watch,
            ("Client", "WatchAll"): self._watch,
            **backend.methods,
        }
        for facade in ("AllWatcher", "AllModelWatcher"):
            self._methods[facade, "Next"] = self._next
            self._methods[facade, "Stop"] = self._stop

    async def run(self, receive: Receive, send: Send, *, most_calls: float = math.inf) -> None:
        """Answer until the client leaves, or sends anything but a request. At most `most_calls` run at once."""
        calls = trio.CapacityLimiter(most_calls)

        async def answer(request: Request, place: object) -> None:
            with contextlib.suppress(ConnectionClosed):
                await send(await self._reply(request))
            calls.release_on_behalf_of(place)

        try:
            async with trio.open_nursery() as nursery:
                with contextlib.suppress(ConnectionClosed):
                    while isinstance(text := await receive(), str) and (request := _decode_request(text)):
                        await calls.acquire_on_behalf_of(place := object())
                        nursery.start_soon(answer, request, place)
                nursery.cancel_scope.cancel()
        finally:
            for watcher in self._watchers.values():
                watcher.stop()

    async def _reply(self, request: Request) -> Iterable[bytes]:
        try:
            return _encode_reply(request, await self._call(request))
        except Refusal as error:
            if request.request == "Next" and request.id in self._watchers:
                self._watchers.pop(request.id).stop()
            return _encode_reply(request, error.with_traceback(None))

    async def _call(self, request: Request) -> Response:
        self._backend.received(request)
        method = self._find(request)
        await self._backend.admit(request)
        response = method(request)
        return await response if isinstance(response, Awaitable) else response

    async def _next(self, request: Request) -> Response:
        watcher = self._watcher(request)
        await self._backend.await_news(watcher)
        return watcher.take()

    def _find(self, request: Request) -> Method:
        facade, name = request.type, request.request
        if self._otherwise and self._logged_in and (facade, name) not in self._methods:
            raise self._otherwise
        versions = self._versions.get(facade)
        if versions is None:
            raise unimplemented(f'unknown object type "{facade}"')
        if request.version not in versions:
            raise unimplemented(f'unknown version ({request.version}) of interface "{facade}"')
        if facade != "Admin" and facade not in self._facades_here:
            where = "model" if self._model else "controller"
            raise Refusal(f'facade "{facade}" not supported for {where} API connection', "not supported")
        method = self._methods.get((facade, name))
        if method is None:
            raise unimplemented(f"no such request - method {facade}({request.version}).{name} is not implemented")
        if request.id and not facade.endswith("Watcher"):
            raise Refusal("id not found", "not found")
        if self._restriction and name not in ("Ping", "FullStatus"):
            raise self._restriction
        return method

    def _login(self, request: Request) -> Json:
        if self._logged_in:
            raise Refusal("already logged in")
        account = self._authenticate(request.params)
        if account is None:
            reason = "cannot get discharge: the login has expired"
            return {"discharge-required": {}, "bakery-discharge-required": {}, "discharge-required-error": reason}
        self._logged_in = True
        self._restriction = account.restriction or self._incompatibility(request.params)
        self._versions |= self._release.facades
        offered = {name: self._versions[name] for name in self._facades_here & self._versions.keys()}
        offered |= OTHER_FACADES if self._otherwise else {}
        return {
            "servers": account.servers,
            **({"model-tag": f"model-{self._model}"} if self._model else {}),
            "controller-tag": f"controller-{account.controller_uuid}",
            "user-info": {
                "display-name": "",
                "identity": f"user-{account.user}",
                "controller-access": "superuser" if account.superuser else "login",
                "model-access": account.model_access,
            },
            "facades": [{"name": name, "versions": offered[name]} for name in sorted(offered)],
            "server-version": str(self._release),
        }

    def _authenticate(self, params: Json) -> Account | None:
        tag, password, macaroons = str(params.get("auth-tag", "")), params.get("credentials"), params.get("macaroons")
        if tag and not tag.startswith("user-"):
            raise Refusal(f'"{tag}" is not a valid tag')
        if not password and not macaroons:
            raise Refusal("no credentials provided", "no credentials provided")
        return self._backend.log_in(tag.removeprefix("user-"), str(password or ""), macaroons)

    def _incompatibility(self, params: Json) -> Refusal | None:
        major = str(params.get("client-version") or "2").partition(".")[0]
        if not self._release.checks_client_version or major == str(self._release.major):
            return None
        message = f"client with version {major} is not compatible with server {self._release}"
        return Refusal(message, "incompatible client")

    def _watch(self, request: Request) -> Json:
        watcher = self._backend.watch()
        if "AllWatcher" not in self._versions:
            watcher.stop()
            raise unimplemented(f"{request.request} not implemented")
        self._watchers_made += 1
        self._watchers[str(self._watchers_made)] = watcher
        return {"watcher-id": str(self._watchers_made)}

    def _watcher(self, request: Request) -> AllWatcher[Any]:
        if request.id not in self._watchers:
            raise Refusal("unknown watcher id", "not found")
        return self._watchers[request.id]

    def _stop(self, request: Request) -> Json:
        self._watcher(request).stop()
        del self._watchers[request.id]
        return {}
