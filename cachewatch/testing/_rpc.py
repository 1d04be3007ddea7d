"""One client's connection to the fake controller: its socket, the envelope, login and the facades."""

import contextlib
import socket
import struct
from collections.abc import Callable
from typing import Any, Protocol

import msgspec
import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.server import ServerConnection

from ._fullstatus import full_status
from ._state import AllWatcher, Json, ModelState, Refusal, State, timestamp

_SLICE = 256 * 1024
_CONTROLLER_FACADES = {"Controller", "AllModelWatcher", "ModelManager", "Pinger"}
_MODEL_FACADES = {"Client", "AllWatcher", "ModelConfig", "Pinger"}

# An object, or pieces of one that is already encoded.
_Response = Json | list[bytes]


class Link(trio.abc.Stream):
    """One TCP connection, below TLS."""

    def __init__(self, state: State, links: set["Link"], stream: trio.SocketStream, endpoint: str) -> None:
        self.endpoint = endpoint
        self.model: str | None = None
        self.silent = False
        self._state, self._links = state, links
        self._stream = stream
        self._greeted = False
        self._closed = trio.Event()
        links.add(self)

    def reset(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._close()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._hang_if_silent()
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        if not self._greeted:
            self._greeted = True
            await self._state.wait_out_stalls("connect", None)
        data = await self._stream.receive_some(max_bytes)
        await self._hang_if_silent()
        return data

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.checkpoint()

    def _close(self) -> None:
        self._stream.socket.close()
        self._links.discard(self)
        self._closed.set()

    async def _hang_if_silent(self) -> None:
        if self.silent:
            await self._closed.wait()
            raise trio.BrokenResourceError


class _Sliced(trio.abc.Stream):
    """Encrypts a large message a slice at a time, so that it starts to flow at once and is not copied whole."""

    def __init__(self, inner: trio.abc.Stream) -> None:
        self._inner = inner

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _SLICE):
            await self._inner.send_all(view[start : start + _SLICE])

    async def wait_send_all_might_not_block(self) -> None:
        await self._inner.wait_send_all_might_not_block()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        return await self._inner.receive_some(max_bytes)

    async def aclose(self) -> None:
        await self._inner.aclose()


class WebSocket(ServerConnection):
    def __init__(self, nursery: trio.Nursery, stream: "trio.SSLStream[Link]", *args: Any, **options: Any) -> None:
        super().__init__(nursery, _Sliced(stream), *args, **options)
        self.link = stream.transport_stream


class Listener(trio.abc.Listener[Link]):
    def __init__(self, state: State, links: set[Link], inner: trio.SocketListener) -> None:
        self.socket = inner.socket
        self.endpoint = "{}:{}".format(*inner.socket.getsockname())
        self._state, self._links = state, links
        self._inner = inner

    async def accept(self) -> Link:
        while True:
            link = Link(self._state, self._links, await self._inner.accept(), self.endpoint)
            self._state.count("connect")
            # The port stays bound during an outage, so that nothing else can take it.
            if not self._state.strike("outage", "connect", self.endpoint):
                return link
            link.reset()

    async def aclose(self) -> None:
        await self._inner.aclose()


class Settings(Protocol):
    """The attributes of `FakeJuju` that a test may assign while it runs."""

    uuid: str
    config: Json
    ping_timeout: float


class _Request(msgspec.Struct, rename="kebab"):
    request_id: int = 0
    type: str = ""
    version: int = 0
    id: str = ""
    request: str = ""
    params: Json | None = None


def _denied() -> Refusal:
    return Refusal("permission denied", "unauthorized access")


def _unimplemented(message: str) -> Refusal:
    return Refusal(message, "not implemented")


class RequestHandler:
    def __init__(self, state: State, juju: Settings, connection: WebSocket) -> None:
        self._state, self._juju, self._connection = state, juju, connection
        self._model_uuid = connection.link.model
        self._release = state.release
        self._user = ""
        self._restriction: Refusal | None = None
        self._redirect_info: Json = {}
        self._watchers: dict[str, AllWatcher] = {}
        self._watchers_made = 0
        self._ping_deadline = trio.CancelScope()
        self._methods: dict[tuple[str, str], Callable[[_Request], _Response]] = {
            ("Admin", "Login"): self._login,
            ("Admin", "RedirectInfo"): self._redirect,
            ("Pinger", "Ping"): self._ping,
            ("Controller", "WatchAllModels"): self._watch,
            ("Controller", "ControllerConfig"): lambda _: {"config": juju.config},
            ("Controller", "AllModels"): self._all_models,
            ("ModelManager", "ListModels"): self._list_models,
            ("ModelManager", "ModelInfo"): self._model_info,
            ("ModelConfig", "ModelGet"): self._model_config,
            ("Client", "WatchAll"): self._watch,
            ("Client", "FullStatus"): self._full_status,
        }
        for facade in ("AllWatcher", "AllModelWatcher"):
            self._methods[facade, "Next"] = lambda request: self._watcher(request).take()
            self._methods[facade, "Stop"] = self._stop

    async def run(self) -> None:
        try:
            with self._ping_deadline:
                async with trio.open_nursery() as nursery:
                    while request := await self._receive():
                        nursery.start_soon(self._answer, request)
                    nursery.cancel_scope.cancel()
        finally:
            for watcher in self._watchers.values():
                watcher.stop()
            self._state.notify()

    async def _receive(self) -> _Request | None:
        """The next request; None ends the connection, as anything does that is not a current envelope."""
        try:
            message = await self._connection.recv()
            # Go matches keys in any case, and python-libjuju counts on it.
            fields = {key.lower(): value for key, value in msgspec.json.decode(message, type=Json).items()}
            request = msgspec.convert(fields, _Request)
        except (ConnectionClosed, msgspec.DecodeError):
            return None
        return request if isinstance(message, str) and request.request_id > 0 else None

    async def _answer(self, request: _Request) -> None:
        try:
            response = await self._call(request)
            pieces = response if isinstance(response, list) else [msgspec.json.encode(response)]
            reply = b"".join([b'{"request-id":%d,"response":' % request.request_id, *pieces, b"}"])
        except Refusal as error:
            if request.request == "Next" and request.id in self._watchers:
                self._watchers.pop(request.id).stop()
            fields = {"error": error.message, "error-code": error.code, "error-info": error.info}
            present = {key: value for key, value in fields.items() if value}
            reply = msgspec.json.encode({"request-id": request.request_id, **present, "response": {}})
        with contextlib.suppress(ConnectionClosed):
            await self._connection.send(reply, text=True)

    async def _call(self, request: _Request) -> _Response:
        self._state.count(request.request)
        method = self._find(request)
        await self._state.wait_out_stalls(request.request, self._model_uuid)
        if fault := self._state.strike("fail", request.request, self._model_uuid):
            self._redirect_info = fault.redirect_info
            raise fault.error
        if request.request != "Next":
            return method(request)
        watcher = self._watcher(request)
        self._state.notify()
        await watcher.wait()
        # A stall that began while the call was pending holds its answer too.
        await self._state.wait_out_stalls("Next", self._model_uuid)
        return watcher.take()

    def _find(self, request: _Request) -> Callable[[_Request], _Response]:
        facade, name = request.type, request.request
        known = self._release.facades if self._user else {}
        versions = (known | {"Admin": [3]}).get(facade)
        if versions is None:
            raise _unimplemented(f'unknown object type "{facade}"')
        if request.version not in versions:
            raise _unimplemented(f'unknown version ({request.version}) of interface "{facade}"')
        if facade != "Admin" and facade not in self._facades_here():
            where = "model" if self._model_uuid else "controller"
            raise Refusal(f'facade "{facade}" not supported for {where} API connection', "not supported")
        method = self._methods.get((facade, name))
        if method is None or (name.startswith("WatchAll") and self._release.major >= 4):
            raise _unimplemented(f"no such request - method {facade}({request.version}).{name} is not implemented")
        if request.id and not facade.endswith("Watcher"):
            raise Refusal("id not found", "not found")
        if self._restriction and name not in ("Ping", "FullStatus"):
            raise self._restriction
        return method

    def _facades_here(self) -> set[str]:
        return _MODEL_FACADES if self._model_uuid else _CONTROLLER_FACADES

    def _login(self, request: _Request) -> Json:
        if self._user:
            raise Refusal("already logged in")
        params = request.params or {}
        user = self._authenticate(params)
        if user is None:
            reason = "cannot get discharge: the login has expired"
            return {"discharge-required": {}, "bakery-discharge-required": {}, "discharge-required-error": reason}
        access = self._state.access(user, self._model()) if self._model_uuid else ""
        if self._model_uuid and not access:
            raise _denied()
        self._user = user
        self._ping(request)
        client_major = str(params.get("client-version") or "2").partition(".")[0]
        if fault := self._state.strike("restrict", "Login", self._model_uuid):
            self._restriction = fault.error
        elif self._release.checks_client_version and client_major != str(self._release.major):
            message = f"client with version {client_major} is not compatible with server {self._release}"
            self._restriction = Refusal(message, "incompatible client")
        facades = {name: versions for name, versions in self._release.facades.items() if name in self._facades_here()}
        return {
            "servers": self._state.servers(),
            **({"model-tag": f"model-{self._model_uuid}"} if self._model_uuid else {}),
            "controller-tag": f"controller-{self._juju.uuid}",
            "user-info": {
                "display-name": user,
                "identity": f"user-{user}",
                "controller-access": "superuser" if user in self._state.superusers else "login",
                "model-access": access,
            },
            "facades": [{"name": name, "versions": versions} for name, versions in sorted(facades.items())],
            "server-version": str(self._release),
        }

    def _authenticate(self, params: Json) -> str | None:
        """The user's name, or None for a cookie that is no longer good."""
        tag, password = str(params.get("auth-tag", "")), params.get("credentials")
        user = tag.removeprefix("user-")
        if tag and user == tag:
            raise Refusal(f'"{tag}" is not a valid tag')
        if password:
            if self._state.passwords.get(user) != password:
                raise Refusal("invalid entity name or password", "unauthorized access")
            return user
        if not params.get("macaroons"):
            raise Refusal("no credentials provided", "no credentials provided")
        return user if params["macaroons"] == [[{"identifier": self._state.cookies.get(user, "")}]] else None

    def _redirect(self, request: _Request) -> Json:
        if not self._redirect_info:
            raise Refusal("not redirected")
        return self._redirect_info

    def _ping(self, request: _Request) -> Json:
        self._ping_deadline.deadline = trio.current_time() + self._juju.ping_timeout
        return {}

    def _model(self) -> ModelState:
        model = self._state.models.get(self._model_uuid or "")
        if model is None:
            raise Refusal(f'unknown model: "{self._model_uuid}"', "model not found")
        return model

    def _model_access(self) -> str:
        access = self._state.access(self._user, self._model())
        if not access:
            raise _denied()
        return access

    def _require_superuser(self) -> None:
        if self._user not in self._state.superusers:
            raise _denied()

    def _watch(self, request: _Request) -> Json:
        if not self._model_uuid:
            self._require_superuser()
        offers = not self._model_uuid or self._model_access() == "admin"
        watcher = AllWatcher(
            self._state, self._model_uuid, self._release, oldest=not self._release.has_base, offers=offers
        )
        self._watchers_made += 1
        self._watchers[str(self._watchers_made)] = watcher
        return {"watcher-id": str(self._watchers_made)}

    def _watcher(self, request: _Request) -> AllWatcher:
        if request.id not in self._watchers:
            raise Refusal("unknown watcher id", "not found")
        return self._watchers[request.id]

    def _stop(self, request: _Request) -> Json:
        self._watcher(request).stop()
        del self._watchers[request.id]
        return {}

    def _all_models(self, request: _Request) -> Json:
        self._require_superuser()
        return self._models_of(self._user, qualified=request.version >= 13)

    def _list_models(self, request: _Request) -> Json:
        tag = str((request.params or {}).get("tag", ""))
        if not tag.startswith("user-"):
            raise Refusal(f'"{tag}" is not a valid user tag')
        if tag != f"user-{self._user}":
            self._require_superuser()
        return self._models_of(tag.removeprefix("user-"), qualified=request.version >= 11)

    def _models_of(self, user: str, *, qualified: bool) -> Json:
        visible = self._state.visible_to(user)
        listed = [{"model": _listed(model, qualified), "last-connection": None} for model in visible]
        return {"user-models": listed or None}

    def _model_info(self, request: _Request) -> Json:
        results: list[Json] = []
        for entity in (request.params or {}).get("entities") or ():
            model = self._state.models.get(entity["tag"].removeprefix("model-"))
            if model is None or not self._state.access(self._user, model):
                results.append({"error": {"message": "permission denied", "code": "unauthorized access"}})
                continue
            info = model.entity
            copied = {key: info[key] for key in ("life", "controller-uuid", "is-controller", "cloud-region")}
            details = {
                "cloud-tag": f"cloud-{info['cloud']}",
                "agent-version": info["version"],
                "users": [],
                "machines": [],
            }
            status = {"status": info["status"]["current"], "info": info["status"]["message"], "since": None}
            results.append({"result": _listed(model, request.version >= 11) | copied | details | {"status": status}})
        return {"results": results}

    def _model_config(self, request: _Request) -> Json:
        self._model_access()
        config: dict[str, Any] = self._model().entity.get("config", {})
        return {"config": {key: {"value": value, "source": "model"} for key, value in config.items()}}

    def _full_status(self, request: _Request) -> list[bytes]:
        if (request.params or {}).get("patterns"):
            raise _unimplemented("the fake controller does not filter status by patterns")
        admin = self._model_access() == "admin"
        return full_status(self._model(), self._release, admin=admin, now=timestamp(self._state.clock()))


def _listed(model: ModelState, qualified: bool) -> Json:
    owner = {"qualifier": model.owner} if qualified else {"owner-tag": f"user-{model.owner}"}
    return {"name": model.name, "uuid": model.uuid, "type": model.type, **owner}
