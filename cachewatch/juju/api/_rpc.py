"""Juju's RPC: logging in, redirects included, and then calls, pings and the replies of a watcher.

One task uses a connection, and makes one call at a time. Pings go out while that task waits for something.
Juju's audit keeps or logs every call, so most pings are WebSocket frames, which it does not see.
"""

import contextlib
import math
import zlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

import attrs
import msgspec
import trio

from cachewatch.base import ConfigError, FeedError, NeedsAttention
from cachewatch.net import describe_failure

from ._access import ControllerAccess
from ._dialer import Dialer, Endpoint, Place, usable_endpoints
from ._socket import CONNECTION_ERRORS, PIECE_SIZE, REPLY_HEAD, ArraySplitter, Item, MessageTooBigError, WebSocket
from ._wire import ABSENT, Wire

T = TypeVar("T")

# The versions of each facade whose calls, as far as we make them, we know.
KNOWN_VERSIONS = {
    "Admin": range(3, 4),
    "Pinger": range(1, 2),
    "AllModelWatcher": range(2, 5),
    "AllWatcher": range(1, 4),
    "Controller": range(3, 15),
    "Client": range(1, 9),
    "ModelManager": range(2, 12),
    "ModelConfig": range(1, 5),
    "Application": range(9, 23),
}

_NEEDS_A_PERSON = {"unauthorized access", "no credentials provided", "login expired"}
_PERSON_RETRY = NeedsAttention("").retry_after
_MAX_PING_INTERVAL = 30.0
# Beside a watcher, a ping that is a call shows now and then that more than the socket is alive.
_FRAMES_BETWEEN_CALLS = 7
_HEAD_SIZE = 128
_MAX_REDIRECTS = 3
_LOCAL_SCOPES = ("local-machine", "link-local")
_FIRST_RENEWAL, _SPREAD, _LAST_CHANCE = 300, 128, 480
_CALLS_BETWEEN_TRIES = 12


class RpcError(FeedError):
    """The controller refused a call."""

    def __init__(self, method: str, text: str, code: str = "", info: msgspec.Raw = ABSENT) -> None:
        detail = f" ({code})" if code and code not in text else ""
        super().__init__(f"{method}: {text}{detail}", retry_after=_PERSON_RETRY if code in _NEEDS_A_PERSON else 0)
        self.text, self.code, self.info = text, code, info

    @property
    def is_denial(self) -> bool:
        return self.code in _NEEDS_A_PERSON

    @property
    def is_unsupported(self) -> bool:
        return self.code in ("not implemented", "not supported")


class _Reply(Wire):
    request_id: int = 0
    error: str = ""
    error_code: str = ""
    error_info: msgspec.Raw = ABSENT
    response: msgspec.Raw = ABSENT


class _Deltas(Wire):
    deltas: msgspec.Raw


_decode_reply = msgspec.json.Decoder(_Reply).decode


def decode_response(method: str, raw: msgspec.Raw | bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=shape)
    except (ValueError, RecursionError) as error:
        raise FeedError(f"{method}: the reply is not as expected: {error}") from None


class Connection:
    """`alive` is called whenever the controller shows that it is still working for us, `refused` with each error."""

    def __init__(
        self,
        socket: WebSocket,
        max_message_size: int,
        idle_timeout: float,
        alive: Callable[[], None],
        refused: Callable[[RpcError], None],
    ) -> None:
        self.versions = {"Admin": 3}
        self._socket = socket
        self._max_message_size = max_message_size
        self._alive = alive
        self._refused = refused
        self._ping_interval = min(idle_timeout / 3, _MAX_PING_INTERVAL)
        self._next_ping = math.inf
        self._frames_sent = 0.0
        self._ping_answered = True
        self._in_call = False
        self._last_id = 0
        self._message = bytearray()

    @property
    def calls(self) -> int:
        return self._last_id

    def close(self) -> None:
        self._socket.close()

    def negotiate(self, offered: Mapping[str, list[int]]) -> None:
        """Choose from the facades that a login listed, and start pinging."""
        for facade, known in KNOWN_VERSIONS.items():
            if versions := offered.get(facade):
                # A release newer than this one is more likely to answer our few calls than to have changed them.
                self.versions[facade] = max(set(versions).intersection(known), default=min(versions))
        self.versions.setdefault("Pinger", 1)
        self._next_ping = trio.current_time() + self._ping_interval

    async def call(
        self,
        facade: str,
        method: str,
        params: Mapping[str, Any] | None = None,
        drain: Callable[[bytearray], Awaitable[None]] | None = None,
    ) -> msgspec.Raw:
        """Answered pings don't count as contact here, so the idle deadline also ends a call that hangs.

        `drain` is shown a long reply now and then as it arrives, and may cut out of it what it has dealt with.
        """
        with self._explained():
            request_id = await self._request(facade, method, params)
            while True:
                while not await self._read_message(mind_pings=False, enough=max(PIECE_SIZE, 2 * len(self._message))):
                    if drain is not None:
                        await drain(self._message)
                if (reply := self._take_reply(method)).request_id == request_id:
                    self._alive()
                    return _response(method, reply)

    async def ask(self, facade: str, method: str, shape: type[T], params: Mapping[str, Any] | None = None) -> T:
        return decode_response(method, await self.call(facade, method, params), shape)

    async def idle(self) -> NoReturn:
        """Keep the connection open, and notice when it is not. Cancel it to make the next call."""
        with self._explained():
            self._frames_sent = -math.inf  # the next call will show what a frame can't
            while True:
                await self._read_message(mind_pings=True)
                self._take_reply("Ping")

    async def next_deltas(self, facade: str, watcher: str, deliver: Callable[[list[Item]], Awaitable[None]]) -> None:
        """Wait for the watcher's next batch, and `deliver` it in parts as it arrives. It is whole if this returns."""
        with self._explained():
            request_id = await self._request(facade, "Next", None, watcher)
            while True:
                last = await self._read_message(mind_pings=True, enough=_HEAD_SIZE)
                if head := REPLY_HEAD.match(self._message):
                    return await self._stream_deltas(head.end(), last, deliver)
                if not last:
                    await self._read_message(mind_pings=True)
                if (reply := self._take_reply("Next")).request_id == request_id:
                    return await _deliver_whole(_response("Next", reply), deliver)

    async def _stream_deltas(self, start: int, last: bool, deliver: Callable[[list[Item]], Awaitable[None]]) -> None:
        message, self._message = self._message, bytearray()
        head, piece = bytes(message[:start]), bytes(message[start:])
        del message
        splitter = ArraySplitter()
        while True:
            if items := splitter.feed(piece, last=last):
                await deliver(items)
            if last:
                break
            piece, last = await self._receive()
            self._alive()
        if splitter.tail is None:
            raise FeedError("Next: the reply is not valid JSON")
        # Only an envelope that closes properly proves that the array did not end early, at a stray bracket.
        self._message = bytearray(head + b"]") + splitter.tail
        _response("Next", self._take_reply("Next"))

    async def _request(self, facade: str, method: str, params: Mapping[str, Any] | None, watcher: str = "") -> int:
        if facade not in self.versions:
            raise RpcError(method, f"the controller has no {facade} facade", "not implemented")
        self._last_id += 1
        if self._next_ping < math.inf:
            self._next_ping = trio.current_time() + self._ping_interval
        request = {"request-id": self._last_id, "type": facade, "version": self.versions[facade], "request": method}
        request |= {"params": params or {}} | ({"id": watcher} if watcher else {})
        await self._socket.send(msgspec.json.encode(request))
        return self._last_id

    async def _read_message(self, *, mind_pings: bool, enough: float = math.inf) -> bool:
        """Gather a message, or `enough` bytes of it. Return whether it is whole."""
        self._in_call = not mind_pings
        while True:
            piece, last = await self._receive()
            self._message += piece
            if mind_pings or len(self._message) > _HEAD_SIZE:
                self._alive()
            if last or len(self._message) >= enough:
                return last

    async def _receive(self) -> tuple[bytes, bool]:
        while True:
            if trio.current_time() >= self._next_ping:
                await self._ping()
            with trio.move_on_at(self._next_ping):
                received = await self._socket.receive(self._max_message_size)
                self._ping_answered = True
                return received

    async def _ping(self) -> None:
        self._next_ping = trio.current_time() + self._ping_interval
        answered, self._ping_answered = self._ping_answered, False
        # A short idle_timeout asks that a hung controller be noticed soon, which takes a call.
        if answered and self._frames_sent < _FRAMES_BETWEEN_CALLS and self._ping_interval == _MAX_PING_INTERVAL:
            self._frames_sent += 1
            await self._socket.ping(self._note_pong)
        else:
            self._frames_sent = min(self._frames_sent, 0)
            await self._request("Pinger", "Ping", None)

    def _note_pong(self) -> None:
        self._ping_answered = True
        if not self._in_call:
            self._alive()

    def _take_reply(self, method: str) -> _Reply:
        message, self._message = self._message, bytearray()
        try:
            return _decode_reply(message)
        except (ValueError, RecursionError) as error:
            raise FeedError(f"{method}: the reply is not valid JSON: {error}") from None

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RpcError as error:
            self._refused(error)
            raise
        except MessageTooBigError:
            limit = f"the limit of {self._max_message_size:,} bytes"
            raise NeedsAttention(f"the controller sent a message over {limit}; raise max_message_size") from None
        except CONNECTION_ERRORS as error:
            raise FeedError(f"connection lost: {describe_failure(error)}") from None


def _response(method: str, reply: _Reply) -> msgspec.Raw:
    if reply.error:
        raise RpcError(method, reply.error, reply.error_code, reply.error_info.copy())
    return reply.response


async def _deliver_whole(response: msgspec.Raw, deliver: Callable[[list[Item]], Awaitable[None]]) -> None:
    """For a reply whose keys are in another order than Juju's own, as after a proxy."""
    deltas = memoryview(decode_response("Next", response, _Deltas).deltas)
    if (first := deltas[0]) == ord("n"):
        return
    if first != ord("["):
        raise FeedError("Next: the reply is not as expected: `deltas` is not an array")
    splitter = ArraySplitter()
    for start in range(1, len(deltas), PIECE_SIZE):
        await deliver(splitter.feed(deltas[start : start + PIECE_SIZE], last=start + PIECE_SIZE >= len(deltas)))


class _Facade(Wire):
    name: str
    versions: list[int] | None = None


class _UserInfo(Wire):
    controller_access: str = ""


class _Server(Wire):
    value: str = ""
    port: int = 0
    scope: str = ""


class _LoginResult(Wire):
    servers: list[list[_Server] | None] | None = None
    server_version: str = ""
    controller_tag: str = ""
    user_info: _UserInfo | None = None
    facades: list[_Facade] | None = None
    discharge_required: Any = None
    bakery_discharge_required: Any = None
    discharge_required_error: Any = None


class _Redirect(Wire):
    servers: list[list[_Server] | None] | None = None
    ca_cert: str = ""


@attrs.frozen
class Login(contextlib.AbstractContextManager["Login", None]):
    """A connection that is logged in. `with` closes it."""

    connection: Connection
    user: str
    server_version: str
    controller_uuid: str
    is_superuser: bool

    def __exit__(self, *exception: object) -> None:
        self.connection.close()


class Client:
    """What the feeds of one source share in order to connect."""

    def __init__(self, access: ControllerAccess, max_message_size: int, idle_timeout: float) -> None:
        self._access = access
        self._max_message_size = max_message_size
        self._idle_timeout = idle_timeout
        self._client_version = "3.6.0"
        self._server_version = ""

    def reload(self) -> None:
        """Read the files that say where the controller is again: its addresses or certificate may have changed."""
        try:
            self._access.reload()
        except ConfigError as error:
            raise NeedsAttention(str(error)) from None

    async def check_reachable(self) -> None:
        self.reload()
        socket, _ = await self._access.dialer.dial("/api")
        socket.close()

    def note_refusal(self, error: RpcError) -> None:
        """Some releases accept any login, then refuse the calls of a client with another major version."""
        if "incompatible client" in (error.code, error.text) and self._server_version:
            self._client_version = self._server_version

    async def log_in(
        self, alive: Callable[[], None], model_uuid: str | None = None, *, follow_redirects: bool = True
    ) -> Login:
        path = "/api" if model_uuid is None else f"/model/{model_uuid}/api"
        dialer = self._access.dialer
        for _ in range(_MAX_REDIRECTS + 1):
            socket, route = await dialer.dial(path)
            connection = Connection(socket, self._max_message_size, self._idle_timeout, alive, self.note_refusal)
            try:
                outcome = await self._log_in(connection, dialer, follow_redirects)
            except BaseException:
                # A node can accept connections and still be of no use, as during its upgrade.
                dialer.avoid(route)
                connection.close()
                raise
            if isinstance(outcome, Login):
                dialer.prefer(route)
                return outcome
            connection.close()
            dialer = outcome
        raise NeedsAttention(f"the login was redirected more than {_MAX_REDIRECTS} times")

    async def _log_in(self, connection: Connection, dialer: Dialer, follow_redirects: bool) -> Login | Dialer:
        user = self._access.user
        try:
            password = self._access.password()
        except ConfigError as error:
            raise NeedsAttention(str(error)) from None
        params = {"auth-tag": f"user-{user}", "credentials": password, "client-version": self._client_version}
        try:
            result = await connection.ask("Admin", "Login", _LoginResult, params)
        except RpcError as error:
            if error.code == "redirection required" and follow_redirects:
                return await _redirected(connection, error.info)
            if error.is_denial:
                raise RpcError(f"cannot log in as {user}", error.text, error.code) from None
            raise
        if result.discharge_required or result.bakery_discharge_required or result.discharge_required_error:
            raise NeedsAttention(
                f"cannot log in as {user}: the controller asks for a macaroon; "
                'use an account with a password, or set via = "cli"'
            )
        dialer.learn(_usable(result.servers))
        connection.negotiate({facade.name: facade.versions or [] for facade in result.facades or ()})
        self._server_version = result.server_version
        is_superuser = result.user_info is not None and result.user_info.controller_access == "superuser"
        uuid = result.controller_tag.removeprefix("controller-")
        return Login(connection, user, result.server_version, uuid, is_superuser)


def _usable(nodes: list[list[_Server] | None] | None) -> tuple[Endpoint, ...]:
    """Leaves out the addresses that mean something only on the controller's own machine or link."""
    servers = (server for node in nodes or () for server in node or ())
    return usable_endpoints(str(Endpoint(it.value, it.port)) for it in servers if it.scope not in _LOCAL_SCOPES)


async def _redirected(connection: Connection, info: msgspec.Raw) -> Dialer:
    target = decode_response("Login", info, _Redirect) if len(info) > len(b"null") else _Redirect()
    if not target.servers:
        target = await connection.ask("Admin", "RedirectInfo", _Redirect)
    if not (endpoints := _usable(target.servers)):
        raise FeedError("the login was redirected, but to no address")
    try:
        return Dialer(Place(endpoints, target.ca_cert or None))
    except ValueError as error:
        raise FeedError(f"the login was redirected with a bad CA certificate: {error}") from None


class RenewedLogin:
    """A login that is replaced before it has made 500 calls.

    With auditing on, a controller holds every read-only call in memory until its connection ends. A watcher's
    connection holds nothing, since all of its calls go straight to the log, so it is never renewed.
    """

    def __init__(self, client: Client, model_uuid: str | None, patience: float) -> None:
        """`patience` is how long a renewal may hold up the next call."""
        self.current: Login | None = None
        self._client = client
        self._model_uuid = model_uuid
        self._patience = patience
        # Each model has a number of its own, so that those that logged in together are renewed in turn.
        self._renew_at = self._usual = _FIRST_RENEWAL + zlib.crc32((model_uuid or "").encode()) % _SPREAD

    async def get(self, alive: Callable[[], None]) -> Login:
        """Call it before each few calls. While a renewal fails, the old login serves on for as long as it may."""
        old = self.current
        if old is None or old.connection.calls >= _LAST_CHANCE:
            return await self._replace(alive)
        if old.connection.calls >= self._renew_at:
            self._renew_at = old.connection.calls + _CALLS_BETWEEN_TRIES
            with contextlib.suppress(FeedError), trio.move_on_after(self._patience):
                return await self._replace(alive)
        return old

    def close(self) -> None:
        if self.current is not None:
            self.current.connection.close()
            self.current = None

    async def _replace(self, alive: Callable[[], None]) -> Login:
        login = await self._client.log_in(alive, self._model_uuid)
        self.close()
        self.current, self._renew_at = login, self._usual
        return login
