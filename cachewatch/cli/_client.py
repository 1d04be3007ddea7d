"""The command line's side of a daemon's HTTP API, and the flags that say which daemon to ask."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

import click
import msgspec
import trio

from cachewatch import daemon, net
from cachewatch.base import BadQuery, ConfigError, NotReady, read_tokens

from ._errors import CommandError, ExitCode
from ._flags import PATH, flag_group

DEFAULT_SERVER = "http://127.0.0.1:9470"

_START_TIME = 5
_GREETING_TIMEOUT = 5
_REQUEST_TIMEOUT = 120  # a filter may have to go through a whole fleet
_MAX_ANSWER_SIZE = 2**30
_EXIT_CODES = {400: ExitCode.BAD_USAGE, **dict.fromkeys((401, 403, 502, 503, 504), ExitCode.UNREACHABLE)}


class ServerFlags(NamedTuple):
    """As given on the command line. `DaemonClient` fills in the rest from the environment."""

    server: str | None = None
    token_file: str | None = None
    ca_cert_file: str | None = None
    state_dir: str | None = None


_SERVER_FLAGS = {
    "server": click.option(
        "--server",
        metavar="URL",
        help="The daemon to ask; also unix:PATH.  [env: CACHEWATCH_SERVER; default: 127.0.0.1:9470]",
    ),
    "token_file": click.option(
        "--token-file", type=PATH, help="A file with its token.  [env: CACHEWATCH_TOKEN_FILE, or CACHEWATCH_TOKEN]"
    ),
    "ca_cert_file": click.option(
        "--ca-cert-file", type=PATH, help="The CA that signed its certificate.  [env: CACHEWATCH_CA_CERT_FILE]"
    ),
}
_STATE_DIR_FLAG = click.option(
    "--state-dir",
    type=PATH,
    metavar="DIR",
    envvar="CACHEWATCH_STATE_DIR",
    show_envvar=True,
    help="The daemon's state directory, to find its token in; by default ~/.local/state/cachewatch.",
)
server_flags = flag_group("server", ServerFlags, **_SERVER_FLAGS)
#: For `open_control_client`.
control_flags = flag_group("server", ServerFlags, state_dir=_STATE_DIR_FLAG, **_SERVER_FLAGS)


class NoAnswer(CommandError):
    """The daemon gave no answer. `absent` says that nothing listens at its address."""

    def __init__(self, message: str, *, absent: bool) -> None:
        super().__init__(message, ExitCode.UNREACHABLE)
        self.absent = absent


class Refused(CommandError):
    """The daemon answered with an error. `code` is empty if the answer was not one of its own.

    What its cache refused is raised as a cache here would raise it: as `BadQuery` or `NotReady`.
    """

    def __init__(self, message: str, status: int, code: str) -> None:
        super().__init__(message, _EXIT_CODES.get(status, ExitCode.FAILED) if code else ExitCode.UNREACHABLE)
        self.status = status
        self.code = code


class DaemonClient:
    """Use it with `async with`. Making one checks the settings and contacts nothing."""

    def __init__(self, flags: ServerFlags) -> None:
        origin, server = _setting(flags.server, "server")
        #: Whether the user named the daemon, rather than leaving it to the default.
        self.named = server is not None
        server = DEFAULT_SERVER if server is None else server
        if (port := server.removeprefix(":")).isdecimal():  # the resolver would take the number for an IPv4 address
            raise ConfigError(origin, f"expected HOST:PORT, such as 127.0.0.1:{port}")
        self.url = server if "://" in server or server.startswith("unix:") else f"http://{server}"
        self.token = _read_token(flags.token_file)
        ca_origin, self.ca_cert_file = _setting(flags.ca_cert_file, "ca_cert_file")
        tls = None if self.ca_cert_file is None else net.read_ca_file(Path(self.ca_cert_file), ca_origin)
        try:
            if not self.url.startswith("unix:") and net.check_url(self.url).userinfo:
                raise ValueError("expected no user or password in it; use --token-file")
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
            self._http = net.HTTPClient(self.url, tls=tls, headers=headers)
        except ValueError as error:
            raise ConfigError(origin, str(error)) from error

    async def greet(self) -> None:
        """Find out soon whether anything answers there."""
        await self._exchange("GET", "/livez", _GREETING_TIMEOUT)

    async def await_start(self) -> None:
        """Greet a daemon that the line before may have only just started."""
        deadline = trio.current_time() + _START_TIME
        while True:
            try:
                return await self.greet()
            except NoAnswer as error:
                if not error.absent or trio.current_time() >= deadline:
                    raise
            await trio.sleep(0.1)

    async def get(self, path: str, /, **parameters: str | int | Sequence[str] | None) -> Any:
        """The decoded answer. Quote whatever users put into `path`."""
        return await self.request("GET", path, params=parameters)

    async def request(self, method: str, path: str, *, timeout: float = _REQUEST_TIMEOUT, **options: Any) -> Any:
        """As `get`, for any method. `options` are `params`, `json` and `headers`; an empty answer gives None."""
        response = await self._exchange(method, path, timeout, **options)
        if response.status >= 300:
            raise self._refusal(response)
        try:
            return msgspec.json.decode(response.body) if response.body else None
        except (ValueError, RecursionError):
            raise self.not_a_daemon(response.status) from None

    async def check(self, path: str, /, **parameters: str | int | Sequence[str] | None) -> None:
        """Raise what `get` would, without reading the answer, which may be an endless stream."""
        with self._reaching():
            async with self._http.stream("GET", path, params=parameters) as response:
                if response.status >= 300:
                    body = b""
                    with trio.move_on_after(_GREETING_TIMEOUT):
                        body = await response.read()
                    raise self._refusal(net.Response(response.status, response.headers, body))

    async def download(self, path: str, /, **parameters: str | int | Sequence[str] | None) -> bytes:
        """As `get`, for an answer that is not one JSON document."""
        response = await self._exchange("GET", path, _REQUEST_TIMEOUT, params=parameters)
        if response.status >= 300:
            raise self._refusal(response)
        return response.body

    @contextlib.contextmanager
    def needing_history(self) -> Iterator[None]:
        """Explains how a daemon from before history refuses a question about the past."""
        try:
            yield
        except BadQuery as error:
            if error.problem.startswith("unknown parameter"):
                raise self.too_old_for_history() from None
            raise
        except Refused as error:
            if error.code == "not_found":
                raise self.too_old_for_history() from None
            raise

    def not_a_daemon(self, status: int) -> Refused:
        return Refused(f"{self.url} does not answer as a cachewatch daemon does", status, "")

    def too_old_for_history(self) -> CommandError:
        return CommandError(f"{self.url} is of a release that keeps no history; upgrade it, and turn history on")

    async def challenge(self, path: str) -> str:
        """The `WWW-Authenticate` that a request without a token gets; empty if it needs none."""
        response = await self._exchange("GET", path, _GREETING_TIMEOUT, headers={"Authorization": ""})
        return response.headers.get("www-authenticate", "")

    async def _exchange(self, method: str, path: str, timeout: float, **options: Any) -> net.Response:
        with self._reaching():
            return await self._http.request(method, path, timeout=timeout, max_size=_MAX_ANSWER_SIZE, **options)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except net.NetworkError as error:
            absent = any(isinstance(cause, ConnectionRefusedError) for cause in net.causes(error))
            hint = "; give its CA with --ca-cert-file" if error.untrusted and not self.ca_cert_file else ""
            raise NoAnswer(f"the daemon is unreachable: {error}{hint}", absent=absent) from error

    def _refusal(self, response: net.Response) -> Exception:
        try:
            answer = msgspec.json.decode(response.body)
            error = answer if "reason" in answer and answer["kind"] == "Status" else answer["error"]  # under /k8s/
            code, message = str(error["code"]), str(error["message"])
        except (ValueError, LookupError, TypeError, RecursionError):
            message = f"{self.url} answered {response.status}, and not as a cachewatch daemon does"
            return Refused(message, response.status, "")
        if code == "not_found" and message.startswith("no route "):
            message = f"{self.url} has {message.partition(';')[0]}; it may be of an older release"
        if code == "bad_query" and "parameter" in error:
            return BadQuery(str(error["parameter"]), str(error.get("problem")))
        if code == "bad_query" and ": unknown parameter" in message:  # older daemons name it only there
            return BadQuery(message.partition(": ")[0], f"unknown parameter: {self.url} is of an older release")
        if code == "not_ready":
            not_ready = NotReady(message)
            not_ready.feeds = error.get("feeds", ())
            return not_ready
        if response.status == 401:
            problem = "refused the token" if self.token else "needs a token"
            message = f"{self.url} {problem}; give one with --token-file or CACHEWATCH_TOKEN"
        return Refused(message, response.status, code)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._http.aclose()


@contextlib.asynccontextmanager
async def open_control_client(flags: ServerFlags, *, writes: bool = False) -> AsyncIterator[DaemonClient]:
    """For the commands about jobs and pools, which not every daemon has."""
    async with DaemonClient(_with_own_token(flags) if writes else flags) as client:
        try:
            await client.greet()
            yield client
        except NotReady as error:
            raise CommandError(str(error), ExitCode.UNREACHABLE) from None
        except Refused as error:
            if error.status == 404 and not await _has_jobs(client):
                raise CommandError("this daemon has no jobs: its config has no [actions], [pools] or plugins") from None
            if error.status == 401:
                raise CommandError(f"{error}, or name its --state-dir", error.exit_code) from None
            raise


async def _has_jobs(client: DaemonClient) -> bool:
    try:
        with contextlib.suppress(NotReady):
            await client.get("/v1/jobs", limit=1)
    except Refused as error:
        return error.status != 404
    return True


def _with_own_token(flags: ServerFlags) -> ServerFlags:
    """Without a token from the user, take the one that the daemon made. Unasked, it never leaves this machine."""
    client = DaemonClient(flags)
    if client.token is not None:
        return flags
    if flags.state_dir is not None:
        return flags._replace(token_file=str(Path(flags.state_dir).expanduser() / daemon.TOKEN_FILE_NAME))
    from cachewatch.server import is_loopback  # it loads the engine

    path = daemon.default_state_dir() / daemon.TOKEN_FILE_NAME
    is_local = client.url.startswith("unix:") or is_loopback(urlsplit(client.url).hostname or "")
    return flags._replace(token_file=str(path)) if is_local and os.access(path, os.R_OK) else flags


def _setting(given: str | None, name: str) -> tuple[str, str | None]:
    """The flag or variable that decides a setting, and its value."""
    if given is not None:
        return "--" + name.replace("_", "-"), given
    variable = f"CACHEWATCH_{name.upper()}"
    return variable, os.environ.get(variable) or None


def _read_token(given_file: str | None) -> str | None:
    origin, file = _setting(given_file, "token_file")
    if file is not None:
        return read_tokens(Path(file), origin)[0]
    token = os.environ.get("CACHEWATCH_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("CACHEWATCH_TOKEN", "expected one token, in ASCII")
    return token or None
