"""Logging in to a controller or to one of its models, redirects included."""

from collections.abc import Callable
from typing import Any

import attrs
import msgspec

from cachewatch.base import ConfigError, FeedError, NeedsAttention

from ._access import Access, Dialer
from ._rpc import Connection, RpcError, decode_response
from ._wire import Wire

_MAX_REDIRECTS = 3


class _Facade(Wire):
    name: str
    versions: list[int] | None = None


class _UserInfo(Wire):
    controller_access: str = ""


class _LoginResult(Wire):
    server_version: str = ""
    controller_tag: str = ""
    user_info: _UserInfo | None = None
    facades: list[_Facade] | None = None
    discharge_required: Any = None
    bakery_discharge_required: Any = None
    discharge_required_error: Any = None


class _Server(Wire):
    value: str
    port: int


class _Redirect(Wire):
    servers: list[list[_Server]] | None = None
    ca_cert: str = ""


@attrs.frozen
class Session:
    """A connection that is logged in. `with` closes it."""

    connection: Connection
    user: str
    server_version: str
    controller_uuid: str
    is_superuser: bool

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *exception: object) -> None:
        self.connection.close()


class Client:
    """What the feeds of one source share in order to connect."""

    def __init__(self, access: Access, max_message_size: int, idle_timeout: float) -> None:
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

    def note_refusal(self, error: RpcError) -> None:
        """Some releases accept any login, then refuse the calls of a client with another major version."""
        if "incompatible client" in (error.code, error.text) and self._server_version:
            self._client_version = self._server_version

    async def log_in(self, alive: Callable[[], None], model_uuid: str | None = None) -> Session:
        path = "/api" if model_uuid is None else f"/model/{model_uuid}/api"
        dialer = self._access.dialer
        for _ in range(_MAX_REDIRECTS + 1):
            socket, endpoint = await dialer.dial(path)
            connection = Connection(socket, self._max_message_size, self._idle_timeout, alive, self.note_refusal)
            try:
                outcome = await self._log_in(connection)
            except BaseException:
                # A node can accept connections and still be of no use, as during its upgrade.
                dialer.avoid(endpoint)
                connection.close()
                raise
            if isinstance(outcome, Session):
                dialer.prefer(endpoint)
                return outcome
            connection.close()
            dialer = outcome
        raise NeedsAttention(f"the login was redirected more than {_MAX_REDIRECTS} times")

    async def _log_in(self, connection: Connection) -> Session | Dialer:
        user = self._access.user
        try:
            password = self._access.password()
        except ConfigError as error:
            raise NeedsAttention(str(error)) from None
        params = {"auth-tag": f"user-{user}", "credentials": password, "client-version": self._client_version}
        try:
            result = await connection.ask("Admin", "Login", _LoginResult, params)
        except RpcError as error:
            if error.code == "redirection required":
                return await _redirected(connection, error.info)
            if error.is_denial:
                raise RpcError(f"cannot log in as {user}", error.text, error.code) from None
            raise
        if result.discharge_required or result.bakery_discharge_required or result.discharge_required_error:
            raise NeedsAttention(
                f"cannot log in as {user}: the controller asks for a macaroon; "
                'use an account with a password, or set via = "cli"'
            )
        connection.negotiate({facade.name: facade.versions or [] for facade in result.facades or ()})
        self._server_version = result.server_version
        return Session(
            connection,
            user,
            result.server_version,
            result.controller_tag.removeprefix("controller-"),
            result.user_info is not None and result.user_info.controller_access == "superuser",
        )


async def _redirected(connection: Connection, info: msgspec.Raw) -> Dialer:
    target = decode_response("Login", info, _Redirect) if len(info) > len(b"null") else _Redirect()
    if not target.servers:
        target = await connection.ask("Admin", "RedirectInfo", _Redirect)
    endpoints = [(server.value, server.port) for node in target.servers or () for server in node]
    if not endpoints:
        raise FeedError("the login was redirected, but to no address")
    try:
        return Dialer(endpoints, target.ca_cert or None)
    except ValueError as error:
        raise FeedError(f"the login was redirected with a bad CA certificate: {error}") from None
