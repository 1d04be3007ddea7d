"""A non-blocking socket for the HTTP client and the server, TLS set-up for clients, and why a connection failed.

Trio's own streams go round the scheduler for every write, and several times for each TLS record, which costs more than
decoding the event or answering the request in it. This one waits only when the socket makes it.
"""

import contextlib
import os
import re
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import trio

from cachewatch.base import ConfigError, read_small_file

T = TypeVar("T")


def client_context(ca_cert: str | None = None) -> ssl.SSLContext:
    """Return a context that trusts only the PEM text `ca_cert`, or the system's roots without it.

    Raises `ValueError` if `ca_cert` holds no certificate.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if ca_cert is None:
        context.load_default_certs()
        return context
    # Python 3.13's default context adds VERIFY_X509_STRICT, which refuses the CAs that Juju and older clusters
    # generate (no key identifiers). Chain, dates and host name are checked all the same.
    context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT
    # Editors add a byte order mark, and bundles carry comments in any language. As in Go, a broken block is skipped.
    for block in re.split("(?=-----BEGIN )", ca_cert.encode("ascii", "ignore").decode()):
        with contextlib.suppress(ssl.SSLError, ValueError):
            context.load_verify_locations(cadata=block)
    if not context.cert_store_stats()["x509"]:
        raise ValueError("expected a certificate in PEM form (-----BEGIN CERTIFICATE-----)")
    return context


def certificates_in(pem: str) -> str:
    """A self-signed certificate may share its file with its key, which must not be handed out."""
    blocks = re.findall(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", pem, re.DOTALL)
    return "".join(f"{block}\n" for block in blocks)


def read_ca_file(path: Path, setting: str = "ca_cert_file") -> ssl.SSLContext:
    """A client's TLS context that trusts only the certificates in a file."""
    pem = read_small_file(path, setting)
    try:
        return client_context(pem)
    except ValueError as error:
        raise ConfigError(setting, f"cannot use {path}: {error}") from error


class Socket:
    """Its calls raise `OSError`, and are checkpoints only if they wait. `raw` is for calls that must not wait."""

    def __init__(self, stream: trio.SocketStream) -> None:
        """Take the stream's socket over."""
        self.raw = socket.socket(fileno=stream.socket.detach())
        self.raw.setblocking(False)

    def secure(self, context: ssl.SSLContext, **options: Any) -> ssl.SSLSocket:
        """Speak TLS from here on. The first read shakes hands, unless the caller has."""
        with self.raw as plain:
            self.raw = secured = context.wrap_socket(plain, do_handshake_on_connect=False, **options)
        return secured

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Shake hands as a client, or close."""
        try:
            await self.when_ready(self.secure(context, server_hostname=server_name).do_handshake)
        except BaseException:
            self.close()
            raise

    def is_silent(self) -> bool:
        """On an idle connection, anything but silence means that the server has left."""
        try:
            self.raw.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError | ssl.SSLWantReadError)
        return False

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[await self.when_ready(self.raw.send, rest, writes=True) :]

    async def when_ready(self, operation: Callable[..., T], *arguments: Any, writes: bool = False) -> T:
        """Call a method of `raw` until it no longer would block. Under TLS, a read may need to write."""
        while True:
            try:
                return operation(*arguments)
            except BlockingIOError:
                must_write = writes
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as wish:
                must_write = isinstance(wish, ssl.SSLWantWriteError)
            await self.wait(trio.lowlevel.wait_writable if must_write else trio.lowlevel.wait_readable)

    async def wait(self, until: Callable[[socket.socket], Awaitable[None]]) -> None:
        if self.raw.fileno() < 0:
            raise ConnectionAbortedError("the connection was closed")
        await until(self.raw)

    def close(self) -> None:
        """Close without TLS's goodbye."""
        if self.raw.fileno() >= 0:
            trio.lowlevel.notify_closing(self.raw)
            self.raw.close()


class NetworkError(OSError):
    """A request got no whole answer."""

    #: We refused the server's certificate.
    untrusted = False
    #: The server refused our certificate, or wanted one.
    rejected = False


class TooLarge(NetworkError):
    """An answer is over the caller's limit."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and everything behind it, outermost first, looking into exception groups."""
    seen: set[int] = set()
    pending = [error]
    while pending:
        error = pending.pop()
        if id(error) in seen:
            continue
        seen.add(id(error))
        yield error
        if behind := error.__cause__ or error.__context__:
            pending.append(behind)
        if isinstance(error, BaseExceptionGroup):
            pending.extend(reversed(error.exceptions))


def is_untrusted(error: BaseException) -> bool:
    """Tell whether the server's certificate was refused, which no retry will cure."""
    return any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes(error))


def network_error(error: BaseException, peer: str) -> NetworkError:
    found = NetworkError(f"{peer}: {describe_failure(error)}")
    alerts = (getattr(cause, "reason", None) or "" for cause in causes(error) if isinstance(cause, ssl.SSLError))
    found.untrusted = is_untrusted(error)
    found.rejected = not found.untrusted and any("CERTIFICATE" in alert for alert in alerts)
    return found


def describe_failure(error: BaseException) -> str:
    """Say in one line why a connection failed."""
    chain = list(causes(error))
    for cause in chain:
        match cause:
            case ssl.SSLWantReadError() | ssl.SSLWantWriteError():
                continue  # How non-blocking TLS asks for I/O; never the reason.
            case ssl.SSLCertVerificationError():
                return f"TLS certificate verification failed: {getattr(cause, 'verify_message', cause)}"
            case ssl.SSLError():
                reason = getattr(cause, "reason", None)
                return f"TLS failed: {reason.lower().replace('_', ' ') if reason else cause}"
            case socket.gaierror():
                return f"cannot resolve the host name: {cause.strerror}"
            case OSError(errno=int(number)):
                return os.strerror(number).lower()
    texts = (str(cause) for cause in chain if not isinstance(cause, BaseExceptionGroup | ssl.SSLError))
    return " ".join(next(filter(None, texts), type(error).__name__).split())
