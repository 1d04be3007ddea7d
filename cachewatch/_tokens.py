"""Token files, as servers and clients both read them."""

import re
from pathlib import Path

from ._text import decode_text
from .cache import ConfigError

_TOKEN = re.compile(r"[!-~]+")


def read_tokens(path: Path, setting: str = "token_file") -> list[str]:
    """The tokens in a file: one per line, apart from blank lines and comments."""
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise ConfigError(setting, f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ConfigError(setting, f"{path}: {error}") from error
    tokens = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line and not line.startswith("#"):
            if not _TOKEN.fullmatch(line):
                raise ConfigError(setting, f"{path}: line {number}: expected one token, in ASCII and without spaces")
            tokens.append(line)
    if not tokens:
        raise ConfigError(setting, f"{path} holds no token")
    return tokens
