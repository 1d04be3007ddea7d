"""The HTTP client, sockets, TLS set-up and network errors that others share. Not part of the public API."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._socket import (
    NetworkError,
    Socket,
    TooLarge,
    causes,
    client_context,
    describe_failure,
    is_untrusted,
    read_ca_file,
)

if TYPE_CHECKING:
    from ._http import HTTPClient, Response, StreamedResponse, check_url, proxy_from_environment
else:  # a program that only watches Juju has no need of the HTTP client
    __getattr__ = load_on_use(
        __name__, _http=["HTTPClient", "Response", "StreamedResponse", "check_url", "proxy_from_environment"]
    )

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
    "read_ca_file",
]
