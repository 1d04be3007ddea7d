"""Readable causes. Network libraries wrap the error that matters in others that say little or nothing."""

import os
import socket
import ssl
from collections.abc import Iterator


class NetworkError(OSError):
    """A request got no whole answer. `untrusted` says that the server's certificate was refused."""

    def __init__(self, message: str, *, untrusted: bool = False) -> None:
        super().__init__(message)
        self.untrusted = untrusted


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
