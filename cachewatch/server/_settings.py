"""The server's settings. The config file has the same keys."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

import attrs

from cachewatch.cache import ConfigError

from ._addresses import Address, parse_address
from ._credentials import Certificate, TokenFile

DEFAULT_LISTEN = "127.0.0.1:9470"


class ServerOptions(TypedDict, total=False):
    """`Settings` as keyword arguments."""

    listen: str
    probe_listen: str | None
    token_file: str | os.PathLike[str] | None
    write_token_file: str | os.PathLike[str] | None
    tls_cert_file: str | os.PathLike[str] | None
    tls_key_file: str | os.PathLike[str] | None
    allow_anonymous: bool
    anonymous_metrics: bool
    allowed_hosts: Iterable[str]
    max_connections: int


def _path(value: str | os.PathLike[str] | None) -> Path | None:
    return None if value is None else Path(value)


def _hosts(value: Iterable[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


@attrs.frozen(kw_only=True)
class Settings:
    """Where and to whom the server answers. Raises `ConfigError` if that is not valid or not safe."""

    listen: str = DEFAULT_LISTEN
    probe_listen: str | None = None
    token_file: Path | None = attrs.field(default=None, converter=_path)
    write_token_file: Path | None = attrs.field(default=None, converter=_path)
    tls_cert_file: Path | None = attrs.field(default=None, converter=_path)
    tls_key_file: Path | None = attrs.field(default=None, converter=_path)
    allow_anonymous: bool = False
    anonymous_metrics: bool = False
    allowed_hosts: tuple[str, ...] = attrs.field(default=(), converter=_hosts)
    max_connections: int = 1000

    def __attrs_post_init__(self) -> None:
        if self.tls_key_file and not self.tls_cert_file:
            raise ConfigError("tls_key_file", "it needs tls_cert_file too")
        if type(self.max_connections) is not int or self.max_connections < 1:
            raise ConfigError("max_connections", f"expected 1 or more, got {self.max_connections!r}")
        if self.allow_anonymous and self.token_file:
            raise ConfigError("allow_anonymous", "it contradicts token_file; leave one of them out")
        for setting, address in addresses(self).items():
            # The probe address has nothing to hide but the metrics.
            consent = "anonymous_metrics" if setting == "probe_listen" else "allow_anonymous"
            if not (address.is_local or self.token_file or self.allow_anonymous or getattr(self, consent)):
                raise ConfigError(
                    setting,
                    f"{address} is not a loopback address, so anyone who reaches it could read it; "
                    f"set token_file, or {consent} if that is what you want",
                )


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
