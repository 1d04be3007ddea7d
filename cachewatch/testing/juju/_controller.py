"""A fake Juju controller that speaks the real protocol over TLS, with its sockets and its client files."""

import contextlib
import http
import json
import logging
import os
import random
import re
import secrets
import shlex
import socket
import ssl
import struct
import sys
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import trio
import trustme
import yaml
from websockets.http11 import Request, Response
from websockets.trio.server import ServerConnection, serve

from cachewatch.tasks import open_background

from ._faults import Faults
from ._model import FakeModel
from ._rpc import Session
from ._state import Json, Release, State

_SLICE = 256 * 1024


def load_authority(state_dir: Path | None) -> trustme.CA:
    """A new CA, or the one that an earlier run left in `state_dir`."""
    if state_dir is None:
        return trustme.CA()
    certificate, key = state_dir / "ca.pem", state_dir / "ca.key"
    if certificate.exists() and key.exists():
        return trustme.CA.from_pem(certificate.read_bytes(), key.read_bytes())
    authority = trustme.CA()
    state_dir.mkdir(parents=True, exist_ok=True)
    key.touch(0o600)
    key.write_bytes(authority.private_key_pem.bytes())
    certificate.write_bytes(authority.cert_pem.bytes())
    return authority


def server_context(authority: trustme.CA) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # No address among the names, so a client that verifies the address fails as it would against Juju.
    authority.issue_cert("juju-apiserver", "juju-mongodb", "anything").configure_cert(context)
    return context


class Link(trio.abc.Stream):
    """One TCP connection, below TLS."""

    def __init__(self, juju: "FakeJuju", stream: trio.SocketStream, endpoint: str) -> None:
        self.endpoint = endpoint
        self.model: str | None = None
        self.silent = False
        self._juju = juju
        self._stream = stream
        self._greeted = False
        self._closed = trio.Event()
        juju._links.add(self)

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
            await self._juju.faults._pass("connect", None)
        data = await self._stream.receive_some(max_bytes)
        await self._hang_if_silent()
        return data

    async def aclose(self) -> None:
        self._close()
        await trio.lowlevel.checkpoint()

    def _close(self) -> None:
        self._stream.socket.close()
        self._juju._links.discard(self)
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


class Connection(ServerConnection):
    def __init__(self, nursery: trio.Nursery, stream: "trio.SSLStream[Link]", *args: Any, **options: Any) -> None:
        super().__init__(nursery, _Sliced(stream), *args, **options)
        self.link = stream.transport_stream


class Listener(trio.abc.Listener[Link]):
    def __init__(self, juju: "FakeJuju", inner: trio.SocketListener) -> None:
        self.socket = inner.socket
        self.endpoint = "{}:{}".format(*inner.socket.getsockname())
        self._juju = juju
        self._inner = inner

    async def accept(self) -> Link:
        while True:
            link = Link(self._juju, await self._inner.accept(), self.endpoint)
            self._juju._count("connect")
            # The port stays bound during an outage, so that nothing else can take it.
            if not self._juju.faults._strike("outage", "connect", self.endpoint):
                return link
            link.reset()

    async def aclose(self) -> None:
        await self._inner.aclose()


def write_client_files(juju: "FakeJuju", directory: Path, user: str, password: bool) -> Path:
    if not juju.endpoints:
        raise RuntimeError("the controller has no endpoints before `async with`")
    account = {"user": user, "last-known-access": "superuser" if user in juju._superusers else "login"}
    cookies = []
    if password:
        account["password"] = juju._passwords[user]
    else:
        cookie = juju._cookies.setdefault(user, secrets.token_hex(8))
        cookies.append({"Name": "macaroon-login", "Value": cookie, "Domain": "127.0.0.1", "Path": "/"})
    _write_private(directory / "cookies" / f"{juju.name}.json", json.dumps(cookies))
    controller = {
        "uuid": juju.uuid,
        "api-endpoints": juju.endpoints,
        "ca-cert": juju.ca_cert,
        "cloud": "localhost",
        "region": "localhost",
        "type": "lxd",
        "agent-version": juju.version,
    }
    visible = [model for model in juju.models if juju._access(user, model)]
    models: Json = {"models": {f"{m.owner}/{m.name}": {"uuid": m.uuid, "type": m.type} for m in visible}}
    if visible:
        models["current-model"] = f"{visible[-1].owner}/{visible[-1].name}"
    _add_entry(directory / "controllers.yaml", juju.name, controller, {"current-controller": juju.name})
    _add_entry(directory / "accounts.yaml", juju.name, account, {})
    _add_entry(directory / "models.yaml", juju.name, models, {})
    return directory


def write_command(directory: Path) -> Path:
    # Run by path, so that each call does not pay for importing the package.
    command = shlex.join([sys.executable, "-P", str(Path(__file__).with_name("_juju_command.py"))])
    default = f'[ -n "$JUJU_DATA" ] || export JUJU_DATA={shlex.quote(str(directory.resolve()))}'
    path = directory / "juju"
    _write_private(path, f'#!/bin/sh\n{default}\nexec {command} "$@"\n')
    path.chmod(0o700)
    return path


def _add_entry(path: Path, name: str, entry: Json, top: Json) -> None:
    document = yaml.safe_load(path.read_text()) if path.exists() else {"controllers": {}}
    document["controllers"][name] = entry
    _write_private(path, yaml.safe_dump(document | top))


def _write_private(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    path.write_text(text)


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
        return write_client_files(self, Path(directory), user, password)

    def write_command(self, directory: str | os.PathLike[str]) -> Path:
        """Write a stand-in `juju` executable, for `models` and `status`, that reads the client files in `directory`."""
        return write_command(Path(directory))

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
