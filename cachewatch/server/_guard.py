"""Who may call what."""

import functools
from collections.abc import Iterable

from ._addresses import Address, TCPAddress, is_loopback, parse_ip
from ._credentials import TokenFile
from ._messages import HTTPError, Request
from ._router import Access


class Guard:
    """Lets requests in at one address, or raises `HTTPError`."""

    def __init__(
        self,
        address: Address,
        tokens: TokenFile | None,
        write_tokens: TokenFile | None,
        allowed_hosts: Iterable[str],
        *,
        allow_anonymous: bool = False,
    ) -> None:
        self._address = address
        self._tokens = tokens
        self._trusts_strangers = address.is_local or allow_anonymous
        self._write_tokens = write_tokens or tokens
        self._allowed_hosts = {_host_name(host) for host in allowed_hosts}
        self._is_own_host = functools.lru_cache(maxsize=16)(self._judge_host)

    def admit(self, request: Request, access: Access) -> None:
        if self._tokens is None:
            self._check_host(request.header("host"))
            if access is not Access.WRITE:
                request.trusted = self._trusts_strangers  # else only the probes and metrics are here
                return
        scheme, _, token = request.header("authorization").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        if access is Access.WRITE:
            self._check_writer(token)
        request.trusted = bool(token) and (_accepts(self._tokens, token) or _accepts(self._write_tokens, token))
        if access is Access.READ and not request.trusted:
            raise _unauthorized(token)

    def _check_writer(self, token: str) -> None:
        if self._write_tokens is None:
            raise HTTPError(403, "forbidden", "writing needs a token, and this server has none (write_token_file)")
        if self._write_tokens.accepts(token):
            return
        if _accepts(self._tokens, token):
            raise HTTPError(403, "forbidden", "this token may only read")
        raise _unauthorized(token)

    def _check_host(self, host: str) -> None:
        """Stop a web page from reading the cache by pointing its own domain name at our address."""
        if not self._is_own_host(host):
            message = f"the Host header {host[:200]!r} is not one of this server's; add it to allowed_hosts"
            raise HTTPError(403, "foreign_host", message)

    def _judge_host(self, host: str) -> bool:
        # No browser reaches a Unix socket, and none leaves the header out.
        if not isinstance(self._address, TCPAddress) or not host:
            return True
        name = _host_name(host)
        if name in self._allowed_hosts or name == self._address.host.lower() or is_loopback(name):
            return True
        return not self._address.is_local and parse_ip(name) is not None


def _host_name(host: str) -> str:
    name, colon, port = host.rpartition(":")
    if not (colon and port.isdigit()) or parse_ip(host) is not None:
        name = host
    return name.strip("[]").removesuffix(".").lower()


def _accepts(tokens: TokenFile | None, token: str) -> bool:
    return tokens is not None and tokens.accepts(token)


def _unauthorized(token: str) -> HTTPError:
    message = "the token is not valid" if token else "send a token in the header 'Authorization: Bearer TOKEN'"
    return HTTPError(401, "unauthorized", message, [("WWW-Authenticate", 'Bearer realm="cachewatch"')])
