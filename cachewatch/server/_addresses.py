"""Addresses to listen on: parsing them, and opening their sockets."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import attrs
import trio

from cachewatch.cache import ConfigError

UNIX_PREFIX = "unix:"


@attrs.frozen
class TCPAddress:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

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
