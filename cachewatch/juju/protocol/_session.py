"""One client's connection: its login, the facade that each call reaches, and its watchers."""

import contextlib
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Protocol

import attrs
import trio
from websockets.exceptions import ConnectionClosed

from ._envelope import Refusal, Request, Response, decode_request, encode_reply, unimplemented
from ._release import OTHER_FACADES, Json, Release
from ._watcher import AllWatcher

_CONTROLLER_FACADES = {"Controller", "AllModelWatcher", "ModelConfig", "ModelManager", "Pinger"}
_MODEL_FACADES = {"Application", "Client", "AllWatcher", "ModelConfig", "Pinger"}

#: The paths of the API. The group is the model's UUID, or its name if it comes from a file of status, which has none.
API_PATH = re.compile(r"(?:/model/([\w.-]{1,253}))?/api")

Method = Callable[[Request], Response | Awaitable[Response]]
Receive = Callable[[], Awaitable[str | bytes]]
#: Sends one message, given in pieces.
Send = Callable[[Iterable[bytes]], Awaitable[None]]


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
                    while isinstance(text := await receive(), str) and (request := decode_request(text)):
                        await calls.acquire_on_behalf_of(place := object())
                        nursery.start_soon(answer, request, place)
                nursery.cancel_scope.cancel()
        finally:
            for watcher in self._watchers.values():
                watcher.stop()

    async def _reply(self, request: Request) -> Iterable[bytes]:
        try:
            return encode_reply(request, await self._call(request))
        except Refusal as error:
            if request.request == "Next" and request.id in self._watchers:
                self._watchers.pop(request.id).stop()
            return encode_reply(request, error.with_traceback(None))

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
