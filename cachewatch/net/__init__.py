"""The HTTP client, sockets, TLS set-up and network errors that others share. Not part of the public API."""

from typing import TYPE_CHECKING

from cachewatch.base import load_on_use

from ._proxy import (
    connect_tcp as connect_tcp,
    host_and_port as host_and_port,
    join_address as join_address,
    proxy_from_environment as proxy_from_environment,
)
from ._socket import (
    NetworkError as NetworkError,
    Socket as Socket,
    TooLarge as TooLarge,
    causes as causes,
    certificates_in as certificates_in,
    client_context as client_context,
    describe_failure as describe_failure,
    is_untrusted as is_untrusted,
    read_ca_file as read_ca_file,
)

if TYPE_CHECKING:
    from ._http import (
        HTTP_TOKEN as HTTP_TOKEN,
        HTTPClient as HTTPClient,
        Response as Response,
        StreamedResponse as StreamedResponse,
        check_url as check_url,
    )
else:  # a program that only watches Juju has no need of the HTTP client
    __getattr__ = load_on_use(__name__, _http=["HTTP_TOKEN", "HTTPClient", "Response", "StreamedResponse", "check_url"])
