"""The server's settings, its addresses and its credentials, whose files are read again when they change."""

import contextlib
import copy
import errno
import hashlib
import hmac
import ipaddress
import logging
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path
from typing import Annotated, Self, TypedDict, Unpack

import attrs
import trio

from cachewatch.base import ConfigError, Count, PathLike, Rule, Size, check_size, checked, read_tokens
from cachewatch.net import join_address
from cachewatch.pipeline import Source, signature_of
from cachewatch.reading import LOG_SIZE

log = logging.getLogger("cachewatch.server")

UNIX_PREFIX = "unix:"
OUTSIDE_RBAC = "those whom the cluster's RBAC refuses could read all of the source at /v1/"


@attrs.frozen
class TCPAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return join_address(self.host, self.port)

    @property
    def is_local(self) -> bool:
        return is_loopback(self.host)


@attrs.frozen
class UnixAddress:
    path: Path

    def __str__(self) -> str:
        return f"{UNIX_PREFIX}{self.path}"

    @property
    def is_local(self) -> bool:
        return True


Address = TCPAddress | UnixAddress


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    """Judge by the text alone: any name but `localhost` could resolve to anything."""
    ip = parse_ip(host)
    return host.lower() == "localhost" if ip is None else ip.is_loopback


def parse_address(text: str, setting: str) -> Address:
    if text.startswith(UNIX_PREFIX) and text != UNIX_PREFIX and "\0" not in text:
        return UnixAddress(Path(text.removeprefix(UNIX_PREFIX)))
    host, _, port = text.rpartition(":")
    if host.startswith("[") and host.endswith("]"):
        host = host[1:-1]
        host_is_valid = parse_ip(host) is not None
    else:
        host_is_valid = all(0 < len(label) < 64 and label.replace("-", "").isalnum() for label in host.split("."))
    if not (host_is_valid and text.isascii() and port.isdigit() and len(port) <= 5 and int(port) <= 65535):
        forms = "HOST:PORT (such as 127.0.0.1:9470 or [::1]:9470) or unix:PATH"
        raise ConfigError(setting, f"expected {forms}, got {text!r}")
    return TCPAddress(host, int(port))


@contextlib.asynccontextmanager
async def listen(address: Address, setting: str) -> AsyncIterator[tuple[Address, list[trio.SocketListener]]]:
    """Open the address. Yields it with the port that was really taken, and its listeners."""
    with contextlib.ExitStack() as cleanup:
        try:
            if isinstance(address, UnixAddress):
                listeners = [_listen_unix(address.path, cleanup)]
            else:
                listeners = await trio.open_tcp_listeners(address.port, host=address.host)
                for listener in listeners:
                    cleanup.callback(listener.socket.close)
                host, port = listeners[0].socket.getsockname()[:2]
                # With port 0, each address of a name gets a port of its own.
                address = TCPAddress(host if len(listeners) > 1 and address.port == 0 else address.host, port)
        except OSError as error:
            reason = "another program is using it" if error.errno == errno.EADDRINUSE else error.strerror or error
            raise ConfigError(setting, f"cannot listen on {address}: {reason}") from error
        yield address, listeners


def _listen_unix(path: Path, cleanup: contextlib.ExitStack) -> trio.SocketListener:
    _remove_dead_socket(path)
    sock = cleanup.enter_context(socket.socket(socket.AF_UNIX))
    sock.bind(os.fspath(path))
    cleanup.callback(path.unlink, missing_ok=True)
    path.chmod(0o660)  # Nobody can connect before listen().
    sock.listen(socket.SOMAXCONN)
    listener = trio.SocketListener(trio.socket.from_stdlib_socket(sock))
    cleanup.callback(listener.socket.close)
    return listener


def _remove_dead_socket(path: Path) -> None:
    """Clear away what a killed daemon left, but never a file or a socket that is still served."""
    if path.is_socket():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:
                path.unlink()
    elif path.exists():
        raise FileExistsError(errno.EEXIST, "that path exists and is not a socket")


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()


class TokenFile:
    def __init__(self, path: Path, setting: str) -> None:
        self._path = path
        self._setting = setting
        self._problem = ""
        self._read()

    def accepts(self, token: str) -> bool:
        self._refresh()
        # Digests have one length and all are compared, so the time taken tells nothing about the tokens.
        offered = _digest(token)
        return sum(hmac.compare_digest(offered, known) for known in self._digests) > 0

    def _read(self) -> None:
        self._version = signature_of(self._path)
        self._read_at = time.monotonic()
        self._digests = [_digest(token) for token in read_tokens(self._path, self._setting)]

    def _refresh(self) -> None:
        # File times are coarse, so an unchanged version is believed for a second only.
        if signature_of(self._path) == self._version and time.monotonic() - self._read_at < 1:
            return
        try:
            self._read()
            self._problem = ""
        except ConfigError as error:
            self._digests = []  # Emptying or removing the file revokes its tokens.
            if str(error) != self._problem:
                self._problem = str(error)
                log.error("%s; its tokens are refused until that is fixed", error)


class Certificate:
    def __init__(self, cert_file: Path, key_file: Path | None) -> None:
        self._cert_file = cert_file
        self._key_file = key_file or cert_file
        self._version = self._current_version()
        self._context = self._load()

    def context(self) -> ssl.SSLContext:
        """The TLS context for a new connection. A renewal that does not load leaves the old one in use."""
        if (version := self._current_version()) != self._version:
            self._version = version
            try:
                self._context = self._load()
                log.info("loaded the new certificate in %s", self._cert_file)
            except ConfigError as error:
                log.warning("%s; still serving the previous certificate", error)
        return self._context

    def _current_version(self) -> object:
        return signature_of(self._cert_file), signature_of(self._key_file)

    def _load(self) -> ssl.SSLContext:
        def refuse_to_prompt() -> str:
            raise ConfigError("tls_key_file", f"the key in {self._key_file} has a passphrase; give one without")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        files = f"the certificate {self._cert_file} with the key {self._key_file}"
        try:
            context.load_cert_chain(self._cert_file, self._key_file, refuse_to_prompt)
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            reason = "they do not belong together" if mismatch else "expected a certificate and a key in PEM form"
            raise ConfigError("tls_cert_file", f"cannot load {files}: {reason}") from error
        except OSError as error:
            raise ConfigError("tls_cert_file", f"cannot load {files}: {error.strerror}") from error
        return context


DEFAULT_LISTEN = "127.0.0.1:9470"


def _with_whole_path(address: str, whole: Callable[[str], object]) -> str:
    path = address.removeprefix(UNIX_PREFIX)
    return f"{UNIX_PREFIX}{whole(path)}" if path and path != address else address


_Address = Annotated[str, Rule('an address in quotes, such as "127.0.0.1:9470"', from_file=_with_whole_path)]


def _consent(value: object) -> object:
    """Text that is no clear yes is left to be refused: "false" must not open the server."""
    is_doubtful = isinstance(value, str) and value.lower() not in ("", "1", "true", "yes", "on")
    return value if is_doubtful else bool(value)


_Consent = Annotated[bool, Rule(from_python=_consent)]


class ServerOptions(TypedDict, total=False):
    """The keyword arguments of `open_server`, which are also keys of the config file.

    Args:
        listen: The address of all routes: `HOST:PORT`, `[::1]:PORT` or `unix:PATH`. Port 0 takes a free one.
        probe_listen: A second address, with only `/livez`, `/readyz` and `/metrics`, and a connection limit of its own.
        token_file: Bearer tokens, one per line; lines that start with `#` are skipped. Reading then needs one.
        write_token_file: The tokens that may write; by default those of `token_file`. With neither file, a daemon that
            has writing routes makes `token` in `state_dir`, or else in `~/.local/state/cachewatch`.
        tls_cert_file: A PEM certificate chain. It turns on TLS 1.2 and later at the TCP addresses.
        tls_key_file: Its PEM key, without a passphrase, unless the key is in `tls_cert_file`.
        allow_anonymous: Serve an address other than loopback without a token.
        anonymous_metrics: `/metrics` needs no token, although it holds names. This also allows a `probe_listen` other
            than loopback, where `/readyz?verbose` then gives no names.
        allowed_hosts: More names to accept in the `Host` header when there is no token.
        max_connections: How many connections are answered at once, per address. Probes don't count.
        change_log_size: The memory that the log of changes may keep alive for the readers of streams.
    """

    listen: _Address | None
    probe_listen: _Address | None
    token_file: PathLike | None
    write_token_file: PathLike | None
    tls_cert_file: PathLike | None
    tls_key_file: PathLike | None
    allow_anonymous: _Consent
    anonymous_metrics: _Consent
    allowed_hosts: str | Iterable[str]
    max_connections: Count
    change_log_size: Size


def _path(value: PathLike | None) -> Path | None:
    return None if value is None else Path(value)


class Settings:
    """Where and to whom the server answers. Raises `ConfigError` if that is not valid or not safe."""

    @checked
    def __init__(self, **options: Unpack[ServerOptions]) -> None:
        self.listen = options.get("listen", DEFAULT_LISTEN)
        self.probe_listen = options.get("probe_listen")
        self.token_file = _path(options.get("token_file"))
        self.write_token_file = _path(options.get("write_token_file"))
        self.tls_cert_file = _path(options.get("tls_cert_file"))
        self.tls_key_file = _path(options.get("tls_key_file"))
        self.allow_anonymous = bool(options.get("allow_anonymous"))
        self.anonymous_metrics = bool(options.get("anonymous_metrics"))
        hosts = options.get("allowed_hosts", ())
        self.allowed_hosts = (hosts,) if isinstance(hosts, str) else tuple(hosts)
        self.max_connections = options.get("max_connections", 1000)
        self.change_log_size = check_size(options.get("change_log_size", LOG_SIZE))
        self._check_together()

    def with_write_token(self, path: Path | None) -> Self:
        changed = copy.copy(self)
        changed.write_token_file = path
        return changed

    def check_source(self, source: object) -> None:
        if not getattr(source, "delegate", False):
            return
        address = addresses(self).get("listen")
        if not (self.tls_cert_file and isinstance(address, TCPAddress)):
            raise ConfigError(
                "delegate", "callers send their cluster tokens, so it needs tls_cert_file, and HOST:PORT to listen on"
            )
        if not (self.token_file or address.is_local):
            raise ConfigError("delegate", f"{OUTSIDE_RBAC}, so on {address} it needs token_file, not allow_anonymous")

    def warn_of_source(self, source: Source) -> None:
        if getattr(source, "delegate", False) and not self.token_file:
            log.warning("%s delegates, but on this host %s; set token_file", source.name, OUTSIDE_RBAC)

    def _check_together(self) -> None:
        if self.tls_key_file and not self.tls_cert_file:
            raise ConfigError("tls_key_file", "it needs tls_cert_file too")
        if self.allow_anonymous and self.token_file:
            raise ConfigError("allow_anonymous", "it contradicts token_file; leave one of them out")
        for setting, address in addresses(self).items():
            # The probe address has nothing to hide but the metrics.
            consent = "anonymous_metrics" if setting == "probe_listen" else "allow_anonymous"
            self.check_exposure(address, setting, consent)

    def check_exposure(self, address: Address, setting: str, consent: str = "allow_anonymous") -> None:
        if not (address.is_local or self.token_file or self.allow_anonymous or getattr(self, consent)):
            raise ConfigError(
                setting,
                f"{address} is not a loopback address, so anyone who reaches it could read it; "
                f"set token_file, or {consent} if that is what you want",
            )


def juju_address(text: str, setting: str, settings: Settings) -> TCPAddress:
    """The address of a read-only controller, if it is valid and safe."""
    address = None
    with contextlib.suppress(ConfigError):
        address = parse_address(text, setting)
    if not isinstance(address, TCPAddress):
        raise ConfigError(setting, f"expected HOST:PORT, such as 127.0.0.1:17070, got {text!r:.80}")
    settings.check_exposure(address, setting)
    return address


def addresses(settings: Settings) -> dict[str, Address]:
    """The addresses to listen on, by the name of their setting."""
    texts = {"listen": settings.listen, "probe_listen": settings.probe_listen}
    return {setting: parse_address(text, setting) for setting, text in texts.items() if text is not None}


class Credentials:
    """The files that the settings name, loaded. Raises `ConfigError`."""

    def __init__(self, settings: Settings) -> None:
        readers, writers, cert_file = settings.token_file, settings.write_token_file, settings.tls_cert_file
        self.tokens = TokenFile(readers, "token_file") if readers else None
        self.write_tokens = TokenFile(writers, "write_token_file") if writers else None
        self.certificate = Certificate(cert_file, settings.tls_key_file) if cert_file else None
