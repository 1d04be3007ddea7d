"""A fake Juju controller that speaks the real protocol, over TLS or in memory, with its client files."""

import contextlib
import copy
import http
import logging
import os
import random
import re
import secrets
import shlex
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import trio
from websockets.http11 import Request, Response
from websockets.trio.server import ServerConnection, serve

from cachewatch.juju import Source
from cachewatch.juju.api import IN_MEMORY
from cachewatch.juju.protocol import API_PATH, Authority, Json, Release, add_controller, write_private
from cachewatch.tasks import open_background, wall_time

from ._backend import FakeBackend
from ._faults import Faults
from ._links import Link, Listener, Pipe, WebSocket
from ._model import FakeModel
from ._state import ModelState, State

_LOG = logging.getLogger("cachewatch.testing")


class FakeJuju:
    """A controller with an `admin` superuser and a `controller` model.

    It listens on loopback inside `async with`, and is changed from the same Trio run. It enforces what Juju does:

    - The certificate is valid for `juju-apiserver`, not for the address.
    - Login comes first. Each facade answers only on its own URL and in the versions that the release has. Juju 4 has no
      watchers. Releases before 2.9.47 and 3.1.8 refuse a client of another major version.
    - Watching all models takes a superuser, and a model takes access to it. Any of its users can read its config and
      constraints, but only its admins see its offers and its other users.
    - A snapshot is in order of modification, so a child can precede its model. Later batches hold only the latest state
      of each entity.
    - Once access is revoked, the model leaves the user's list, and logins and calls say `unauthorized access`; an open
      watcher goes on. A login to a destroyed model says `model not found`.
    - Leaders, lost agents, down machines, Pods, operators, relations' status, channels and scale show only in
      `FullStatus`.
    - An application whose charm set no status is `unset` to watchers. `FullStatus` derives one by the release's rules,
      and picks among tied units at random on each call.

    Args:
        version: The release to imitate, such as "2.9.22", "2.9" or "4.0".
        name: The controller's name.
        password: The password of `admin`.
        seed: With the same `seed` and `clock`, the same calls give the same UUIDs, addresses and timestamps.
        nodes: How many endpoints it has.
        port: The first endpoint's port; by default any free one.
        state_dir: Keeps the CA between runs.
        ping_timeout: Juju has no ping timer for users, and at the default neither has the fake. Any other value closes
            a connection that many seconds after its last `Ping` call.
        clock: Gives the time for timestamps, in place of the time of day.

    Attributes:
        name: The controller's name.
        uuid: Its UUID.
        endpoints: The `HOST:PORT` of each node, once it listens.
        ca_cert: What clients should trust, in PEM form.
        config: What `ControllerConfig` returns. Change it in place.
        calls: A counter by method, such as "Login" and "Next"; also of "connect" and "handshake".
        calls_by_connection: How many calls each connection has made, closed ones too.
        faults: Makes things go wrong.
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
        ports = [port and port + node for node in range(nodes)]
        self._state = State(Release.parse(version), clock or _rising_clock(), password, ports)
        self._random = random.Random(f"{name} {seed}")
        self._authority = Authority(None if state_dir is None else Path(state_dir))
        self._models: dict[str, FakeModel] = {}
        self._links: set[Link | Pipe] = set()

        self.name = name
        self.uuid = self._new_uuid()
        self.ca_cert = self._authority.ca_cert
        self.endpoints: list[str] = []
        self.ping_timeout = ping_timeout
        self.config: Json = {"controller-name": name, "controller-uuid": self.uuid, "api-port": 17070}
        self.calls = self._state.calls
        self.calls_by_connection = self._state.calls_by_connection
        self.faults = Faults(self, self._state, self._links)
        self.add_model("controller", is_controller=True)

    @property
    def version(self) -> str:
        """The release that it imitates."""
        return str(self._state.release)

    @property
    def password(self) -> str:
        """The password of `admin`."""
        return self._state.passwords["admin"]

    @property
    def models(self) -> list[FakeModel]:
        """Its models, `controller` included."""
        return list(self._models.values())

    @property
    def connections(self) -> int:
        """How many connections are open."""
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
        """Add an empty model, whose `type` is "iaas" or "caas". `fields` are as for `FakeModel`."""
        return self._adopt(ModelState(uuid or self._new_uuid(), name, owner, type), fields)

    def remove_model(self, model: FakeModel, *, announce_children: bool = False) -> None:
        """Juju does not promise a `remove` delta for each child, so by default only the model gets one."""
        for kind, table in reversed(self._state.models[model.uuid].tables.items()):
            if announce_children or kind == "model":
                for name in list(table):
                    self._state.remove(model.uuid, kind, name)
        del self._models[model.uuid], self._state.models[model.uuid]
        self.faults.stop_watchers(model)

    def migrate_model(self, model: FakeModel, to: Self) -> FakeModel:
        """Move a model to another controller, and return it as it is there. Its users' logins here are redirected."""
        own = copy.deepcopy(self._state.models[model.uuid])
        tables, own.tables = own.tables, {kind: {} for kind in own.tables}
        moved = to._adopt(own, model.get("model", model.uuid) | {"controller-uuid": to.uuid})
        for kind in list(tables)[1:]:
            for name, (_, _, encoded) in tables[kind].items():
                to._state.put_encoded(model.uuid, kind, name, encoded)
        model.set_status(model.uuid, "busy", "migrating: successful, removing model from source controller")
        self.remove_model(model, announce_children=True)
        whereabouts = to._state.whereabouts(to.uuid, to.name, to.ca_cert)
        self._state.migrated[model.uuid] = set(own.access), whereabouts
        return moved

    def add_user(self, name: str, password: str, *, superuser: bool = False) -> None:
        """Add a user, or change one. Others than superusers see the models they own or are granted."""
        self._state.passwords[name] = password
        (self._state.superusers.add if superuser else self._state.superusers.discard)(name)

    def upgrade(self, version: str) -> None:
        """Restart as another release: connections drop, and watchers forget workload versions."""
        self._state.release = Release.parse(version)
        self.faults.drop_connections()
        for model in self.models:
            model.update("model", model.uuid, version=self.version)
            for name in model.names("application"):
                if known := model.get("application", name)["workload-version"]:
                    model.set_workload_version(name, known, watched=False)

    def connect(
        self, model: str | None = None
    ) -> tuple[trio.MemorySendChannel[bytes], trio.MemoryReceiveChannel[bytes]]:
        """Connect in memory, to the controller or a model's UUID. The channels carry JSON requests and replies."""
        self._state.count("connect")
        if self._state.strike("outage", "connect", self.endpoints[0]):
            raise ConnectionResetError("the controller has an outage")
        pipe = Pipe(self._links, self.endpoints[0], model)
        self._nursery.start_soon(self._handle_pipe, pipe)
        return pipe.client_ends

    def write_client_files(
        self, directory: str | os.PathLike[str], *, user: str = "admin", password: bool = True
    ) -> Path:
        """Add this controller to a `JUJU_DATA` directory. Without `password`, only the stand-in command can log in."""
        return _write_client_files(self, self._state, Path(directory), user, password)

    def write_command(self, directory: str | os.PathLike[str]) -> Path:
        """Write a stand-in `juju` executable that reads the client files in `directory`, and return its path.

        It knows `models` and `status`, with `--format=json`. Without a stored password it logs in by a cookie, as after
        `juju login`; once that has expired, it asks for a password on standard input and fails.
        """
        # Run by path, so that each call does not pay for importing the package.
        command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("_juju_command.py"))])
        default = f'[ -n "$JUJU_DATA" ] || export JUJU_DATA={shlex.quote(str(Path(directory).resolve()))}'
        path = Path(directory, "juju")
        write_private(path, f'#!/bin/sh\n{default}\nexec {command} "$@"\n')
        path.chmod(0o700)
        return path

    async def wait_for_calls(self, method: str, count: int = 1) -> None:
        """Wait until `calls[method]` is at least `count`."""
        while self.calls[method] < count:
            await self._state.activity.wait()

    async def wait_for_watchers(self, count: int = 1) -> None:
        """Wait until there are at least `count` watchers, and each has fetched every change and asked for more."""
        watchers = self._state.watchers
        while len(watchers) < count or not all(watcher.idle for watcher in watchers):
            await self._state.activity.wait()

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
            for port in self._state.ports:
                (inner,) = await trio.open_tcp_listeners(port, host="127.0.0.1")
                listeners.append(await stack.enter_async_context(Listener(self._state, self._links, inner)))
            self.endpoints = [listener.endpoint for listener in listeners]
            self._state.ports = [listener.socket.getsockname()[1] for listener in listeners]
            self._nursery = await stack.enter_async_context(open_background())
            off: Json = dict.fromkeys(("compression", "server_header", "open_timeout", "ping_interval"))
            hooks: Json = {"process_request": self._route, "create_connection": WebSocket, "logger": _LOG}
            sockets, tls = cast("list[trio.SocketListener]", listeners), self._authority.context
            await self._nursery.start(partial(serve, self._handle, listeners=sockets, ssl=tls, **hooks, **off))
            stack.callback(self.faults.drop_connections)
            yield

    async def _route(self, connection: ServerConnection, request: Request) -> Response | None:
        self._state.count("handshake")
        match = API_PATH.fullmatch(request.path)
        if not match or (match[1] and not re.fullmatch(r"[0-9a-f-]{36}", match[1])):
            return connection.respond(http.HTTPStatus.NOT_FOUND, "404 page not found\n")
        cast("WebSocket", connection).link.model = match[1]
        await self._state.wait_out_stalls("handshake", match[1])
        return None

    async def _handle(self, connection: ServerConnection) -> None:
        await FakeBackend(self._state, self, cast("WebSocket", connection).link.model).serve(connection)

    async def _handle_pipe(self, pipe: Pipe) -> None:
        try:
            await FakeBackend(self._state, self, pipe.model).serve(pipe)
        finally:
            pipe.reset()

    def _adopt(self, own: ModelState, fields: Json) -> FakeModel:
        if own.uuid in self._models or any((model.owner, model.name) == (own.owner, own.name) for model in self.models):
            raise ValueError(f"model {own.owner}/{own.name} already exists")
        self._models[own.uuid] = FakeModel(self._state, own, self.uuid, fields)
        return self._models[own.uuid]

    def _new_uuid(self) -> str:
        return str(uuid.UUID(int=self._random.getrandbits(128), version=4))


def _write_client_files(juju: FakeJuju, state: State, directory: Path, user: str, password: bool) -> Path:
    if not juju.endpoints:
        raise RuntimeError("the controller has no endpoints before `async with`")
    account = {"user": user, "last-known-access": "superuser" if user in state.superusers else "login"}
    cookies = []
    if password:
        account["password"] = state.passwords[user]
    else:
        cookie = state.cookies.setdefault(user, secrets.token_hex(8))
        cookies.append({"Name": "macaroon-login", "Value": cookie, "Domain": "127.0.0.1", "Path": "/"})
    controller = {
        "uuid": juju.uuid,
        "api-endpoints": juju.endpoints,
        "ca-cert": juju.ca_cert,
        "cloud": "localhost",
        "region": "localhost",
        "type": "lxd",
        "agent-version": juju.version,
    }
    visible = state.visible_to(user)
    models: Json = {"models": {f"{m.owner}/{m.name}": {"uuid": m.uuid, "type": m.type} for m in visible}}
    if visible:
        models["current-model"] = f"{visible[-1].owner}/{visible[-1].name}"
    add_controller(
        directory, juju.name, controller=controller, account=account, models=models, cookies=cookies, switch=True
    )
    return directory


class _MemorySocket:
    """As much of a WebSocket as a connection uses."""

    def __init__(self, fake: FakeJuju, path: str) -> None:
        requests, self._replies = fake.connect(path.removeprefix("/model/").removesuffix("/api") or None)
        self.send, self.close = requests.send, requests.close

    async def receive(self, max_message_size: int) -> tuple[bytes, bool]:
        async for reply in self._replies:
            return reply, True
        raise ConnectionError("the controller closed the connection")

    async def ping(self, on_pong: Callable[[], None]) -> None:
        on_pong()


def dial_in_memory(fake: FakeJuju) -> None:
    """Holds for a cache that the calling task opens, or a task that it starts. The fake must be listening."""
    connect: Any = partial(_MemorySocket, fake)
    IN_MEMORY.set({**IN_MEMORY.get({}), **dict.fromkeys(fake.endpoints, connect)})


def source_in_memory(fake: FakeJuju) -> Source:
    """It reaches a fake of the same Trio run with no socket, so that it can keep virtual time."""
    dial_in_memory(fake)
    login: Any = {"endpoints": fake.endpoints, "ca_cert": fake.ca_cert, "user": "admin", "password": fake.password}
    return Source(fake.name, watch_interval=0, **login)


def _rising_clock() -> Callable[[], datetime]:
    """Virtual time stands still between events, but a later status must have a later `since`."""
    last = datetime.min.replace(tzinfo=UTC)

    def now() -> datetime:
        nonlocal last
        return (last := max(datetime.fromtimestamp(wall_time(), UTC), last + timedelta(microseconds=1)))

    return now
