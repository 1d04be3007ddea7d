"""The small files that settings name: passwords, tokens and certificates."""

import re
import ssl
from pathlib import Path

from ._text import decode_text
from .cache import ConfigError
from .net import client_context

_TOKEN = re.compile(r"[!-~]+")


def read_small_file(path: Path, setting: str, *, mebibytes: int = 1) -> str:
    """The text of a file, however it was saved."""
    try:
        with path.open("rb") as file:
            data = file.read((mebibytes << 20) + 1)
        if len(data) > mebibytes << 20:
            raise ValueError(f"it is larger than {mebibytes} MiB")
        return decode_text(data)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise ConfigError(setting, f"cannot read {path}: {reason}") from None


def read_ca_file(path: Path, setting: str = "ca_cert_file") -> ssl.SSLContext:
    """A client's TLS context that trusts only the certificates in a file."""
    pem = read_small_file(path, setting)
    try:
        return client_context(pem)
    except ValueError as error:
        raise ConfigError(setting, f"cannot use {path}: {error}") from error


def read_tokens(path: Path, setting: str = "token_file") -> list[str]:
    """The tokens in a file: one per line, apart from blank lines and comments."""
    tokens = []
    for number, line in enumerate(map(str.strip, read_small_file(path, setting).split("\n")), 1):
        if line and not line.startswith("#"):
            if not _TOKEN.fullmatch(line):
                raise ConfigError(setting, f"{path}: line {number}: expected one token, in ASCII and without spaces")
            tokens.append(line)
    if not tokens:
        raise ConfigError(setting, f"{path} holds no token")
    return tokens
