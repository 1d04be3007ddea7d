"""A fake Juju controller that speaks the real protocol over TLS."""

import contextlib
import http
import logging
import os
import random
import re
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import trio
from websockets.http11 import Request, Response
from websockets.trio.server import ServerConnection, serve

from cachewatch.pipeline import open_background

from . import _client_files
from ._faults import Faults
from ._model import FakeModel
from ._network import Connection, Link, Listener, load_authority, server_context
from ._releases import Json, Release
from ._rpc import Session
from ._state import State

_PATH = re.compile(r"(?:/model/([0-9a-f-]{36}))?/api")
_LOG = logging.getLogger("cachewatch.testing")


class FakeJuju:
    """A controller with an `admin` superuser and a `controller` model. It listens on loopback inside `async with`.

    The same `seed`, `clock` and calls give the same UUIDs, addresses and timestamps.
    """

    def __init__(
        self,
        version: str = "3.6",
        *,
        name: str = "fake",
        password: str = "fake-password",
        seed: int = 0,
        nodes: int = 1,
        port: int = 0,
        state_dir: str | os.PathLike[str] | None = None,
        ping_timeout: float = 180,
        clock: Callable[[], datetime] | None = None,
    ) -> None:
        if nodes < 1:
            raise ValueError(f"nodes must be at least 1, not {nodes}")
        self._release = Release.parse(version)
        self._random = random.Random(f"{name} {seed}")
        self._clock = clock or partial(datetime.now, UTC)
        self._ports = [port and port + node for node in range(nodes)]
        self._authority = load_authority(None if state_dir is None else Path(state_dir))
        self._state = State()
        self._models: dict[str, FakeModel] = {}
        self._passwords = {"admin": password}
        self._superusers = {"admin"}
        self._cookies: dict[str, str] = {}
        self._links: set[Link] = set()
        self._activity = trio.Event()

        self.name = name
        self.uuid = self._new_uuid()
        self.ca_cert = self._authority.cert_pem.bytes().decode()
        self.endpoints: list[str] = []
        self.ping_timeout = ping_timeout
        self.config: Json = {"controller-name": name, "controller-uuid": self.uuid, "api-port": 17070}
        self.calls: Counter[str] = Counter()
        self.faults = Faults(self)
        self.add_model("controller", is_controller=True)

    @property
    def version(self) -> str:
        return str(self._release)

    @property
    def password(self) -> str:
        """The password of `admin`."""
        return self._passwords["admin"]

    @property
    def models(self) -> list[FakeModel]:
        return list(self._models.values())

    @property
    def connections(self) -> int:
        return len(self._links)

    def model(self, name: str) -> FakeModel:
        """Find a model by `NAME`, `OWNER/NAME` or UUID."""
        found = [model for model in self.models if name in (model.uuid, model.name, f"{model.owner}/{model.name}")]
        if len(found) != 1:
            raise KeyError(f"{name!r} names {len(found)} models, not one")
        return found[0]

    def add_model(
        self, name: str, /, *, owner: str = "admin", type: str = "iaas", uuid: str | None = None, **fields: Any
    ) -> FakeModel:
        if uuid in self._models or any((model.owner, model.name) == (owner, name) for model in self.models):
            raise ValueError(f"model {owner}/{name} already exists")
        model = FakeModel(self._state, uuid or self._new_uuid(), name, owner, type, self.version, self._clock)
        self._models[model.uuid] = model
        entity = {
            "name": name,
            "life": "alive",
            "owner": owner,
            "controller-uuid": self.uuid,
            "is-controller": False,
            "config": {"name": name, "uuid": model.uuid, "logging-config": "<root>=INFO"},
            "status": model._status("available"),
            "constraints": {},
            "sla": {"level": "unsupported", "owner": ""},
            "type": type,
            "cloud": "microk8s" if type == "caas" else "localhost",
            "cloud-region": "localhost",
            "version": self.version,
        }
        model._put("model", model.uuid, entity, fields)
        return model

    def remove_model(self, model: FakeModel, *, announce_children: bool = False) -> None:
        """Juju does not promise a `remove` delta for each child, so by default only the model gets one."""
        for kind, table in reversed(model._tables.items()):
            if announce_children or kind == "model":
                for name in list(table):
                    self._state.remove(model.uuid, kind, name)
        del self._models[model.uuid], self._state.models[model.uuid]
        self.faults.stop_watchers(model)

    def add_user(self, name: str, password: str, *, superuser: bool = False) -> None:
        """Add a user, or change one. Others than superusers see the models they own or are granted."""
        self._passwords[name] = password
        (self._superusers.add if superuser else self._superusers.discard)(name)

    def upgrade(self, version: str) -> None:
        """Restart as another release: connections drop and every model reports the new version."""
        self._release = Release.parse(version)
        self.faults.drop_connections()
        for model in self.models:
            model._version = self.version
            model.update("model", model.uuid, version=self.version)

    def write_client_files(
        self, directory: str | os.PathLike[str], *, user: str = "admin", password: bool = True
    ) -> Path:
        """Add this controller to a `JUJU_DATA` directory. Without `password`, only the stand-in command can log in."""
        return _client_files.write_client_files(self, Path(directory), user, password)

    def write_command(self, directory: str | os.PathLike[str]) -> Path:
        """Write a stand-in `juju` executable, for `models` and `status`, that reads the client files in `directory`."""
        return _client_files.write_command(Path(directory))

    async def wait_for_calls(self, method: str, count: int = 1) -> None:
        """Wait until `calls[method]` is at least `count`."""
        while self.calls[method] < count:
            await self._activity.wait()

    async def wait_for_watchers(self, count: int = 1) -> None:
        """Wait until there are at least `count` watchers, and each has fetched every change and asked for more."""
        watchers = self._state.watchers
        while len(watchers) < count or not all(watcher.idle for watcher in watchers):
            await self._activity.wait()

    async def __aenter__(self) -> Self:
        self._running = self._serving()
        await self._running.__aenter__()
        return self

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._running.__aexit__(*exception)

    @contextlib.asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as stack:
            listeners = []
            for port in self._ports:
                (inner,) = await trio.open_tcp_listeners(port, host="127.0.0.1")
                listeners.append(await stack.enter_async_context(Listener(self, inner)))
            self.endpoints = [listener.endpoint for listener in listeners]
            self._ports = [listener.socket.getsockname()[1] for listener in listeners]
            nursery = await stack.enter_async_context(open_background())
            await nursery.start(
                partial(
                    serve,
                    self._handle,
                    listeners=cast("list[trio.SocketListener]", listeners),
                    ssl=server_context(self._authority),
                    process_request=self._route,
                    compression=None,
                    server_header=None,
                    open_timeout=None,
                    ping_interval=None,
                    logger=_LOG,
                    create_connection=Connection,
                )
            )
            stack.callback(self.faults.drop_connections)
            yield

    async def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        self._count("handshake")
        match = _PATH.fullmatch(request.path)
        if not match:
            return connection.respond(http.HTTPStatus.NOT_FOUND, "404 page not found\n")
        _link_of(connection).model = match[1]
        await self.faults._pass("handshake", match[1])
        return None

    async def _handle(self, connection: ServerConnection) -> None:
        await Session(self, connection, _link_of(connection).model).run()

    def _access(self, user: str, model: FakeModel) -> str:
        return "admin" if user in self._superusers else model._access.get(user, "")

    def _servers(self) -> list[list[Json]]:
        return [[{"value": "127.0.0.1", "type": "ipv4", "scope": "public", "port": port}] for port in self._ports]

    def _count(self, method: str) -> None:
        self.calls[method] += 1
        self._notify()

    def _notify(self) -> None:
        self._activity.set()
        self._activity = trio.Event()

    def _new_uuid(self) -> str:
        return str(uuid.UUID(int=self._random.getrandbits(128), version=4))


def _link_of(connection: ServerConnection) -> Link:
    return cast("Connection", connection).link
