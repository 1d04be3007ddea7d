"""The HTTP client, sockets, TLS set-up and network errors that others share. Not part of the public API."""

from typing import TYPE_CHECKING

from ._errors import NetworkError, TooLarge, causes, describe_failure, is_untrusted
from ._socket import Socket
from ._tls import client_context

if TYPE_CHECKING:
    from ._http import HTTPClient, Response, StreamedResponse, check_url, proxy_from_environment
else:

    def __getattr__(name: str) -> object:
        """Load the HTTP client on first use: a program that only watches Juju has no need of it."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _http

        return getattr(_http, name)


__all__ = [
    "HTTPClient",
    "NetworkError",
    "Response",
    "Socket",
    "StreamedResponse",
    "TooLarge",
    "causes",
    "check_url",
    "client_context",
    "describe_failure",
    "is_untrusted",
    "proxy_from_environment",
]
